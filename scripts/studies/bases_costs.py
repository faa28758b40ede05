"""What a language model and its mixers cost: weights, and FLOPs by the benchmarks' strict counter."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from measure import FlopCount

aten = torch.ops.aten
LOOK_UPS = {aten.embedding, aten.index_select}


class _CountWithLookUps(FlopCount):
    """Fetching rows is free, and choosing the k best scores takes k comparisons for each."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is aten.topk:
            self.elementwise += args[1] * args[0].numel()
        elif func.overloadpacket not in LOOK_UPS:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def costs(config: TAttentionConfig, length: int) -> dict[str, float]:
    """FLOPs are for one token of a forward pass over `length`. Fused attention is counted over its full square."""
    model, count = TAttentionForCausalLM(config).eval(), _CountWithLookUps()
    mixers = [block.mixer for block in model.model.layers]
    marks: list[int] = []  # the count before and after each mixer
    for mixer in mixers:
        mixer.register_forward_pre_hook(lambda *_: marks.append(count.matrix + count.elementwise))
        mixer.register_forward_hook(lambda *_: marks.append(count.matrix + count.elementwise))
    ids = torch.zeros(1, length, dtype=torch.long)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), count:
        model(ids)
    return {
        "mixer_weights": sum(weight.numel() for mixer in mixers for weight in mixer.parameters()),
        "mixer_flops": (sum(marks[1::2]) - sum(marks[::2])) / length,
        "flops": (count.matrix + count.elementwise) / length,
    }
