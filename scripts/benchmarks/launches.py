"""Counts what a training step asks a GPU to launch: ours in its plain form, ours with the Triton kernels, and Llama.

    python scripts/benchmarks/launches.py [--json FILE]

It needs Triton and no GPU. The models run on the meta device, which has shapes and no values. A launch is a Triton
kernel, or a call of an operator that is no view and does more than allocate. A few operators, such as a sort, take
several kernels on a GPU. With FILE there already, only its table is printed.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from modeling_tattention import Shampoo, TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.kernels import choice
from modeling_tattention.tasks.comparison.contenders import llama

PRESETS, BATCH, LENGTH = ("quick", "paper", "base"), 12, 128
ORDINARY_STEP = 23  # past Shampoo's early steps, and with neither new covariances nor new roots
PHASES = "forward", "backward", "optimizer"
FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "unsafe_split",
    "lift_fresh",
    "promote_types",
}
READ = "_local_scalar_dense"  # the host waits for a value


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.overloadpacket.__name__ in FREE or func.namespace == "profiler"):
            self.names[func.overloadpacket.__name__] += 1
        # Llama reads whether each row is a single document.
        return True if func.overloadpacket.__name__ == READ else func(*args, **(kwargs or {}))


class OneLaunch(torch.autograd.Function):
    """Stands in for an operator that CUDA runs as one each way. Its result is shaped as its first input."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0]).zero_()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        first, *others = map(torch.empty_like, ctx.saved_tensors)
        return first.zero_(), *others


class AsOnCuda(TorchFunctionMode):
    """Other devices take these two operators apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            query, key, value = args[:3]
            return OneLaunch.apply(value, query, key)
        if func is F.rms_norm:
            return OneLaunch.apply(*(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))
        return func(*args, **kwargs)


@contextmanager
def counted_kernels(launches: Launches) -> Iterator[None]:
    """Lets meta tensors take the Triton kernels, which are counted and not run."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(choice.FOLDERS, meta=choice.CUDA))
        stack.enter_context(patch.object(choice, "is_eager", lambda: True))
        stack.enter_context(patch(f"{choice.__package__}.cuda.check.has_passed", lambda *_: True))
        for name in choice.IN_TRITON:
            target = f"{choice.__package__}.cuda.{name}.launch"
            stack.enter_context(patch(target, lambda *_, **__: launches.names.update(["triton"])))
        yield


def count_step(model: Any, optimizer: Any = None, kernels: bool = False, **inputs: Tensor) -> dict[str, Counter[str]]:
    """Counts the second pass on a batch as `train lm` gives it, since the first also sets things up."""
    ids, launches = torch.zeros(BATCH, LENGTH, dtype=torch.long, device="meta"), Launches()
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids, "shift_labels": ids, "use_cache": False} | inputs
    if reach := getattr(model.config, "match_reach", None):
        batch |= {"earlier_ids": ids.new_zeros(BATCH, reach, dtype=torch.int32), "skip_logits": True}
    counts: dict[str, Counter[str]] = {}
    losses: list[Tensor] = []

    def count(phase: str, call: Callable[[], object]) -> None:
        launches.names = counts[phase] = Counter()
        with launches:
            call()

    with counted_kernels(launches) if kernels else ExitStack():
        for _ in range(2):
            model.train().zero_grad()
            with AsOnCuda():
                count("forward", lambda: losses.append(model(**batch).loss))
            count("backward", losses.pop().backward)
        for _ in range(ORDINARY_STEP if optimizer is not None else 0):
            count("optimizer", optimizer.step)
    return counts


def models_of(preset: str) -> tuple[Any, Any]:
    config = TAttentionConfig.from_preset(preset, ngram_rows=16_384, separator_token_id=0)
    with torch.device("meta"):
        return TAttentionForCausalLM(config), llama(config)


def measure() -> list[dict[str, Any]]:
    rows = []
    for preset in PRESETS:
        ours, peer = models_of(preset)
        with patch("torch.optim.adam._device_dtype_check_for_fused"):
            steps = {"Llama": count_step(peer, torch.optim.AdamW(peer.parameters(), fused=True))}
        steps |= {"plain": count_step(ours, Shampoo(ours)), "with kernels": count_step(ours, Shampoo(ours), True)}
        for name, counts in steps.items():
            rows.append({"preset": preset, "model": name} | {phase: counts[phase].total() for phase in PHASES})
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    passes = {row["preset"]: row["forward"] + row["backward"] for row in rows if row["model"] == "Llama"}
    lines = ["| Model | Forward | Backward | Both, over Llama's | Optimizer |", "|---|---|---|---|---|"]
    for row in rows:
        ratio = (row["forward"] + row["backward"]) / passes[row["preset"]]
        cells = f"{row['forward']:,} | {row['backward']:,} | {ratio:.2f} | {row['optimizer']:,}"
        lines.append(f"| `{row['preset']}`, {row['model']} | {cells} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="where the counts are kept")
    path = parser.parse_args().json
    if path and path.exists():
        results = json.loads(path.read_text(encoding="utf-8"))
    else:
        results = {"torch": torch.__version__, "batch": BATCH, "length": LENGTH, "rows": measure()}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(table(results["rows"]))


if __name__ == "__main__":
    main()
