"""The answer `unknown`, for a novelty above 1, and how often it is right."""

import re
from typing import Any

import numpy as np

from tattention_runtime.classification.labeller import Labeller
from tattention_runtime.data.series.examples import Examples, label_key
from tattention_runtime.data.series.labels import NORMAL, UNKNOWN
from tattention_runtime.data.series.roles import ALARMS
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError


def with_unknown(result: dict[str, Any]) -> dict[str, Any]:
    """Replaces the label of a result that is unlike the training data. Probabilities and numbers stay."""
    if result["novelty"] <= 1 or "values" in result:
        return result
    return result | ({"labels": [UNKNOWN]} if "labels" in result else {"label": UNKNOWN})


def plainly_normal(examples: Examples) -> set[str]:
    """Returns the keys of the labels that say so themselves: `normal`, and a no in a column such as `is_anomaly`."""
    column = re.sub(r"\W+", "_", (examples.schema.label or "").casefold())
    is_alarm = any(re.fullmatch(pattern, column) for pattern in ALARMS)
    return set(map(label_key, (NORMAL, 0, "false", "no", "none") if is_alarm else (NORMAL,)))


def anomalies_in(examples: Examples, detector: Labeller) -> np.ndarray:
    """Returns 0 for each example whose label is plainly normal or one that the detector was trained on, and else 1."""
    normal = plainly_normal(examples) | set(map(label_key, detector.normal_labels or ()))
    found = np.array([label_key(label) not in normal for label in examples.labels or ()], np.int64)
    if found.all() and not detector.normal_labels and normal == {NORMAL}:
        names = list_names(dict.fromkeys(map(str, examples.labels or ())))
        raise InputError(
            f"{examples.name}: cannot tell which of the labels {names} are normal; call them {NORMAL!r}, or name them "
            "in training with --normal"
        )
    return found


def with_alarms(
    scores: dict[str, Any], model: Labeller, labels: np.ndarray, novelty: np.ndarray | None
) -> dict[str, Any]:
    """Adds the share of known examples that were called `unknown`, and for a detector how well it finds the others."""
    from sklearn.metrics import roc_auc_score

    if novelty is None or not model.answers_unknown:
        return scores
    is_known = np.ones(len(labels), bool) if model.normal_labels is None else labels == 0
    shares = {"false_alarms": novelty[is_known] > 1, "detected": novelty[~is_known] > 1}
    alarms = {name: float(flags.mean()) for name, flags in shares.items() if len(flags)}
    if len(alarms) == 2:
        alarms["roc_auc"] = float(roc_auc_score(labels, novelty))
    if model.normal_labels is not None:  # a detector's probabilities only restate its novelty
        scores = {name: score for name, score in scores.items() if name != "loss"}
    return dict([next(iter(scores.items()))]) | alarms | scores
