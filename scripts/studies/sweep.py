"""A fair comparison: every contender gets the same search for its learning rate, and then the same seeds."""

import argparse
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from runs import Result, Runs, spread, study_parser, table

# Config fields of the default mixer and its controls.
CONTENDERS: dict[str, dict[str, Any]] = {
    "t_attention": {},
    "t_attention without attention": {"t_attention_attends": False},
    "t_attention, time update": {"update": "time"},
    "dot_product": {"mixers": "dot_product"},
    "dot_product, kernel 3": {"mixers": "dot_product", "temporal_kernel": 3},
}


class Trial(NamedTuple):
    contender: str
    rate: float
    seed: int
    searching: bool  # scored on data of its own, so that the reported data never chooses a rate


def named(contender: str) -> str:
    """For a table, with the mixer's name as code."""
    return re.sub(r"^\w+", r"`\g<0>`", contender)


def sweep_parser(description: str | None, name: str, rates: list[float], steps: int) -> argparse.ArgumentParser:
    parser = study_parser(description, name)
    parser.add_argument("--rates", type=float, nargs="+", default=rates)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=steps)
    return parser


def best_rates(
    search: Callable[[list[tuple[str, float]]], list[Result]],
    loss: Callable[[Result], float],
    contenders: Iterable[str],
    rates: Sequence[float],
    extra_rates: int,
) -> dict[str, float]:
    """Each contender's rate with the lowest `loss`. `search` gives a result for each pair of a contender and a rate.

    Up to `extra_rates` times, a search whose best rate lies at an end goes one step beyond it.
    """
    tried = {name: sorted(rates) for name in contenders}
    best = dict.fromkeys(tried, rates[0])
    for _ in range(1 + extra_rates if len(rates) > 1 else 0):
        results = search([(name, rate) for name, own in tried.items() for rate in own])
        for name, own in tried.items():
            best[name] = min((result for result in results if result["contender"] == name), key=loss)["rate"]
            for end, neighbour in ((own[0], own[1]), (own[-1], own[-2])):
                if best[name] == end:
                    tried[name] = sorted([*own, float(f"{end * end / neighbour:.2g}")])
    return best


def tuned_runs(
    runs: Runs,
    run: Callable[[Trial], Result],
    contenders: Iterable[str],
    rates: Sequence[float],
    seeds: int,
    extra_rates: int = 0,
) -> dict[str, list[Result]]:
    """Each contender's results over new seeds, at the rate for which `run` gave the lowest "loss"."""

    def search(pairs: list[tuple[str, float]]) -> list[Result]:
        return runs.complete(run, [Trial(name, rate, 0, True) for name, rate in pairs])

    best = best_rates(search, _loss, contenders, rates, extra_rates)
    final = runs.complete(run, [Trial(name, best[name], seed, False) for seed in range(1, seeds + 1) for name in best])
    return {name: [result for result in final if result["contender"] == name] for name in best}


def _loss(result: Result) -> float:
    return result["loss"] if result["loss"] == result["loss"] else float("inf")  # a diverged run never wins


def sweep(
    run: Callable[[Trial], Result],
    args: argparse.Namespace,
    metric: str,
    contenders: Iterable[str] = CONTENDERS,
    extra_rates: int = 0,
) -> dict[str, list[Result]]:
    """`tuned_runs`, which also prints `metric` over the seeds."""
    final = tuned_runs(Runs(args, steps=args.steps), run, contenders, args.rates, args.seeds, extra_rates)
    rows = [
        (named(name), f"{own[0]['weights']:,}", f"{own[0]['rate']:g}", spread(result[metric] for result in own))
        for name, own in final.items()
    ]
    print(table(("Model", "Weights", "Rate", f"{metric}: mean (lowest to highest)"), rows))
    return final
