"""T-Attention's decoding step: projection, the cache's update and attention. An item of work is a head of one row."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels import qkv
from modeling_tattention.kernels.bases import cells_of
from modeling_tattention.kernels.functions import decay
from modeling_tattention.kernels.lanes import LANES, first, full, load, store, total
from modeling_tattention.kernels.launch import Loop, part
from modeling_tattention.kernels.temporal import Maybe, sources_of
from modeling_tattention.models.t_attention.bases import BasisSettings


def takes(inputs: Tensor, history: Maybe, keys: Tensor, values: Tensor, slot: int, table: Maybe, *others: Any) -> bool:
    """Only the default basis: each would take seconds to compile, and the plain form has their projection's kernel."""
    batch, heads, room, width = keys.shape
    return (
        others[0].name == "polynomial"
        and inputs.shape == (batch, 1, heads * width)
        and values.shape[:2] + values.shape[3:] == (batch, heads, width)
        and 0 <= slot < min(room, values.shape[2])
        and all(x.dtype == torch.float32 and x.is_contiguous() for x in (keys, values))
        and (table is None or 2 * table.shape[-1] == width)
        and qkv.takes(inputs, history, None, None, table, *others)
    )


def forward(
    inputs: Tensor,
    history: Maybe,
    keys: Tensor,
    values: Tensor,
    slot: int,
    table: Maybe,
    basis: BasisSettings,
    *weights: Tensor,
) -> tuple[Tensor, tuple[()]]:
    (batch, heads, room, width), taps = keys.shape, weights[0].shape[0]
    rows = inputs if history is None else torch.cat((history, inputs), dim=1)
    given = qkv.strips_of(heads * width, width), table, rows, sources_of(inputs, taps, history, None, None)
    roles, scores = keys.new_empty(3, batch, 1, heads * width), keys.new_empty(batch, heads, room)
    loop = _loop(basis.name, basis.size, taps)
    loop(batch * heads, slot * width // 2, *given, cells_of(basis), *weights, roles, keys, values, slot, scores)
    return roles[0], ()


@part
def _attend(roles: Any, keys: Any, values: Any, slot: int, scores: Any, b: int, h: int) -> None:
    """The output takes the query's place."""
    width, count = keys.shape[3], slot + 1
    head, scale = h * width, 1 / math.sqrt(width)
    for c in range(0, width, LANES):
        store(keys, (b, h, slot, c), width - c, load(roles, (1, b, 0, head + c), width - c))
        store(values, (b, h, slot, c), width - c, load(roles, (2, b, 0, head + c), width - c))
    best = -math.inf
    for t in range(count):
        products = full(0)
        for c in range(0, width, LANES):
            products += load(roles, (0, b, 0, head + c), width - c) * load(keys, (b, h, t, c), width - c)
        scores[b, h, t] = total(products) * scale
        best = max(best, scores[b, h, t])
    sums = full(0)
    for t in range(0, count, LANES):
        weights = first(count - t, decay(load(scores, (b, h, t), count - t) - best), full(0))
        store(scores, (b, h, t), count - t, weights)
        sums += weights
    for c in range(0, width, LANES):
        store(roles, (0, b, 0, head + c), width - c, full(0))
    share = 1 / total(sums)
    for t in range(count):
        weight = full(scores[b, h, t] * share)
        for c in range(0, width, LANES):
            n, place = width - c, (0, b, 0, head + c)
            store(roles, place, n, load(roles, place, n) + weight * load(values, (b, h, t, c), n))


@cache
def _loop(name: str, size: int, num_taps: int) -> Loop:
    project = qkv.loops_of(name, size, num_taps)[2]

    def step(start: int, stop: int, *arguments: Any) -> None:
        given, (roles, keys, values, slot, scores) = (*arguments[:5], arguments[5:10]), arguments[10:]
        heads = keys.shape[1]
        strips = len(arguments[0]) // heads
        for item in range(start, stop):
            b, h = item // heads, item % heads
            for s in range(h * strips, (h + 1) * strips):
                project(given, roles, b, 0, 1, s)
            _attend(roles, keys, values, slot, scores, b, h)

    return Loop(step, f".{name}.{size}.{num_taps}")
