"""How short a run can be and still end at a control's final loss.

Half of a run's gain comes while its rate decays, so a point on a long run's curve would understate a short one. Each
length is a run of its own, with the whole schedule.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from runs import Result, Runs
from sweep import Trial


class ShorterTrial(NamedTuple):
    shortened: str  # the contender
    rate: float
    seed: int
    run_steps: int


def _run_shorter(run: Callable[[int, Trial], Result], trial: ShorterTrial) -> Result:
    return {"loss": run(trial.run_steps, Trial(trial.shortened, trial.rate, trial.seed, False))["loss"]}


def share_of_steps(
    runs: Runs, run: Callable[[int, Trial], Result], steps: int, ours: list[Result], control: list[Result]
) -> float:
    """The share of `steps` at which the mean loss of `ours`, at its own rate and seeds, equals that of `control`.

    It is interpolated between two neighbouring tenths, and infinite if the whole run falls short.
    """
    goal = statistics.mean(result["loss"] for result in control)
    losses = {10: statistics.mean(result["loss"] for result in ours)}
    if not losses[10] <= goal:
        return math.inf
    short, enough = 0, 10
    while enough - short > 1:
        middle = (short + enough) // 2
        trials = [ShorterTrial(own["contender"], own["rate"], own["seed"], steps * middle // 10) for own in ours]
        losses[middle] = statistics.mean(result["loss"] for result in runs.complete(partial(_run_shorter, run), trials))
        short, enough = (short, middle) if losses[middle] <= goal else (middle, enough)
    if short == 0:
        return enough / 10
    return (short + (losses[short] - goal) / (losses[short] - losses[enough])) / 10
