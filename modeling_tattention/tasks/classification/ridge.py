"""Ridge regression in one pass over the data, with its leave-one-out predictions, and their calibration.

Shapes: N examples, F features, O outputs. All arithmetic is in float64.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Penalties to try, for each unit of the features' total variance.
PENALTIES = tuple(10 ** (half / 2) for half in range(-8, 4))


class Ridge(NamedTuple):
    weight: Tensor  # [O, F]
    bias: Tensor  # [O]
    penalty: float
    held_out: Tensor  # for each example of the sample, the prediction of the fit to all other examples
    error: float  # their mean squared error


def fit_ridge(features: Tensor, targets: Tensor, more: Iterable[tuple[Tensor, Tensor]] = ()) -> Ridge:
    """Fits a sample, [N, F] and [N, O], and any `more` batches. The sample's leave-one-out error picks the penalty.

    Further batches are only summed, so memory does not grow with their number. The bias is not penalised.
    """
    # Centred on the sample, so that the sums of squares lose no digits to an offset.
    x, count = features.to(torch.float64, copy=True), len(features)
    x_mean, y_mean = x.mean(0), targets.double().mean(0)
    x, y = x.sub_(x_mean), targets - y_mean
    sums = None
    for more_features, more_targets in more:
        sums = sums or _Sums(x.T @ x, x.T @ y, x.sum(0), y.sum(0))
        sums.add(more_features - x_mean, more_targets - y_mean)
        count += len(more_features)

    # With XᵀX = V·diag(spectrum)·Vᵀ, a penalty only rescales the directions. `rotated` is X·V and `moments` is VᵀXᵀY.
    if sums is None and count <= x.shape[1]:
        spectrum, basis = torch.linalg.eigh(x @ x.T)  # the same spectrum, from the smaller matrix
        roots = spectrum.clamp_(min=0).sqrt()
        rotated, moments = basis * roots, roots[:, None] * (basis.T @ y)
    else:
        sums = sums or _Sums(x.T @ x, x.T @ y, x.sum(0), y.sum(0))
        x_shift, y_shift = sums.x / count, sums.y / count
        x, y, x_mean, y_mean = x - x_shift, y - y_shift, x_mean + x_shift, y_mean + y_shift
        spectrum, basis = torch.linalg.eigh(sums.xx.addr_(x_shift, x_shift, alpha=-count))
        rotated, moments = x @ basis, basis.T @ sums.xy.addr_(x_shift, y_shift, alpha=-count)

    variance, squares = float(spectrum.clamp_(min=0).sum()) / count or 1.0, rotated.square()

    def residuals(penalty: float) -> Tensor:
        """Leaving an example out divides its residual by 1 − its leverage."""
        inverse = 1 / (spectrum + penalty)
        return (y - rotated @ (inverse[:, None] * moments)) / (1 - 1 / count - squares @ inverse)[:, None]

    error, penalty = min((float(residuals(p * variance).square().mean()), p * variance) for p in PENALTIES)
    inverse = 1 / (spectrum + penalty)[:, None]
    weight = x.T @ (basis @ (inverse * (basis.T @ y))) if sums is None else basis @ (inverse * moments)
    return Ridge(weight.T, y_mean - x_mean @ weight, penalty, targets - residuals(penalty), error)


class _Sums(NamedTuple):
    xx: Tensor
    xy: Tensor
    x: Tensor
    y: Tensor

    def add(self, x: Tensor, y: Tensor) -> None:
        self.xx.addmm_(x.T, x)
        self.xy.addmm_(x.T, y)
        self.x.add_(x.sum(0))
        self.y.add_(y.sum(0))


def softmax_scale(scores: Tensor, one_hot: Tensor) -> float:
    """The factor that makes softmax(factor · scores) likeliest.

    As in Platt scaling, N right answers count for a certainty of (N + 1) / (N + 2), which keeps the factor finite.
    """
    doubt = 1 / (len(scores) + 2)
    targets = (1 - doubt) * one_hot + doubt * (1 - one_hot) / (scores.shape[1] - 1)
    low, high = 0.1, 1e3
    for _ in range(20):  # the loss is convex, so the sign of its slope halves the range
        middle = (low * high) ** 0.5
        slope = (((middle * scores).softmax(-1) - targets) * scores).sum()
        low, high = (low, middle) if slope > 0 else (middle, high)
    return middle


def sigmoid_scales(scores: Tensor, is_present: Tensor) -> tuple[Tensor, Tensor]:
    """Platt scaling: for each output, the factor and offset that make sigmoid(factor · score + offset) likeliest."""
    positives = is_present.sum(0)
    targets = torch.where(is_present > 0, (positives + 1) / (positives + 2), 1 / (len(scores) - positives + 2)).T
    design = torch.stack((scores.T, torch.ones_like(scores.T)), dim=-1)  # [O, N, 2]
    line, damping = design.new_zeros(len(design), 2, 1), 1e-6 * torch.eye(2, device=design.device)
    for _ in range(30):  # Newton's method
        chance = (design @ line).sigmoid()
        curvature = design.mT @ (chance * (1 - chance) * design) + damping
        line -= torch.linalg.solve(curvature, design.mT @ (chance - targets[..., None]))
    # Where features say nothing, leaving an example out tilts its score away from its label. That is no signal.
    factor, offset = line[..., 0].unbind(1)
    return factor.clamp(min=0), torch.where(factor > 0, offset, targets.mean(1).logit())
