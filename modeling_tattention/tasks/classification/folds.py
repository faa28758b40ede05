"""Splits examples so that a score is for the hardest unit that the data names: subjects, recordings or stretches."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from modeling_tattention.tasks.classification.copies import first_copies
from tattention_runtime.classification.windows import Windows
from tattention_runtime.data.series.examples import Examples

logger = logging.getLogger(__name__)

FOLDS = 4
SUBJECTS, SERIES, LEAVE_ONE_OUT = "held-out subjects", "held-out series", "leave-one-out"

Fold = tuple[np.ndarray, np.ndarray]  # the indices to train on, and those to score


def folds_of(examples: Examples, labels: np.ndarray, count: int = FOLDS) -> tuple[str, list[Fold]]:
    """Returns what is held out, and up to `count` folds. Whole series need none unless subjects have several."""
    subjects = examples.subjects or []
    if 1 < len(set(subjects)) < len(subjects) and (folds := subject_folds(subjects, labels, count)):
        held = SUBJECTS
    elif isinstance(examples, Windows):
        held, folds = examples.folds(labels, count)
    else:
        return LEAVE_ONE_OUT, []
    return held, without_copies(folds, examples.inputs, labels, examples if isinstance(examples, Windows) else None)


def dealt_folds(inputs: Sequence[Any], labels: np.ndarray) -> list[Fold]:
    """Deals out whole series with their copies, class by class, for data that names no larger unit."""
    copies = first_copies(inputs)
    firsts, members = np.unique(copies if copies.any() else np.arange(len(copies)), return_inverse=True)
    classes = labels[firsts] if labels.ndim == 1 else np.zeros(len(firsts), int)
    turns = np.lexsort((np.random.default_rng(0).permutation(len(firsts)), classes)).argsort()[members] % FOLDS
    return [(np.flatnonzero(turns != n), np.flatnonzero(turns == n)) for n in np.unique(turns)]


def subject_folds(subjects: Sequence[Any] | np.ndarray, labels: np.ndarray, count: int) -> list[Fold]:
    """Deals out whole subjects, class by class. Returns no folds if that cannot give a score.

    An example is not scored if its class has no subject outside its fold, since no model could get it right.
    """
    _, firsts, members = np.unique(np.asarray(subjects), return_index=True, return_inverse=True)
    classes = labels if labels.ndim == 1 else np.zeros(len(labels), int)  # numbers, or several labels
    turns = np.lexsort((-np.bincount(members), classes[firsts])).argsort()[members] % count
    folds = []
    for kept, held in ((np.flatnonzero(turns != turn), np.flatnonzero(turns == turn)) for turn in np.unique(turns)):
        scored = held[np.isin(classes[held], classes[kept])]
        if len(scored) and len(np.unique(labels[kept], axis=0)) >= min(2, len(np.unique(labels, axis=0))):
            folds.append((kept, scored))
    unscored = len(labels) - sum(len(scored) for _, scored in folds)
    if 2 * unscored > len(labels):
        logger.warning("most classes have only one subject, so the score cannot tell what a new subject gets")
        return []
    if unscored:
        logger.warning("%d example(s) are not scored, since no other subject has their class", unscored)
    return folds


def without_copies(folds: list[Fold], inputs: Sequence[Any], labels: np.ndarray, windows: Windows | None) -> list[Fold]:
    """Drops the training examples that copy a scored one, unless a class has no others."""
    classes = labels if labels.ndim == 1 else None
    firsts = first_copies(inputs, classes)

    def new(kept: np.ndarray, scored: np.ndarray) -> np.ndarray:
        is_new = ~np.isin(firsts[kept], firsts[scored])
        if classes is not None:
            is_new |= ~np.isin(classes[kept], classes[kept[is_new]])
        return kept[is_new] if len(windows.select(kept[is_new]).disjoint() if windows else kept[is_new]) > 1 else kept

    return [(new(kept, scored), scored) for kept, scored in folds]
