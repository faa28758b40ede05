"""The devices that `--device` can name. placement.py chooses between a GPU and the CPU."""

import logging
import os
import time
from collections.abc import Callable

import torch

from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MPS_IS_RIGHT_FROM = "2.13"
CPU = torch.device("cpu")


def choose_device(name: str = "auto") -> torch.device:
    """`name` is "auto", for the accelerator if there is a sound one, or a name of torch's such as "cpu" or "cuda:1"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else None
    is_sound = kind != "mps" or torch.__version__ >= MPS_IS_RIGHT_FROM
    if name == "cpu" or (name == "auto" and kind is None):
        return CPU
    present = [kind, *(f"{kind}:{index}" for index in range(torch.accelerator.device_count()))] if kind else []
    if name not in ("auto", *present):
        choices = ", ".join(["auto", "cpu", *present])
        raise InputError(f"--device {name}: torch {torch.__version__} finds no such device here; choose from {choices}")
    if name == "auto" and kind == "mps" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        logger.info("running on the CPU, since several processes cannot train together on Apple's MPS")
        return CPU
    if is_sound:
        return torch.device(present[0] if name == "auto" else name)
    cause = f"torch before {MPS_IS_RIGHT_FROM} computes wrongly on Apple's MPS"
    if name != "auto":
        raise InputError(f"--device {name}: {cause}; upgrade torch, or pass --device cpu")
    logger.info("running on the CPU, since %s", cause)
    return CPU


def trains_in_bf16(device: torch.device) -> bool:
    """Whether that is the default there, without a trial."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def tell_of_idle_gpus(device: torch.device, advice: str | None = None) -> None:
    if device != CPU and (count := torch.accelerator.device_count()) > 1:
        launch = f"torchrun --nproc-per-node {count}"
        advice = advice or f"to use them all, start `{launch} -m modeling_tattention ...` or `{launch} SCRIPT`"
        logger.warning("training on one of %d GPUs; %s", count, advice)


def memory_taken(device: torch.device, work: Callable[[], object]) -> tuple[int, int]:
    """Does `work` on a GPU, and returns the bytes that it took at most, and those that it could have taken."""
    torch.get_device_module(device).empty_cache()
    if device.type == "mps":  # which has no statistics, but keeps what it has allocated
        before = torch.mps.driver_allocated_memory()
        work()
        return torch.mps.driver_allocated_memory() - before, torch.mps.recommended_max_memory() - before
    free, before = torch.accelerator.get_memory_info()[0], torch.accelerator.memory_reserved()
    torch.accelerator.reset_peak_memory_stats()
    work()
    return torch.accelerator.max_memory_reserved() - before, free


def clock(device: torch.device | None = None) -> float:
    """Returns seconds. On one thread of a CPU they are the process's own, so that other programs do not count."""
    if (device := device or choose_device()).type != "cpu":
        torch.accelerator.synchronize(device)
    return time.process_time() if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def describe_device(device: torch.device) -> str:
    """Names the hardware and the threads, on which a timing depends."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return (
        f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {device.type}, {threads} thread{'s' * (threads > 1)}"
    )
