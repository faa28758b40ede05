"""The features of default Wiener attention: a product with the DFT matrix, and one pass for all the rest.

With Y = s·X for the spectrum X and the norm's scale s, P = |Y|² and w = factor · m · P / (P + eps)², a query has the
features [P, Y, 1], and a key [w, −2·w·Y, Σ w·P]. By Parseval s comes from the spectrum too. An item of work is a token.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling_tattention.kernels.lanes import LANES, Lanes, full, load, slots, store, total
from modeling_tattention.kernels.launch import Loop, part
from modeling_tattention.models.wiener.features import dft_matrix, frequency_shares

Maybe = Tensor | None


def takes(rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None) -> bool:
    is_constant = first is None or not first.requires_grad
    if not (rows.ndim == 4 and rows.dtype == torch.float32 and rows.numel() and is_constant):
        return False
    return factor is None or (factor.shape == rows.shape[2:3] and factor.dtype == torch.float32)


def forward(
    rows: Tensor, factor: Maybe, first: Maybe, eps: float, norm_eps: float | None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    batch, length, heads, size = rows.shape
    (dft, shares), offset = _constants(size), 0 if first is None else first.shape[-1]
    spectrum, scales = rows.new_empty(batch * length * heads, dft.shape[1]), rows.new_ones(batch * length * heads)
    torch.mm(rows.reshape(-1, size), dft, out=spectrum)  # autocast leaves `out` alone
    features = rows.new_empty(batch, length, heads, offset + 3 * len(shares) + 1)
    if first is not None:
        features[..., :offset] = first
    given = _given(spectrum, scales, rows, factor, eps, norm_eps)
    _loops(size)[0](batch * length, 3 * heads * size, *given, features.view(len(spectrum), -1))
    return features, (spectrum, scales)


def backward(
    upstream: Sequence[Tensor],
    kept: Sequence[Tensor],
    rows: Tensor,
    factor: Maybe,
    first: Maybe,
    eps: float,
    norm_eps: float | None,
) -> tuple[Tensor, Maybe]:
    (batch, length, heads, size), (spectrum, scales) = rows.shape, kept
    d_spectrum, d_factor, d_rows = (rows.new_empty(like.shape) for like in (spectrum, scales, rows))
    given, d_features = _given(spectrum, scales, rows, factor, eps, norm_eps), upstream[0].reshape(len(spectrum), -1)
    _loops(size)[1](batch * length, 3 * heads * size, *given, d_features, d_spectrum, d_factor)
    torch.mm(d_spectrum, _constants(size)[0].T, out=d_rows.view(-1, size))
    return d_rows, None if factor is None else d_factor.view(-1, heads).sum(0)


def _given(spectrum: Tensor, scales: Tensor, rows: Tensor, factor: Maybe, eps: float, norm_eps: float | None) -> tuple:
    """What both loops start with. Queries have no factors, and -1 stands for no norm, so that all share one loop."""
    factors = rows.new_empty(0) if factor is None else factor
    settings = float(eps), -1.0 if norm_eps is None else float(norm_eps)
    return spectrum, scales, _constants(rows.shape[-1])[1], factors, rows.shape[2], *settings


@cache
def _constants(size: int) -> tuple[Tensor, Tensor]:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    return dft_matrix(size, size, like), frequency_shares(size, like)


@cache
def _loops(size: int) -> tuple[Loop, Loop]:
    bins = size // 2 + 1
    sets = math.ceil(bins / LANES)

    @part
    def parts(spectrum: Any, row: int, c: int, scale: float) -> tuple[Lanes, Lanes, Lanes]:
        real, imaginary = load(spectrum, (row, c), bins - c) * scale, load(spectrum, (row, bins + c), bins - c) * scale
        return real, imaginary, real * real + imaginary * imaginary

    def forward(start: int, stop: int, *arguments: Any) -> None:
        spectrum, scales, shares, factors, heads, eps, norm_eps, features = arguments
        offset = features.shape[1] - 3 * bins - 1
        # The scales come first, so that no row waits for its root.
        for row in range(start * heads, stop * heads if norm_eps >= 0 else 0):
            squares = full(0)
            for i in range(sets):
                squares += parts(spectrum, row, i * LANES, 1.0)[2] * load(shares, (i * LANES,), bins - i * LANES)
            scales[row] = np.float32(1) / np.sqrt(np.float32(total(squares) * (1 / size) + norm_eps))
        for token in range(start, stop):
            for head in range(heads):
                row, constant = token * heads + head, full(0)
                for i in range(sets):
                    c, n = i * LANES, bins - i * LANES
                    real, imaginary, power = parts(spectrum, row, c, scales[row])
                    if len(factors):
                        w = factors[head] * load(shares, (c,), n) * power / ((power + eps) * (power + eps))
                        constant += w * power
                        power, real, imaginary = w, -2 * w * real, -2 * w * imaginary
                    store(features, (row, offset + c), n, power)
                    store(features, (row, offset + bins + c), n, real)
                    store(features, (row, offset + 2 * bins + c), n, imaginary)
                features[row, offset + 3 * bins] = total(constant) if len(factors) else 1

    def backward(start: int, stop: int, *arguments: Any) -> None:
        spectrum, scales, shares, factors, heads, eps, norm_eps, d_features, d_spectrum, d_factor = arguments
        offset, d_reals, d_imaginaries = d_features.shape[1] - 3 * bins - 1, slots(sets), slots(sets)
        for token in range(start, stop):
            for head in range(heads):
                row, along, d_own = token * heads + head, full(0), full(0)
                scale, d_constant = scales[row], d_features[row, offset + 3 * bins]
                for i in range(sets):
                    c, n = i * LANES, bins - i * LANES
                    real, imaginary, power = parts(spectrum, row, c, scale)
                    d_power = load(d_features, (row, offset + c), n)
                    d_real = load(d_features, (row, offset + bins + c), n)
                    d_imaginary = load(d_features, (row, offset + 2 * bins + c), n)
                    if len(factors):
                        inverse = 1 / (power + eps)
                        shared = load(shares, (c,), n) * inverse * inverse
                        w = factors[head] * shared * power
                        d_w = d_power - 2 * (real * d_real + imaginary * d_imaginary) + power * d_constant
                        d_own += d_w * shared * power
                        d_power = d_w * factors[head] * shared * (eps - power) * inverse + w * d_constant
                        d_real, d_imaginary = -2 * w * d_real, -2 * w * d_imaginary
                    d_reals[i], d_imaginaries[i] = d_real + 2 * real * d_power, d_imaginary + 2 * imaginary * d_power
                    along += d_reals[i] * real + d_imaginaries[i] * imaginary
                d_factor[row] = total(d_own)
                pull = full(total(along)) * (1 / size if norm_eps >= 0 else 0.0)
                for i in range(sets):
                    c, n = i * LANES, bins - i * LANES
                    (real, imaginary, _), shared = parts(spectrum, row, c, scale), pull * load(shares, (c,), n)
                    store(d_spectrum, (row, c), n, (d_reals[i] - real * shared) * scale)
                    store(d_spectrum, (row, bins + c), n, (d_imaginaries[i] - imaginary * shared) * scale)

    return Loop(forward, f".{size}"), Loop(backward, f".{size}")
