"""Fits a readout whose variation, penalty and calibration are chosen on held-out subjects or recordings.

Leave-one-out would keep an example's neighbours and its person in the training data. So it picks too small a penalty
and too sure probabilities, and sees no gain in any variation.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_tattention.models.reservoir.configuration import VARIATIONS
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.batches import cpu_features, poolings_of
from modeling_tattention.tasks.classification.calibration import sigmoid_scales, softmax_scales
from modeling_tattention.tasks.classification.fold_ridge import FoldRidge
from modeling_tattention.tasks.classification.motion import MIRRORS, Variations
from modeling_tattention.tasks.classification.ridge import Rows, concatenated, solve_ridge
from modeling_tattention.tasks.classification.sample import Sample, Task
from modeling_tattention.tasks.classification.statistics import FEW_EXAMPLES, fit_feature_statistics, fit_targets
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL

logger = logging.getLogger(__name__)

USUAL_PENALTY, PENALTY_STEP, MOST_STEPS = 0.1, 4, 6  # the search starts at the first, and goes either way
GAIN = 0.002  # the share of the loss that a step must save
TRIAL_EXAMPLES, TRIAL_COPIES = 2000, 2
# A trial on part of the data overrates what a mirror costs, by about this share of the loss.
MIRROR_ALLOWANCE = 0.04
MIRROR_HANDICAP = 0.01  # the share of the loss that each mirrored axis must save, since it blurs left and right
UNTESTED_FACTOR = 8  # for a label that no fold can test: its log odds are this times its score's lead over 1/2


class Scores(NamedTuple):
    """What the folds give for their scored examples, in turn."""

    loss: float
    logits: Tensor
    factor: Tensor  # of the calibration, for each output
    offset: Tensor


class HeldOutFit(NamedTuple):
    logits: Tensor
    scored: np.ndarray  # the indices of their examples
    penalty: float


@torch.no_grad()
def best_variation(model: ReservoirAttentionClassifier, task: Task) -> str:
    """Tries each variation on a small `model`, with the same random draws, and returns the best."""
    is_part, task, losses = len(task.inputs) > TRIAL_EXAMPLES, task.part(TRIAL_EXAMPLES)[0], {}
    model.config.variation = "none"
    plain = Sample.of(model, task)
    for variation in VARIATIONS:
        model.config.variation, sample = variation, plain
        if variation != "none":
            inputs = plain.variations.varied([*plain.task.inputs] * TRIAL_COPIES, np.random.default_rng(0))
            sample = replace(plain, varied=poolings_of(model, inputs)[0].unflatten(0, (TRIAL_COPIES, -1)))
        losses[variation] = _folded(model, sample)[1](USUAL_PENALTY).loss
    logger.info("held-out loss by variation: %s", ", ".join(f"{name} {loss:.3g}" for name, loss in losses.items()))
    return preferred(losses, is_part)


def preferred(losses: dict[str, float], is_part: bool) -> str:
    """Returns the variation to keep, by the `losses` of a trial on all of the data or on part of it."""

    def judged(name: str) -> float:
        mirrors = np.count_nonzero(MIRRORS.get(name, 0))
        return losses[name] * (1 + MIRROR_HANDICAP * mirrors - MIRROR_ALLOWANCE * (is_part and mirrors > 0))

    return min(losses, key=judged)


@torch.no_grad()
def fit_on_folds(
    model: ReservoirAttentionClassifier, task: Task, sample: Sample, choose_squashing: bool = False
) -> HeldOutFit:
    """Sets the readout from all examples of the task, with the penalty and calibration that suit the folds."""
    if choose_squashing:

        def loss(is_squashed: bool) -> float:
            model.config.squash_features = is_squashed
            return _folded(model, sample)[1](USUAL_PENALTY).loss

        model.config.squash_features = min((False, True), key=loss)
    is_whole = len(sample.indices) == len(task.inputs)
    by_relevance = (task.effective_size or len(task.inputs)) > FEW_EXAMPLES  # it sees the scored examples' labels
    ridge, scores_at = _folded(model, sample, with_all=is_whole, by_relevance=by_relevance)
    penalty = _best_penalty(lambda penalty: scores_at(penalty).loss)
    if is_whole:
        weight, bias = ridge.solve(-1, penalty)
    else:  # the sample's penalty is kept for each example, since the others may all but repeat it
        rows, rest = ridge.rows, _other_rows(model, task, sample)
        if len(rows.weights) + len(task.inputs) - len(sample.indices) <= model.config.pooled_size:
            rows = concatenated([rows, *rest])  # which gives a system as small as the rows are few
        weight, bias = solve_ridge(rows, rest, penalty * len(task.inputs) / len(sample.indices))
    _, logits, factor, offset = scores_at(penalty)
    if model.config.problem_type == REGRESSION:
        offset = -torch.from_numpy(fit_targets(model.config, task.labels, scales=False))
    model.score.weight.copy_(weight * factor[:, None])
    model.score.bias.copy_(bias * factor + offset)
    return HeldOutFit(logits, sample.indices[sample.task.scored], penalty)


def standardised(model: ReservoirAttentionClassifier, poolings: Tensor) -> Tensor:
    """Returns the features on the CPU, in float64 if the fit rests on their small differences."""
    features = cpu_features(model, poolings)
    return (
        features if model.config.pooling == "shares" and model.config.problem_type != REGRESSION else features.double()
    )


def _targets(model: ReservoirAttentionClassifier, labels: np.ndarray) -> Tensor:
    targets = torch.from_numpy(labels)
    return (F.one_hot(targets, model.num_labels) if model.config.problem_type == SINGLE_LABEL else targets).double()


def _folded(
    model: ReservoirAttentionClassifier, sample: Sample, with_all: bool = False, by_relevance: bool = False
) -> tuple[FoldRidge, Callable[[float], Scores]]:
    """Standardises the model's features. Returns the folds' ridges, and what gives their scores at a penalty."""
    task, copies, poolings = sample.task, len(sample.varied), sample.varied.flatten(0, 1)
    targets, weights = _targets(model, task.labels), torch.from_numpy(task.weights / task.weights.mean())
    fit_feature_statistics(model, Rows(sample.varied[0], targets, weights), by_relevance)
    rows = Rows(standardised(model, poolings), targets.repeat(copies, 1), weights.repeat(copies) / copies)
    ridge = FoldRidge(rows, task.subsets(copies) + [torch.ones(len(poolings), dtype=torch.bool)] * with_all)
    features, scored = standardised(model, sample.poolings).double(), task.scored

    @cache
    def scores_at(penalty: float) -> Scores:
        scores = [F.linear(features[held], *ridge.solve(fold, penalty)) for fold, (_, held) in enumerate(task.folds)]
        return _calibrated(model.config.problem_type, task, Rows(torch.cat(scores), targets[scored], weights[scored]))

    return ridge, scores_at


def _calibrated(problem_type: str | None, task: Task, held_out: Rows) -> Scores:
    """`held_out` has the ridges' scores in the place of features."""
    scores, targets, weights = held_out
    ones = torch.ones_like(scores[0])
    if problem_type == REGRESSION:
        factor, offset, losses = ones, 0 * ones, (scores - targets).square().mean(1)
    elif problem_type == MULTI_LABEL:
        (factor, offset), is_tested = sigmoid_scales(scores, targets, weights), _are_tested(task)
        factor, offset = factor.where(is_tested, UNTESTED_FACTOR), offset.where(is_tested, -UNTESTED_FACTOR / 2)
        losses = F.binary_cross_entropy_with_logits(scores * factor + offset, targets, reduction="none")
        losses = (losses * is_tested).mean(1)
    else:
        scale, offset = softmax_scales(scores, targets, weights)
        factor, losses = scale * ones, F.cross_entropy(scores * scale + offset, targets, reduction="none")
    return Scores(float(weights @ losses / weights.sum()), scores * factor + offset, factor, offset)


def _are_tested(task: Task) -> Tensor:
    """Marks each of several labels that some fold both learns and scores, and likewise its absence.

    The folds would only ever miss a label of one subject or one stretch, and so calibrate it never to be given.
    """
    sides = np.stack((task.labels > 0, task.labels == 0), axis=1)  # [examples, 2, labels]
    return torch.from_numpy(np.any([sides[kept].any(0) & sides[held].any(0) for kept, held in task.folds], 0).all(0))


def _best_penalty(loss: Callable[[float], float]) -> float:
    """Walks from the usual penalty while the loss falls. Each step costs a factorisation for each fold."""
    penalty = USUAL_PENALTY
    for step in (PENALTY_STEP, 1 / PENALTY_STEP):
        for _ in range(MOST_STEPS):
            if not loss(penalty * step) < (1 - GAIN) * loss(penalty):
                break
            penalty *= step
    return penalty


def _other_rows(model: ReservoirAttentionClassifier, task: Task, sample: Sample) -> Iterator[Rows]:
    """Yields a varied copy of each example that is not in the sample, a pool at a time."""
    others, size = np.setdiff1d(np.arange(len(task.inputs)), sample.indices), model.config.pooled_size
    variations, random = Variations(model.config, task.channel_names), np.random.default_rng(1)
    for pool in np.split(others, range(size, len(others), size)):
        poolings = poolings_of(model, variations.varied([task.inputs[index] for index in pool], random))[0]
        weights = torch.from_numpy(task.weights[pool] / sample.task.weights.mean())
        yield Rows(standardised(model, poolings), _targets(model, task.labels[pool]), weights)
