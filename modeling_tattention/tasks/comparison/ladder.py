"""The time to a loss, from whole runs of different lengths.

Much of a run's gain comes while its rate decays, so a point on a long run's curve would understate a short run.
"""

import math
from typing import NamedTuple

RUNGS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1.0)  # as shares of the reference's steps
FIRST_RUNG = 0.3


class Point(NamedTuple):
    steps: int
    seconds: float
    loss: float


class Arrival(NamedTuple):
    seconds: float
    is_bound: bool  # the shortest run was already there, so it may take less


def next_length(points: list[Point], goal: float, reference_steps: int) -> int | None:
    """Returns the steps of the next run, or None once two neighbouring lengths lie on either side of `goal`."""
    lengths = sorted({steps_of(rung, reference_steps) for rung in RUNGS})
    enough = min((point.steps for point in points if point.loss <= goal), default=math.inf)
    short = max((point.steps for point in points if point.steps < enough), default=0)
    between = [steps for steps in lengths if short < steps < enough]
    return min(between, key=lambda steps: abs(steps - FIRST_RUNG * reference_steps), default=None)


def steps_of(share: float, reference_steps: int) -> int:
    return max(1, round(share * reference_steps))


def arrival(points: list[Point], goal: float) -> Arrival | None:
    """Returns the time at which the loss reaches `goal`, taking it as linear in log time between two runs."""
    ordered = sorted(points)
    for before, point in zip([None, *ordered], ordered, strict=False):
        if point.loss <= goal:
            if before is None:
                return Arrival(point.seconds, is_bound=point.loss < goal)
            share = (before.loss - goal) / (before.loss - point.loss)
            return Arrival(before.seconds ** (1 - share) * point.seconds**share, is_bound=False)
    return None
