"""The features of ops_wiener_features.py for circular filters and a uniform penalty, written in place.

Joining the parts, and memory for each step between, take longer than the arithmetic. So eager inference makes every
part where it belongs: [..., before | powers | real parts | imaginary parts | constant | zeros].
"""

import torch
from torch import Tensor

from .ops_wiener_features import dft_matrix, frequency_shares


def circular_query_features(query: Tensor, norm_eps: float | None, before: int, multiple: int) -> Tensor:
    """φ(q), after RMS normalisation unless `norm_eps` is None. The first `before` columns are the caller's to fill."""
    features, _, _, constant = _with_spectrum(query, norm_eps, before, multiple)
    constant.fill_(1)
    return features


def circular_key_features(
    key: Tensor, eps: float, factor: Tensor, norm_eps: float | None, before: int, multiple: int
) -> Tensor:
    """ψ(k) times `factor`; otherwise as `circular_query_features`."""
    features, power, transformed, constant = _with_spectrum(key, norm_eps, before, multiple)
    weights = (power + eps).square_()
    torch.div(power, weights, out=weights).mul_(frequency_shares(key.shape[-1], key) * factor)
    torch.sum(power.mul_(weights), -1, keepdim=True, out=constant)
    power.copy_(weights)
    transformed.mul_(weights.mul_(-2)[..., None, :])
    return features


def _with_spectrum(
    rows: Tensor, norm_eps: float | None, before: int, multiple: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """New features that hold the powers and the spectrum; and views of those two, and of the constant's column."""
    size = rows.shape[-1]
    bins = size // 2 + 1
    width = before + 3 * bins + 1
    features = rows.new_empty(*rows.shape[:-1], width + -width % multiple)
    _, power, transformed, constant, zeros = features.split((before, bins, 2 * bins, 1, -width % multiple), -1)
    zeros.zero_()
    torch.mm(rows.reshape(-1, size), dft_matrix(size, size, rows), out=transformed.view(-1, 2 * bins))
    if norm_eps is not None:
        transformed.mul_(
            torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_().div_(size).add_(norm_eps).rsqrt_()
        )
    real, imaginary = transformed.chunk(2, -1)
    torch.mul(real, real, out=power).addcmul_(imaginary, imaginary)
    return features, power, transformed.unflatten(-1, (2, bins)), constant
