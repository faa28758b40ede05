"""From a classifier's logits to what it says of each example."""

from typing import Any

import numpy as np

from .labels import MULTI_LABEL, REGRESSION, LabelSet

# The logits [examples, outputs], and the novelty of a model that has one.
Outputs = tuple[np.ndarray, np.ndarray | None]


def results_of(logits: np.ndarray, novelty: np.ndarray | None, label_set: LabelSet) -> list[dict[str, Any]]:
    """For each row: "label" or "labels", with "probabilities"; or "values". Its "novelty" follows, if there is one."""
    results = _answers(logits, label_set)
    if novelty is None:
        return results
    return [result | {"novelty": score} for result, score in zip(results, novelty.tolist(), strict=True)]


def _answers(logits: np.ndarray, label_set: LabelSet) -> list[dict[str, Any]]:
    logits, is_multi = logits.astype(np.float64), label_set.problem_type == MULTI_LABEL
    if label_set.problem_type == REGRESSION:
        return [{"values": row} for row in logits.tolist()]
    totals = np.logaddexp(0, logits) if is_multi else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    rows = [dict(zip(label_set.names, row, strict=True)) for row in np.exp(logits - totals).tolist()]
    if is_multi:
        return [{"labels": [name for name in row if row[name] > 0.5], "probabilities": row} for row in rows]
    return [{"label": max(row, key=row.__getitem__), "probabilities": row} for row in rows]
