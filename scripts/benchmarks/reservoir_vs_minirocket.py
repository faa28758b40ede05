"""The reservoir against aeon's MiniRocket, and its Trainer step against the plain loop.

    python scripts/benchmarks/reservoir_vs_minirocket.py accuracy FOLDER
    python scripts/benchmarks/reservoir_vs_minirocket.py speed FOLDER
    python scripts/benchmarks/reservoir_vs_minirocket.py step

Give a folder of NAME_TRAIN.ts files, or the files, each with its _TEST file beside it.
The first two need `pip install aeon`, which the package does not.
MiniRocket takes series of one length, so it gets them padded with zeros, outside the timing.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from measure import Row, add_run_options, compare, environment, report, seconds, timed_rows
from transformers import Trainer, TrainingArguments

from modeling_tattention import (
    ReservoirAttentionClassifier,
    ReservoirAttentionConfig,
    ReservoirAttentionEstimator,
)
from modeling_tattention.data.series.examples import Expected, Layout
from modeling_tattention.data.series.labelled import read_examples
from modeling_tattention.models.reservoir import stream
from modeling_tattention.models.reservoir.recurrence import queue_reference
from modeling_tattention.tasks.classification.search import CLOSED_FORM, SEARCHED

SPEED_TARGET, STEP_TARGET = 1.0, 0.35


class DataSet:
    def __init__(self, train: Path, device: str) -> None:
        self.name, self.device = train.stem.removesuffix("_TRAIN"), device
        paths = train, train.with_name(train.name.replace("_TRAIN", "_TEST"))
        splits = [read_examples(str(path), Layout(), Expected()) for path in paths]
        self.labels = [np.array(split.labels) for split in splits]
        self.series = [[series.T.astype(np.float32) for series in split.inputs] for split in splits]
        longest = max(series.shape[1] for split in self.series for series in split)
        self.padded = [np.stack([np.pad(x, ((0, 0), (0, longest - x.shape[1]))) for x in xs]) for xs in self.series]

    def reservoir(self, seed: int, settings: dict[str, Any] | None = None) -> float:
        estimator = ReservoirAttentionEstimator(settings, seed, self.device).fit(self.series[0], self.labels[0])
        self.chosen = {name: getattr(estimator.model_.config, name) for name in SEARCHED}
        return estimator.score(self.series[1], self.labels[1])

    def minirocket(self, seed: int) -> float:
        from aeon.classification.convolution_based import MiniRocketClassifier

        classifier = MiniRocketClassifier(random_state=seed, n_jobs=torch.get_num_threads())
        return classifier.fit(self.padded[0], self.labels[0]).score(self.padded[1], self.labels[1])


def data_sets(args: argparse.Namespace) -> list[DataSet]:
    files = [file for path in args.train for file in (sorted(path.glob("*_TRAIN.ts")) if path.is_dir() else [path])]
    if not files:
        raise SystemExit(f"{args.measure} needs NAME_TRAIN.ts files, or a folder that holds some")
    return [DataSet(file, args.device) for file in files]


def take_turns(calls: dict[str, Callable[[], object]], args: argparse.Namespace) -> dict[str, list[float]]:
    """The first round warms up."""

    def after_a_rest(call: Callable[[], object]) -> float:
        time.sleep(0.2)  # a library's threads spin for a while after its call, and would slow the next one
        return seconds(call, torch.device(args.device))

    times = [{name: after_a_rest(call) for name, call in calls.items()} for _ in range(1 + args.rounds)]
    return {name: [turn[name] for turn in times[1:]] for name in calls}


def accuracy(args: argparse.Namespace) -> None:
    results = {}
    for data in data_sets(args):
        runs = {name: list(map(getattr(data, name), range(args.seeds))) for name in ("reservoir", "minirocket")}
        results[data.name] = {name: {"mean": statistics.mean(scores), "seeds": scores} for name, scores in runs.items()}
    text = json.dumps({"results": results} | environment(torch.device(args.device)))
    print(text := json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 4))))
    if args.json:
        args.json.write_text(text + "\n")


def speed(args: argparse.Namespace) -> list[Row]:
    """Fit and predict, with the search, and at the settings that it chose but never wider than it tries them.

    There are no figures of memory, since torch does not see MiniRocket's.
    """
    times = {}
    for data in data_sets(args):
        data.reservoir(0)
        calls: dict[str, Callable[[], object]] = {
            "defaults": partial(data.reservoir, 0),
            "fixed": partial(data.reservoir, 0, data.chosen | {"num_units": CLOSED_FORM["num_units"]}),
            "peer": partial(data.minirocket, 0),
        }
        times[data.name] = take_turns(calls, args)
    total = {way: np.sum([entry[way] for entry in times.values()], axis=0).tolist() for way in calls}

    def row(name: str, entry: dict[str, list[float]], way: str, target: float | None = None) -> Row:
        work = f"Reservoir, fit and predict, {name}" + (", without the search, 64 units" if way == "fixed" else "")
        fields = {"work": work, "peer": "aeon's MiniRocket", "compiled": False, "length": None, "target": target}
        return fields | compare(entry[way], entry["peer"])

    together = f"all {len(times)} sets"
    rows = [row(together, total, "defaults", SPEED_TARGET), row(together, total, "fixed")]
    return rows + [row(name, entry, "defaults") for name, entry in times.items()]


def step(args: argparse.Namespace) -> list[Row]:
    """The default config, 32 series of 150 steps: Trainer's forward and backward pass, clipping, and AdamW."""
    model = ReservoirAttentionClassifier(ReservoirAttentionConfig())
    batch = {"input_values": torch.randn(32, 150, 1), "labels": torch.arange(32) % 2}
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = Trainer(model, TrainingArguments(folder, use_cpu=args.device == "cpu"))
    trainer.current_gradient_accumulation_steps = 1
    trainer.create_optimizer()

    def fast() -> None:
        trainer.training_step(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        model.zero_grad()

    def plain() -> None:
        with patch.object(stream, "queue_fast", lambda *operands: queue_reference(*operands)[0]):
            fast()

    work = "Reservoir, a Trainer step on 32 series of 150 steps"
    return timed_rows(work, "the plain eager loop", {"ours": fast, "peer": plain}, args, STEP_TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "speed", "step"])
    parser.add_argument("train", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="by default 5 for speed, and 21 for step")
    add_run_options(parser)
    args = parser.parse_args()
    args.rounds = args.rounds or (21 if args.measure == "step" else 5)
    # Without the cache, which would keep the weights of the first step.
    dtype, is_mixed = getattr(torch, args.dtype), args.dtype != "float32"
    with torch.autocast(torch.device(args.device).type, dtype, is_mixed, cache_enabled=False):
        if args.measure == "accuracy":
            accuracy(args)
        else:
            rows = step(args) if args.measure == "step" else speed(args)
            del args.train, args.seeds  # not conditions of a timing
            report(rows, args)
