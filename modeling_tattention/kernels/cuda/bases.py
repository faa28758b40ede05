"""The built-in bases with their slopes. Where only the term is used, the compiler drops the slope."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling_tattention.models.t_attention.bases import MORLET_FREQUENCY, SHAPED, BasisSettings

NAMES = "polynomial", "fourier", *SHAPED  # a kernel is told its basis by the place here
POLYNOMIAL, FOURIER = tl.constexpr(0), tl.constexpr(1)
GAUSSIAN, HAAR, MEXICAN_HAT, MORLET, LINEAR_SPLINE, CUBIC_SPLINE = (
    tl.constexpr(NAMES.index(name))
    for name in ("gaussian", "haar", "mexican_hat", "morlet", "linear_spline", "cubic_spline")
)
FREQUENCY = tl.constexpr(MORLET_FREQUENCY)
BELL_REACH = tl.constexpr(9.0)  # beyond this a bell is below 1e-17


@cache  # a captured CUDA graph may point at any of them
def cells_of(basis: BasisSettings, device: torch.device) -> Tensor | None:
    """Returns [size, 2], the centre and the scale of each copy of a shape, or None for another kind of basis."""
    if basis.name not in SHAPED:
        return None
    return torch.tensor(
        [SHAPED[basis.name][1](k, basis) for k in range(basis.size)], dtype=torch.float32, device=device
    )


@triton.jit
def begin(z, BASIS: tl.constexpr):
    """Returns the four numbers that `step` starts from. The first two stay, and the others change with each term."""
    if BASIS == POLYNOMIAL:  # u = z · shrink, du/dz = shrink², and the last power
        shrink = 1 / (1 + tl.abs(z))
        a, b, c, d = z * shrink, shrink * shrink, tl.full(z.shape, 1.0, tl.float32), z
    elif BASIS == FOURIER:  # the first harmonic, and the current one
        a, b = tl.sin(z), tl.cos(z)
        c, d = a, b
    else:
        a, b, c, d = z, z, z, z
    return a, b, c, d


@triton.jit
def step(a, b, c, d, cells, K: tl.constexpr, BASIS: tl.constexpr):
    """Returns φ_K(z), its slope, and the next c and d."""
    if BASIS == POLYNOMIAL:
        term, slope = c * a, c * b * (K + 1)
        c = term
    elif BASIS == FOURIER:
        if K % 2 == 0:
            term, slope = c, d * (K // 2 + 1)
        else:
            term, slope = d, -c * (K // 2 + 1)
            c, d = c * b + d * a, d * b - c * a
    else:
        scale = tl.load(cells + 2 * K + 1)
        term, slope = _shape((a - tl.load(cells + 2 * K)) * scale, BASIS)
        slope *= scale
    return term, slope, c, d


@triton.jit
def _shape(t, BASIS: tl.constexpr):
    if BASIS == HAAR:
        term = tl.where((t >= -1) & (t < 0), 1.0, 0.0) - tl.where((t >= 0) & (t < 1), 1.0, 0.0)
        slope = tl.zeros(t.shape, tl.float32)
    elif BASIS == GAUSSIAN or (BASIS == MEXICAN_HAT or BASIS == MORLET):  # noqa: SIM109  (Triton has no `in`)
        t = tl.minimum(tl.maximum(t, -BELL_REACH), BELL_REACH)
        bell = tl.exp(-0.5 * t * t)
        if BASIS == GAUSSIAN:
            term, slope = bell, -t * bell
        elif BASIS == MEXICAN_HAT:
            term, slope = (1 - t * t) * bell, t * (t * t - 3) * bell
        else:
            sin, cos = tl.sin(t * FREQUENCY), tl.cos(t * FREQUENCY)
            term, slope = cos * bell, -(sin * FREQUENCY + t * cos) * bell
    else:  # how far t is within one and within two knots of its own, and the slope of both
        near, far = tl.maximum(1 - tl.abs(t), 0.0), tl.maximum(2 - tl.abs(t), 0.0)
        inwards = tl.where(t < 0, 1.0, 0.0) - tl.where(t > 0, 1.0, 0.0)
        if BASIS == LINEAR_SPLINE:
            term, slope = near, tl.where(near > 0, inwards, 0.0)
        elif BASIS == CUBIC_SPLINE:
            term = 0.5 * far * far * (far - 1) + near * near * (1 - 2 * near)
            slope = (far * (1.5 * far - 1) + near * (2 - 6 * near)) * inwards
        else:
            term = (far * far * far - 4 * near * near * near) * (1 / 6)
            slope = (0.5 * far * far - 2 * near * near) * inwards
    return term, slope
