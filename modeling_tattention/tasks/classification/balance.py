"""Classes of unequal size, and their weights in training."""

import logging
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tattention_runtime.data.series.examples import label_key
from tattention_runtime.data.series.labels import REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

IMBALANCE = 4  # the commonest class over the rarest, from which there is a warning


def class_weights(choice: str | dict | None, labels: np.ndarray, label_set: LabelSet) -> np.ndarray | None:
    """Returns each class's weight, 1 on average over the examples. Without a `choice`, it warns of an imbalance."""
    if label_set.problem_type != SINGLE_LABEL:
        if choice is not None:
            raise InputError("--class-weight only applies to one class for each example")
        return None
    counts, keys = np.bincount(labels, minlength=len(label_set.names)), list(map(label_key, label_set.names))
    if choice is None:
        rarest, commonest = int(np.where(counts, counts, len(labels)).argmin()), int(counts.argmax())
        if counts[commonest] >= IMBALANCE * counts[rarest]:
            logger.warning(
                "the classes are imbalanced: %r has %d example(s) and %r has %d, so the rare one may often be missed; "
                "--class-weight balanced makes them count alike",
                *(label_set.names[rarest], counts[rarest], label_set.names[commonest], counts[commonest]),
            )
        return None
    weights = 1 / counts.clip(min=1) if isinstance(choice, str) else np.ones(len(keys))
    for name, weight in () if isinstance(choice, str) else choice.items():
        if label_key(name) not in keys:
            raise InputError(f"data.class_weight: unknown class {name!r}; the data has {list_names(label_set.names)}")
        if type(weight) not in (int, float) or not 0 < weight < np.inf:
            raise InputError(f"data.class_weight: the weight of {name!r} must be a positive number, not {weight!r}")
        weights[keys.index(label_key(name))] = weight
    return weights * len(labels) / (weights @ counts)


def weighted_loss(
    problem_type: str,
    weights: np.ndarray | None,
    smoothing: float,
    outputs: Any,
    labels: Tensor,
    num_items_in_batch: Any,
) -> Tensor:
    """With the first three arguments bound, this is a `compute_loss_func` for Trainer."""
    logits = outputs.logits.float()
    if problem_type == SINGLE_LABEL:
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        losses = losses if weights is None else losses * logits.new_tensor(weights)[labels]
    else:
        measure: Any = F.mse_loss if problem_type == REGRESSION else F.binary_cross_entropy_with_logits
        losses = measure(logits, labels, reduction="none")
    return losses.sum() / (num_items_in_batch or labels.numel())
