"""What people get whom a classifier has never seen: accuracy, calibration, and whether it knows what it does not know.

    python scripts/studies/new_people.py WISDM BARBELL --json FILE

WISDM's 18 people are tested six at a time, by models of the other twelve. Each of the barbell's people is tested by
models of the others, without any window that copies one of theirs. Times are CPU seconds of fitting, already compiled.
MiniRocket needs `pip install aeon`, which the package does not. Results that are in FILE are not measured again.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from transformers import DataCollatorWithPadding, Trainer, TrainingArguments

from modeling_tattention import (
    ReservoirAttentionDetector,
    ReservoirAttentionEstimator,
    ReservoirAttentionFeatureExtractor,
)
from modeling_tattention.models.reservoir.series import with_lengths
from modeling_tattention.tasks.classification.batches import predict
from modeling_tattention.tasks.classification.copies import first_copies
from modeling_tattention.tasks.classification.data import ClassificationData, prepare
from modeling_tattention.tasks.classification.fold_ridge import FoldRidge
from modeling_tattention.tasks.classification.folds import FOLDS, subject_folds, without_copies
from modeling_tattention.tasks.classification.held_out import fit_on_folds
from modeling_tattention.tasks.classification.motion import Variations
from modeling_tattention.tasks.classification.ridge import Rows
from modeling_tattention.tasks.classification.sample import COPIES, Sample, Task
from modeling_tattention.tasks.classification.sizing import axis_fields, label_fields, reservoir_for_folds
from modeling_tattention.tasks.classification.train import FINETUNING_RATE
from modeling_tattention.training.devices import describe_device
from tattention_runtime.data.series.labels import SINGLE_LABEL
from tattention_runtime.data.series.schema import Expected

READINGS: dict[str, dict[str, Any]] = {
    "wisdm": {"column_names": "subject,activity,timestamp,x,y,z", "window": "5s"},
    "barbell": {"path_pattern": "{subject}-{label}-*.csv", "window": "5s", "stride": "2.5s"},
}
UNITS, KNOWN, BINS, GRAVITY = 256, 6, 15, 9.81
NO_RECURRENCE = {"group_size": 4, "input_fraction": 1, "min_leak": 1}
ABLATIONS: dict[str, dict[str, Any]] = {
    "The default": {},
    "No variation": {"variation": "none"},
    "No attention": {"num_memory_only_units": UNITS},
    "No recurrence": NO_RECURRENCE,
    "The pooling alone": NO_RECURRENCE | {"num_attention_only_units": UNITS, "context_length": 1},
}
TRAINED, PEER_FEATURES, PEER_PENALTIES = "Units trained by gradient", 49 * 84, (0.025, 0.1, 0.4)
TRAINED_STEPS = 150
Scores = dict[str, Any]


@dataclass
class People:
    X: np.ndarray  # [windows, channels, time]
    y: np.ndarray
    subjects: np.ndarray

    def __getitem__(self, chosen: np.ndarray | slice) -> "People":
        return People(self.X[chosen], self.y[chosen], self.subjects[chosen])

    def task(self) -> tuple[Task, ReservoirAttentionFeatureExtractor]:
        extractor = ReservoirAttentionFeatureExtractor.from_series(list(self.X.mT))
        inputs = [extractor.standardize(one) for one in self.X.mT]
        folds = without_copies(subject_folds(self.subjects, self.y, FOLDS), inputs, self.y, None)
        return Task(inputs, self.y, np.ones(len(inputs)), folds), extractor


def splits(name: str, folder: Path) -> list[tuple[People, People]]:
    read = prepare(ClassificationData(train=str(folder), **READINGS[name]), Expected(), None, None)
    everyone = People(np.stack(read.examples.inputs).mT, read.labels, np.array(read.examples.subjects))
    people, firsts, found = np.unique(everyone.subjects), first_copies(read.examples.inputs, read.labels), []
    for tested in np.array_split(people, 3 if name == "wisdm" else len(people)):
        is_tested = np.isin(everyone.subjects, tested)
        train = everyone[~np.isin(firsts, firsts[is_tested])]
        test = everyone[is_tested & np.isin(everyone.y, train.y)]
        train.y, test.y = (np.searchsorted(np.unique(train.y), y) for y in (train.y, test.y))
        found.append((train, test))
    return found


def reservoir(train: People, test: People, seed: int) -> Scores:
    start, estimator = time.process_time(), ReservoirAttentionEstimator(random_state=seed)
    reported, seconds = estimator.fit(train.X, train.y, groups=train.subjects).scores_, time.process_time() - start
    chances = estimator.predict_proba(test.X)
    is_right, sure = chances.argmax(1) == test.y, chances.max(1)
    assert reported is not None
    return {
        "accuracy": is_right.mean(),
        "seconds": seconds,
        "reported": reported["accuracy"],
        # In each bin of confidence, the right answers less those that were promised, as a share of all windows.
        "surplus": (
            np.bincount((sure * BINS).astype(int).clip(max=BINS - 1), is_right - sure, BINS) / len(sure)
        ).tolist(),
        "false_alarms": (estimator.novelty(test.X) > 1).mean(),
        "variation": estimator.model_.config.variation,
    }


def minirocket(train: People, test: People, seed: int) -> Scores:
    from aeon.classification.convolution_based import MiniRocketClassifier

    start, classifier = time.process_time(), MiniRocketClassifier(random_state=seed, n_jobs=torch.get_num_threads())
    mean, std = train.X.mean((0, 2), keepdims=True), train.X.std((0, 2), keepdims=True)  # it adds up channels
    classifier.fit((train.X - mean) / std, train.y)
    seconds = time.process_time() - start
    return {"seconds": seconds, "accuracy": (classifier.predict((test.X - mean) / std) == test.y).mean()}


def varied_minirocket(variation: str, train: People, test: People, seed: int) -> Scores:
    """It gets our variation, copies, lengths, number of features and ridge, and a penalty from the same folds."""
    from aeon.transformations.collection.convolution_based import MiniRocket

    (task, extractor), transform = train.task(), MiniRocket(PEER_FEATURES, random_state=seed)
    config = argparse.Namespace(**axis_fields(extractor, {}, finds=True), variation=variation)

    def signals(inputs: Any) -> np.ndarray:
        return np.ascontiguousarray(with_lengths(torch.from_numpy(np.stack(inputs)), config).numpy().mT)

    varied = Variations(config, None).varied([*task.inputs] * COPIES, np.random.default_rng(0))
    features = torch.from_numpy(transform.fit_transform(signals(varied)))
    spread, centre = torch.std_mean(features, dim=0)
    features, own, new = (
        (torch.as_tensor(part) - centre) / spread.clamp(min=1e-3)
        for part in (
            features,
            *map(transform.transform, (signals(task.inputs), signals(extractor(test.X.mT)["input_values"]))),
        )
    )
    rows = Rows(
        features, torch.eye(train.y.max() + 1)[train.y].repeat(COPIES, 1), torch.full((len(features),), 1 / COPIES)
    )
    ridge = FoldRidge(rows, [*task.subsets(COPIES), torch.ones(len(features), dtype=torch.bool)])

    def hits(subset: int, penalty: float, x: torch.Tensor, y: np.ndarray) -> np.ndarray:
        return torch.nn.functional.linear(x.double(), *ridge.solve(subset, penalty)).argmax(1).numpy() == y

    def held_out(penalty: float) -> int:
        return sum(hits(n, penalty, own[held], train.y[held]).sum() for n, (_, held) in enumerate(task.folds))

    return {"accuracy": hits(-1, max(PEER_PENALTIES, key=held_out), new, test.y).mean()}


def ablated(name: str, variation: str, train: People, test: People, seed: int) -> Scores:
    task, extractor = train.task()
    fields = label_fields(list(map(str, np.unique(train.y))), SINGLE_LABEL) | axis_fields(extractor, {}, finds=True)
    model = reservoir_for_folds(task, fields | {"variation": variation} | ABLATIONS.get(name, {}), seed, "cpu")
    fit_on_folds(model, task, Sample.of(model, task))
    inputs, scores = extractor(test.X.mT)["input_values"], {}
    if name == TRAINED:
        varied = Variations(model.config, None).varied([*task.inputs] * COPIES, np.random.default_rng(1))
        rows = [{"input_values": x, "labels": y} for x, y in zip(varied, np.tile(train.y, COPIES), strict=True)]
        with tempfile.TemporaryDirectory() as folder:
            schedule: dict[str, Any] = {"max_steps": TRAINED_STEPS, "per_device_train_batch_size": 32}
            arguments = TrainingArguments(
                folder, learning_rate=FINETUNING_RATE, save_strategy="no", seed=seed, **schedule
            )
            Trainer(model, arguments, DataCollatorWithPadding(cast(Any, extractor)), rows).train()
        scores["before_refitting"] = (predict(model, inputs)[0].argmax(1).numpy() == test.y).mean()
        fit_on_folds(model, task, Sample.of(model, task))
    return scores | {"accuracy": (predict(model, inputs)[0].argmax(1).numpy() == test.y).mean()}


def faults(X: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    is_dead = (np.arange(X.shape[1]) == random.integers(X.shape[1], size=(len(X), 1)))[..., None]
    return {
        "A dead sensor": 0.02 * random.standard_normal(X.shape),
        "One axis stuck": np.where(is_dead, X[..., :1], X),
        "A wrong unit": X * random.choice((GRAVITY, 1 / GRAVITY), (len(X), 1, 1)),
    }


def area(usual: np.ndarray, strange: np.ndarray) -> float:
    return float(roc_auc_score(np.arange(len(usual) + len(strange)) >= len(usual), np.r_[usual, strange]))


def unknowns(known: np.ndarray, train: People, test: People, seed: int) -> Scores:
    """Gives each kind of strange window the areas of novelty and of top probability, and the share found."""
    train, is_known = train[np.isin(train.y, known)], np.isin(test.y, known)
    estimator = ReservoirAttentionEstimator(random_state=seed).fit(train.X, train.y, groups=train.subjects)
    novelty, doubt = estimator.novelty(usual := test.X[is_known]), -estimator.predict_proba(usual).max(1)
    scores: Scores = {"false_alarms": (novelty > 1).mean()}
    for name, X in {"Other activities": test.X[~is_known], **faults(usual, np.random.default_rng(seed))}.items():
        own = estimator.novelty(X)
        scores[name] = [area(novelty, own), area(doubt, -estimator.predict_proba(X).max(1)), (own > 1).mean()]
    return scores


def detectors(activity: int, train: People, test: People, seed: int) -> Scores:
    """Five of the first six activities are normal, without their labels, and the sixth is the anomaly."""

    def statistics(X: np.ndarray) -> np.ndarray:
        X = np.concatenate((X, np.linalg.norm(X, axis=1, keepdims=True)), axis=1)
        return np.concatenate([X.mean(2), X.std(2), X.min(2), X.max(2), np.diff(X).std(2)], axis=1)

    train, test = train[(train.y < KNOWN) & (train.y != activity)], test[test.y < KNOWN]
    ours = ReservoirAttentionDetector(random_state=seed).fit(train.X, groups=train.subjects).novelty(test.X)
    forest = -IsolationForest(random_state=seed).fit(statistics(train.X)).score_samples(statistics(test.X))
    is_odd = test.y == activity
    scores = {
        name: area(own[~is_odd], own[is_odd]) for name, own in {"Detector": ours, "Isolation forest": forest}.items()
    }
    return scores | {"false_alarms": (ours[~is_odd] > 1).mean()}


def runs(folders: dict[str, Path], saved: dict[str, Any]) -> Iterator[tuple[str, Callable[..., Scores], tuple, int]]:
    """Yields each run's key, function, split and seed. A later run may read the variation of an earlier one."""
    data = {name: splits(name, folder) for name, folder in folders.items()}
    for train, test in (own[0] for own in data.values()):
        for warm_up in (reservoir, minirocket):
            warm_up(train[:: len(train.y) // 40], test[:4], 0)
    barbell = [("barbell", n, split, seed) for seed in range(3) for n, split in enumerate(data["barbell"])]
    wisdm = [("wisdm", n, split, n) for n, split in enumerate(data["wisdm"])]
    for name, n, split, seed in (*barbell, *wisdm):
        yield f"{name}/Reservoir/{n}/{seed}", reservoir, split, seed
        yield f"{name}/MiniRocket/{n}/{seed}", minirocket, split, seed
    for _, n, split, seed in wisdm:
        yield f"first six/{n}", partial(unknowns, np.arange(KNOWN)), split, seed
        yield f"random six/{n}", partial(unknowns, np.random.default_rng(10 + n).permutation(18)[:KNOWN]), split, seed
        for activity in (n, n + 3):
            yield f"detector/{activity}", partial(detectors, activity), split, seed
    for name, n, split, seed in (*wisdm, *barbell):
        variation = saved[f"{name}/Reservoir/{n}/{seed}"]["variation"]
        yield f"{name}/MiniRocket, varied/{n}/{seed}", partial(varied_minirocket, variation), split, seed
        for part in (*ABLATIONS, TRAINED) if name == "wisdm" else () if seed else ABLATIONS:
            yield f"{name}/{part}/{n}/{seed}", partial(ablated, part, variation), split, seed


def save(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results).replace("}, ", "},\n ") + "\n")


def tables(saved: dict[str, Any]) -> list[list[list[str]]]:
    def under(prefix: str) -> list[Scores]:
        return [scores for key, scores in saved.items() if key.startswith(f"{prefix}/")]

    def mean(prefix: str, name: str) -> Any:
        own = under(prefix)
        return np.average([one[name] for one in own], axis=0, weights=[one["windows"] for one in own])

    def error(scores: Scores) -> float:
        return float(np.abs(scores["surplus"]).sum())

    def row(title: str, cell: Callable[[str], str]) -> list[str]:
        return [title, *map(cell, READINGS)]

    def accuracy(who: str) -> list[str]:
        return row(who, lambda name: f"{100 * mean(f'{name}/{who}', 'accuracy'):.1f}" if under(f"{name}/{who}") else "")

    people = [["On new people", "WISDM", "Barbell"], *map(accuracy, ("Reservoir", "MiniRocket", "MiniRocket, varied"))]
    people += [
        row("The reservoir's reported score", lambda name: f"{100 * mean(f'{name}/Reservoir', 'reported'):.1f}"),
        row("Its expected calibration error", lambda name: f"{abs(mean(f'{name}/Reservoir', 'surplus')).sum():.3f}"),
        row("The same, in the worst test group", lambda name: f"{max(map(error, under(f'{name}/Reservoir'))):.3f}"),
        row("Its false alarms, %", lambda name: f"{100 * mean(f'{name}/Reservoir', 'false_alarms'):.1f}"),
        row("Its training, s", lambda name: f"{mean(f'{name}/Reservoir', 'seconds'):.1f}"),
        row("MiniRocket's fit, s", lambda name: f"{mean(f'{name}/MiniRocket', 'seconds'):.1f}"),
    ]
    strange = [["Unknown", "Novelty", "Highest probability", "Answered `unknown`, %"]]
    kinds = [(name, "first six", name) for name in under("first six")[0] if name[0].isupper()]
    for title, known, name in (*kinds, ("Others, of a random six", "random six", "Other activities")):
        ours, theirs, found = mean(known, name)
        strange.append([title, f"{ours:.3f}", f"{theirs:.3f}", f"{100 * found:.0f}"])
    activities = ["Walking", "Jogging", "Stairs", "Sitting", "Standing", "Typing"]
    anomalies = [["Anomaly", *activities, "Mean"]]
    for who in ("Detector", "Isolation forest"):
        areas = [saved[f"detector/{activity}"][who] for activity in range(KNOWN)]
        anomalies.append([who, *(f"{x:.2f}" for x in (*areas, np.mean(areas)))])
    return [people, [["Variant", "WISDM", "Barbell"], *map(accuracy, (*ABLATIONS, TRAINED))], strange, anomalies]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for data_set in READINGS:
        parser.add_argument(data_set, type=Path)
    parser.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    os.environ["NUMBA_NUM_THREADS"] = str(torch.get_num_threads())  # or aeon hands all of Numba's threads to torch
    results = (
        json.loads(args.json.read_text()) if args.json.exists() else {"hardware": describe_device(torch.device("cpu"))}
    )
    pending = [] if "is_complete" in results else runs({name: getattr(args, name) for name in READINGS}, results)
    for key, run, (seen, unseen), run_seed in pending:
        if key not in results:
            scores = run(seen, unseen, run_seed) | {"windows": len(unseen.y)}
            results[key] = json.loads(json.dumps(scores), parse_float=lambda text: round(float(text), 4))
            print(key, results[key], file=sys.stderr)
            save(results, args.json)
    save(results | {"is_complete": True}, args.json)
    for head, *body in tables(results):
        print(*(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *body)), "", sep="\n")
