"""What the commands need of a classifier, be it a checkpoint or exported. It needs no torch."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tattention_runtime.classification.windows import Windowing, cut_windows
from tattention_runtime.data.series.examples import READING, Examples, Expected, Layout
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.errors import InputError

NEW_LAYOUT = {"format_version": READING}


class Labeller:
    @property
    def config(self) -> Any:
        raise NotImplementedError

    @property
    def channel_names(self) -> list[str] | None:
        raise NotImplementedError

    def raw_logits(self, examples: Examples) -> np.ndarray:
        raise NotImplementedError

    def logits(self, examples: Examples) -> np.ndarray:
        logits = self.raw_logits(examples)
        if len(failed := np.flatnonzero(~np.isfinite(logits).all(1))):
            raise InputError(f"{examples.where(failed[0])}: the model's output is not finite; are its weights damaged?")
        return logits

    @property
    def labels(self) -> LabelSet:
        return labels_of(self.config)

    def expects(self, needs_labels: bool = True) -> Expected:
        config, known = self.config, {entry.name for entry in fields(Layout)}
        saved = {name: value for name, value in getattr(config, "data_layout", {}).items() if name in known}
        is_text, is_regression = reads_text(config), self.labels.problem_type == REGRESSION
        return Expected(
            is_text=is_text,
            channels=None if is_text else config.input_size,
            channel_names=self.channel_names,
            labels=() if is_regression else self.labels.names,
            is_regression=is_regression,
            layout=Layout(**saved),
            reading=getattr(config, "data_layout", NEW_LAYOUT).get("format_version", 1),
            needs_labels=needs_labels,
        )

    def read(
        self, source: str, layout: Layout, windowing: Windowing | None, needs_labels: bool = True, **hub: Any
    ) -> Examples:
        expected = replace(self.expects(needs_labels), per_step=windowing is not None)
        examples = read_examples(source, layout, expected, **hub)
        return cut_windows(examples, windowing, needs_labels, expected.is_regression) if windowing else examples


def reads_text(config: Any) -> bool:
    """A composite config has no vocabulary of its own, and is never a reservoir's."""
    return getattr(config, "vocab_size", True) is not None


def labels_of(config: Any) -> LabelSet:
    problem_type = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
    return LabelSet(problem_type, [config.id2label[index] for index in range(config.num_labels)])


def score_logits(logits: ArrayLike, labels: np.ndarray, label_set: LabelSet) -> dict[str, Any]:
    from sklearn import metrics

    logits, problem_type, details = np.asarray(logits, np.float64), label_set.problem_type, {}
    if problem_type == REGRESSION:
        scores = {
            "rmse": metrics.mean_squared_error(labels, logits) ** 0.5,
            "mae": metrics.mean_absolute_error(labels, logits),
            "r2": metrics.r2_score(labels, logits) if len(labels) > 1 else 0.0,
        }
    else:
        is_multi = problem_type == MULTI_LABEL
        predicted = logits > 0 if is_multi else logits.argmax(1)
        if is_multi:
            loss = (np.logaddexp(0, logits) - labels * logits).mean()
        else:
            loss = (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]).mean()
        scores = {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
            "loss": loss,
        }
        every = {"labels": range(len(label_set.names)), "zero_division": 0}
        rows = zip(label_set.names, *metrics.precision_recall_fscore_support(labels, predicted, **every), strict=True)
        details["classes"] = {
            name: {"precision": float(precision), "recall": float(recall), "examples": int(count)}
            for name, precision, recall, _, count in rows
        }
    return {name: float(value) for name, value in scores.items()} | {"examples": len(labels)} | details
