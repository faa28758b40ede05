"""Finds the layers whose attention a model misses least."""

import heapq
import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.conversion.layers import (
    after_mixer,
    after_mlp,
    by_window,
    divergence,
    embed_windows,
    log_probabilities,
)

logger = logging.getLogger(__name__)

POSITIONS_AT_ONCE = 128  # bounds the size of the logits


def _without_attention(block: Any, mean: Tensor, states: Tensor, context: object) -> Tensor:
    """Runs a block with its attention's mean output in place of the attention: any fitted mixer gives that much."""
    return after_mlp(block, states + mean)


@torch.no_grad()
def cheapest_layers(model: TAttentionForCausalLM, windows: Tensor, count: int) -> list[int]:
    """Returns `count` layers in the order chosen: each adds least to the divergence, given those before it.

    Layers stand in for each other, so a cost depends on what is gone already. It seldom falls as more goes, so only
    the layer that leads on an old cost is measured again (lazy greedy search). The first costs come from one window.
    """
    blocks: list[Any] = list(model.model.layers)
    states, context = embed_windows(model, windows)
    inputs, stand_ins = [], []  # of each layer
    for block in blocks:
        inputs.append(states)
        mixed = by_window(partial(after_mixer, block, context), states)
        stand_ins.append(partial(_without_attention, block, (mixed - states).mean(dim=(0, 1))))
        states = by_window(partial(after_mlp, block), mixed)
    expected = [log_probabilities(model, part) for part in states.flatten(0, 1).split(POSITIONS_AT_ONCE)]

    def without(layer: int, num_windows: int) -> tuple[float, list[Tensor]]:
        """Returns the divergence, and the inputs of the layers from `layer` on."""
        trace = [inputs[layer][:num_windows]]
        for block in (stand_ins[layer], *blocks[layer + 1 :]):
            trace.append(by_window(partial(block, context=context), trace[-1]))
        parts = trace.pop().flatten(0, 1).split(POSITIONS_AT_ONCE)
        nats = sum(
            len(part) * float(divergence(original[: len(part)], log_probabilities(model, part)))
            for original, part in zip(expected, parts, strict=False)
        )
        return nats / windows[:num_windows].numel(), trace

    queue = [
        (without(layer, 1)[0], layer) for layer in tqdm(range(len(blocks)), "ranking layers", leave=False, delay=2)
    ]
    heapq.heapify(queue)
    chosen: list[int] = []
    total = 0.0
    while len(chosen) < count:
        measured: dict[int, list[Tensor]] = {}
        while (layer := queue[0][1]) not in measured:
            changed, measured[layer] = without(layer, len(windows))
            heapq.heapreplace(queue, (changed - total, layer))
        total += heapq.heappop(queue)[0]
        chosen.append(layer)
        blocks[layer], inputs[layer:] = stand_ins[layer], measured[layer]
        logger.info("chose layer %d: divergence %.4f without the attention of %d layer(s)", layer, total, len(chosen))
    return chosen
