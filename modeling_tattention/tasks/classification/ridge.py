"""Weighted ridge regression in one pass over the data, with its leave-one-out predictions.

Shapes: N examples, F features, O outputs. All is in float64, but for products of float32 features with each other.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# Penalties to try, for each unit of the features' total variance.
PENALTIES = tuple(10 ** (half / 2) for half in range(-8, 4))
COLUMNS = 512  # features at a time, whose copies stay in the cache
BOLDNESS = 3  # how many of MacKay's updates the one step of `relevance` stands for
FOLDS = 5


class Rows(NamedTuple):
    features: Tensor  # [N, F]
    targets: Tensor  # [N, O]
    weights: Tensor  # [N], positive, and 1 on average


class Ridge(NamedTuple):
    weight: Tensor  # [O, F]
    bias: Tensor  # [O]
    penalty: float  # for each unit of the features' total variance
    held_out: Tensor  # for each example of the sample, the prediction of the fit to all other examples
    error: float  # their mean squared error
    mean: Tensor  # [O], of all targets
    mass: float  # of all weights


class _System(NamedTuple):
    """The centred problem. A row of `x` and `y`, which are the sample's, is scaled by the root of its weight."""

    matrix: Tensor  # XᵀX [F, F], or in the dual, where there is no `x`, X·Xᵀ [N, N]
    right: Tensor  # XᵀY, or in the dual Y
    x: Tensor | None
    y: Tensor
    x_mean: Tensor
    y_mean: Tensor
    mass: float  # of all weights

    @property
    def variance(self) -> float:
        return float(self.matrix.trace()) / self.mass or 1.0

    def readout(self, solution: Tensor, sample: Rows) -> tuple[Tensor, Tensor]:
        weight = solution.T
        if self.x is None:
            dual = weight * sample.weights.sqrt()
            weight = torch.cat([dual @ part.double() for part in sample.features.split(COLUMNS, dim=1)], dim=1)
            weight -= dual.sum(1, keepdim=True) * self.x_mean
        return weight, self.y_mean - weight @ self.x_mean


def fit_ridge(sample: Rows, more: Iterable[Rows] = ()) -> Ridge:
    """Fits a sample and any `more` batches. The sample's leave-one-out error picks the penalty.

    Further batches are only summed, so memory does not grow with their number. The bias is not penalised.
    """
    # With XᵀX = V·diag(spectrum)·Vᵀ, a penalty only rescales the directions. X·Xᵀ has the same spectrum.
    system = _system(sample, more)
    spectrum, basis = torch.linalg.eigh(system.matrix)
    moments, rotated = basis.T @ system.right, basis if system.x is None else system.x @ basis
    squares, gains = rotated.square(), spectrum.clamp_(min=0) if system.x is None else 1

    def residuals(penalty: float) -> Tensor:
        """Leaving an example out divides its residual by 1 − its leverage."""
        kept = gains / (spectrum + penalty * system.variance)
        leverage = sample.weights / system.mass + squares @ kept
        return (system.y - rotated @ (kept[:, None] * moments)) / (1 - leverage)[:, None]

    error, penalty = min((float(residuals(penalty).square().mean()), penalty) for penalty in PENALTIES)
    solution = basis @ (moments / (spectrum + penalty * system.variance)[:, None])
    held_out = sample.targets - residuals(penalty) / sample.weights.sqrt()[:, None]
    return Ridge(*system.readout(solution, sample), penalty, held_out, error, system.y_mean, system.mass)


def solve_ridge(sample: Rows, more: Iterable[Rows], penalty: float) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias for a known penalty, which takes far less time than choosing one."""
    system = _system(sample, more)
    system.matrix.diagonal().add_(penalty * system.variance)
    return system.readout(torch.linalg.solve(system.matrix, system.right), sample)


def _system(sample: Rows, more: Iterable[Rows]) -> _System:
    features, weights, roots = sample.features, sample.weights, sample.weights.sqrt()[:, None]
    mass, more = float(weights.sum()), _joined(more)
    x_mean, y_mean = (weights / mass).to(features) @ features, weights @ sample.targets.double() / mass
    y, following = (sample.targets - y_mean) * roots, next(more, None)
    if following is None and len(features) <= features.shape[1]:
        gram = y.new_zeros(len(y), len(y))
        for part, centre in zip(features.split(COLUMNS, dim=1), x_mean.split(COLUMNS), strict=True):
            gram += (centred := part - centre) @ centred.T
        return _System(weighted_gram(gram, weights), y, None, y, x_mean.double(), y_mean, mass)

    # Centred on the sample, so that the sums of squares lose no digits to an offset.
    xx, xy, mass = y.new_zeros(len(x_mean), len(x_mean)), y.new_zeros(len(x_mean), len(y_mean) + 1), 0.0
    y_sum = torch.zeros_like(y_mean)
    for batch in chain([sample], [following] if following else [], more):
        scales = batch.weights.sqrt()[:, None]
        x, targets = (batch.features - x_mean).mul_(scales.to(features)), batch.targets - y_mean
        for start in range(0, len(xx), COLUMNS):  # the lower half
            xx[start : start + COLUMNS, : start + COLUMNS] += x[:, start : start + COLUMNS].T @ x[:, : start + COLUMNS]
        xy += x.T.double() @ (F.pad(targets, (0, 1), value=1) * scales)
        y_sum, mass = y_sum + batch.weights @ targets, mass + float(batch.weights.sum())
    x_shift, y_shift = xy[:, -1] / mass, y_sum / mass
    xx = xx.tril_().add_(xx.tril(-1).T).addr_(x_shift, x_shift, alpha=-mass)
    xy, x_mean = xy[:, :-1].addr(x_shift, y_shift, alpha=-mass), x_mean + x_shift
    return _System(xx, xy, (features - x_mean).mul_(roots), y - roots * y_shift, x_mean, y_mean + y_shift, mass)


def _joined(batches: Iterable[Rows]) -> Iterator[Rows]:
    """Joins small batches, so that multiplying their rows outweighs adding up the products."""
    parts: list[Rows] = []
    for batch in batches:
        parts.append(batch)
        if sum(len(part.weights) for part in parts) >= 2 * COLUMNS:
            yield concatenated(parts)
            parts = []
    if parts:
        yield concatenated(parts)


def concatenated(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(torch.cat, zip(*parts, strict=True)))


def weighted_gram(gram: Tensor, weights: Tensor) -> Tensor:
    """X·Xᵀ [N, N] as it would be with X centred exactly, and each row times the root of its weight."""
    shares, roots = weights / weights.sum(), weights.sqrt()
    means = gram @ shares
    return (gram - means).sub_(means[:, None] - means @ shares).mul_(roots).mul_(roots[:, None])


def relevance(grams: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """For blocks b of features, given as X_b·X_bᵀ: factors for their variances that make the targets likelier.

    Read as a Gaussian process, ridge regression has the covariance K = Σ X_b·X_bᵀ + penalty. With A = K⁻¹·Y, MacKay's
    update scales a block by ‖X_bᵀ·A‖² / trace(K⁻¹·X_b·X_bᵀ): what it explains, over what it would explain by chance.
    """
    gram, roots = weighted_gram(grams.sum(0).double(), weights), weights.sqrt()[:, None]
    if (variance := float(gram.trace() / weights.sum())) <= 0:
        return grams.new_ones(len(grams))
    # The bias is a direction of all but boundless variance.
    spectrum, basis = torch.linalg.eigh(gram.addr_(roots[:, 0], roots[:, 0], alpha=1e4 * variance))
    moments, squares = basis.T @ (roots * (targets - weights @ targets / weights.sum())), basis.square()

    def error(inverse: Tensor) -> float:
        return float((basis @ (inverse * moments) / (squares @ inverse)).square().sum())

    inverse = min((1 / (spectrum.clamp(min=0) + penalty * variance)[:, None] for penalty in PENALTIES), key=error)
    dual, whitened = (roots * (basis @ (inverse * moments))).float(), (roots * basis * inverse.sqrt().T).float()
    explained, by_chance = (grams.flatten(1) @ (root @ root.T).flatten() for root in (dual, whitened))
    ratios = explained / by_chance * (by_chance.sum() / explained.sum())
    return ratios.nan_to_num(1.0).clamp(0.1, 10) ** BOLDNESS


def cross_fitted(grams: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Returns leave-one-out predictions under a `relevance` that was found without the example that is left out.

    Under that of all examples, leave-one-out gets 55% of a few dozen series of noise right.
    """
    held_out, folds, roots = targets.clone(), torch.arange(len(targets)) % FOLDS, weights.sqrt()[:, None]
    centred = roots * (targets - weights @ targets / weights.sum())
    for is_held in (folds == fold for fold in folds.unique()):
        factors = relevance(grams[:, ~is_held][:, :, ~is_held], targets[~is_held], weights[~is_held])
        gram = weighted_gram(torch.tensordot(factors, grams, 1).double(), weights)
        variance = max(float(gram.trace() / weights.sum()), 1e-9)  # equal examples leave only rounding errors
        gram.addr_(roots[:, 0], roots[:, 0], alpha=1e4 * variance).diagonal().add_(penalty * variance)
        inverse = gram.inverse()
        held_out[is_held] -= (inverse @ centred / inverse.diagonal()[:, None] / roots)[is_held]
    return held_out
