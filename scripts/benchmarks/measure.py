"""Counting and timing, shared by the benchmarks."""

import argparse
import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

LENGTHS = 128, 256, 512, 1024, 2048, 4096, 8192
Row = dict[str, Any]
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
    calls: dict[str, Callable[[], object]],
    device: torch.device,
    rounds: int,
    turn_seconds: float = 0.1,
    is_warm: bool = False,
) -> dict[str, list[float]]:
    """Seconds a call, for each round. The calls take turns, so that a change in the machine's load hits them all."""
    for call in () if is_warm else calls.values():
        call()
    once = {name: seconds(call, device) for name, call in calls.items()}
    is_a_round = min(once.values()) > 10 * turn_seconds  # too long to throw away
    times = {name: [once[name]] * is_a_round for name in calls}
    for number in range(is_a_round, rounds):
        for name in list(calls)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(calls[name], device, max(1, round(turn_seconds / once[name]))))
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
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def timed_rows(
    work: str,
    peer: str,
    calls: dict[str, Callable[[], object]],
    args: argparse.Namespace,
    compiled: bool = False,
    length: int | None = None,
    rounds: int | None = None,
) -> list[Row]:
    """A row for each call of ours against `calls["peer"]`. The row of "ours" is named `work`.

    Rows that share their `work` and differ in `length` make a curve. Compile time is what the first call takes longer.
    """
    device = torch.device(args.device)
    if compiled:
        _start_compiler(device)
    first = {name: seconds(call, device) for name, call in calls.items()}  # which also makes an optimizer's state
    figures = {name: {"mb": peak_bytes(call, device) / 1e6} for name, call in calls.items()}
    times = interleaved_times(calls, device, rounds or args.rounds, is_warm=True)
    for name in first if compiled else ():
        figures[name]["compile_s"] = max(0.0, first[name] - statistics.median(times[name]))
    return [
        {"work": work if name == "ours" else f"{work}, {name}", "peer": peer, "compiled": compiled, "length": length}
        | compare(times[name], times["peer"])
        | {f"ours_{key}": value for key, value in figures[name].items()}
        | {f"peer_{key}": value for key, value in figures["peer"].items()}
        for name in calls
        if name != "peer"
    ]


@cache
def _start_compiler(device: torch.device) -> None:
    """Otherwise the first contender would pay for the compiler's own start-up."""
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))


def rows_table(rows: list[Row], bound_of: Callable[[str], str] | None = None) -> str:
    """`bound_of` says, of a row's work, where its time goes."""

    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def pair(row: Row, key: str) -> str:
        return " / ".join(number(row[f"{side}_{key}"]) for side in ("ours", "peer")) if f"ours_{key}" in row else ""

    lines = [["Work", "Peer", "ms, ours / peer's", "Ratio (quartiles)", "Peak MB", *(["Bound by"] if bound_of else [])]]
    for row in rows:
        work = row["work"] + (f", {row['length']:,} tokens" if row["length"] else "") + ", compiled" * row["compiled"]
        ratio = "{ratio:.2f} ({ratio_q1:.2f} to {ratio_q3:.2f})".format(**row)
        lines.append(
            [work, row["peer"], pair(row, "ms"), ratio, pair(row, "mb"), *([bound_of(work)] if bound_of else [])]
        )
    head, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def report(rows: list[Row], args: argparse.Namespace, **other_results: object) -> None:
    """Prints the rows as a table, and writes everything to `args.json`."""
    settings = {name: value for name, value in vars(args).items() if not isinstance(value, Path | None)}
    conditions = environment(torch.device(args.device)) | settings
    print(", ".join(f"{name} {value}" for name, value in conditions.items()), rows_table(rows), sep="\n\n")
    for name, value in other_results.items():
        print(f"\n{name}: {json.dumps(value)}")
    if args.json:
        short = [{key: round(v, 4) if isinstance(v, float) else v for key, v in row.items()} for row in rows]
        head = json.dumps({"conditions": conditions, **other_results})[:-1]
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(f'{head},\n "rows": [\n' + ",\n".join(f"  {json.dumps(r)}" for r in short) + "\n]}\n")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add_device_options(parser)
    parser.add_argument("--json", type=Path, help="also write the results to this file")


def add_parts(
    parser: argparse.ArgumentParser, parts: dict[str, Callable[[argparse.Namespace], Iterable[Row]]]
) -> Callable[[argparse.Namespace], list[Row]]:
    """Lets the user name some of `parts`. The result runs those, or else all."""

    def known(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"unknown part {name!r}: choose from {', '.join(parts)}")
        return name

    parser.add_argument("parts", nargs="*", type=known, help=f"any of {', '.join(parts)} (default: all)")
    return lambda args: [row for name in args.parts or parts for row in parts[name](args)]


def environment(device: torch.device) -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ", 1)[1] for line in lines if line.startswith("model name")), platform.processor())
    if len(model := [line.split(": ")[1] for line in lines if line.startswith(("cpu family", "model\t"))][:2]) == 2:
        cpu += " (family {}, model {})".format(*model)  # a virtual machine names only the brand
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
