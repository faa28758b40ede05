"""The Wiener loss between signals."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from .features import filter_error, filter_length, gaussian_penalty, relative_lags, safe_root


class WienerLoss(nn.Module):
    """½ ‖W ⊙ (v − δ)‖ along the last dimension, where v is the Wiener filter between a prediction and its target.

    Args:
        mode: "reverse" whitens by the target's spectrum, and "forward" by the prediction's.
        filter_scale: The filter's length over the signal's: 2 gives 2d − 1 taps, and 1 a circular filter.
        eps: The whitening factor, added to the power at every frequency.
        penalty: W. "uniform"; "gaussian"; a function of the lags, scaled to [-1, 1]; or a tensor or array with a
            weight for each tap, from the most negative lag to the most positive.
        std: The width of the Gaussian penalty, in scaled lags.
        reduction: "mean", "sum" or "none", over all other dimensions.
    """

    def __init__(
        self,
        *,
        mode: Literal["reverse", "forward"] = "reverse",
        filter_scale: float = 2,
        eps: float = 1e-4,
        penalty: Literal["uniform", "gaussian"] | Callable[[Tensor], Tensor] | Tensor = "uniform",
        std: float = 0.3,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        for name, value, choices in (
            ("mode", mode, ("reverse", "forward")),
            ("penalty", penalty if isinstance(penalty, str) else "uniform", ("uniform", "gaussian")),
            ("reduction", reduction, ("mean", "sum", "none")),
        ):
            if value not in choices:
                raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
        if not (0 < eps < math.inf and 0 < std < math.inf):
            raise ValueError(f"eps ({eps}) and std ({std}) must be positive")
        filter_length(1, filter_scale)  # checks the scale
        self.mode, self.filter_scale, self.eps, self.std, self.reduction = mode, filter_scale, eps, std, reduction
        self.penalty = torch.tensor(penalty.copy()) if isinstance(penalty, np.ndarray) else penalty

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss, in at least fp32. It and its gradient are 0 where the two are equal."""
        errors = self._errors(prediction, target)
        losses = 0.5 * safe_root((errors * self._weights(errors)).square().sum(-1))
        return losses if self.reduction == "none" else losses.sum() if self.reduction == "sum" else losses.mean()

    def filters(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The filters v, [..., taps], with lag 0 at index taps // 2."""
        errors = self._errors(prediction, target)
        return torch.fft.fftshift(errors + (relative_lags(errors.shape[-1], errors) == 0), dim=-1)

    def _errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        if prediction.shape != target.shape or prediction.ndim == 0 or prediction.numel() == 0:
            raise ValueError(
                f"prediction and target must be signals of one shape, not {list(prediction.shape)} and "
                f"{list(target.shape)}"
            )
        exact = torch.promote_types(torch.promote_types(prediction.dtype, target.dtype), torch.float32)
        query, key = (prediction, target) if self.mode == "reverse" else (target, prediction)
        return filter_error(query.to(exact), key.to(exact), filter_length(key.shape[-1], self.filter_scale), self.eps)

    def _weights(self, errors: Tensor) -> Tensor | float:
        length = errors.shape[-1]
        if isinstance(self.penalty, str):
            return gaussian_penalty(length, self.std, errors) if self.penalty == "gaussian" else 1.0
        weights = self.penalty
        if not isinstance(weights, Tensor):
            weights = weights(torch.fft.fftshift(relative_lags(length, errors)))
        if weights.shape != (length,):
            raise ValueError(f"the penalty has shape {list(weights.shape)}, but the filter has {length} taps")
        return torch.fft.ifftshift(weights.to(errors))
