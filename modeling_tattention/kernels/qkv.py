"""T-Attention's temporal kernel, function projection and rotation. The backward pass keeps only the input.

An item of work is a strip of one sequence: a set of lanes in the first half of a head, and the set in the second half
that it turns with. It runs through all steps, so the gradients that it adds to earlier ones are its own.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.bases import SERIES, cells_of
from modeling_tattention.kernels.lanes import LANES, Lanes, full, load, prefetch, slots, store
from modeling_tattention.kernels.launch import FLOATS, Loop, part
from modeling_tattention.kernels.rotation import fits_table
from modeling_tattention.kernels.temporal import Maybe, add_to, sources_of
from modeling_tattention.models.common.temporal import CHANNEL_SCALE
from modeling_tattention.models.mixers.t_attention import BASES, BUILT_IN
from modeling_tattention.models.t_attention.bases import BasisSettings

BLOCK = 16  # steps that all of a thread's strips finish before any goes on, so that memory is met nearly in order
TURNS = 2 * BLOCK  # their cosines and sines
VALUE = 2  # the role that is not rotated, and has the gain
# The rows of the weights' gradients, [rows, role, channels]. Those of the taps follow those of the coefficients.
GAIN, SLOPE, BIAS, COEFFICIENTS = range(4)


def takes(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> bool:
    is_built_in = basis.name in SERIES and BASES[basis.name] is BUILT_IN[basis.name]
    if not (is_built_in and inputs.ndim == 3 and inputs.numel()):
        return False
    (batch, length, channels), taps = inputs.shape, len(weights[0])
    shapes = (taps, 3, channels), (3, channels), (3, channels), (basis.size, 3, channels), (channels,)
    return (
        inputs.dtype in FLOATS
        and all(weight.shape == shape and weight.dtype in FLOATS for weight, shape in zip(weights, shapes, strict=True))
        and (history is None or (history.shape == (batch, taps - 1, channels) and history.dtype in FLOATS))
        and (table is None or (fits_table(table, batch, length) and channels % (2 * table.shape[-1]) == 0))
    )


def forward(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> tuple[tuple[Tensor, ...], tuple[Tensor]]:
    sources = sources_of(inputs, len(weights[0]), history, is_real, reach)
    roles = inputs.new_empty(3, *inputs.shape, dtype=torch.float32)  # in one piece, which the allocator keeps for reuse
    _run(loops_of(basis.name, basis.size, len(weights[0]))[0], inputs, history, sources, table, basis, *weights, roles)
    # As views, they could not be edited in place; detached, they would still share one version counter.
    return tuple(role.data for role in roles.unbind()), (sources,)


def backward(
    upstream: Sequence[Tensor],
    kept: Sequence[Tensor],
    inputs: Tensor,
    history: Maybe,
    is_real: Maybe,
    reach: Maybe,
    table: Maybe,
    basis: BasisSettings,
    *weights: Tensor,
) -> tuple[Maybe, ...]:
    (batch, length, channels), taps = inputs.shape, len(weights[0])
    d_rows = inputs.new_zeros(batch, length + (0 if history is None else taps - 1), channels, dtype=torch.float32)
    sums = d_rows.new_zeros(batch, COEFFICIENTS + basis.size + taps, 3, channels)
    loop = loops_of(basis.name, basis.size, taps)[1]
    _run(loop, inputs, history, kept[0], table, basis, *weights, *upstream, d_rows, sums)
    sums, first_tap = sums.sum(0), COEFFICIENTS + basis.size
    d_weights = sums[first_tap:], sums[SLOPE], sums[BIAS], sums[COEFFICIENTS:first_tap], sums[GAIN, VALUE]
    return d_rows[:, -length:], None if history is None else d_rows[:, :-length], None, None, None, None, *d_weights


def _run(
    loop: Loop, inputs: Tensor, history: Maybe, sources: Tensor, table: Maybe, basis: BasisSettings, *others: Tensor
) -> None:
    batch, length, channels = inputs.shape
    rows = inputs if history is None else torch.cat((history, inputs), dim=1)
    width = channels if table is None else 2 * table.shape[-1]
    strips = strips_of(channels, width)
    loop(batch * len(strips), 6 * LANES * length, strips, table, rows, sources, cells_of(basis), *others)


@lru_cache(maxsize=32)
def strips_of(channels: int, width: int) -> Tensor:
    """For each strip: its place in a half of a head, and the first channel and the count of each set of lanes."""
    half = math.ceil(width / 2)
    places = [(head, i) for head in range(0, channels, width) for i in range(0, half, LANES)]
    return torch.tensor(
        [(i, head + i, half - i, head + half + i, width - half - i) for head, i in places], device="cpu"
    )


@part
def _fetch_turns(turns: Any, table: Any, b: int, first: int, steps: int, i: int, n: int) -> None:
    for t in range(steps):
        turns[2 * t], turns[2 * t + 1] = full(1), full(0)
        if table is not None:
            row = min(b, table.shape[1] - 1)
            turns[2 * t] = load(table, (0, row, first + t, i), n)
            turns[2 * t + 1] = load(table, (1, row, first + t, i), n)


@cache
def loops_of(name: str, size: int, num_taps: int) -> tuple[Loop, Loop, Any]:
    """With the sizes as constants, the loops over them unroll, and a strip's weights stay in registers."""
    begin, step = SERIES[name]
    first_tap, count, held = COEFFICIENTS + size, COEFFICIENTS + size + num_taps, BLOCK * num_taps

    @part
    def fetch(w: Any, stored: Any, role: int, c: int, n: int) -> None:
        taps, slope, bias, coefficients, gain = stored
        w[GAIN] = load(gain, (c,), n) * CHANNEL_SCALE**2 if role == VALUE else full(CHANNEL_SCALE)
        w[SLOPE], w[BIAS] = load(slope, (role, c), n), load(bias, (role, c), n)
        for k in range(size):
            w[COEFFICIENTS + k] = load(coefficients, (k, role, c), n)
        for lag in range(num_taps):
            w[first_tap + lag] = load(taps, (lag, role, c), n) * CHANNEL_SCALE

    @part
    def fetch_taps(taps: Any, rows: Any, sources: Any, b: int, first: int, steps: int, c: int, n: int) -> None:
        for t in range(steps):
            prefetch(rows, (b, first + t + BLOCK, c))
            for lag in range(num_taps):
                source = sources[b, first + t, lag]
                taps[t * num_taps + lag] = load(rows, (b, source - 1, c), n) if source else full(0)

    @part
    def filtered(w: Any, taps: Any, t: int) -> Lanes:
        z = w[first_tap] * taps[t * num_taps]
        for lag in range(1, num_taps):
            z += w[first_tap + lag] * taps[t * num_taps + lag]
        return z

    @part
    def projected(w: Any, z: Lanes, cells: Any) -> Lanes:
        f, state = w[SLOPE] * z + w[BIAS], begin(z)
        for k in range(size):
            state, term, _ = step(state, z, k, cells)
            f += w[COEFFICIENTS + k] * term
        return f * w[GAIN]

    @part
    def forward_block(given: Any, outputs: Any, b: int, first: int, steps: int, s: int) -> None:
        strips, table, rows, sources, cells, stored = given
        i, c, n, d, m = strips[s, 0], strips[s, 1], strips[s, 2], strips[s, 3], strips[s, 4]
        near, far, near_taps, far_taps, turns = slots(count), slots(count), slots(held), slots(held), slots(TURNS)
        fetch_taps(near_taps, rows, sources, b, first, steps, c, n)
        fetch_taps(far_taps, rows, sources, b, first, steps, d, m)
        _fetch_turns(turns, table, b, first, steps, i, n)
        for role in range(3):
            fetch(near, stored, role, c, n)
            fetch(far, stored, role, d, m)
            for t in range(steps):
                x = projected(near, filtered(near, near_taps, t), cells)
                y = projected(far, filtered(far, far_taps, t), cells)
                if role != VALUE:
                    x, y = x * turns[2 * t] - y * turns[2 * t + 1], y * turns[2 * t] + x * turns[2 * t + 1]
                store(outputs, (role, b, first + t, c), n, x)
                store(outputs, (role, b, first + t, d), m, y)
                prefetch(outputs, (role, b, first + t + BLOCK, c))
                prefetch(outputs, (role, b, first + t + BLOCK, d))

    @part
    def backward_block(
        given: Any, upstream: Any, results: Any, b: int, first: int, steps: int, s: int, side: int
    ) -> None:
        """For one of the strip's two sets of lanes: `side` is 0 or 2."""
        (strips, table, rows, sources, cells, stored), (d_rows, d_weights) = given, results
        i, c, n, d, m = strips[s, 0], strips[s, 1 + side], strips[s, 2 + side], strips[s, 3 - side], strips[s, 4 - side]
        w, sums, taps, d_taps, turns = slots(count), slots(count), slots(held), slots(held), slots(TURNS)
        fetch_taps(taps, rows, sources, b, first, steps, c, n)
        _fetch_turns(turns, table, b, first, steps, i, n)
        for slot in range(held):
            d_taps[slot] = full(0)
        for role in range(3):
            fetch(w, stored, role, c, n)
            d_output = upstream[role]
            for row in range(count):
                sums[row] = full(0)
            for t in range(steps):
                grad, z = load(d_output, (b, first + t, c), n), filtered(w, taps, t)
                if role != VALUE and table is not None:
                    grad = grad * turns[2 * t] + load(d_output, (b, first + t, d), m) * turns[2 * t + 1] * (1 - side)
                prefetch(d_output, (b, first + t + BLOCK, c))
                sums[SLOPE] += grad * z
                sums[BIAS] += grad
                rise, state = w[SLOPE], begin(z)
                for k in range(size):
                    state, term, term_rise = step(state, z, k, cells)
                    rise += w[COEFFICIENTS + k] * term_rise
                    sums[COEFFICIENTS + k] += grad * term
                d_z = grad * w[GAIN] * rise
                for lag in range(num_taps):
                    sums[first_tap + lag] += d_z * taps[t * num_taps + lag]
                    d_taps[t * num_taps + lag] += d_z * w[first_tap + lag]
            for row in range(SLOPE, first_tap):  # f is linear in its weights, which gives the gain's gradient
                sums[GAIN] += sums[row] * w[row] * CHANNEL_SCALE**2
                sums[row] *= w[GAIN]
            for row in range(count):
                add_to(d_weights, (b, row, role, c), n, sums[row] * (1 if row < first_tap else CHANNEL_SCALE))
        for lag in range(num_taps):
            for t in range(steps):
                if sources[b, first + t, lag]:
                    add_to(d_rows, (b, sources[b, first + t, lag] - 1, c), n, d_taps[t * num_taps + lag])

    def forward(start: int, stop: int, *arguments: Any) -> None:
        given, outputs = (*arguments[:5], arguments[5:10]), arguments[10]
        num_strips, length = len(arguments[0]), outputs.shape[2]
        for b in range(start // num_strips, (stop - 1) // num_strips + 1):
            for first in range(0, length, BLOCK):
                for s in range(max(0, start - b * num_strips), min(num_strips, stop - b * num_strips)):
                    forward_block(given, outputs, b, first, min(BLOCK, length - first), s)

    def backward(start: int, stop: int, *arguments: Any) -> None:
        given, upstream, results = (*arguments[:5], arguments[5:10]), arguments[10:13], arguments[13:]
        num_strips, length = len(arguments[0]), upstream[0].shape[1]
        for b in range(start // num_strips, (stop - 1) // num_strips + 1):
            for first in range(0, length, BLOCK):
                for s in range(max(0, start - b * num_strips), min(num_strips, stop - b * num_strips)):
                    for side in range(0, 4, 2):
                        backward_block(given, upstream, results, b, first, min(BLOCK, length - first), s, side)

    variant = f".{name}.{size}.{num_taps}"
    return Loop(forward, variant), Loop(backward, variant), forward_block  # the last for the decoding step
