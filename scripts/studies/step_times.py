"""The time of a training step for several configs.

A machine's speed can change twofold between one run and the next, so runs that were timed apart cannot be compared.
Here the models take turns in one process.
"""

import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from language import Budget
from runs import Result

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from measure import interleaved_times
from model_vs_llama import training_step


class Timing(NamedTuple):
    timed: str  # the contenders; with others, all are timed anew
    control: str
    rounds: int


def timing_of(contenders: Iterable[str], control: str, rounds: int = 21) -> Timing:
    return Timing("; ".join(sorted({*contenders, control})), control, rounds)


def time_steps(fields: dict[str, dict[str, Any]], budget: Budget, timing: Timing) -> Result:
    """An eager step with the optimizer, for each `TAttentionConfig(**fields[name])`.

    Gives its median seconds, and the quartiles of its ratio to the control's within a round.
    """
    device, calls = torch.device("cuda" if torch.cuda.is_available() else "cpu"), {}
    for name in timing.timed.split("; "):
        with device:
            model = TAttentionForCausalLM(TAttentionConfig(**fields[name], vocab_size=budget.vocab_size))
        calls[name] = training_step(model, budget.batch, budget.length)
    times = interleaved_times(calls, device, timing.rounds)
    ratios = {name: [a / b for a, b in zip(own, times[timing.control], strict=True)] for name, own in times.items()}
    return {
        "step_seconds": {name: statistics.median(own) for name, own in times.items()},
        "over_control": {name: statistics.quantiles(own, n=4) for name, own in ratios.items()},
    }
