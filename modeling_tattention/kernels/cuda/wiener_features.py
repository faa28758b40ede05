"""The features of default Wiener attention: a product with the DFT matrix, and one pass for all the rest.

With Y = s·X for the spectrum X and the norm's scale s, P = |Y|² and w = factor · m · P / (P + eps)², a query has the
features [P, Y, 1], and a key [w, −2·w·Y, Σ w·P]. By Parseval s comes from the spectrum too. A program has a few rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling_tattention.kernels.cuda.check import numbers
from modeling_tattention.kernels.cuda.launch import FLOATS, Maybe, blocks, dense, launch, power_of_two
from modeling_tattention.kernels.cuda.temporal import is_float_of, load_tile, store_tile
from modeling_tattention.models.wiener.features import MAX_MATRIX_DFT, dft_matrix, width_multiple

TILE = 512  # numbers


def takes(rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None) -> bool:
    if not (rows.ndim == 4 and rows.dtype in FLOATS and rows.numel() and rows.shape[3] <= MAX_MATRIX_DFT):
        return False
    if first is not None:
        is_shaped = all(size in (1, own) for size, own in zip(first.shape[-2::-1], rows.shape[2::-1], strict=False))
        if not (is_shaped and 1 <= first.ndim <= 4 and first.numel() and not first.requires_grad):
            return False
    return rows.shape[:3].numel() < 1 << 30 and (factor is None or is_float_of(factor, rows.shape[2:3]))


def variant(rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None) -> Any:
    return rows.shape[2:], first is not None and first.shape[-1]


def sample(
    rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None
) -> tuple[tuple[Any, ...], None]:
    rows = numbers(rows, 2, 9, *rows.shape[2:], seed=1).requires_grad_()
    factor = None if factor is None else numbers(factor, seed=2, scale=64).requires_grad_()
    first = None if first is None else numbers(first, *rows.shape[:3], first.shape[-1], seed=3)
    # Under a tiny eps, the weakest frequencies would magnify the rounding of both forms.
    return (rows, factor, first, float(rows.shape[3]), norm_eps), None


def forward(
    rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None
) -> tuple[Tensor, tuple[Tensor]]:
    (batch, length, heads, size), offset = rows.shape, 0 if first is None else first.shape[-1]
    flat = rows.float().reshape(-1, size)
    spectrum = _product(flat, dft_matrix(size, size, flat))
    width = width_multiple(rows) * blocks(offset + 3 * (size // 2 + 1) + 1, width_multiple(rows))
    features = rows.new_empty(batch, length, heads, width)
    strides = (0, 0, 0, 0) if first is None else first.expand(batch, length, heads, offset).stride()
    edge = power_of_two(max(offset, width_multiple(rows)))
    _run(_forward, spectrum, factor, features, offset, size, eps, norm_eps, first, length, *strides, EDGE=edge)
    return features, (spectrum,)


def backward(
    upstream: Sequence[Tensor],
    kept: Sequence[Tensor],
    rows: Tensor,
    factor: Maybe,
    first: Maybe,
    eps: float,
    norm_eps: float | None,
) -> tuple[Tensor, Maybe]:
    (spectrum,), size, offset = kept, rows.shape[3], 0 if first is None else first.shape[-1]
    d_spectrum, d_factor = torch.empty_like(spectrum), None if factor is None else spectrum.new_empty(rows.shape[:3])
    _run(_backward, spectrum, factor, upstream[0], offset, size, eps, norm_eps, d_spectrum, d_factor)
    d_rows = _product(d_spectrum, dft_matrix(size, size, spectrum).T).view(rows.shape)
    return d_rows, None if d_factor is None else d_factor.sum((0, 1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))  # autocast leaves `out` alone


def _run(
    kernel: Any,
    spectrum: Tensor,
    factor: Maybe,
    features: Tensor,
    offset: int,
    size: int,
    eps: float,
    norm_eps: float | None,
    *others: Any,
    **constants: int,
) -> None:
    columns = power_of_two(size // 2 + 1)
    constants |= {"SIZE": size, "HEADS": features.shape[2], "WIDTH": features.shape[3], "OFFSET": offset}
    given = spectrum, *dense(factor, features), len(spectrum), float(eps), None if norm_eps is None else float(norm_eps)
    launch(
        kernel,
        blocks(len(spectrum), TILE // columns),
        *given,
        *others,
        ROWS=TILE // columns,
        COLUMNS=columns,
        **constants,
    )


@triton.jit
def _normalised(spectrum, rows, has_row, bins, has_bin, norm_eps, SIZE: tl.constexpr):
    """Returns the real and imaginary parts of Y, the scale s, and each frequency's share m."""
    count: tl.constexpr = SIZE // 2 + 1
    real = load_tile(spectrum, rows, has_row, bins, has_bin, 2 * count)
    imaginary = load_tile(spectrum + count, rows, has_row, bins, has_bin, 2 * count)
    shares = tl.where(2 * bins % SIZE == 0, 1 / SIZE, 2 / SIZE)
    if norm_eps is None:
        scale = 1.0
    else:
        squares = tl.sum((real * real + imaginary * imaginary) * shares, 1)[:, None] * (1 / SIZE)
        scale = tl.where(has_row, 1 / tl.sqrt(squares + norm_eps), 0.0)
    return real * scale, imaginary * scale, scale, shares


@triton.jit(do_not_specialize=["count", "length", "batch_stride", "step_stride", "head_stride", "column_stride"])
def _forward(
    spectrum, factor, features, count, eps, norm_eps,
    first, length, batch_stride, step_stride, head_stride, column_stride,
    SIZE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr, EDGE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    part: tl.constexpr = SIZE // 2 + 1
    rows, bins = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    edge = tl.arange(0, EDGE)[None, :]
    has_row, has_bin = rows < count, bins < part
    real, imaginary, _, shares = _normalised(spectrum, rows, has_row, bins, has_bin, norm_eps, SIZE)
    power = real * real + imaginary * imaginary
    if factor is None:
        last = tl.full((ROWS, 1), 1.0, tl.float32)
    else:
        inverse = 1 / (power + eps)
        w = tl.load(factor + rows % HEADS).to(tl.float32) * shares * (power * inverse) * inverse
        last = tl.sum(w * power, 1)[:, None]
        power, real, imaginary = w, -2 * w * real, -2 * w * imaginary
    store_tile(features + OFFSET, rows, has_row, bins, has_bin, WIDTH, power)
    store_tile(features + OFFSET + part, rows, has_row, bins, has_bin, WIDTH, real)
    store_tile(features + OFFSET + 2 * part, rows, has_row, bins, has_bin, WIDTH, imaginary)
    tail = OFFSET + 3 * part + edge  # the last feature, and zeros up to the width
    store_tile(features, rows, has_row, tail, tail < WIDTH, WIDTH, tl.where(edge == 0, last, 0.0))
    if first is not None:
        tokens = (rows // HEADS).to(tl.int64)
        starts = tokens // length * batch_stride + tokens % length * step_stride + rows % HEADS * head_stride
        leading = tl.load(first + starts + edge * column_stride, mask=has_row & (edge < OFFSET), other=0)
        store_tile(features, rows, has_row, edge, edge < OFFSET, WIDTH, leading.to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def _backward(
    spectrum, factor, d_features, count, eps, norm_eps, d_spectrum, d_factor,
    SIZE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    part: tl.constexpr = SIZE // 2 + 1
    rows, bins = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    has_row, has_bin = rows < count, bins < part
    real, imaginary, scale, shares = _normalised(spectrum, rows, has_row, bins, has_bin, norm_eps, SIZE)
    d_power = load_tile(d_features + OFFSET, rows, has_row, bins, has_bin, WIDTH)
    d_real = load_tile(d_features + OFFSET + part, rows, has_row, bins, has_bin, WIDTH)
    d_imaginary = load_tile(d_features + OFFSET + 2 * part, rows, has_row, bins, has_bin, WIDTH)
    if factor is not None:
        d_last = tl.load(d_features + rows.to(tl.int64) * WIDTH + (OFFSET + 3 * part), mask=has_row, other=0.0)
        d_last, own = d_last.to(tl.float32), tl.load(factor + rows % HEADS).to(tl.float32)
        power = real * real + imaginary * imaginary
        inverse = 1 / (power + eps)
        unit = shares * (power * inverse) * inverse
        d_w = d_power - 2 * (real * d_real + imaginary * d_imaginary) + power * d_last
        tl.store(d_factor + rows, tl.sum(d_w * unit, 1)[:, None], mask=has_row)
        d_power = own * (d_w * shares * ((eps - power) * inverse) * inverse * inverse + unit * d_last)
        d_real, d_imaginary = -2 * own * unit * d_real, -2 * own * unit * d_imaginary
    d_real, d_imaginary = d_real + 2 * real * d_power, d_imaginary + 2 * imaginary * d_power
    if norm_eps is not None:
        pull = tl.sum(d_real * real + d_imaginary * imaginary, 1)[:, None] * shares * (1 / SIZE)
        d_real, d_imaginary = (d_real - real * pull) * scale, (d_imaginary - imaginary * pull) * scale
    store_tile(d_spectrum, rows, has_row, bins, has_bin, 2 * part, d_real)
    store_tile(d_spectrum + part, rows, has_row, bins, has_bin, 2 * part, d_imaginary)
