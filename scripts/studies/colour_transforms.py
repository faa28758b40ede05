"""The global colour transforms of the T-Attention paper's Tables 1 and 2, on colours [..., 3] in [0, 1].

The paper names its filters and systems without giving them, so these are the textbook ones. An oscillator starts at
rest at the pixel's colour, and its position after a time t is the new colour.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

STEP = 0.0125  # of the integrator, in the systems' time
PIXELS_AT_ONCE = 1 << 15  # stays in a CPU's cache

FILTERS: dict[str, tuple[list[list[int]], int]] = {  # entries, and their divisor
    "Sobel-X": ([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], 1),
    "Sobel-Y": ([[-1, -2, -1], [0, 0, 0], [1, 2, 1]], 1),
    "Laplacian": ([[0, 1, 0], [1, -4, 1], [0, 1, 0]], 1),
    "sharpening": ([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], 1),
    "blur": ([[1, 1, 1], [1, 1, 1], [1, 1, 1]], 9),
    "Gaussian blur": ([[1, 2, 1], [2, 4, 2], [1, 2, 1]], 16),
    "high-pass": ([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]], 1),
    "low-pass": ([[1, 1, 1], [1, 2, 1], [1, 1, 1]], 10),
    "motion blur": ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], 3),
    "edge enhance": ([[-1, -1, -1], [-1, 10, -1], [-1, -1, -1]], 2),
}
RANGES = ((0, 1), (0, 2), (1, 2), (-1, 1), (-2, 2), (-1, 0), (-2, 0), (0, 5), (0, 10), (-10, 10), (0, 0.01))
# Brightness, red against green and yellow against blue: nearly uncorrelated in photographs, where R, G and B are not.
OPPONENT: list[list[float]] = [[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]]


def mixed(colours: Tensor, matrix: Tensor) -> Tensor:
    """Equation 2: M · RGB."""
    return colours @ matrix.to(colours).T


def random_matrix(low: float, high: float, seed: int) -> Tensor:
    """Every range stretches the same draw, so that two which differ by a factor differ in nothing else."""
    return low + (high - low) * torch.rand(3, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def random_mix(colours: Tensor, seed: int, low: float, high: float) -> Tensor:
    return mixed(colours, random_matrix(low, high, seed))


def flow(colours: Tensor, seed: int, time: float) -> Tensor:
    """Equation 3: d(RGB)/dt = M · RGB, for a random M from [-1, 1]."""
    return mixed(colours, torch.linalg.matrix_exp(time * random_matrix(-1, 1, seed)))


def _oscillated(
    colours: Tensor, stiffness: Tensor, damping: float, amplitude: float, frequency: float, time: float
) -> Tensor:
    """Solves x″ + c x′ + K x = A cos Ωt exactly, as a linear system in (x, x′, cos Ωt, sin Ωt)."""
    system, identity = torch.zeros(8, 8, dtype=torch.float64), torch.eye(3, dtype=torch.float64)
    system[:3, 3:6] = identity
    system[3:6, :3], system[3:6, 3:6], system[3:6, 6] = -stiffness, -damping * identity, amplitude
    system[6, 7], system[7, 6] = -frequency, frequency
    solution = torch.linalg.matrix_exp(time * system)
    return mixed(colours, solution[:3, :3]) + solution[:3, 6].to(colours)


def damped(colours: Tensor, stiffness: float, damping: float, time: float) -> Tensor:
    """x″ + c x′ + K x = 0 in each channel, which multiplies the colour by a number."""
    return forced(colours, stiffness, damping, 0, 0, time)


def forced(
    colours: Tensor, stiffness: float, damping: float, amplitude: float, frequency: float, time: float
) -> Tensor:
    """x″ + c x′ + K x = A cos Ωt in each channel, which also adds a number."""
    return _oscillated(colours, stiffness * torch.eye(3, dtype=torch.float64), damping, amplitude, frequency, time)


def coupled(colours: Tensor, coupling: float, damping: float, time: float) -> Tensor:
    """x_i″ + c x_i′ + x_i + K Σ_j (x_i − x_j) = 0."""
    stiffness = (1 + 3 * coupling) * torch.eye(3, dtype=torch.float64) - coupling
    return _oscillated(colours, stiffness, damping, 0, 0, time)


def _integrated(slope: Callable[[Tensor], Tensor], state: Tensor, time: float, step: float) -> Tensor:
    """Classic Runge-Kutta on `state` [variables, pixels]. SciPy's would hold every pixel's seven stages in float64."""
    steps = max(1, math.ceil(time / step))
    step, results = time / steps, []
    for part in state.split(PIXELS_AT_ONCE, dim=1):
        part = part.contiguous()
        for _ in range(steps):
            first = slope(part)
            second = slope(part.add(first, alpha=step / 2))
            third = slope(part.add(second, alpha=step / 2))
            fourth = slope(part.add(third, alpha=step))
            part = part.add((first + fourth).add_(second + third, alpha=2), alpha=step / 6)
        results.append(part)
    return torch.cat(results, dim=1)


def lorenz(colours: Tensor, time: float) -> Tensor:
    """(R, G, B) as the state of Lorenz's system, with σ = 10, ρ = 28 and β = 8/3."""

    def slope(state: Tensor) -> Tensor:
        x, y, z = state
        return torch.stack((10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z))

    return _integrated(slope, colours.reshape(-1, 3).T, time, STEP).T.reshape(colours.shape)


def van_der_pol(colours: Tensor, mu: float, time: float) -> Tensor:
    """x″ − μ (1 − x²) x′ + x = 0 in each channel."""

    def slope(state: Tensor) -> Tensor:
        position, speed = state
        return torch.stack((speed, mu * (1 - position * position) * speed - position))

    levels, where = colours.unique(return_inverse=True)  # few, in 8-bit images
    return _integrated(slope, torch.stack((levels, torch.zeros_like(levels))), time, STEP)[0][where]


class Transform(NamedTuple):
    apply: Callable[..., Tensor]  # of the colours and, if it is random, a seed
    is_random: bool = False


def _fixed(matrix: list[list[int]] | list[list[float]], divisor: float = 1) -> Transform:
    return Transform(partial(mixed, matrix=torch.tensor(matrix, dtype=torch.float64) / divisor))


def _system(solve: Callable[..., Tensor], *parameters: float) -> Transform:
    return Transform(lambda colours: solve(colours, *parameters))


UNCHANGED = "no change"
TIMES = (0.1, 1)  # the paper's, when little has moved, and a later one
TRANSFORMS = {
    UNCHANGED: Transform(torch.clone),
    "control: × 0.01": Transform(lambda colours: 0.01 * colours),
    "control: × 10": Transform(lambda colours: 10 * colours),
    "control: opponent colours": _fixed(OPPONENT),
    **{f"random [{low}, {high}]": Transform(partial(random_mix, low=low, high=high), True) for low, high in RANGES},
    **{name: _fixed(*entries) for name, entries in FILTERS.items()},
    "flow, t = 1": Transform(partial(flow, time=1), True),
    **{f"damped (1, 0.5, {time})": _system(damped, 1, 0.5, time) for time in TIMES},
    **{f"forced (1, 0.2, 0.2, 2, {time})": _system(forced, 1, 0.2, 0.2, 2, time) for time in TIMES},
    **{f"coupled (1, 0.5, {time})": _system(coupled, 1, 0.5, time) for time in TIMES},
    **{f"Lorenz, t = {time}": _system(lorenz, time) for time in TIMES},
    **{f"Van der Pol, t = {time}": _system(van_der_pol, 1, time) for time in TIMES},
}
