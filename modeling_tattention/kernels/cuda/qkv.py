"""T-Attention's temporal kernel, function projection and rotation. The backward pass keeps only the input.

A program has one role of a tile, and the three roles of a tile are neighbours in the grid, so they share its reads. The
backward pass goes as far as z, and the temporal kernel's does the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling_tattention.kernels.cuda.bases import NAMES, begin, cells_of, step
from modeling_tattention.kernels.cuda.check import numbers
from modeling_tattention.kernels.cuda.launch import Maybe, blocks, dense, launch
from modeling_tattention.kernels.cuda.temporal import (
    BACKWARD_ROWS,
    COLUMNS,
    FORWARD_ROWS,
    SAMPLE,
    SCALE,
    Layout,
    differentiate,
    filtered,
    is_float_of,
    layout_of,
    load_tile,
    load_weights,
    room_for_sums,
    sample_taps,
    store_sums,
    store_tile,
    takes_taps,
    tile_of,
)
from modeling_tattention.models.mixers.t_attention import BASES, BUILT_IN
from modeling_tattention.models.t_attention.bases import BasisSettings

VALUE = tl.constexpr(2)  # the role that is not rotated, and has the gain
MOST_TERMS = 32  # loops over them are unrolled


def takes(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> bool:
    is_built_in = basis.name in NAMES and BASES[basis.name] is BUILT_IN[basis.name] and 0 < basis.size <= MOST_TERMS
    if not (is_built_in and takes_taps(inputs, history, is_real, reach, len(weights[0]))):
        return False
    batch, length, channels = inputs.shape
    shapes = (len(weights[0]), 3, channels), (3, channels), (3, channels), (basis.size, 3, channels), (channels,)
    if not all(is_float_of(weight, shape) for weight, shape in zip(weights, shapes, strict=True)):
        return False
    return table is None or (
        table.shape[:-1] in ((2, 1, length), (2, batch, length))
        and (table.dtype == torch.float32 and not table.requires_grad)
        and (table.numel() > 0 and channels % (2 * table.shape[-1]) == 0)
    )


def variant(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> Any:
    return weights[0].shape, basis, table is not None and table.shape[-1], _result_type(inputs)


def sample(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> tuple[tuple[Any, ...], Maybe]:
    (x, *layout), counts = sample_taps(inputs, history, is_real, reach)
    table = None if table is None else numbers(table, 2, *SAMPLE, table.shape[-1], seed=5)
    stored = [numbers(weight, seed=6 + index, scale=0.125).requires_grad_() for index, weight in enumerate(weights)]
    return (
        x.requires_grad_(inputs.requires_grad or _result_type(x) == x.dtype),
        *layout,
        table,
        basis,
        *stored,
    ), counts


def forward(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, table: Maybe, basis: BasisSettings, *weights: Tensor
) -> tuple[tuple[Tensor, ...], Layout]:
    (batch, length, _), layout = inputs.shape, layout_of(inputs, is_real, reach)
    roles = tuple(inputs.new_empty(inputs.shape, dtype=_result_type(inputs)) for _ in "qkv")
    programs = blocks(batch * length, FORWARD_ROWS) * blocks(blocks(inputs.shape[2], 2), COLUMNS)
    _run(_forward, programs, FORWARD_ROWS, inputs, history, layout, table, basis, weights, *roles)
    return roles, layout


def backward(
    upstream: Sequence[Tensor],
    kept: Layout,
    inputs: Tensor,
    history: Maybe,
    is_real: Maybe,
    reach: Maybe,
    table: Maybe,
    basis: BasisSettings,
    *weights: Tensor,
) -> tuple[Maybe, ...]:
    (batch, length, channels), taps = inputs.shape, len(weights[0])
    d_z = inputs.new_empty(batch, length, 3, channels, dtype=torch.float32)
    sums = room_for_sums(inputs, taps + 3 + basis.size, 3)  # the rows are in the order of the weights
    programs = len(sums) * blocks(channels, COLUMNS)
    _run(_backward, programs, BACKWARD_ROWS, inputs, history, kept, table, basis, weights, *dense(*upstream), d_z, sums)
    d_inputs, _ = differentiate(d_z, inputs, history, kept, weights[0], sums)
    sums = sums.sum(0)
    d_weights = sums[:taps], sums[taps], sums[taps + 1], sums[taps + 2 : -1], sums[-1, -1]
    return d_inputs, None, None, None, None, None, *d_weights


def _result_type(inputs: Tensor) -> torch.dtype:
    """In training under autocast, attention would round q, k and v. A cache for decoding keeps the input's dtype."""
    device = inputs.device.type
    is_rounded = inputs.requires_grad and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_rounded and inputs.dtype == torch.float32 else inputs.dtype


def _run(
    kernel: Any,
    tiles: int,
    rows: int,
    inputs: Tensor,
    history: Maybe,
    layout: Layout,
    table: Maybe,
    basis: BasisSettings,
    weights: Sequence[Tensor],
    *others: Tensor,
) -> None:
    batch, length, channels = inputs.shape
    half, positions = (blocks(channels, 2), 1) if table is None else (table.shape[-1], table.shape[1] * length)
    given = *dense(inputs, history), *layout, *dense(table, *weights), cells_of(basis, inputs.device), *others
    sizes = {"CHANNELS": channels, "HALF": half, "TAPS": len(weights[0]), "ROWS": rows, "COLUMNS": COLUMNS}
    launch(
        kernel,
        3 * tiles,
        *given,
        batch * length,
        length,
        positions,
        BASIS=NAMES.index(basis.name),
        SIZE=basis.size,
        **sizes,
    )


@triton.jit
def _scales(gain, role, columns, has_column):
    """Returns what a role's f is multiplied by, since its weights are used as they are stored."""
    return tl.where(role == VALUE, load_weights(gain, columns, has_column) * SCALE, 1.0) * SCALE


@triton.jit
def _turns(table, tokens, has_token, angles, has_angle, positions, HALF: tl.constexpr):
    """Returns the cosines and sines. The table has `positions` rows of each: those of one sequence, or of all."""
    cos = load_tile(table, tokens % positions, has_token, angles, has_angle, HALF)
    return cos, load_tile(table, tokens % positions + positions, has_token, angles, has_angle, HALF)


@triton.jit
def _projected(
    z, slope, bias, coefficients, gain, cells, role, columns, has_column,
    CHANNELS: tl.constexpr, BASIS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    own = role * CHANNELS + columns
    f = load_weights(slope, own, has_column) * z + load_weights(bias, own, has_column)
    a, b, c, d = begin(z, BASIS)
    for k in tl.static_range(SIZE):
        term, _, c, d = step(a, b, c, d, cells, k, BASIS)
        f += load_weights(coefficients + k * 3 * CHANNELS, own, has_column) * term
    return f * _scales(gain, role, columns, has_column)


@triton.jit
def _of_role(role, query, key, value):
    array = value
    if role == 0:
        array = query
    elif role == 1:
        array = key
    return array


@triton.jit(do_not_specialize=["count", "length", "positions"])
def _forward(
    inputs, history, is_real, ranks, order, reach, table, weight, slope, bias, coefficients, gain, cells,
    query, key, value, count, length, positions,
    CHANNELS: tl.constexpr, HALF: tl.constexpr, TAPS: tl.constexpr, BASIS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A column of its tile is a pair of channels that turn together, one in each half of a head."""
    role = tl.program_id(0) % 3
    _, tokens, pairs = tile_of(tl.program_id(0) // 3, (CHANNELS + 1) // 2, ROWS, COLUMNS)
    near = pairs // HALF * HALF + pairs
    far = near + HALF
    has_token, has_near, has_far = tokens < count, near < CHANNELS, far < CHANNELS
    own = weight + role * CHANNELS
    x = filtered(
        inputs, history, is_real, ranks, order, reach, own, tokens, has_token, length, near, has_near, CHANNELS, TAPS, 3
    )
    y = filtered(
        inputs, history, is_real, ranks, order, reach, own, tokens, has_token, length, far, has_far, CHANNELS, TAPS, 3
    )
    x = _projected(x, slope, bias, coefficients, gain, cells, role, near, has_near, CHANNELS, BASIS, SIZE)
    y = _projected(y, slope, bias, coefficients, gain, cells, role, far, has_far, CHANNELS, BASIS, SIZE)
    if table is not None:
        is_turned = tokens < tl.where(role == VALUE, 0, count)
        cos, sin = _turns(table, tokens, is_turned, pairs % HALF, has_near, positions, HALF)
        x, y = tl.where(is_turned, x * cos - y * sin, x), tl.where(is_turned, y * cos + x * sin, y)
    output = _of_role(role, query, key, value)
    store_tile(output, tokens, has_token, near, has_near, CHANNELS, x)
    store_tile(output, tokens, has_token, far, has_far, CHANNELS, y)


@triton.jit(do_not_specialize=["count", "length", "positions"])
def _backward(
    inputs, history, is_real, ranks, order, reach, table, weight, slope, bias, coefficients, gain, cells,
    d_query, d_key, d_value, d_z, sums, count, length, positions,
    CHANNELS: tl.constexpr, HALF: tl.constexpr, TAPS: tl.constexpr, BASIS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    role = tl.program_id(0) % 3
    tile, tokens, columns = tile_of(tl.program_id(0) // 3, CHANNELS, ROWS, COLUMNS)
    has_token, has_column = tokens < count, columns < CHANNELS
    upstream = _of_role(role, d_query, d_key, d_value)
    grad = load_tile(upstream, tokens, has_token, columns, has_column, CHANNELS)
    if table is not None:  # the opposite turn
        is_turned, side = tokens < tl.where(role == VALUE, 0, count), 1 - 2 * (columns // HALF % 2)
        partner = load_tile(upstream, tokens, is_turned, columns + side * HALF, has_column, CHANNELS)
        cos, sin = _turns(table, tokens, is_turned, columns % HALF, has_column, positions, HALF)
        grad = tl.where(is_turned, grad * cos + partner * sin * side, grad)
    z = filtered(
        inputs, history, is_real, ranks, order, reach, weight + role * CHANNELS, tokens, has_token, length,
        columns, has_column, CHANNELS, TAPS, 3,
    )  # fmt: skip

    row: tl.constexpr = 3 * CHANNELS
    own = role * CHANNELS + columns
    own_sums = sums + (tile * (TAPS + 3 + SIZE) + TAPS) * row + own
    d_f = grad * _scales(gain, role, columns, has_column)
    store_sums(own_sums, has_column, d_f * z)
    store_sums(own_sums + row, has_column, d_f)
    rise = load_weights(slope, own, has_column)
    f = rise * z + load_weights(bias, own, has_column)
    a, b, c, d = begin(z, BASIS)
    for k in tl.static_range(SIZE):
        term, term_rise, c, d = step(a, b, c, d, cells, k, BASIS)
        coefficient = load_weights(coefficients + k * row, own, has_column)
        f, rise = f + coefficient * term, rise + coefficient * term_rise
        store_sums(own_sums + (2 + k) * row, has_column, d_f * term)
    store_sums(own_sums + (2 + SIZE) * row, has_column, grad * f * SCALE * SCALE)  # the value's gain
    store_tile(d_z, tokens, has_token, own, has_column, row, d_f * rise)
