"""The built-in bases, on lanes and with their slopes.

Each is a pair: `begin(z)` gives a state, and `step(state, z, k, cells)` gives the next state, φ_k(z) and φ_k'(z). Where
only the term is used, the compiler drops the slope.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.functions import at_least, clamped, decay, sin_and_cos
from modeling_tattention.kernels.lanes import Lanes, full, if_less
from modeling_tattention.kernels.launch import part
from modeling_tattention.models.t_attention.bases import MORLET_FREQUENCY, SHAPED, BasisSettings

Step = tuple[Any, Any, Any]  # the next state, the term and its slope
BELL_REACH = 9.0  # beyond this a bell is below 1e-17


@lru_cache(maxsize=32)
def cells_of(basis: BasisSettings) -> Tensor:
    """[size, 2]: the centre and the scale of each copy of a shape."""
    cells = [SHAPED[basis.name][1](k, basis) if basis.name in SHAPED else (0, 1) for k in range(basis.size)]
    return torch.tensor(cells, dtype=torch.float32, device="cpu").reshape(basis.size, 2)


@part
def _begin_powers(z: Lanes) -> tuple[Lanes, Lanes]:
    return 1 / (1 + abs(z)), full(1)


@part
def _next_power(state: tuple[Lanes, Lanes], z: Lanes, k: int, cells: Any) -> Step:
    shrink, before = state  # u = z · shrink, and du/dz = shrink²
    power = before * (z * shrink)
    return (shrink, power), power, (k + 1) * before * shrink * shrink


@part
def _begin_waves(z: Lanes) -> tuple[Lanes, ...]:
    sin, cos = sin_and_cos(z)
    return sin, cos, sin, cos


@part
def _next_wave(state: tuple[Lanes, ...], z: Lanes, k: int, cells: Any) -> Step:
    first_sin, first_cos, sin, cos = state
    harmonic = k // 2 + 1
    if k % 2 == 0:
        return state, sin, harmonic * cos
    turned = first_sin, first_cos, sin * first_cos + cos * first_sin, cos * first_cos - sin * first_sin
    return turned, cos, -harmonic * sin


@part
def _stateless(z: Lanes) -> int:
    return 0


def _copies_of(shape: Any) -> tuple[Any, Any]:
    @part
    def step(state: int, z: Lanes, k: int, cells: Any) -> Step:
        term, slope = shape((z - cells[k, 0]) * cells[k, 1])
        return state, term, slope * cells[k, 1]

    return _stateless, step


@part
def _bell(t: Lanes) -> tuple[Lanes, Lanes]:
    t = clamped(t, BELL_REACH)
    bell = decay(-0.5 * t * t)
    return bell, -t * bell


@part
def _haar(t: Lanes) -> tuple[Lanes, Lanes]:
    return if_less(t, 0, if_less(t, -1, 0, 1), if_less(t, 1, -1, 0)), full(0)


@part
def _mexican_hat(t: Lanes) -> tuple[Lanes, Lanes]:
    t = clamped(t, BELL_REACH)
    bell = decay(-0.5 * t * t)
    return (1 - t * t) * bell, t * (t * t - 3) * bell


@part
def _morlet(t: Lanes) -> tuple[Lanes, Lanes]:
    t = clamped(t, BELL_REACH)
    bell, (sin, cos) = decay(-0.5 * t * t), sin_and_cos(MORLET_FREQUENCY * t)
    return cos * bell, -(MORLET_FREQUENCY * sin + t * cos) * bell


@part
def _ramps(t: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """How far t is within one and within two knots of its own, and the slope of both."""
    return at_least(1 - abs(t), 0), at_least(2 - abs(t), 0), if_less(t, 0, 1, if_less(0, t, -1, 0))


@part
def _hat(t: Lanes) -> tuple[Lanes, Lanes]:
    near, _, inwards = _ramps(t)
    return near, if_less(0, near, inwards, 0)


@part
def _catmull_rom(t: Lanes) -> tuple[Lanes, Lanes]:
    near, far, inwards = _ramps(t)
    term = 0.5 * far * far * (far - 1) + near * near * (1 - 2 * near)
    return term, (far * (1.5 * far - 1) + near * (2 - 6 * near)) * inwards


@part
def _cubic_b(t: Lanes) -> tuple[Lanes, Lanes]:
    near, far, inwards = _ramps(t)
    return (far * far * far - 4 * near * near * near) * (1 / 6), (0.5 * far * far - 2 * near * near) * inwards


SERIES = {
    "polynomial": (_begin_powers, _next_power),
    "fourier": (_begin_waves, _next_wave),
    "gaussian": _copies_of(_bell),
    "haar": _copies_of(_haar),
    "mexican_hat": _copies_of(_mexican_hat),
    "morlet": _copies_of(_morlet),
    "linear_spline": _copies_of(_hat),
    "cubic_spline": _copies_of(_catmull_rom),
    "b_spline": _copies_of(_cubic_b),
}
