"""The Wiener metric between two signals: how far the filter that turns one into the other is from an impulse δ.

    Q, K = FFT_n(q), FFT_n(k)        v = IFFT_n[(K·conj(Q) + eps) / (|K|² + eps)]        WSM = ½ ‖W ⊙ (v − δ)‖

The definition is that of Cruz et al., "Convolve and Conquer" (2023). Filters and penalties W are indexed in the FFT's
order here: lag 0 first, and the negative lags last.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def filter_length(size: int, filter_scale: float) -> int:
    """`size` for scale 1, the circular form; otherwise about scale · size, and odd, so that the lags are symmetric."""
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
