"""A temporal kernel and a gate. A program has a tile of tokens and channels, and the tokens of all rows form one axis.

The backward pass gathers too: each token asks which later ones read it. With padding, both directions go through
`ranks` [batch, time], the real tokens up to and including each one, and `order` [batch, time], the step of each rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling_tattention.kernels.cuda.check import numbers
from modeling_tattention.kernels.cuda.launch import FLOATS, Maybe, blocks, dense, launch
from modeling_tattention.models.common.temporal import CHANNEL_SCALE

SCALE = tl.constexpr(CHANNEL_SCALE)
# A tile's row is one cache line of fp32. A backward tile is taller, as each writes its own sums for the weights.
COLUMNS, FORWARD_ROWS, BACKWARD_ROWS = 32, 16, 32
MOST_TAPS = 16  # loops over them are unrolled
SAMPLE = 2, BACKWARD_ROWS // 2 + 3  # the batch and length of a check: tiles end within rows, and rows within tiles
Layout = tuple[Maybe, Maybe, Maybe, Maybe]  # is_real, ranks, order and reach


def takes(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, mixed: Maybe, gate: Maybe
) -> bool:
    if not (weight.ndim == 2 and takes_taps(inputs, history, is_real, reach, len(weight))):
        return False
    pairs = (weight, (len(weight), inputs.shape[2])), (mixed, inputs.shape), (gate, inputs.shape[2:])
    return (mixed is None) == (gate is None) and all(x is None or is_float_of(x, shape) for x, shape in pairs)


def variant(inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, *_: Maybe) -> Any:
    return weight.shape


def sample(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, mixed: Maybe, gate: Maybe
) -> tuple[tuple[Any, ...], Maybe]:
    taps, counts = sample_taps(inputs, history, is_real, reach)
    mixed = None if mixed is None else numbers(mixed, *taps[0].shape, seed=5).requires_grad_()
    gate = None if gate is None else numbers(gate, seed=6, scale=0.25).requires_grad_()
    return (*taps, numbers(weight, seed=7, scale=0.25).requires_grad_(), mixed, gate), counts


def forward(
    inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, weight: Tensor, mixed: Maybe, gate: Maybe
) -> tuple[Tensor, Layout]:
    (batch, length, channels), layout = inputs.shape, layout_of(inputs, is_real, reach)
    output, programs = inputs.new_empty(inputs.shape), blocks(batch * length, FORWARD_ROWS) * blocks(channels, COLUMNS)
    given = *dense(inputs, history), *layout, *dense(weight, mixed, gate), output, batch * length, length
    launch(_forward, programs, *given, CHANNELS=channels, TAPS=len(weight), ROWS=FORWARD_ROWS, COLUMNS=COLUMNS)
    return output, layout


def backward(
    upstream: Sequence[Tensor],
    kept: Layout,
    inputs: Tensor,
    history: Maybe,
    is_real: Maybe,
    reach: Maybe,
    weight: Tensor,
    mixed: Maybe,
    gate: Maybe,
) -> tuple[Maybe, ...]:
    sums = room_for_sums(inputs, len(weight) + (gate is not None), 1)  # the gate's is the last row
    d_inputs, d_mixed = differentiate(upstream[0], inputs, history, kept, weight[:, None], sums, mixed, gate)
    sums = sums.sum(0)[:, 0]
    return d_inputs, None, None, None, sums[: len(weight)], d_mixed, None if gate is None else sums[-1]


def is_float_of(x: Tensor, shape: Sequence[int]) -> bool:
    return x.shape == shape and x.dtype in FLOATS


def takes_taps(inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe, taps: int) -> bool:
    """A history that needs a gradient is left to the plain form: only decoding has one at all."""
    if not (inputs.ndim == 3 and inputs.numel() and inputs.dtype in FLOATS and 1 <= taps <= MOST_TAPS):
        return False
    batch, length, channels = inputs.shape
    return (
        batch * length < 1 << 30  # tokens are numbered in 32 bits, and their channels in 64
        and (history is None or (is_float_of(history, (batch, taps - 1, channels)) and not history.requires_grad))
        and (is_real is None or (is_real.shape == (batch, length) and is_real.dtype == torch.bool))
        and (reach is None or (reach.shape in ((1, length), (batch, length)) and not reach.is_floating_point()))
    )


def sample_taps(inputs: Tensor, history: Maybe, is_real: Maybe, reach: Maybe) -> tuple[tuple[Any, ...], Maybe]:
    history = None if history is None else numbers(history, SAMPLE[0], *history.shape[1:], seed=1)
    is_real = None if is_real is None else numbers(inputs, *SAMPLE, seed=2) > -0.5
    reach = None if reach is None else (4 * numbers(inputs, *SAMPLE, seed=3).abs()).to(reach.dtype)
    inputs = numbers(inputs, *SAMPLE, inputs.shape[2], seed=4).requires_grad_()
    return (inputs, history, is_real, reach), None if is_real is None else is_real[..., None]


def layout_of(inputs: Tensor, is_real: Maybe, reach: Maybe) -> Layout:
    reach = None if reach is None else reach.expand(inputs.shape[:2]).contiguous()
    if is_real is None:
        return None, None, None, reach
    flags = is_real.contiguous().view(torch.uint8)
    return flags, flags.cumsum(1), flags.argsort(dim=1, descending=True, stable=True), reach


def room_for_sums(inputs: Tensor, rows: int, roles: int) -> Tensor:
    """Returns [tiles of tokens, rows, roles, channels], for each backward tile's share of the weights' gradients."""
    batch, length, channels = inputs.shape
    return inputs.new_empty(blocks(batch * length, BACKWARD_ROWS), rows, roles, channels, dtype=torch.float32)


def differentiate(
    d_z: Tensor,
    inputs: Tensor,
    history: Maybe,
    layout: Layout,
    weight: Tensor,
    sums: Tensor,
    mixed: Maybe = None,
    gate: Maybe = None,
) -> tuple[Tensor, Maybe]:
    """Returns the gradients of `inputs` and `mixed`, and writes those of the weights into the first rows of `sums`.

    d_z is [batch, time, roles, channels], and weight [taps, roles, channels].
    """
    (batch, length, channels), (taps, roles, _) = inputs.shape, weight.shape
    d_inputs, d_mixed = inputs.new_empty(inputs.shape), None if mixed is None else mixed.new_empty(mixed.shape)
    given = *dense(d_z, inputs, history), *layout, *dense(weight, mixed, gate), d_inputs, d_mixed, sums
    sizes = {"CHANNELS": channels, "TAPS": taps, "ROLES": roles, "SUMS": sums.shape[1]}
    programs = len(sums) * blocks(channels, COLUMNS)
    launch(_backward, programs, *given, batch * length, length, **sizes, ROWS=BACKWARD_ROWS, COLUMNS=COLUMNS)
    return d_inputs, d_mixed


@triton.jit
def tile_of(program, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Returns the number of the program's tile of tokens, those tokens [ROWS, 1], and its columns [1, COLUMNS]."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = program // across
    tokens, columns = tile * ROWS + tl.arange(0, ROWS), program % across * COLUMNS + tl.arange(0, COLUMNS)
    return tile.to(tl.int64), tokens[:, None], columns[None, :]


@triton.jit
def load_tile(array, rows, has_row, columns, has_column, WIDTH: tl.constexpr):
    return tl.load(array + (rows.to(tl.int64) * WIDTH + columns), mask=has_row & has_column, other=0.0).to(tl.float32)


@triton.jit
def store_tile(array, rows, has_row, columns, has_column, WIDTH: tl.constexpr, values):
    tl.store(array + (rows.to(tl.int64) * WIDTH + columns), values.to(array.dtype.element_ty), has_row & has_column)


@triton.jit
def load_weights(array, columns, has_column):
    return tl.load(array + columns, mask=has_column, other=0.0).to(tl.float32)


@triton.jit
def store_sums(places, has_column, values):
    tl.store(places, tl.sum(values, 0)[None, :], has_column)


@triton.jit
def _earlier(is_real, ranks, reach, tokens, has_token, length, LAG: tl.constexpr):
    """Returns the rank that each token reads at this lag, which is negative in the history, and whether it reads."""
    reads = has_token
    if is_real is None:
        rank = tokens % length - LAG
    else:
        rank = tl.load(ranks + tokens, mask=has_token, other=0).to(tl.int32) - 1 - LAG
        reads = reads & (tl.load(is_real + tokens, mask=has_token, other=0) != 0)
    if reach is not None:
        reads = reads & (tl.load(reach + tokens, mask=has_token, other=0) >= LAG)
    return rank, reads


@triton.jit
def filtered(
    inputs, history, is_real, ranks, order, reach, weight, tokens, has_token, length, columns, has_column,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROLES: tl.constexpr,
):  # fmt: skip
    """Returns Σ_s w_s ⊙ x_{t-s} for a tile. `weight` points at one role of [TAPS, ROLES, CHANNELS]."""
    z = load_weights(weight, columns, has_column) * load_tile(inputs, tokens, has_token, columns, has_column, CHANNELS)
    row = tokens // length
    for lag in tl.static_range(1, TAPS):
        rank, reads = _earlier(is_real, ranks, reach, tokens, has_token, length, lag)
        source = row * length + rank
        if is_real is not None:
            source = row * length + tl.load(order + source, mask=reads & (rank >= 0), other=0).to(tl.int32)
        tap = load_tile(inputs, source, reads & (rank >= 0), columns, has_column, CHANNELS)
        if history is not None:
            past = (row + 1).to(tl.int64) * (TAPS - 1) + rank
            tap += load_tile(history, past, reads & (rank < 0), columns, has_column, CHANNELS)
        z += load_weights(weight + lag * ROLES * CHANNELS, columns, has_column) * tap
    return z * SCALE


@triton.jit
def _readers(is_real, ranks, order, reach, tokens, has_token, length, LAG: tl.constexpr):
    """Returns the token that reads each one at this lag, and whether there is one."""
    reader, is_read = tokens, has_token
    if LAG > 0:
        if is_real is None:
            reader, is_read = tokens + LAG, has_token & (tokens % length + LAG < length)
        else:
            first = tokens // length * length
            rank = tl.load(ranks + tokens, mask=has_token, other=0).to(tl.int32) - 1 + LAG
            is_read = has_token & (tl.load(is_real + tokens, mask=has_token, other=0) != 0)
            is_read = is_read & (rank < tl.load(ranks + first + (length - 1), mask=has_token, other=0))
            reader = first + tl.load(order + first + rank, mask=is_read, other=0).to(tl.int32)
        if reach is not None:
            is_read = is_read & (tl.load(reach + reader, mask=is_read, other=0) >= LAG)
    return reader, is_read


@triton.jit(do_not_specialize=["count", "length"])
def _forward(
    inputs, history, is_real, ranks, order, reach, weight, mixed, gate, output, count, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    _, tokens, columns = tile_of(tl.program_id(0), CHANNELS, ROWS, COLUMNS)
    has_token, has_column = tokens < count, columns < CHANNELS
    result = filtered(
        inputs, history, is_real, ranks, order, reach, weight, tokens, has_token, length, columns, has_column,
        CHANNELS, TAPS, 1,
    )  # fmt: skip
    if mixed is not None:
        x = load_tile(inputs, tokens, has_token, columns, has_column, CHANNELS)
        y = load_tile(mixed, tokens, has_token, columns, has_column, CHANNELS)
        result += y * (1 + load_weights(gate, columns, has_column) * SCALE * x)
    store_tile(output, tokens, has_token, columns, has_column, CHANNELS, result)


@triton.jit(do_not_specialize=["count", "length"])
def _backward(
    d_z, inputs, history, is_real, ranks, order, reach, weight, mixed, gate, d_inputs, d_mixed, sums, count, length,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROLES: tl.constexpr, SUMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, tokens, columns = tile_of(tl.program_id(0), CHANNELS, ROWS, COLUMNS)
    has_token, has_column = tokens < count, columns < CHANNELS
    own_sums = sums + tile * (SUMS * ROLES * CHANNELS) + columns
    x = load_tile(inputs, tokens, has_token, columns, has_column, CHANNELS)
    d_x = tl.zeros((ROWS, COLUMNS), tl.float32)
    for lag in tl.static_range(TAPS):
        reader, is_read = _readers(is_real, ranks, order, reach, tokens, has_token, length, lag)
        for role in range(ROLES):
            offset = (lag * ROLES + role) * CHANNELS
            grad = load_tile(d_z + role * CHANNELS, reader, is_read, columns, has_column, ROLES * CHANNELS)
            d_x += grad * load_weights(weight + offset, columns, has_column)
            products = grad * x
            if history is not None:  # it has no tile, so its readers count it
                rank, reads = _earlier(is_real, ranks, reach, tokens, has_token, length, lag)
                past, reads = (tokens // length + 1).to(tl.int64) * (TAPS - 1) + rank, reads & (rank < 0)
                own = load_tile(d_z + role * CHANNELS, tokens, reads, columns, has_column, ROLES * CHANNELS)
                products += own * load_tile(history, past, reads, columns, has_column, CHANNELS)
            store_sums(own_sums + offset, has_column, products * SCALE)
    if mixed is not None:
        d_output = load_tile(d_z, tokens, has_token, columns, has_column, CHANNELS)
        gated = d_output * load_tile(mixed, tokens, has_token, columns, has_column, CHANNELS)
        opening = load_weights(gate, columns, has_column)
        d_x += gated * opening
        store_tile(d_mixed, tokens, has_token, columns, has_column, CHANNELS, d_output * (1 + opening * SCALE * x))
        store_sums(own_sums + TAPS * CHANNELS, has_column, gated * x * SCALE)
    store_tile(d_inputs, tokens, has_token, columns, has_column, CHANNELS, d_x * SCALE)
