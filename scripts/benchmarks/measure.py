"""Counting and timing, shared by the benchmarks."""

import argparse
import itertools
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
# Operations per output element, where it is not one.
ELEMENTWISE_COST = {aten.addcmul: 2, aten.addcmul_: 2, aten.silu: 4, aten.clone: 0}
# Operations per input element. Softmax: maximum, subtraction, exponential, sum and division.
REDUCTION_COST = {aten._softmax: 5, aten._safe_softmax: 5, aten._fused_rms_norm: 4, aten.sum: 1, aten.mean: 1}
DATA_MOVEMENT = {aten.cat, aten.stack, aten.constant_pad_nd, aten._to_copy, aten._unsafe_view, aten.scalar_tensor}
DATA_MOVEMENT |= {aten.ones, aten.tril, aten.arange, aten.promote_types, aten.new_empty, aten.copy_}


class FlopCount(TorchDispatchMode):
    """Counts every arithmetic operation that runs; torch's own counter sees only matrix products.

    An operation with no known cost is an error, so nothing is left out unnoticed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.matrix = self.elementwise = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.overloadpacket
        if operation in flop_registry:
            self.matrix += flop_registry[operation](*args, **(kwargs or {}), out_val=result)
        elif operation in REDUCTION_COST:
            self.elementwise += REDUCTION_COST[operation] * args[0].numel()
        elif torch.Tag.pointwise in func.tags or operation is aten.floor_:
            self.elementwise += ELEMENTWISE_COST.get(operation, 1) * result.numel()
        elif not func.is_view and operation not in DATA_MOVEMENT:
            raise NotImplementedError(f"no FLOP cost is known for {func}")
        return result


def count_flops(call: Callable[[], object]) -> dict[str, int]:
    """Attention runs unfused here, so that its products and softmax are counted, over the full square of scores."""
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCount() as count:
        call()
    return {"matrix": count.matrix, "elementwise": count.elementwise, "total": count.matrix + count.elementwise}


def seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The mean wall time of a call, with the device's queue drained on both sides."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved_times(
    calls: dict[str, Callable[[], object]], device: torch.device, rounds: int, turn_seconds: float = 0.1
) -> dict[str, list[float]]:
    """Seconds a call, for each round. The calls take turns, so that a change in the machine's load hits them all."""
    repeats = {}
    for name, call in calls.items():
        seconds(call, device, 3)  # compiles and warms up
        repeats[name] = max(1, round(turn_seconds / seconds(call, device, 3)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(seconds(call, device, repeats[name]))
    return times


def compare(ours: list[float], peer: list[float]) -> dict[str, float]:
    """Median times, and the median and quartiles of their ratio within a round."""
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, peer, strict=True)], n=4)
    medians = {"ours_ms": 1e3 * statistics.median(ours), "peer_ms": 1e3 * statistics.median(peer)}
    return medians | {"ratio": ratio, "ratio_q1": low, "ratio_q3": high}


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory that the call's tensors take at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--json", type=Path, help="also write the results to this file")


def environment(device: torch.device) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ", 1)[1] for line in lines if line.startswith("model name")), platform.processor())
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
