"""The poster's model over units and unit size on its two tasks, its ablations, and a step's time against the context.

    python scripts/studies/reservoir_map.py --train JapaneseVowels_TRAIN.ts --test JapaneseVowels_TEST.ts

The learning rate is chosen for each task and unit size, by the loss on a held-out fifth of the training data.
For a larger map, in the form that the poster draws: --working-memory block --units ... --sizes ... --max-width ...

Every weight is trained, by AdamW on batches of 32, with a context of 4: for 300 steps on Variengien and Hinaut's
sentences, and 120 on the vowels (Kudo, Toyama and Shimbo, 1999). Two things are ours: the readout is averaged over
time, and the working memory is a queue, but in the rows that name the block. The poster does not define its accuracy
for sentences; ours is the share of stated attributes that are found. It takes about 20 minutes on one core. The
published step times are of plain PyTorch, on one core of an AMD EPYC (Zen 4).
"""

import argparse
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from cross_situational import GROUP_SIZES, UNSTATED, VOCABULARY, cross_situational
from reservoir import trained
from reservoir_map_report import print_tables, save_plot
from runs import Result, Runs, study_parser
from transformers import set_seed

from modeling_tattention import (
    ReservoirAttentionClassifier,
    ReservoirAttentionConfig,
    ReservoirAttentionFeatureExtractor,
)
from modeling_tattention.training.devices import clock
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.schema import Expected, Layout

SENTENCES, VOWELS = "Cross-situational learning", "Japanese vowels"
SEARCH_SEED, SEARCH_WIDTH = 100, 128
POSTER = "the poster's model"
TIMED_SIZE, TIMED_STEPS, TIMED_ROUNDS, STREAM_STEPS = 16, 100, 3, 10_000


class Trial(NamedTuple):
    task: str
    variant: str
    units: int
    size: int
    rate: float
    seed: int  # SEARCH_SEED is scored on a part of the training data


class Timing(NamedTuple):
    batch: int
    shapes: str  # pairs of units and context length, as "16x4 1x100"


def variants(units: int) -> dict[str, dict[str, Any]]:
    half = units // 2
    return {
        POSTER: {},
        "fixed Wq and Wk": {"fixed_query_key": True},
        "split: half attention, half memory": {"num_attention_only_units": half, "num_memory_only_units": units - half},
        "four units to a memory": {"num_memories": max(1, units // 4)},
        "no attention": {"num_memory_only_units": units},
        "working memory as a block": {"working_memory": "block"},
    }


def poster_config(context: int, **fields: Any) -> ReservoirAttentionConfig:
    """No leak, one slot for each input, and gradients that stop after a context. The readout is averaged over time."""
    return ReservoirAttentionConfig.from_preset("poster", context_length=context, truncation_length=context, **fields)


def splits(args: argparse.Namespace, trial: Trial) -> list[list[tuple[np.ndarray, np.ndarray, np.ndarray]]]:
    """To train on and to score: each example's series, its label, and the true answer in each group of outputs."""
    parts: list[Any]
    if trial.task == SENTENCES:
        words = np.eye(len(VOCABULARY))
        parts = [
            ([words[ids] for ids in p.input_ids], p.targets, p.meanings) for p in cross_situational(seed=trial.seed)
        ]
    else:
        files: list[Any] = [read_examples(path, Layout(), Expected()) for path in (args.train, args.test)]
        speakers = [np.searchsorted(np.unique(files[0].labels), file.labels) for file in files]
        parts = [(file.inputs, labels, labels[:, None]) for file, labels in zip(files, speakers, strict=True)]
    train, scored = (list(zip(*part, strict=True)) for part in parts)
    if trial.seed == SEARCH_SEED:
        train, scored = [row for index, row in enumerate(train) if index % 5], train[::5]
    extractor = ReservoirAttentionFeatureExtractor.from_series([row[0] for row in train])
    return [[(extractor.standardize(x), label, truth) for x, label, truth in part] for part in (train, scored)]


def learn(args: argparse.Namespace, trial: Trial) -> Result:
    start, (train, scored) = clock(), splits(args, trial)
    groups = GROUP_SIZES if trial.task == SENTENCES else (1 + int(max(row[1] for row in train)),)
    fields = {"num_units": trial.units, "unit_size": trial.size, "working_memory": args.working_memory}
    fields |= {"input_size": train[0][0].shape[1], "num_labels": sum(groups), "wiring_seed": trial.seed}
    fields |= {"problem_type": "regression" if trial.task == SENTENCES else "single_label_classification"}
    set_seed(trial.seed)
    model = ReservoirAttentionClassifier(poster_config(args.context, **fields | variants(trial.units)[trial.variant]))
    options = {"max_steps": args.sentence_steps if trial.task == SENTENCES else args.vowel_steps, "seed": trial.seed}
    options |= {"learning_rate": trial.rate, "per_device_train_batch_size": 32, "weight_decay": 0.1}
    trainer = trained(model, [row[:2] for row in train], logging_steps=0.25, **options)
    outputs, _, metrics = trainer.predict([row[:2] for row in scored])
    answers = np.stack([group.argmax(1) for group in np.split(outputs, np.cumsum(groups)[:-1], axis=1)], axis=1)
    truths = np.stack([row[2] for row in scored])
    return {
        "accuracy": float((answers == truths)[truths != UNSTATED].mean()),
        "loss": metrics["test_loss"],
        "training_losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": model.num_parameters(only_trainable=True),
        "seconds": clock() - start,
    }


@torch.no_grad()
def time_steps(timing: Timing) -> Result:
    """Microseconds a step without gradients: the least of a few rounds, in which all models take turns."""
    device, calls = "cuda" if torch.cuda.is_available() else "cpu", {}
    inputs = torch.randn(timing.batch, TIMED_STEPS, 1, device=device)
    for shape in timing.shapes.split():
        units, context = map(int, shape.split("x"))
        for memory in ("queue", "block"):
            config = poster_config(context, num_units=units, unit_size=TIMED_SIZE, working_memory=memory)
            model: Any = ReservoirAttentionClassifier(config)
            calls[f"{memory} {shape}"] = partial(model.to(device).eval(), inputs)
    first = next(iter(calls.values()))
    old = first.func(torch.randn(timing.batch, STREAM_STEPS, 1, device=device)).cache
    calls[f"queue {timing.shapes.split()[0]}, after {STREAM_STEPS:,} steps"] = partial(first, cache=old)
    least = dict.fromkeys(calls, math.inf)
    for _ in range(TIMED_ROUNDS):
        for name, call in calls.items():
            start = clock()
            call()
            least[name] = min(least[name], 1e6 * (clock() - start) / TIMED_STEPS)
    return {"microseconds": least}


def train_all(args: argparse.Namespace, runs: Runs) -> tuple[list[Result], list[Result]]:
    """The results of the map, and those of the ablations."""
    cells = [(u, d) for u in args.units for d in args.sizes if len(VOCABULARY) < u * d <= args.max_width]
    run, tasks, rates = partial(learn, args), (SENTENCES, VOWELS), {}
    for task in tasks:
        for size in sorted({size for _, size in (*cells, args.ablated)}):
            units = max(1, SEARCH_WIDTH // size)
            tried = runs.complete(run, [Trial(task, POSTER, units, size, rate, SEARCH_SEED) for rate in args.rates])
            rates[task, size] = min(tried, key=lambda result: (math.isnan(result["loss"]), result["loss"]))["rate"]

    def results(models: list[tuple[str, int, int]], seeds: int) -> list[Result]:
        trials = [
            Trial(task, variant, units, size, rates[task, size], seed)
            for seed in range(seeds)
            for task in tasks
            for variant, units, size in models
        ]
        return runs.complete(run, trials)

    units, size = args.ablated
    ablations = results([(variant, units, size) for variant in variants(units)], args.ablation_seeds)
    return results([(POSTER, *cell) for cell in cells], args.seeds), ablations


if __name__ == "__main__":
    parser = study_parser(__doc__, "reservoir_map")
    parser.add_argument("--train", required=True, help="JapaneseVowels_TRAIN.ts")
    parser.add_argument("--test", required=True)
    parser.add_argument("--units", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    parser.add_argument("--max-width", type=int, default=256, help="the map leaves out larger units × size")
    parser.add_argument("--ablated", type=int, nargs=2, default=[8, 16], metavar=("UNITS", "SIZE"))
    parser.add_argument("--context", type=int, default=4)
    parser.add_argument("--working-memory", choices=["queue", "block"], default="queue")
    parser.add_argument("--sentence-steps", type=int, default=300)
    parser.add_argument("--vowel-steps", type=int, default=120)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 1e-2, 3e-2, 1e-1])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--ablation-seeds", type=int, default=3)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1, 5, 25, 100], help="that are timed")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4], help="that are timed")
    args = parser.parse_args()
    shared = ("context", "working_memory", "sentence_steps", "vowel_steps")
    runs = Runs(args, **{name: getattr(args, name) for name in shared})
    cells, ablations = train_all(args, runs)
    shapes = " ".join(f"{units}x{context}" for units in (20, 1) for context in args.contexts)
    timings = runs.complete(time_steps, [Timing(batch, shapes) for batch in args.batches])
    print_tables(cells, ablations, timings)
    save_plot(cells, timings, args.json.with_suffix(".png"))
