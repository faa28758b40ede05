"""A temporal kernel and a gate. An item of work is a step, or in the backward pass a strip of a sequence."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.lanes import LANES, Lanes, full, load, store
from modeling_tattention.kernels.launch import FLOATS, Loop, part
from modeling_tattention.models.common.temporal import CHANNEL_SCALE, temporal_taps

Maybe = Tensor | None
STRIP = 16 * LANES


def takes(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, mixed: Maybe, gate: Maybe
) -> bool:
    if not (inputs.ndim == 3 and inputs.numel() and weight.numel() and (mixed is None) == (gate is None)):
        return False
    (batch, _, channels), taps = inputs.shape, len(weight)
    shapes = inputs.shape, (batch, taps - 1, channels), (taps, channels), inputs.shape, (channels,)
    pairs = zip((inputs, history, weight, mixed, gate), shapes, strict=True)
    return all(x is None or (x.shape == shape and x.dtype in FLOATS) for x, shape in pairs)


def forward(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, mixed: Maybe, gate: Maybe
) -> tuple[Tensor, tuple[Tensor]]:
    (batch, length, channels), sources = inputs.shape, sources_of(inputs, len(weight), history, is_real, reach)
    rows = inputs if history is None else torch.cat((history, inputs), dim=1)
    output = inputs.new_empty(inputs.shape, dtype=torch.float32)
    _forward(batch * length, channels, rows, sources, weight, mixed, gate, output)
    return output, (sources,)


def backward(
    upstream: Sequence[Tensor],
    kept: Sequence[Tensor],
    inputs: Tensor,
    history: Maybe,
    is_real: Maybe,
    reach: Maybe,
    weight: Tensor,
    mixed: Maybe,
    gate: Maybe,
) -> tuple[Maybe, ...]:
    batch, length, channels = inputs.shape
    rows = inputs if history is None else torch.cat((history, inputs), dim=1)
    d_rows = rows.new_zeros(rows.shape, dtype=torch.float32)
    d_mixed = None if mixed is None else mixed.new_empty(mixed.shape)
    sums = d_rows.new_zeros(batch, len(weight) + 1, channels)  # the gate's is the last row
    items = batch * math.ceil(channels / STRIP)
    _backward(items, length * STRIP, upstream[0], rows, kept[0], weight, mixed, gate, d_rows, d_mixed, sums)
    sums, d_history = sums.sum(0), None if history is None else d_rows[:, :-length]
    return d_rows[:, -length:], d_history, None, None, sums[:-1], d_mixed, None if gate is None else sums[-1]


def sources_of(inputs: Tensor, taps: int, history: Maybe, is_real: Maybe, reach: Maybe) -> Tensor:
    """[batch, time, taps]: the step that each tap reads, counting the history's first as 1; or 0 for none."""
    layout = len(inputs), inputs.shape[1], taps, history is not None
    return _plain_sources(*layout) if is_real is None and reach is None else _sources(*layout, is_real, reach)


def _sources(batch: int, length: int, taps: int, has_history: bool, is_real: Maybe, reach: Maybe) -> Tensor:
    past = taps - 1 if has_history else 0
    steps = torch.arange(1, 1 + past + length, device="cpu").expand(batch, -1)[..., None]
    found = temporal_taps(steps[:, past:], taps, steps[:, :past] if has_history else None, is_real, reach)
    return torch.cat(found, dim=-1).view(batch, length, taps)


@lru_cache(maxsize=8)
def _plain_sources(batch: int, length: int, taps: int, has_history: bool) -> Tensor:
    with torch.inference_mode(False):  # or one first needed for inference could not be kept for a backward pass
        return _sources(batch, length, taps, has_history, None, None)


@part
def add_to(array: Any, index: tuple[int, ...], n: int, x: Lanes) -> None:
    store(array, index, n, load(array, index, n) + x)


@Loop
def _forward(start: int, stop: int, rows: Any, sources: Any, weight: Any, mixed: Any, gate: Any, output: Any) -> None:
    length, channels = output.shape[1:]
    for item in range(start, stop):
        b, t = divmod(item, length)
        for c in range(0, channels, LANES):
            n, result = channels - c, full(0)
            for lag in range(len(weight)):
                if sources[b, t, lag]:
                    result += load(weight, (lag, c), n) * load(rows, (b, sources[b, t, lag] - 1, c), n)
            result *= CHANNEL_SCALE
            if mixed is not None:
                x = load(rows, (b, sources[b, t, 0] - 1, c), n)
                result += load(mixed, (b, t, c), n) * (1 + load(gate, (c,), n) * CHANNEL_SCALE * x)
            store(output, (b, t, c), n, result)


@Loop
def _backward(
    start: int,
    stop: int,
    d_output: Any,
    rows: Any,
    sources: Any,
    weight: Any,
    mixed: Any,
    gate: Any,
    d_rows: Any,
    d_mixed: Any,
    sums: Any,
) -> None:
    length, channels = d_output.shape[1:]
    for item in range(start, stop):
        b, strip = divmod(item, (channels + STRIP - 1) // STRIP)
        for t in range(length):
            for c in range(strip * STRIP, min(channels, (strip + 1) * STRIP), LANES):
                n = channels - c
                grad = load(d_output, (b, t, c), n)
                scaled = grad * CHANNEL_SCALE
                for lag in range(len(weight)):
                    if sources[b, t, lag]:
                        tap = b, sources[b, t, lag] - 1, c
                        add_to(sums, (b, lag, c), n, scaled * load(rows, tap, n))
                        add_to(d_rows, tap, n, scaled * load(weight, (lag, c), n))
                if mixed is not None:
                    own, opening = (b, sources[b, t, 0] - 1, c), load(gate, (c,), n)
                    x, gated = load(rows, own, n), scaled * load(mixed, (b, t, c), n)
                    store(d_mixed, (b, t, c), n, grad + scaled * opening * x)
                    add_to(sums, (b, len(weight), c), n, gated * x)
                    add_to(d_rows, own, n, gated * opening)
