"""What a language model and its mixers cost: weights, FLOPs by the benchmarks' strict counter, and time."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from runs import clock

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


def step_times(configs: dict[str, TAttentionConfig], batch: int, length: int, rounds: int) -> dict[str, list[float]]:
    """Milliseconds of a training step, for each round. Models take turns, so that a change of load hits them all."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    models = {name: TAttentionForCausalLM(config).to(device).train() for name, config in configs.items()}
    optimizers = {name: torch.optim.AdamW(model.parameters(), fused=True) for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + rounds):  # the first warms up
        for name, model in models.items():
            ids = torch.randint(model.config.vocab_size, (batch, length), device=device)
            started = clock()
            model(ids, labels=ids).loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            times[name].append(1e3 * (clock() - started))
    return {name: own[1:] for name, own in times.items()}
