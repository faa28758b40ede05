"""The basis functions φ_0 … φ_{n-1} of function projection, besides the default, which mixers/t_attention.py has.

A basis yields its terms one at a time, so that the caller sums them without holding a [..., n] tensor. Every term is
bounded, whatever the input.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

# Wavelets and splines cover [-SPAN, SPAN], where nearly all of a normalised hidden state lies.
SPAN = 3.0
MORLET_FREQUENCY = 5.0


class BasisSettings(NamedTuple):
    name: str
    size: int
    gaussian_mean: float = 0.0
    gaussian_variance: float = 1.0


class Basis(NamedTuple):
    """A family of functions. `terms(z, settings)` yields `settings.size` bounded, element-wise functions of z."""

    terms: Callable[[Tensor, BasisSettings], Iterator[Tensor]]


def fourier(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
    """sin z, cos z, sin 2z, cos 2z …; higher harmonics come from the angle sum, at two products each."""
    sin, cos = z.sin(), z.cos()
    terms = [sin, cos]
    for k in range(settings.size):
        if k >= 2:
            # Chebyshev's recurrence, started from sin 0 = 0 and cos 0 = 1.
            before_last = terms[k - 4] if k >= 4 else k % 2
            terms.append(2 * cos * terms[k - 2] - before_last)
        yield terms[k]


def bell(t: Tensor) -> Tensor:
    """exp(-t²/2). The floor keeps far tails clear of subnormal numbers, which are many times slower on a CPU."""
    return torch.exp((-0.5 * t * t).clamp(min=-40.0))


def haar(t: Tensor) -> Tensor:
    step = t.detach().floor()  # -1 on the left half, 0 on the right
    return (step == -1).to(t.dtype) - (step == 0).to(t.dtype)


def mexican_hat(t: Tensor) -> Tensor:
    t = t.clamp(-9.0, 9.0)  # beyond this the wavelet is below 1e-15
    return (1 - t * t) * bell(t)


def morlet(t: Tensor) -> Tensor:
    return torch.cos(MORLET_FREQUENCY * t) * bell(t)


def hat(t: Tensor) -> Tensor:
    return (1 - t.abs()).relu()


def catmull_rom(t: Tensor) -> Tensor:
    """The interpolating cubic: 1 on its own knot and 0 on every other."""
    near, far = hat(t), (2 - t.abs()).relu()
    return 0.5 * far * far * (far - 1) + near * near * (1 - 2 * near)


def cubic_b(t: Tensor) -> Tensor:
    near, far = hat(t), (2 - t.abs()).relu()
    return (far * far * far - 4 * near * near * near) * (1 / 6)


def _around_mean(k: int, settings: BasisSettings) -> tuple[float, float]:
    """One σ apart, and centred on μ."""
    deviation = settings.gaussian_variance**0.5
    return settings.gaussian_mean + (k - (settings.size - 1) / 2) * deviation, 1 / deviation


def _dyadic(reach: float, k: int, settings: BasisSettings) -> tuple[float, float]:
    """A wavelet's interval [-reach, reach] laid on the whole span, then on its halves, then on its quarters …"""
    cells = 1 << ((k + 1).bit_length() - 1)
    radius = SPAN / cells
    return (2 * (k + 1 - cells) + 1) * radius - SPAN, reach / radius


def _knots(k: int, settings: BasisSettings) -> tuple[float, float]:
    """Evenly spaced inside the span, with the spacing as the unit."""
    spacing = 2 * SPAN / (settings.size + 1)
    return (k + 1) * spacing - SPAN, 1 / spacing


# Bases of copies of one shape: φ_k(z) = shape((z − centre_k) · scale_k). The second function gives both numbers.
SHAPED: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[int, BasisSettings], tuple[float, float]]]] = {
    "gaussian": (bell, _around_mean),
    "haar": (haar, partial(_dyadic, 1.0)),
    "mexican_hat": (mexican_hat, partial(_dyadic, 3.0)),
    "morlet": (morlet, partial(_dyadic, 3.0)),
    "linear_spline": (hat, _knots),
    "cubic_spline": (catmull_rom, _knots),
    "b_spline": (cubic_b, _knots),
}


def _copies(name: str, z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
    shape, cell = SHAPED[name]
    for k in range(settings.size):
        centre, scale = cell(k, settings)
        yield shape((z - centre) * scale)


OTHER_BASES = {"fourier": Basis(fourier)} | {name: Basis(partial(_copies, name)) for name in SHAPED}
