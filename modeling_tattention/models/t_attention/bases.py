"""The basis functions φ_0 … φ_{n-1} of function projection.

A basis yields its terms one at a time, so that the caller sums them without holding a [..., n] tensor. Each stands
beside its textbook form, which gives one term by its index. Every term is bounded, whatever the input.
"""

import math
from collections.abc import Callable, Iterator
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
    terms: Callable[[Tensor, BasisSettings], Iterator[Tensor]]
    reference: Callable[[Tensor, int, BasisSettings], Tensor]


def polynomial(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
    """u, u², u³ … of u = z / (1 + |z|), which lies in (-1, 1) and so keeps any degree finite."""
    squashed = power = z / (1 + z.abs())
    yield power
    for _ in range(1, settings.size):
        power = power * squashed
        yield power


def polynomial_reference(z: Tensor, k: int, settings: BasisSettings) -> Tensor:
    return torch.nn.functional.softsign(z) ** (k + 1)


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


def fourier_reference(z: Tensor, k: int, settings: BasisSettings) -> Tensor:
    angle = (k // 2 + 1) * z
    return angle.cos() if k % 2 else angle.sin()


def _bell(t: Tensor) -> Tensor:
    """exp(-t²/2). The floor keeps far tails clear of subnormal numbers, which are many times slower on a CPU."""
    return torch.exp((-0.5 * t * t).clamp(min=-40.0))


def gaussian(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
    """Bells of variance σ², one σ apart and centred on μ."""
    standardised = (z - settings.gaussian_mean) * settings.gaussian_variance**-0.5
    for k in range(settings.size):
        yield _bell(standardised - (k - (settings.size - 1) / 2))


def gaussian_reference(z: Tensor, k: int, settings: BasisSettings) -> Tensor:
    centre = settings.gaussian_mean + (k - (settings.size - 1) / 2) * math.sqrt(settings.gaussian_variance)
    return torch.exp(-((z - centre) ** 2) / (2 * settings.gaussian_variance))


def _dyadic_cell(k: int) -> tuple[float, float]:
    """Centre and half-width of cell k: the whole span, then its halves, then its quarters …"""
    cells = 1 << ((k + 1).bit_length() - 1)
    radius = SPAN / cells
    return (2 * (k + 1 - cells) + 1) * radius - SPAN, radius


def _wavelet(mother: Callable[[Tensor], Tensor], reference: Callable[[Tensor], Tensor], reach: float) -> Basis:
    """Copies of a mother wavelet, with its interval [-reach, reach] laid on each dyadic cell."""

    def terms(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
        for k in range(settings.size):
            centre, radius = _dyadic_cell(k)
            yield mother((z - centre) * (reach / radius))

    def reference_term(z: Tensor, k: int, settings: BasisSettings) -> Tensor:
        level = math.floor(math.log2(k + 1))
        within_cell = 2**level * (z + SPAN) / (2 * SPAN) - (k + 1 - 2**level)
        return reference(reach * (2 * within_cell - 1))

    return Basis(terms, reference_term)


def haar(t: Tensor) -> Tensor:
    step = t.detach().floor()  # -1 on the left half, 0 on the right
    return (step == -1).to(t.dtype) - (step == 0).to(t.dtype)


def haar_reference(t: Tensor) -> Tensor:
    return ((t >= -1) & (t < 0)).to(t.dtype) - ((t >= 0) & (t < 1)).to(t.dtype)


def mexican_hat(t: Tensor) -> Tensor:
    t = t.clamp(-9.0, 9.0)  # beyond this the wavelet is below 1e-15
    return (1 - t * t) * _bell(t)


def mexican_hat_reference(t: Tensor) -> Tensor:
    return (1 - t**2) * torch.exp(-(t**2) / 2)


def morlet(t: Tensor) -> Tensor:
    return torch.cos(MORLET_FREQUENCY * t) * _bell(t)


def morlet_reference(t: Tensor) -> Tensor:
    return torch.cos(MORLET_FREQUENCY * t) * torch.exp(-(t**2) / 2)


def _spline(bump: Callable[[Tensor], Tensor], reference: Callable[[Tensor], Tensor]) -> Basis:
    """A bump on each of n evenly spaced knots inside the span; it takes the distance to its knot, in knot spacings."""

    def terms(z: Tensor, settings: BasisSettings) -> Iterator[Tensor]:
        in_spacings = z * ((settings.size + 1) / (2 * SPAN))
        for k in range(settings.size):
            yield bump((in_spacings - (k - (settings.size - 1) / 2)).abs())

    def reference_term(z: Tensor, k: int, settings: BasisSettings) -> Tensor:
        spacing = 2 * SPAN / (settings.size + 1)
        return reference((z - (-SPAN + (k + 1) * spacing)).abs() / spacing)

    return Basis(terms, reference_term)


def hat(distance: Tensor) -> Tensor:
    return (1 - distance).relu()


def hat_reference(distance: Tensor) -> Tensor:
    return torch.where(distance < 1, 1 - distance, 0)


def catmull_rom(distance: Tensor) -> Tensor:
    """The interpolating cubic: 1 on its own knot and 0 on every other."""
    near, far = (1 - distance).relu(), (2 - distance).relu()
    return 0.5 * far * far * (far - 1) + near * near * (1 - 2 * near)


def catmull_rom_reference(d: Tensor) -> Tensor:
    outer = torch.where(d < 2, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2, 0)
    return torch.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, outer)


def cubic_b(distance: Tensor) -> Tensor:
    near, far = (1 - distance).relu(), (2 - distance).relu()
    return (far * far * far - 4 * near * near * near) * (1 / 6)


def cubic_b_reference(d: Tensor) -> Tensor:
    return torch.where(d < 1, 2 / 3 - d**2 + d**3 / 2, torch.where(d < 2, (2 - d) ** 3 / 6, 0))


BASES: dict[str, Basis] = {
    "polynomial": Basis(polynomial, polynomial_reference),
    "fourier": Basis(fourier, fourier_reference),
    "gaussian": Basis(gaussian, gaussian_reference),
    "haar": _wavelet(haar, haar_reference, reach=1.0),
    "mexican_hat": _wavelet(mexican_hat, mexican_hat_reference, reach=3.0),
    "morlet": _wavelet(morlet, morlet_reference, reach=3.0),
    "linear_spline": _spline(hat, hat_reference),
    "cubic_spline": _spline(catmull_rom, catmull_rom_reference),
    "b_spline": _spline(cubic_b, cubic_b_reference),
}
