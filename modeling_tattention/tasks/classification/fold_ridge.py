"""Weighted ridge regression on several subsets of one table of rows, which share the products of its features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modeling_tattention.tasks.classification.ridge import COLUMNS, Rows, weighted_gram

DUAL_ROWS = 1.25  # for each feature; with no more, a fold's rows give a smaller system than its features


class FoldRidge:
    """Fits the rows that each of `subsets` [R] marks. It works in the type of the features, which lie around 0."""

    def __init__(self, rows: Rows, subsets: Sequence[Tensor]) -> None:
        self.rows = Rows(rows.features, rows.targets.double(), rows.weights.double())
        self.is_dual = len(rows.features) <= DUAL_ROWS * rows.features.shape[1]
        features, weights = rows.features, rows.weights.to(rows.features)
        products = features @ features.T if self.is_dual else _lower_products(features, weights)
        self.subsets, self.systems = subsets, []
        for is_kept in subsets:
            mass = weights @ is_kept.to(weights)
            mean = (weights * is_kept / mass) @ features
            if self.is_dual:
                matrix = weighted_gram(products[is_kept][:, is_kept], weights[is_kept])
            else:
                matrix = products - _lower_products(features[~is_kept], weights[~is_kept])
                matrix.addr_(mean, mean, alpha=-float(mass))
            self.systems.append((matrix, mean, max(float(matrix.trace() / mass), 1e-9)))

    def solve(self, subset: int, penalty: float) -> tuple[Tensor, Tensor]:
        """Returns the weight [O, F] and the bias, for a penalty on each unit of the features' total variance."""
        (features, targets, weights), is_kept = self.rows, self.subsets[subset]
        (matrix, mean, variance), weights = self.systems[subset], weights * is_kept
        target_mean = weights @ targets / weights.sum()
        factor, failure = None, True
        while failure:  # rounding can outweigh a tiny penalty
            penalised = matrix.clone()
            penalised.diagonal().add_(penalty * variance)
            (factor, failure), penalty = torch.linalg.cholesky_ex(penalised), 10 * penalty
            if penalty > 1e12:
                raise ValueError("a label, or an output of the units, is not finite")
        assert factor is not None
        roots, centred = weights.sqrt()[:, None].to(features), (targets - target_mean).to(features)
        right = centred * roots
        if self.is_dual:
            right[is_kept] = torch.cholesky_solve(right[is_kept], factor)
        weight = (right * roots).T @ features - (right * roots).sum(0)[:, None] * mean
        weight = (weight if self.is_dual else torch.cholesky_solve(weight.T, factor).T).double()
        return weight, target_mean - weight @ mean.double()


def _lower_products(features: Tensor, weights: Tensor) -> Tensor:
    """Returns XᵀWX, of which only the lower half is filled: Cholesky's factorisation reads no more."""
    products = features.new_zeros(features.shape[1], features.shape[1])
    for rows, own in zip(features.split(4 * COLUMNS), weights.split(4 * COLUMNS), strict=True):
        x = rows * own.sqrt()[:, None]
        for start in range(0, len(products), COLUMNS):
            end = start + COLUMNS
            products[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
    return products
