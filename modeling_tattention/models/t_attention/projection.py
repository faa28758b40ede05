"""Function projection, and the fixed resampling of its result along the channels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .bases import BASES, BasisSettings


def function_projection(z: Tensor, slope: Tensor, bias: Tensor, coefficients: Tensor, basis: BasisSettings) -> Tensor:
    """f(z) = slope ⊙ z + bias + Σ_k coefficients_k ⊙ φ_k(z).

    z: [..., channels]; slope, bias: [channels]; coefficients: [basis.size, channels].
    """
    result = torch.addcmul(bias, slope, z)
    for coefficient, term in zip(coefficients.unbind(), BASES[basis.name].terms(z, basis), strict=True):
        result = torch.addcmul(result, coefficient, term)
    return result


def resample_channels(heads: Tensor, size: int) -> Tensor:
    """[..., width] → [..., size]: linear interpolation upwards, window means downwards, so no channel is dropped."""
    width = heads.shape[-1]
    if size == width:
        return heads
    rows = heads.reshape(-1, 1, width)
    if size > width:
        resampled = F.interpolate(rows, size=size, mode="linear")
    else:
        # A mean of r independent channels has 1/r of their variance; restore it, or attention starts out flat.
        resampled = F.adaptive_avg_pool1d(rows, size) * math.sqrt(width / size)
    return resampled.reshape(*heads.shape[:-1], size)
