"""A fair comparison: every contender gets the same search for its learning rate, and then the same seeds."""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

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


def sweep_parser(description: str | None, name: str, rates: list[float], steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", type=float, nargs="+", default=rates)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--json", type=Path, default=Path(f"runs/{name}.json"), help="results; a rerun resumes from it")
    return parser


def sweep(
    run: Callable[[Trial], dict[str, float]],
    args: argparse.Namespace,
    metric: str,
    contenders: Iterable[str] = CONTENDERS,
) -> None:
    """Picks each contender's rate by the lowest "loss" that `run` returns, and prints `metric` over the seeds."""
    conditions = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "steps": args.steps,
    }
    saved: dict[str, Any] = {"conditions": conditions, "runs": []}
    if args.json.exists():
        saved = json.loads(args.json.read_text())
    if saved["conditions"] != conditions:
        raise SystemExit(f"{args.json} holds runs made under other conditions: choose another --json")
    results = {Trial(*(entry[name] for name in Trial._fields)): entry for entry in saved["runs"]}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // args.jobs)))

    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:

        def complete(trials: list[Trial]) -> None:
            pending = {pool.submit(run, trial): trial for trial in trials if trial not in results}
            for future in as_completed(pending):
                results[pending[future]] = pending[future]._asdict() | future.result()
                runs = ",\n".join(f"  {json.dumps(results[trial])}" for trial in sorted(results))
                args.json.write_text(f'{{"conditions": {json.dumps(conditions)},\n "runs": [\n{runs}\n]}}\n')

        search = {name: [Trial(name, rate, 0, True) for rate in args.rates] for name in contenders}
        best = dict.fromkeys(search, args.rates[0])
        if len(args.rates) > 1:
            complete([trial for trials in search.values() for trial in trials])
            best = {name: min(trials, key=lambda trial: results[trial]["loss"]).rate for name, trials in search.items()}
        final = {name: [Trial(name, best[name], seed, False) for seed in range(1, args.seeds + 1)] for name in best}
        complete([trial for trials in final.values() for trial in trials])

    print(f"| Model | Weights | Rate | {metric}: mean (lowest to highest) |\n|---|---|---|---|")
    for name, trials in final.items():
        values = [results[trial][metric] for trial in trials]
        spread = f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"
        print(f"| {name} | {results[trials[0]]['weights']:,} | {best[name]:g} | {spread} |")
