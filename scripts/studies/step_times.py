"""The time of a training step for several configs.

A machine's speed can change twofold between one run and the next, so runs that were timed apart cannot be compared.
Here the models take turns in one process.
"""

import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from language import Budget
from runs import Result

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from measure import interleaved_times
from model_vs_llama import training_step

ROUNDS = 15


class Timing(NamedTuple):
    timed: str  # the contenders; with others, all are timed anew


def timing_of(fields: dict[str, dict[str, Any]]) -> Timing:
    return Timing("; ".join(sorted(fields)))


def step_seconds(fields: dict[str, dict[str, Any]], budget: Budget, _: Timing) -> Result:
    """The median seconds of a step, eager and with the optimizer, for each `TAttentionConfig(**fields[name])`."""
    device, calls = torch.device("cuda" if torch.cuda.is_available() else "cpu"), {}
    for name, own in fields.items():
        with device:
            model = TAttentionForCausalLM(TAttentionConfig(**own, vocab_size=budget.vocab_size))
        calls[name] = training_step(model, budget.batch, budget.length)
    times = interleaved_times(calls, device, ROUNDS)
    return {"step_seconds": {name: statistics.median(own) for name, own in times.items()}}
