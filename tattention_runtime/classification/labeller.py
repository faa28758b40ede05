"""What the commands need of a classifier, be it a checkpoint or exported. It needs no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tattention_runtime.classification.recordings import read_series
from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.data.series.results import Outputs
from tattention_runtime.data.series.schema import Expected, Layout
from tattention_runtime.data.series.stored import stored_schema
from tattention_runtime.errors import InputError


class Labeller:
    @property
    def config(self) -> Any:
        raise NotImplementedError

    @property
    def channel_names(self) -> list[str] | None:
        raise NotImplementedError

    def raw_outputs(self, examples: Examples) -> Outputs:
        raise NotImplementedError

    def outputs(self, examples: Examples) -> Outputs:
        logits, novelty = self.raw_outputs(examples)
        if len(failed := np.flatnonzero(~np.isfinite(logits.sum(1) + (0 if novelty is None else novelty)))):
            raise InputError(f"{examples.where(failed[0])}: the model's output is not finite; are its weights damaged?")
        return logits, novelty

    @property
    def answers_unknown(self) -> bool:
        return bool(getattr(self.config, "false_alarm_rate", None))

    @property
    def normal_labels(self) -> list[str] | None:
        """The labels that a detector was trained on, or None if the model is no detector."""
        return getattr(self.config, "normal_labels", None)

    @property
    def labels(self) -> LabelSet:
        return labels_of(self.config)

    def expects(self, needs_labels: bool = True) -> Expected:
        config, is_regression = self.config, self.labels.problem_type == REGRESSION
        windows = {"window": getattr(config, "window_length", None), "stride": getattr(config, "window_stride", None)}
        return Expected(
            stored_schema(getattr(config, "data_layout", None), self.channel_names, **windows),
            is_text=reads_text(config),
            channels=None if reads_text(config) else config.input_size,
            labels=() if is_regression else [*self.labels.names, *(self.normal_labels or ())],
            is_regression=is_regression,
            needs_labels=needs_labels,
        )

    def read(self, source: str, layout: Layout, needs_labels: bool = True, **hub: Any) -> Examples:
        """Returns the texts, series or windows of a source, as the model takes them."""
        expected = self.expects(needs_labels)
        refuse_windows_of_text(layout, expected)
        return cut_windows(read_series(source, layout, expected, **hub), needs_labels, expected.is_regression)


def refuse_windows_of_text(layout: Layout, expected: Expected) -> None:
    if expected.is_text and (layout.window or layout.stride):
        raise InputError("--window is for recordings, but the model reads text")


def reads_text(config: Any) -> bool:
    """A composite config has no vocabulary of its own, and is never a reservoir's."""
    return getattr(config, "vocab_size", True) is not None


def labels_of(config: Any) -> LabelSet:
    problem_type = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
    return LabelSet(problem_type, [config.id2label[index] for index in range(config.num_labels)])


def score_logits(
    logits: ArrayLike, labels: np.ndarray, label_set: LabelSet, subjects: Sequence[str] | None = None
) -> dict[str, Any]:
    """Returns the scores of all examples, and under "subjects" those of each subject that has several."""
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
    if subjects and len(set(subjects)) < len(subjects):
        if problem_type == REGRESSION:
            measure, each = "mae", abs(logits - labels).mean(1)
        else:
            measure, each = "accuracy", (predicted == labels).reshape(len(labels), -1).all(1)
        names, members, counts = np.unique(np.array(subjects, object), return_inverse=True, return_counts=True)
        lines = zip(names, np.bincount(members, each) / counts, counts.tolist(), strict=True)
        details["subjects"] = {name: {measure: float(score), "examples": count} for name, score, count in lines}
    return {name: float(value) for name, value in scores.items()} | {"examples": len(labels)} | details
