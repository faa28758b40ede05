"""How short a run can be and still end at a control's final loss.

Half of a run's gain comes while its rate decays, so a point on a long run's curve would understate a short one. Each
length is a run of its own, with the whole schedule.
"""

import math
import statistics
from collections.abc import Callable
from functools import cache, partial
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

    @cache
    def excess(tenths: int) -> float:
        trials = [ShorterTrial(own["contender"], own["rate"], own["seed"], steps * tenths // 10) for own in ours]
        results = ours if tenths == 10 else runs.complete(partial(_run_shorter, run), trials)
        return statistics.mean(result["loss"] for result in results) - goal

    if not excess(10) <= 0:
        return math.inf
    enough = next(tenths for tenths in range(5, 11) if excess(tenths) <= 0)
    while enough > 1 and excess(enough - 1) <= 0:
        enough -= 1
    return (enough - (0 if enough == 1 else excess(enough) / (excess(enough) - excess(enough - 1)))) / 10


def time_to_loss(share: float, timing: Result) -> str:
    """`timing` is from `time_steps`."""
    step = timing["over_control"]["t_attention"][1]
    return (
        f"`t_attention` reaches the final loss of `{timing['control']}` in {share:.2f} of the steps. "
        f"A step takes {step:.2f} of the time, so the run takes **{share * step:.2f}**."
    )
