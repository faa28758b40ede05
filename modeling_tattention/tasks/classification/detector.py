"""Trains an anomaly detector from a recipe: a reservoir with a novelty score and no classes."""

from dataclasses import replace
from typing import Any

import numpy as np

from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.tasks.classification.classifier import Classifier, encode_inputs
from modeling_tattention.tasks.classification.data import ClassificationData, Prepared
from modeling_tattention.tasks.classification.folds import SERIES, Fold, dealt_folds, folds_of
from modeling_tattention.tasks.classification.motion import described
from modeling_tattention.tasks.classification.sample import Task
from modeling_tattention.tasks.classification.sizing import FEWEST_HELD_OUT, axis_fields, fit_detector
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.run import Run
from tattention_runtime.classification.labeller import score_logits
from tattention_runtime.classification.recordings import read_series
from tattention_runtime.classification.unknown import anomalies_in, plainly_normal, with_alarms
from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.examples import Examples, label_key
from tattention_runtime.data.series.labels import SINGLE_LABEL, LabelSet
from tattention_runtime.data.series.schema import Expected
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError


def fit_normal(run: Run, data: ClassificationData, settings: dict[str, Any]) -> tuple[Classifier, dict[str, Any]]:
    """Returns a detector of what is unlike the normal examples, and its scores."""
    unused = {"--model": run.starting_model, "data.holdout": data.holdout, "data.class_weight": data.class_weight}
    for name in filter(unused.get, unused):
        raise InputError(f"{name} does not apply to a detector")
    expected = Expected(is_text=False, needs_labels=False)
    whole = read_series(str(data.train), data.layout, expected, config_name=data.dataset_config, split=data.train_split)
    examples, labels, names = _normal(cut_windows(whole, whole.labels is not None, False), data.normal)
    if len(examples) < FEWEST_HELD_OUT:
        raise InputError(f"{examples.name}: {len(examples)} normal example(s); a detector needs {FEWEST_HELD_OUT}")
    scored_on, folds = _folds(examples, labels)
    extractor = ReservoirAttentionFeatureExtractor.from_series(examples.inputs, examples.schema.channels or None)
    known = Expected(whole.schema, False, extractor.feature_size, names)
    validation = None if (read := data.read_eval(known)) is None else cut_windows(read, True, False)
    Prepared(examples, labels, LabelSet(SINGLE_LABEL, []), None, whole.schema, validation, "", "").announce()

    task = Task(encode_inputs(extractor, examples), labels, np.ones(len(labels)), folds, extractor.channel_names)
    settings = settings | axis_fields(extractor, settings, finds=True) | {"normal_labels": names}
    settings |= {"window_length": whole.schema.window, "window_stride": whole.schema.stride}
    with reported_as("model"):
        how = run.args.seed, run.args.device, data.false_alarm_rate, run.recipe.preset
        model, novelty = fit_detector(task, settings, *how)
    detector = Classifier(model, extractor)
    detector.remember(whole.schema)
    variation = {"variation": described(model.config.variation)} if model.config.variation else {}
    if validation is None:
        scores = {"false_alarms": float((novelty > 1).double().mean()), "examples": len(novelty)}
        return detector, scores | {"scored_on": f"{scored_on}, which also set the threshold"} | variation
    truth, (logits, found) = anomalies_in(validation, detector), detector.outputs(validation)
    scores = with_alarms(score_logits(logits, truth, detector.labels, validation.subjects), detector, truth, found)
    return detector, scores | {"scored_on": "validation data"} | variation


def _folds(examples: Examples, labels: np.ndarray) -> tuple[str, list[Fold]]:
    try:
        scored_on, folds = folds_of(examples, labels)
    except InputError as error:  # its advice to pass --eval would not help
        raise InputError(f"{examples.name}: too short to set a threshold on; pass a shorter --window") from error
    return (scored_on, folds) if folds else (SERIES, dealt_folds(examples.inputs, labels))


def _normal(examples: Examples, normal: str | int | list | None) -> tuple[Examples, np.ndarray, list[str]]:
    """Returns the normal examples, the number of each one's label, and those labels."""
    if examples.labels is None:
        if normal not in (None, "all"):
            raise InputError(f"{examples.name}: --normal needs labels; --label-column says where they are")
        return examples, np.zeros(len(examples), np.int64), []
    keys = [label_key(label) for label in examples.labels]
    names = {key: str(label).strip() for key, label in zip(keys, examples.labels, strict=True)}
    if normal is None:
        normal = [name for key, name in names.items() if key in plainly_normal(examples)] or None
    if normal is None and len(names) > 1:
        raise InputError(
            f"{examples.name}: has the labels {list_names(names.values())}; say which are normal, as in --normal "
            f"{next(iter(names.values()))}, with commas between several, or --normal all"
        )
    if isinstance(normal, str) and label_key(normal) not in names:
        normal = None if normal == "all" else normal.split(",")
    wanted = names.values() if normal is None else normal if isinstance(normal, list) else [normal]
    for name in (name for name in wanted if label_key(name) not in names):
        raise InputError(f"--normal: {examples.name} has no label {name!r}, only {list_names(names.values())}")
    numbers = {key: number for number, key in enumerate(dict.fromkeys(map(label_key, wanted)))}
    chosen = [index for index, key in enumerate(keys) if key in numbers]
    labels = np.array([numbers[keys[index]] for index in chosen])
    return replace(examples.select(chosen), labels=None), labels, [names[key] for key in numbers]
