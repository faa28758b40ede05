"""Closed curves as Fourier series, f(t) = a_0 + Σ_k a_k cos kt + b_k sin kt.

Coefficients come in the order a_0, a_1, b_1, a_2, b_2, … On n evenly spaced phases, the first n of these functions are
orthogonal. So they pass through any n points, and fewer of them give the least-squares fit.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def harmonics(phases: Tensor, count: int) -> Tensor:
    """1, cos t, sin t, cos 2t, …: [...] → [..., count]."""
    index = torch.arange(count, device=phases.device)
    angles = phases[..., None] * ((index + 1) // 2)
    return torch.where((index % 2 == 0) & (index > 0), angles.sin(), angles.cos())


def even_phases(positions: Tensor, sizes: Tensor | int, dtype: torch.dtype) -> Tensor:
    return positions.to(dtype) * (2 * math.pi) / sizes


def fitting_matrix(sizes: Tensor, width: int, count: int, dtype: torch.dtype) -> Tensor:
    """[..., count, width], which turns a curve's evenly spaced points into its first `count` coefficients.

    A curve has `sizes` [...] points; the columns for the rest of `width` are zero.
    """
    sizes = sizes[..., None, None]
    point, index = torch.arange(width, device=sizes.device), torch.arange(count, device=sizes.device)[:, None]
    values = harmonics(even_phases(point, sizes[..., 0], dtype), count).mT
    has_sine = 2 * ((index + 1) // 2) % sizes != 0  # the mean and the highest frequency of an even size have none
    return values * (1 + has_sine) * ((point < sizes) & (index < sizes)) / sizes


def opened(coefficients: Tensor, sizes: Tensor) -> Tensor:
    """Gives a sine to the curves through only one or two points, which would offer their words no way to move.

    It is their last coefficient, shifted by one channel. It vanishes at 0 and π, where the words stand.
    """
    if coefficients.shape[-2] == 2:
        coefficients = F.pad(coefficients, (0, 0, 0, 1))
    a_0, a_1, b_1 = coefficients[..., :3, :].unbind(-2)
    sine = (a_0 * (sizes == 1)[..., None] + a_1 * (sizes == 2)[..., None]).roll(1, -1)
    return coefficients.select_scatter(b_1 + sine, -2, 2)


def curve_points(coefficients: Tensor, phases: Tensor) -> Tensor:
    """f(t) for coefficients [..., count, channels] and phases [..., P]; each phase serves channels / P neighbours."""
    a_0, *rest = coefficients.unflatten(-1, (phases.shape[-1], -1)).unbind(-3)
    cos_1, sin_1 = phases[..., None].cos(), phases[..., None].sin()
    cos, sin, points = cos_1, sin_1, a_0.expand(torch.broadcast_shapes(a_0.shape, cos_1.shape))
    for index, coefficient in enumerate(rest):
        if index and index % 2 == 0:  # the next harmonic by one more turn, which is cheaper than its own cos and sin
            cos, sin = torch.addcmul(cos * cos_1, sin, sin_1, value=-1), torch.addcmul(sin * cos_1, cos, sin_1)
        points = torch.addcmul(points, coefficient, sin if index % 2 else cos)
    return points.flatten(-2)


def phase_steps(mixed: Tensor, num_phases: int) -> Tensor:
    """[..., channels] → [..., num_phases]: each group's sum over the root of its size, which keeps the variance."""
    if num_phases == mixed.shape[-1]:
        return mixed
    groups = mixed.unflatten(-1, (num_phases, -1))
    return groups.sum(-1) * groups.shape[-1] ** -0.5
