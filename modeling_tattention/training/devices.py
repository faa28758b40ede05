"""Where a model runs: what `--device` means, for every command."""

import logging
import time

import torch

from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MPS_IS_RIGHT_FROM = "2.13"


def choose_device(name: str = "auto") -> torch.device:
    """`name` is "auto", for the accelerator if there is a sound one, or a name of torch's such as "cpu" or "cuda:1"."""
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else None
    is_sound = kind != "mps" or torch.__version__ >= MPS_IS_RIGHT_FROM
    if name == "cpu" or (name == "auto" and kind is None):
        return cpu
    present = [kind, *(f"{kind}:{index}" for index in range(torch.accelerator.device_count()))] if kind else []
    if name not in ("auto", *present):
        choices = ", ".join(["auto", "cpu", *present])
        raise InputError(f"--device {name}: torch {torch.__version__} finds no such device here; choose from {choices}")
    if is_sound:
        return torch.device(present[0] if name == "auto" else name)
    cause = f"torch before {MPS_IS_RIGHT_FROM} computes wrongly on Apple's MPS"
    if name != "auto":
        raise InputError(f"--device {name}: {cause}; upgrade torch, or pass --device cpu")
    logger.info("running on the CPU, since %s", cause)
    return cpu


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
