"""Elementary functions of lanes, to float32's precision. Each passes NaN on."""

import math

import numpy as np

from modeling_tattention.kernels.lanes import Lanes, if_less, nearest, power_of_two
from modeling_tattention.kernels.launch import part

LEAST_EXPONENT = -60.0  # below it, products would soon be subnormal numbers, which are many times slower


def _split(constant: float) -> tuple[float, float, float]:
    """Terms that sum to `constant`. The first two are short, so that their multiples are exact."""
    high = round(constant * 256) / 256
    middle = float(np.float16((constant - high) * 1024)) / 1024
    return high, middle, constant - high - middle


LN2, PI = _split(math.log(2)), _split(math.pi)


@part
def at_least(x: Lanes, low: float) -> Lanes:
    return if_less(x, low, low, x)


@part
def clamped(x: Lanes, limit: float) -> Lanes:
    return if_less(limit, x, limit, if_less(x, -limit, -limit, x))


@part
def decay(x: Lanes) -> Lanes:
    """exp(x) for x ≤ 0, and exactly 0 below `LEAST_EXPONENT`."""
    n = nearest(x * (1 / math.log(2)))
    r = x - n * LN2[0] - n * (LN2[1] + LN2[2])
    s = r * r  # the terms in pairs, which do not wait for each other
    series = (1 + r) + s * (1 / 2 + r * (1 / 6)) + s * s * (1 / 24 + r * (1 / 120) + s * (1 / 720 + r * (1 / 5040)))
    return if_less(x, LEAST_EXPONENT, 0, series * power_of_two(n))


@part
def sin_and_cos(x: Lanes) -> tuple[Lanes, Lanes]:
    n = nearest(x * (1 / math.pi))
    r = clamped(x - n * PI[0] - n * PI[1] - n * PI[2], 1.6)  # bounded even where float32 has lost the phase
    sign, s = 1 - 2 * abs(n - 2 * nearest(n * 0.5)), r * r
    sin = r + r * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 + s * (-1 / 39916800)))))
    cos = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600))))))
    return sign * sin, sign * cos
