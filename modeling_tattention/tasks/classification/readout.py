"""Trains a reservoir classifier in closed form: the units stay as they are, and ridge regression gives the readout."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

from modeling_tattention.models.reservoir.modeling import IGNORED, ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.batches import cpu_features, length_batches
from modeling_tattention.tasks.classification.calibration import sigmoid_scales, softmax_scales, unbiased_scores
from modeling_tattention.tasks.classification.copies import first_copies
from modeling_tattention.tasks.classification.novelty import fit_quick_novelty, has_novelty
from modeling_tattention.tasks.classification.ridge import (
    Ridge,
    Rows,
    concatenated,
    cross_fitted,
    fit_ridge,
    solve_ridge,
)
from modeling_tattention.tasks.classification.statistics import (
    FEW_EXAMPLES,
    fit_feature_statistics,
    fit_input_statistics,
    fit_targets,
)
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL

FEW_COPIES = 0.02  # a share that moves a score by a point or two at most, which is not worth a second fit


class ReadoutFit(NamedTuple):
    """Leave-one-out results, of a random sample if the examples outnumber the features.

    They cover one of several copies, and no example that is alone in its class.
    """

    logits: Tensor
    labels: Tensor
    error: float  # mean squared, before calibration


@torch.no_grad()
def fit_readout(
    model: ReservoirAttentionClassifier,
    inputs: Sequence[Any],
    labels: Sequence[Any],
    *,
    choose_squashing: bool = False,
    sample_weight: Any = None,
    disjoint: Sequence[int] | np.ndarray | None = None,
) -> ReadoutFit:
    """Sets the model's readout by ridge regression, and leaves the model in evaluation mode.

    Each of `inputs` is a standardised series [time, channels] or a list of token ids, without padding. `labels` are
    what the model's `forward` takes. Leave-one-out picks the penalty and calibrates the probabilities. Of inputs
    that are copies or near copies of each other, only one takes part in it; the readout is then fitted to all.
    Inputs are fetched a pool at a time, so memory stops growing once the examples outnumber the features. With fewer
    examples than that, a fit hardly feels their weights, which then act mostly through the calibration's offsets.
    A model of series also gets its novelty score.

    Args:
        choose_squashing: Also sets the config's `squash_features`.
        sample_weight: How much each input counts.
        disjoint: If inputs overlap, the indices of some that do not. Only they take part in leave-one-out.
    """
    if len(inputs) != len(labels):
        raise ValueError(f"there are {len(inputs)} inputs but {len(labels)} labels")
    weights = np.ones(len(inputs)) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if weights.shape != (len(inputs),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"sample_weight must hold a finite number of at least 0 for each of the {len(inputs)} inputs")
    model.eval()
    if len(inputs) and not model.model.input_norm.centre.any():  # units trained with other statistics must keep them
        fit_input_statistics(model, inputs)
    everyone = np.flatnonzero(weights)
    judged = everyone if disjoint is None else np.intersect1d(everyone, disjoint)
    if len(judged) > 2 and not model.config.output_per_step:
        judged = _without_copies(model, inputs, labels, judged)
    weights = weights * len(judged) / (weights[judged].sum() or 1)

    summaries: list[Tensor] = []
    sample, more = _sample_and_rest(model, _pooled_batches(model, inputs, labels, weights, judged, summaries))
    ridge = _best_ridge(model, sample, more, choose_squashing)
    factor, offset, fit = _calibrated(model, ridge, sample)
    weight, bias, penalty = ridge.weight, ridge.bias, ridge.penalty * weights.sum() / len(judged)
    first = sample.features
    if len(judged) < len(everyone):  # an example that is all but repeated needs the penalty as many times
        kept, rest = ([sample], np.setdiff1d(everyone, judged)) if more is None else ([], everyone)
        sample, more = _sample_and_rest(model, chain(kept, _pooled_batches(model, inputs, labels, weights, rest)))
        if disjoint is None:  # copies count once only in the score and the penalty
            fit_feature_statistics(model, _regression(model, sample))
        weight, bias = solve_ridge(*_standardised(model, sample, more), penalty)
    if model.config.problem_type == REGRESSION:
        offset = -torch.from_numpy(fit_targets(model.config, sample.targets.numpy(), scales=False))
    model.score.weight.copy_(weight * factor[:, None])
    model.score.bias.copy_(bias * factor + offset)
    model.drop_novelty()
    if has_novelty(model):
        readout = (weight, bias, ridge.held_out) if model.config.problem_type == SINGLE_LABEL else None
        fit_quick_novelty(model, first, torch.cat(summaries)[: len(first)], readout)
    return fit


def _without_copies(
    model: ReservoirAttentionClassifier, inputs: Sequence[Any], labels: Sequence[Any], indices: np.ndarray
) -> np.ndarray:
    answers = np.stack([np.asarray(labels[index]) for index in indices.tolist()])
    has_classes = model.problem_type(torch.from_numpy(answers)) == SINGLE_LABEL
    examples = Subset[Any](cast(Any, inputs), indices.tolist())
    firsts = np.unique(first_copies(cast(Any, examples), answers.ravel() if has_classes else None))
    return indices[firsts] if 1 < len(firsts) < (1 - FEW_COPIES) * len(indices) else indices


def _best_ridge(
    model: ReservoirAttentionClassifier, sample: Rows, more: Iterable[Rows] | None, choose_squashing: bool
) -> Ridge:
    """Fits the ridge, and sets how the model standardises its features."""

    def fit(is_squashed: bool, more: Iterable[Rows] | None) -> Ridge:
        model.config.squash_features = is_squashed
        grams = fit_feature_statistics(model, _regression(model, sample))
        rows, rest = _standardised(model, sample, more)
        ridge = fit_ridge(rows, rest)
        if grams is None or more is not None or len(rows.weights) > FEW_EXAMPLES:
            return ridge
        return ridge._replace(held_out=cross_fitted(grams, rows.targets, rows.weights, ridge.penalty))

    if not choose_squashing:
        return fit(model.config.squash_features, more)
    plain, squashed = fit(False, None), fit(True, None)
    return squashed if squashed.error < plain.error and more is None else fit(squashed.error < plain.error, more)


def _standardised(
    model: ReservoirAttentionClassifier, sample: Rows, more: Iterable[Rows] | None
) -> tuple[Rows, Iterable[Rows]]:
    def standardised(rows: Rows) -> Rows:
        features = cpu_features(model, rows.features)
        # Shares are coarser than float32. Other poolings are smooth, and the fit rests on their small differences.
        return _regression(model, rows)._replace(
            features=features if model.config.pooling == "shares" else features.double()
        )

    return standardised(sample), map(standardised, more or ())


def _regression(model: ReservoirAttentionClassifier, rows: Rows) -> Rows:
    """Returns the rows with their labels as numbers to regress on."""
    labels = rows.targets
    if model.config.problem_type == SINGLE_LABEL:
        labels = F.one_hot(labels.long().view(len(labels)), model.num_labels)
    return rows._replace(targets=labels.double().view(len(labels), model.num_labels))


def _calibrated(model: ReservoirAttentionClassifier, ridge: Ridge, sample: Rows) -> tuple[Tensor, Tensor, ReadoutFit]:
    """Returns the factors and the offsets that make logits of the ridge's scores, and the leave-one-out results."""
    rows, labels, ones = _regression(model, sample), sample.targets, torch.ones_like(ridge.bias)
    if model.config.problem_type == REGRESSION:
        return ones, 0 * ones, ReadoutFit(ridge.held_out, labels, ridge.error)
    scores, (_, targets, weights) = unbiased_scores(ridge, rows, model.config.problem_type == SINGLE_LABEL), rows
    if model.config.problem_type == MULTI_LABEL:
        factor, offset = sigmoid_scales(scores, targets, weights)
        return factor, offset, ReadoutFit(scores * factor + offset, labels, ridge.error)
    # Once the only example of a class is left out, there is no such class to predict.
    has_others = targets @ ridge.mean * ridge.mass > (1 + 1e-6) * weights
    scores, targets, weights, labels = (part[has_others] for part in (scores, targets, weights, labels))
    scale, offset = softmax_scales(scores, targets, weights) if len(scores) else (1.0, 0 * ones)
    return scale * ones, offset, ReadoutFit(scores * scale + offset, labels, ridge.error)


def _sample_and_rest(
    model: ReservoirAttentionClassifier, batches: Iterator[Rows]
) -> tuple[Rows, Iterator[Rows] | None]:
    """Returns the first rows, as many as there are features, and any batches that are still to come."""
    parts, count = [], 0
    for batch in batches:
        parts.append(batch)
        if (count := count + len(batch.weights)) >= model.config.pooled_size:
            break
    if count < 2:
        raise ValueError("at least two labelled examples are needed")
    return concatenated(parts), None if count < model.config.pooled_size else batches


def _pooled_batches(
    model: ReservoirAttentionClassifier,
    inputs: Sequence[Any],
    labels: Sequence[Any],
    weights: np.ndarray,
    chosen: np.ndarray,
    summaries: list[Tensor] | None = None,
) -> Iterator[Rows]:
    """Yields a row for each example or labelled step. The first pool is a random sample, which gets its `summaries`."""
    order, size = np.random.default_rng(0).permutation(chosen), model.config.pooled_size
    starts = range(0, len(order), size)
    pools = (length_batches(model.config, model.device, inputs, order[start : start + size]) for start in starts)
    for indices, batch in chain.from_iterable(pools):
        outputs = model.model(**batch, use_cache=False, pooled_only=True)
        poolings, is_labelled = outputs.pooler_output, torch.ones(len(indices), dtype=torch.bool)
        answers, counted = [np.asarray(labels[index]) for index in indices], weights[indices]
        if model.config.output_per_step:
            poolings = poolings[batch["attention_mask"].bool()] if "attention_mask" in batch else poolings.flatten(0, 1)
            targets, counted = torch.from_numpy(np.concatenate(answers)), counted.repeat(list(map(len, answers)))
            if len(targets) != len(poolings):
                raise ValueError("with output_per_step, each input needs a label for each of its steps")
            problem = model.problem_type(targets[None])
        else:
            targets = torch.from_numpy(np.stack(answers))
            problem = model.problem_type(targets)
        if not (targets.isfinite().all() and poolings.sum().isfinite()):
            raise ValueError("a label, or an output of the units, is not finite")
        rows = Rows(poolings.cpu(), targets, torch.from_numpy(counted))
        if (model.config.output_per_step or problem != REGRESSION) and (targets == IGNORED).any():
            is_labelled = (targets != IGNORED).view(len(targets), -1).all(1)
            rows = Rows(*(part[is_labelled] for part in rows))
        if summaries is not None and has_novelty(model) and sum(map(len, summaries)) < size:
            summaries.append(outputs.summary.cpu()[is_labelled])
        yield rows
