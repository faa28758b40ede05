"""Weighted ridge regression in one pass over the data, with its leave-one-out predictions.

Shapes: N examples, F features, O outputs. All is in float64, but for products of float32 features with each other.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

# Penalties to try, for each unit of the features' total variance.
PENALTIES = tuple(10 ** (half / 2) for half in range(-8, 4))
COLUMNS = 512  # features at a time, whose copies stay in the cache
BOLDNESS = 3  # how many of MacKay's updates the one step of `relevance` stands for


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


def fit_ridge(sample: Rows, more: Iterable[Rows] = (), penalties: Sequence[float] = PENALTIES) -> Ridge:
    """Fits a sample and any `more` batches. The sample's leave-one-out error picks the penalty.

    Further batches are only summed, so memory does not grow with their number. The bias is not penalised.
    """
    features, weights, roots = sample.features, sample.weights, sample.weights.sqrt()[:, None]
    mass = float(weights.sum())
    x_mean, y_mean = (weights / mass).to(features) @ features, weights @ sample.targets.double() / mass
    y, more = (sample.targets - y_mean) * roots, iter(more)
    following = next(more, None)

    # With XᵀX = V·diag(spectrum)·Vᵀ, a penalty only rescales the directions. `rotated` is X·V and `moments` is VᵀXᵀY.
    if is_dual := following is None and len(features) <= features.shape[1]:
        gram = y.new_zeros(len(y), len(y))
        for part, centre in zip(features.split(COLUMNS, dim=1), x_mean.split(COLUMNS), strict=True):
            gram += (centred := part - centre) @ centred.T
        spectrum, basis = torch.linalg.eigh(_weighted(gram, weights))  # the same spectrum, from the smaller matrix
        lengths = spectrum.clamp_(min=0).sqrt()
        rotated, moments = basis * lengths, lengths[:, None] * (basis.T @ y)
    else:  # centred on the sample, so that the sums of squares lose no digits to an offset
        x = (features - (x_mean := x_mean.double())).mul_(roots)
        xx, xy, x_sum, y_sum = x.T @ x, x.T @ y, roots[:, 0] @ x, torch.zeros_like(y_mean)
        for batch in chain([following] if following else [], more):
            x_more, y_more = batch.features - x_mean, batch.targets - y_mean
            xx.addmm_(weighted := x_more.T * batch.weights, x_more)
            xy.addmm_(weighted, y_more)
            x_sum, y_sum = x_sum + weighted.sum(1), y_sum + batch.weights @ y_more
            mass += float(batch.weights.sum())
        x_shift, y_shift = x_sum / mass, y_sum / mass
        x, y, x_mean, y_mean = x.sub_(roots * x_shift), y - roots * y_shift, x_mean + x_shift, y_mean + y_shift
        spectrum, basis = torch.linalg.eigh(xx.addr_(x_shift, x_shift, alpha=-mass))
        rotated, moments = x @ basis, basis.T @ xy.addr_(x_shift, y_shift, alpha=-mass)

    variance, squares = float(spectrum.clamp_(min=0).sum()) / mass or 1.0, rotated.square()

    def residuals(penalty: float) -> Tensor:
        """Leaving an example out divides its residual by 1 − its leverage."""
        inverse = 1 / (spectrum + penalty * variance)
        return (y - rotated @ (inverse[:, None] * moments)) / (1 - weights / mass - squares @ inverse)[:, None]

    error, penalty = min((float(residuals(penalty).square().mean()), penalty) for penalty in penalties)
    inverse = 1 / (spectrum + penalty * variance)[:, None]
    if is_dual:
        dual = (roots * (basis @ (inverse * (basis.T @ y)))).T
        weight = torch.cat([dual @ part.double() for part in features.split(COLUMNS, dim=1)], dim=1)
        weight -= dual.sum(1, keepdim=True) * x_mean
    else:
        weight = (basis @ (inverse * moments)).T
    held_out = sample.targets - residuals(penalty) / roots
    return Ridge(weight, y_mean - weight @ x_mean.double(), penalty, held_out, error)


def _weighted(gram: Tensor, weights: Tensor) -> Tensor:
    """X·Xᵀ [N, N] as it would be with X centred exactly, and each row times the root of its weight."""
    shares, roots = weights / weights.sum(), weights.sqrt()
    means = gram @ shares
    return (gram - means).sub_(means[:, None] - means @ shares).mul_(roots).mul_(roots[:, None])


def relevance(grams: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """For blocks b of features, given as X_b·X_bᵀ: factors for their variances that make the targets likelier.

    Read as a Gaussian process, ridge regression has the covariance K = Σ X_b·X_bᵀ + penalty. With A = K⁻¹·Y, MacKay's
    update scales a block by ‖X_bᵀ·A‖² / trace(K⁻¹·X_b·X_bᵀ): what it explains, over what it would explain by chance.
    """
    gram, roots = _weighted(grams.sum(0).double(), weights), weights.sqrt()[:, None]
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
