"""The mixers side by side: WikiText-2 against tokens and time, associative recall, and whether an early lead lasts.

    python scripts/studies/mixers.py FOLDER [--jobs 2] [--parts recall language steps epoch]

FOLDER holds WikiText-2's train, valid and test files. Rates are chosen on valid, and test is reported. The T-Attention
paper's settings are `--preset paper --batch 32 --epochs 5 --rates 3e-4`.

By default, the preset `tiny` with 1,024 BPE tokens takes steps of 8 × 128 tokens by the recipe `lm-adamw`. Each mixer
gets the best of three rates for one seed and 400 steps, or of one more beyond an end, and keeps it for an epoch of some
4,000 steps. Scores are on 65,536 tokens. Recall has 2 layers of 64, and at most 800 steps of 2,048 tokens at the rate
0.01 and, while that falls short of 99%, at 0.003 and 0.001; so a failure means slow learning, not that a mixer cannot
learn it. It takes about 75 minutes on 2 cores. The published step times are of plain PyTorch, on 2 cores of an AMD EPYC
(Zen 4).
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from language import Budget, train
from mixers_report import language_table, plot_curves, recall_table
from recall import TEST_SEED, Task, learn_recall
from runs import Result, Runs
from step_times import time_steps, timing_of
from steps_to_loss import share_of_steps, time_to_loss
from sweep import CONTENDERS, Trial, sweep_parser, tuned_runs

from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.models.t_attention.configuration import MIXERS

PARTS = ["recall", "language", "steps", "epoch"]
CONTROL = "dot_product"
EPOCH_CONTROLS = CONTROL, "t_attention without attention"
FIELDS: dict[str, dict[str, Any]] = CONTENDERS | {
    "t_attention, kernel 1": {"temporal_kernel": 1},
    "wiener": {"mixers": "wiener"},
    "ssm": {"mixers": "ssm"},
    "selective_ssm": {"mixers": "selective_ssm"},
    "hybrid": {"mixers": ["selective_ssm", "t_attention", "selective_ssm"]},
}
OPTIONAL = "t_attention, time update", "hybrid"
RECALL_TASKS = {  # by length; each step has 2,048 tokens and 128 queries
    64: Task(pairs=4, length=64, batch=32, examples=512, solved_at=0.99),
    256: Task(pairs=16, length=256, batch=8, examples=128, solved_at=0.99),
}
RECALL_RATES = (1e-2, 3e-3, 1e-3)  # in this order, until one solves the task


class RecallTrial(NamedTuple):
    contender: str
    length: int
    rate: float


class EpochTrial(NamedTuple):
    contender: str
    rate: float
    epochs: int


def run_recall(steps: int, trial: RecallTrial) -> Result:
    return learn_recall(FIELDS[trial.contender], RECALL_TASKS[trial.length], steps, trial.rate, 0, TEST_SEED)


def recall(runs: Runs, args: argparse.Namespace) -> dict[tuple[str, int], Result]:
    best: dict[tuple[str, int], Result] = {}
    unsolved = [(name, length) for length in RECALL_TASKS for name in args.contenders]
    for rate in RECALL_RATES:
        trials = [RecallTrial(name, length, rate) for name, length in unsolved]
        for key, result in zip(unsolved, runs.complete(partial(run_recall, args.recall_steps), trials), strict=True):
            best[key] = max(best.get(key, result), result, key=lambda result: result["search_accuracy"])
        unsolved = [key for key in unsolved if best[key]["search_accuracy"] < RECALL_TASKS[key[1]].solved_at]
    return best


def run_language(args: argparse.Namespace, steps: int | None, trial: Trial) -> Result:
    fields = load_preset(args.preset, "t_attention") | FIELDS[trial.contender]
    split, points = ("valid", 1) if trial.searching else ("test", 8 if steps else 16)
    budget = Budget(steps, args.batch, epochs=args.epochs)
    return train(args.folder, fields, budget, trial.rate, trial.seed, split, points)


def run_epochs(args: argparse.Namespace, trial: EpochTrial) -> Result:
    return run_language(args, None, Trial(trial.contender, trial.rate, 1, False))


def leaders(runs: Runs, args: argparse.Namespace, final: dict[str, list[Result]]) -> list[EpochTrial]:
    """The two mixers with the lowest validation loss in the search, and the controls, each at its best rate."""
    mixers = [name for name in final if name in MIXERS]
    trials = [Trial(name, final[name][0]["rate"], 0, True) for name in mixers]
    ranked = sorted(runs.complete(partial(run_language, args, args.steps), trials), key=lambda result: result["loss"])
    names = dict.fromkeys([result["contender"] for result in ranked[:2]] + [n for n in EPOCH_CONTROLS if n in final])
    return [EpochTrial(name, final[name][0]["rate"], args.epochs) for name in names]


def main() -> None:
    parser = sweep_parser(__doc__, "mixers", rates=[1.5e-3, 3.5e-3, 8e-3], steps=400)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--contenders", nargs="+", choices=FIELDS, default=[n for n in FIELDS if n not in OPTIONAL])
    parser.add_argument("--preset", default="tiny")
    for name, default in {"batch": 8, "epochs": 1, "recall-steps": 800}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    runs = Runs(args, preset=args.preset, steps=args.steps, batch=args.batch, recall_steps=args.recall_steps)

    if "recall" in args.parts:
        print(recall_table(recall(runs, args)), end="\n\n")
    if set(args.parts) == {"recall"}:
        return
    final = tuned_runs(
        runs, partial(run_language, args, args.steps), args.contenders, args.rates, args.seeds, extra_rates=1
    )
    fields = {name: load_preset(args.preset, "t_attention") | FIELDS[name] for name in (*final, CONTROL)}
    (timing,) = runs.complete(partial(time_steps, fields, Budget(None, args.batch)), [timing_of(fields, CONTROL)])
    seconds = {name: step / (args.batch * Budget(None).length) for name, step in timing["step_seconds"].items()}
    print(language_table(final, seconds), end="\n\n")
    if "steps" in args.parts and {"t_attention", CONTROL} <= final.keys():
        share = share_of_steps(runs, partial(run_language, args), args.steps, final["t_attention"], final[CONTROL])
        print(time_to_loss(share, timing), end="\n\n")
    long = {}
    if "epoch" in args.parts:
        results = runs.complete(partial(run_epochs, args), leaders(runs, args, final))
        long = {result["contender"]: [result] for result in results}
        print(language_table(long, seconds))
    plot_curves({f"{args.steps} steps": final, f"{args.epochs} epoch": long}, seconds, args.json.with_suffix(".png"))


if __name__ == "__main__":
    main()
