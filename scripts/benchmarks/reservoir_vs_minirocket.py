"""The reservoir against aeon's MiniRocket, and its Trainer step against the plain loop.

    python scripts/benchmarks/reservoir_vs_minirocket.py accuracy FOLDER/GunPoint_TRAIN.ts ...
    python scripts/benchmarks/reservoir_vs_minirocket.py speed FOLDER/GunPoint_TRAIN.ts ...
    python scripts/benchmarks/reservoir_vs_minirocket.py step

Each _TRAIN file needs its _TEST file beside it. The first two need `pip install aeon`, which the package does not.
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
from measure import compare, environment, seconds
from transformers import Trainer, TrainingArguments

from modeling_tattention import (
    ReservoirAttentionClassifier,
    ReservoirAttentionConfig,
    ReservoirAttentionEstimator,
    layer_reservoir_stream,
)
from modeling_tattention.data.examples import Expected, Layout
from modeling_tattention.data.labelled import read_examples
from modeling_tattention.ops_reservoir import queue_reference
from modeling_tattention.tasks.reservoir_search import CLOSED_FORM, SEARCHED

CPU = torch.device("cpu")


class DataSet:
    def __init__(self, train: Path) -> None:
        self.name = train.stem.removesuffix("_TRAIN")
        paths = train, train.with_name(train.name.replace("_TRAIN", "_TEST"))
        splits = [read_examples(str(path), Layout(), Expected()) for path in paths]
        self.labels = [np.array(split.labels) for split in splits]
        self.series = [[series.T.astype(np.float32) for series in split.inputs] for split in splits]
        longest = max(series.shape[1] for split in self.series for series in split)
        self.padded = [np.stack([np.pad(x, ((0, 0), (0, longest - x.shape[1]))) for x in xs]) for xs in self.series]

    def reservoir(self, seed: int, settings: dict[str, Any] | None = None) -> float:
        estimator = ReservoirAttentionEstimator(settings, seed).fit(self.series[0], self.labels[0])
        self.chosen = {name: getattr(estimator.model_.config, name) for name in SEARCHED}
        return estimator.score(self.series[1], self.labels[1])

    def minirocket(self, seed: int) -> float:
        from aeon.classification.convolution_based import MiniRocketClassifier

        classifier = MiniRocketClassifier(random_state=seed, n_jobs=torch.get_num_threads())
        return classifier.fit(self.padded[0], self.labels[0]).score(self.padded[1], self.labels[1])


def take_turns(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The first round warms up."""

    def after_a_rest(call: Callable[[], object]) -> float:
        time.sleep(0.2)  # a library's threads spin for a while after its call, and would slow the next one
        return seconds(call, CPU)

    times = [{name: after_a_rest(call) for name, call in calls.items()} for _ in range(1 + rounds)]
    return {name: [turn[name] for turn in times[1:]] for name in calls}


def accuracy(args: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for data in map(DataSet, args.train):
        runs = {name: list(map(getattr(data, name), range(args.seeds))) for name in ("reservoir", "minirocket")}
        results[data.name] = {name: {"mean": statistics.mean(scores), "seeds": scores} for name, scores in runs.items()}
    return results


def speed(args: argparse.Namespace) -> dict[str, Any]:
    """Fit and predict, with the search, and at the settings that it chose but never wider than it tries them."""
    times = {}
    for data in map(DataSet, args.train):
        data.reservoir(0)
        calls: dict[str, Callable[[], object]] = {
            "fixed": partial(data.reservoir, 0, data.chosen | {"num_units": CLOSED_FORM["num_units"]}),
            "searched": partial(data.reservoir, 0),
            "peer": partial(data.minirocket, 0),
        }
        times[data.name] = take_turns(calls, args.rounds)
    ways = ("fixed", "searched", "peer")
    times["all"] = {way: np.sum([entry[way] for entry in times.values()], axis=0).tolist() for way in ways}
    return {name: {way: compare(entry[way], entry["peer"]) for way in ways[:2]} for name, entry in times.items()}


def step(args: argparse.Namespace) -> dict[str, Any]:
    """The default config, 32 series of 150 steps: Trainer's forward and backward pass, clipping, and AdamW."""
    model = ReservoirAttentionClassifier(ReservoirAttentionConfig())
    batch = {"input_values": torch.randn(32, 150, 1), "labels": torch.arange(32) % 2}
    with tempfile.TemporaryDirectory() as folder:
        trainer: Any = Trainer(model, TrainingArguments(folder, use_cpu=True))
    trainer.current_gradient_accumulation_steps = 1
    trainer.create_optimizer()

    def fast() -> None:
        trainer.training_step(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        model.zero_grad()

    def plain() -> None:
        with patch.object(layer_reservoir_stream, "queue_fast", lambda *operands: queue_reference(*operands)[0]):
            fast()

    return compare(*take_turns({"ours": fast, "peer": plain}, args.rounds).values())


if __name__ == "__main__":
    measures = {"accuracy": accuracy, "speed": speed, "step": step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("train", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    text = json.dumps({"results": measures[args.measure](args)} | environment(CPU))
    print(json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 4))))
