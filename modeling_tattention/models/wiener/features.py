"""The Wiener metric between two signals: how far the filter that turns one into the other is from an impulse δ.

    Q, K = FFT_n(q), FFT_n(k)        v = IFFT_n[(K·conj(Q) + eps) / (|K|² + eps)]        WSM = ½ ‖W ⊙ (v − δ)‖

The definition is that of Cruz et al., "Convolve and Conquer" (2023). Filters and penalties W are indexed in the FFT's
order here: lag 0 first, and the negative lags last.

The squared Wiener metric as an inner product, φ(q)·ψ(k) = ‖W ⊙ (v − δ)‖² = 4·WSM², so that no pair needs a filter.

With P = |K|², the error's spectrum is E = A·conj(Q) − B for A = K / (P + eps) and B = P / (P + eps). By Parseval,
‖v − δ‖² is the mean of |E|² over the frequencies, which is quadratic in q:

    φ(q) = [ |Q|²,     q,                  1         ]
    ψ(k) = [ m·|A|²,   −2·IFFT(A·B)[:d],   Σ m·B²    ]        m: each frequency's share of a real spectrum

In the circular form, the middle parts stay spectra (Q and −2·m·A·B), which saves the inverse transform. A penalty
W²(τ) = Σ_r c_r cos(2πrτ/n) adds products of frequencies r apart. All is real arithmetic, which `torch.compile` fuses.
Features are returned in parts, so that the caller joins and pads them in one pass.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.generic import maybe_autocast
from transformers.utils.import_utils import is_tracing

from ..common.operations import has_kernel

UNIFORM = (1.0,)
MAX_MATRIX_DFT = 256  # up to this width, a product with the DFT matrix beats the FFT
# Near a match, the inner product cancels terms of size up to 1. A square below this many roundings of 1 is zero.
ROUNDINGS = 32


def filter_length(size: int, filter_scale: float) -> int:
    """Returns the taps: `size` for scale 1, and otherwise an odd number near scale · size, for symmetric lags."""
    if not 1 <= filter_scale < math.inf:
        raise ValueError(f"filter_scale must be at least 1, not {filter_scale}")
    length = math.ceil(float(filter_scale) * size)
    return max(size, length - 1 + length % 2)


def relative_lags(length: int, like: Tensor) -> Tensor:
    """Each tap's lag, scaled to [-1, 1]."""
    taps = torch.arange(length, device=like.device)
    return ((taps + length // 2) % length - length // 2).to(like.dtype) / max(1, length // 2)


def gaussian_penalty(length: int, std: float, like: Tensor) -> Tensor:
    return torch.exp(-0.5 * (relative_lags(length, like) / std) ** 2)


def cosine_penalty_squared(length: int, series: Sequence[float], like: Tensor) -> Tensor:
    """W²(τ) = Σ_r series_r · cos(2π r τ / length)."""
    angles = torch.arange(length, device=like.device, dtype=like.dtype) * (2 * math.pi / length)
    return torch.stack([weight * torch.cos(order * angles) for order, weight in enumerate(series)]).sum(0)


def safe_root(squares: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """√x above `floor`, and 0 with a zero gradient at or below it, where the root's own gradient is not finite."""
    is_zero = squares <= floor
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, squares).sqrt())


def filter_error(query: Tensor, key: Tensor, length: int, eps: float) -> Tensor:
    """v − δ for each pair of rows, [..., length], as IFFT[K·conj(Q − K) / (|K|² + eps)]: exactly 0 for equal rows."""
    spectrum = torch.fft.rfft(key, length)
    power = spectrum.real**2 + spectrum.imag**2
    return torch.fft.irfft(spectrum * torch.fft.rfft(query - key, length).conj() / (power + eps), length)


def wiener_similarity(query: Tensor, key: Tensor, eps: float = 1e-4, filter_scale: float = 2) -> Tensor:
    """The Wiener metric for all pairs: [..., Tq, d] and [..., Tk, d] → [..., Tq, Tk]. It is 0 for equal vectors.

    `eps` is the whitening factor. `filter_scale` 2 gives filters of 2d − 1 taps, and 1 gives circular ones. Memory is
    that of the result. Values below 1e-3 in fp32, or 5e-8 in float64, are lost to rounding and given as 0.
    """
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1] or query.shape[-1] == 0:
        raise ValueError(f"need query [..., Tq, d] and key [..., Tk, d], not {list(query.shape)} and {list(key.shape)}")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive, not {eps}")
    given = torch.promote_types(query.dtype, key.dtype)
    exact, length = torch.promote_types(given, torch.float32), filter_length(query.shape[-1], filter_scale)
    squares = squared_errors(query.to(exact), key.to(exact), length, eps)
    metric = 0.5 * safe_root(squares, ROUNDINGS * torch.finfo(exact).eps)
    return metric.to(given) if given.is_floating_point else metric


def squared_errors(query: Tensor, key: Tensor, length: int, eps: float) -> Tensor:
    """‖v − δ‖² for all pairs."""
    with maybe_autocast(query.device.type, enabled=False):
        return torch.cat(query_features(query, length), -1) @ torch.cat(key_features(key, length, eps), -1).mT


@has_kernel("wiener_features")
def circular_features(
    rows: Tensor, factor: Tensor | None, first: Tensor | None, eps: float, norm_eps: float | None
) -> Tensor:
    """The default form: ψ(k) times `factor` [heads], or φ(q) if that is None, for `rows` [batch, tokens, heads, d].

    Rows are RMS-normalised unless `norm_eps` is None. `first` is broadcast into the first columns.
    """
    size = rows.shape[-1]
    with maybe_autocast(rows.device.type, enabled=False):
        rows = rows if norm_eps is None else F.rms_norm(rows, (size,), eps=norm_eps)
        parts = query_features(rows, size) if factor is None else key_features(rows, size, eps, factor=factor[:, None])
        return join_features(parts, first, rows.dtype, width_multiple(rows))


def query_features(query: Tensor, length: int, series: Sequence[float] = UNIFORM) -> list[Tensor]:
    transformed = spectrum(query, length)
    products = [part for order in range(1, len(series)) for part in _products(transformed, length, order)]
    linear = transformed.flatten(-2) if length == query.shape[-1] else query
    return [_power(transformed), *products, linear, torch.ones_like(query[..., :1])]


def key_features(
    key: Tensor, length: int, eps: float, series: Sequence[float] = UNIFORM, factor: Tensor | float = 1.0
) -> list[Tensor]:
    """ψ(k) times `factor`, which broadcasts over [..., tokens, 1] and costs no pass of its own."""
    size, share = key.shape[-1], frequency_shares(length, key) * factor
    transformed = spectrum(key, length)
    power = _power(transformed)
    inverse = (power + eps).reciprocal()
    b = power * inverse
    quadratic = b * inverse * (series[0] * share)
    products: list[Tensor] = []
    weights = quadratic
    if len(series) > 1:
        for order in range(1, len(series)):
            counts = series[order] / length * factor * key.new_tensor(_frequency_pairs(length, order)[2])
            products += [part * counts for part in _products(transformed * inverse[..., None, :], length, order)]
        # The spectrum of W² ⊙ IFFT(B) takes the place of one B. Both are even, so it is real.
        in_time = signal(torch.stack((b * frequency_shares(length, key), torch.zeros_like(b)), dim=-2), length, length)
        weights = spectrum(cosine_penalty_squared(length, series, key) * in_time, length)[..., 0, :] * inverse * share

    linear = transformed * (-2 * weights)[..., None, :]
    linear = linear.flatten(-2) if length == size else signal(linear, length, size)
    return [quadratic, *products, linear, (weights * power).sum(-1, keepdim=True)]


def whitened(key: Tensor, length: int, eps: float) -> list[Tensor]:
    """The real and imaginary parts of m·A, and m·B, each [..., length // 2 + 1]."""
    transformed = spectrum(key, length)
    power = _power(transformed)
    weights = frequency_shares(length, key) / (power + eps)
    return [*(transformed * weights[..., None, :]).unbind(-2), power * weights]


def spectrum(rows: Tensor, length: int) -> Tensor:
    """The real FFT of `rows`, padded with zeros to `length`: [..., real and imaginary part, length // 2 + 1]."""
    if rows.shape[-1] > MAX_MATRIX_DFT and not torch.compiler.is_exporting():
        return torch.view_as_real(torch.fft.rfft(rows, length)).mT
    return (rows @ dft_matrix(rows.shape[-1], length, rows)).unflatten(-1, (2, -1))


def signal(weighted: Tensor, length: int, size: int) -> Tensor:
    """The first `size` samples of the inverse real FFT, from a spectrum that is already multiplied by m."""
    if size > MAX_MATRIX_DFT and not torch.compiler.is_exporting():
        return torch.fft.irfft(torch.complex(*(weighted / frequency_shares(length, weighted)).unbind(-2)), length)[
            ..., :size
        ]
    return weighted.flatten(-2) @ dft_matrix(size, length, weighted).T


def _power(transformed: Tensor) -> Tensor:
    real, imaginary = transformed.unbind(-2)
    return torch.addcmul(real * real, imaginary, imaginary)


def frequency_shares(length: int, like: Tensor) -> Tensor:
    """2/n for a frequency that also stands for its mirror image, and 1/n for 0 and the Nyquist frequency."""
    frequencies = torch.arange(length // 2 + 1, device=like.device)
    return (1 + (2 * frequencies % length != 0).to(like.dtype)) / length


def dft_matrix(size: int, length: int, like: Tensor) -> Tensor:
    if is_tracing(like):
        return _build_dft_matrix(size, length, like.dtype, like.device)
    return _cached_dft_matrix(size, length, like.dtype, like.device)


def _build_dft_matrix(size: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    turns = torch.arange(size, device=device)[:, None] * torch.arange(length // 2 + 1, device=device) % length
    angles = turns.to(dtype) * (2 * math.pi / length)
    return torch.cat((angles.cos(), -angles.sin()), dim=1)


@lru_cache(maxsize=32)
def _cached_dft_matrix(size: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or a matrix first needed for inference could never be trained through
        return _build_dft_matrix(size, length, dtype, device)


def _frequency_pairs(length: int, order: int) -> tuple[list[int], list[int], list[int]]:
    """Frequencies f and f + order, and how many equal terms they stand for: the mirrored pair gives the same term."""
    mirrors = [(-f - order) % length for f in range(length)]
    kept = [f for f in range(length) if f <= mirrors[f]]
    return kept, [(f + order) % length for f in kept], [1 if f == mirrors[f] else 2 for f in kept]


def _products(transformed: Tensor, length: int, order: int) -> list[Tensor]:
    """The real and imaginary parts of X_f · conj(X_{f + order}), from the half spectrum of X."""
    real, imaginary = transformed.unbind(-2)
    mirrored = slice(1, (length + 1) // 2)
    real = torch.cat((real, real[..., mirrored].flip(-1)), -1)
    imaginary = torch.cat((imaginary, -imaginary[..., mirrored].flip(-1)), -1)
    low, high, _ = _frequency_pairs(length, order)
    a, b, c, d = real[..., low], imaginary[..., low], real[..., high], imaginary[..., high]
    return [a * c + b * d, b * c - a * d]


def width_multiple(like: Tensor) -> int:
    """Returns the number that a width must be a multiple of for the device's fused attention."""
    return 1 if like.is_cpu else 8


def join_features(parts: Sequence[Tensor], first: Tensor | None, dtype: torch.dtype, multiple: int) -> Tensor:
    """Joins `first`, if any, and the parts, and pads them with zeros to a multiple of `multiple`."""
    if first is not None:
        parts = [first.expand(*parts[0].shape[:-1], -1), *parts]
    padding = -sum(part.shape[-1] for part in parts) % multiple
    last = F.pad(parts[-1], (0, padding)) if padding else parts[-1]
    return torch.cat([part.to(dtype) for part in (*parts[:-1], last)], dim=-1)
