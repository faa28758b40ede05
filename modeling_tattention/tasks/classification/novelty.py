"""Fits a model's novelty score, and sets its threshold on examples that the score was not fitted to."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.models.reservoir.novelty import CENTRES, DIRECTIONS, Novelty
from modeling_tattention.tasks.classification.batches import cpu_features, poolings_of
from modeling_tattention.tasks.classification.fold_ridge import FoldRidge
from modeling_tattention.tasks.classification.ridge import Rows
from modeling_tattention.tasks.classification.sample import Sample

FALSE_ALARM_RATE = 0.02
LEAST_PENALTY = 0.1
DIRECTION_EXAMPLES, CENTRE_ROUNDS = 1500, 4
EXAMPLES_EACH = 8  # for each direction and each centre, so that none of them is an example
MIN_SUMMARY_SPREAD = 0.1  # normalised series all have one level and one spread
LEAST_LIMITS = (1e-3, 1.0)  # equal examples would leave only rounding errors
MISMATCH_MARGIN = 1.25  # its own limit lies so far beyond nearly all held-out examples
RARE_SHARE = 0.5  # of an average class: a class that is less than half of that counts for about that much
TERM_ROWS = 256  # at a time, since each is compared with every centre
FEW_EXAMPLES = 30  # held-out examples show only part of the tail: with so few, it is taken to reach twice as far


def has_novelty(model: ReservoirAttentionClassifier) -> bool:
    return model.config.vocab_size is None and not model.config.output_per_step


@torch.no_grad()
def fit_novelty(
    model: ReservoirAttentionClassifier, sample: Sample, rate: float, penalty: float = 0, refits: bool = True
) -> Tensor:
    """Sets the model's novelty so that a share `rate` of the folds' scored examples lie above 1, and returns theirs.

    If it `refits`, the model's is fitted to all examples, and otherwise it is the last fold's.
    """
    task, copies = sample.task, max(1, len(sample.varied) // 2)
    labels = task.labels if task.labels.ndim == 1 else np.zeros(len(task.labels), int)
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    # Or the few false alarms would all fall on a rare class, such as falls among daily activities.
    counts = torch.from_numpy((RARE_SHARE * sizes.mean() // sizes).clip(min=1).astype(int)[classes])
    distorted = poolings_of(model, sample.variations.distorted([*task.inputs] * copies, np.random.default_rng(2)))[0]
    features = cpu_features(model, torch.cat((*sample.varied[:copies], distorted))).float()
    targets = F.one_hot(torch.from_numpy(classes)).repeat(copies, 1)
    weights = torch.from_numpy(task.weights / task.weights.mean())
    weights = (weights.where(counts == 1, weights.maximum(counts)) / copies).repeat(2 * copies)
    subsets = task.subsets(2 * copies) + [torch.ones(len(features), dtype=torch.bool)] * refits
    ridge = FoldRidge(Rows(features, torch.cat((targets, 0 * targets)), weights), subsets)
    novelty, held_out, penalty = _new_novelty(model, targets.shape[1]), [], max(penalty, LEAST_PENALTY)
    for fold, (kept, held) in enumerate([*task.folds, *[(np.arange(len(classes)), None)] * refits]):
        _fit_surroundings(novelty, features[kept], sample.varied_summaries[:, kept], counts[kept])
        novelty.weight[:], novelty.bias[:] = ridge.solve(fold, penalty)
        if held is not None:
            own = cpu_features(model, sample.poolings[held]).float()
            held_out.append(_terms(novelty, F.linear(own, novelty.weight, novelty.bias), own, sample.summaries[held]))
    return _finished(model, novelty, torch.cat(held_out), counts[task.scored], rate)


@torch.no_grad()
def fit_quick_novelty(
    model: ReservoirAttentionClassifier,
    poolings: Tensor,
    summaries: Tensor,
    readout: tuple[Tensor, Tensor, Tensor] | None,
) -> None:
    """Sets the novelty from what a leave-one-out fit has at hand. Half of the examples set only the threshold.

    `readout` has the weight, the bias and the leave-one-out scores of a ridge for classes, which saw no distortions.
    """
    features = cpu_features(model, poolings).float()
    novelty = _new_novelty(model, 1 if readout is None else len(readout[1]))
    scores = torch.ones(len(features), 1)
    if readout is not None:
        novelty.weight[:], novelty.bias[:], scores = *readout[:2], readout[2].float()
    counts = torch.ones(len(features), dtype=torch.long)
    _fit_surroundings(novelty, features[::2], summaries[None, ::2], counts[::2])
    terms = _terms(novelty, scores[1::2], features[1::2], summaries[1::2])
    _finished(model, novelty, terms, counts[1::2], FALSE_ALARM_RATE)


def _terms(novelty: Novelty, *columns: Tensor) -> Tensor:
    return torch.cat([novelty.terms(*rows) for rows in zip(*(x.split(TERM_ROWS) for x in columns), strict=True)])


def _new_novelty(model: ReservoirAttentionClassifier, classes: int) -> Novelty:
    model.config.novelty_classes = classes
    with torch.device("cpu"):
        return Novelty(model.config).float()


def _fit_surroundings(novelty: Novelty, features: Tensor, summaries: Tensor, counts: Tensor) -> None:
    """Sets the principal directions of `features` [N, F], and the centres of `summaries` [copies, N, ·].

    Each example `counts` so many times.
    """
    random, count = torch.Generator().manual_seed(0), len(features) // EXAMPLES_EACH
    repeated = torch.repeat_interleave(counts)
    features = features[repeated[:: math.ceil(len(repeated) / DIRECTION_EXAMPLES)]]
    mixtures = torch.randn(min(count, DIRECTIONS, features.shape[1] // 2), len(features), generator=random)
    for _ in range(2):  # subspace iteration
        directions = torch.linalg.qr((mixtures @ features).T).Q.T
        mixtures = directions @ features.T
    novelty.directions.zero_()[: len(directions)] = directions

    spread, novelty.summary_norm.centre[:] = torch.std_mean(summaries := summaries.flatten(0, 1), dim=0, correction=0)
    novelty.summary_norm.spread[:] = spread.clamp(min=MIN_SUMMARY_SPREAD)
    points = novelty.summary_norm(summaries)
    turns = torch.randperm(len(points), generator=random).argsort() / counts.repeat(len(points) // len(counts))
    centres = points[turns.argsort()[: min(max(1, count), CENTRES)]]
    for _ in range(CENTRE_ROUNDS):  # k-means, in which a centre of one point goes
        members = F.one_hot(torch.cdist(points, centres).argmin(1)).T.float()
        members = members[members.sum(1) > min(1, len(points) - 1)]
        centres = members @ points / members.sum(1, keepdim=True)
    novelty.centres[:] = centres[torch.arange(CENTRES) % len(centres)]


def _finished(
    model: ReservoirAttentionClassifier, novelty: Novelty, terms: Tensor, counts: Tensor, rate: float
) -> Tensor:
    """Sets the limits from the held-out `terms` [N, 2], gives the model its novelty, and returns theirs."""
    products, mismatches = terms.repeat_interleave(counts, 0).T
    most = MISMATCH_MARGIN * mismatches.quantile(1 - rate / 10, interpolation="higher")
    limit = products.where(mismatches <= most, products.max()).quantile(1 - rate, interpolation="higher")
    limits = torch.stack((limit, most))
    limits += (limits - terms.median(0).values) * FEW_EXAMPLES / len(terms)
    novelty.limits[:] = limits.clamp(min=torch.tensor(LEAST_LIMITS))
    held_out = (terms / novelty.limits).amax(1)
    model.novelty = novelty.to(model.device)
    return held_out
