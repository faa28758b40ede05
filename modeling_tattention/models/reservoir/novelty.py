"""How unlike its training data a series is. Three distances tell it, each of which finds what the others miss:

    doubt      from the nearest class, of a second readout that was taught to give no class to distorted series
    residual   of the features, from the few directions along which those of the training series lie
    mismatch   of the channels' levels and spreads, from the nearest centre of those of the training series

    novelty = max((doubt + 0.2) · residual · √(mismatch + 0.5) / limit₀, mismatch / limit₁)

The second term finds a dead channel whatever the features say. Training sets the limits so that 1 is the threshold.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.pretrained import init_if_standalone
from .units import Standardizer

DIRECTIONS, CENTRES = 32, 64
MOMENTS = 3  # the sums of a signal's values, of their squares, and of the squares of its steps
STILL = 1e-5  # a spread that is no more than rounding, in standard deviations of the training data
SHARPNESS = 4  # a detector's odds of `unknown` are this power of the novelty


def moments_of(signals: Tensor, lengths: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sums [B, MOMENTS, S] over the first `lengths` steps of `signals` [B, 1 + T, S], which begin one step early."""
    signals = signals.detach().to(dtype)
    values, steps = signals[:, 1:], signals[:, 1:] - signals[:, :-1]
    terms = torch.stack((values, values * values, steps * steps), dim=1)
    if lengths is not None:
        terms = terms * (torch.arange(values.shape[1], device=values.device) < lengths[:, None])[:, None, :, None]
    return terms.sum(2)


def summary_of(moments: Tensor, steps: Tensor, channels: int) -> Tensor:
    """Returns [B, MOMENTS · S]: each signal's mean, and the logs of its spread and of the size of its steps.

    The signals after the `channels` are lengths of vectors. Their means are in log too, to show a wrong unit.
    """
    mean, square, step = (moments / steps.clamp(min=1)[:, None, None]).unbind(1)
    sizes = torch.cat((mean[:, channels:], (square - mean * mean).clamp(min=0).sqrt(), step.sqrt()), dim=1)
    return torch.cat((mean[:, :channels], (sizes + STILL).log()), dim=1).float()


class Novelty(nn.Module):
    """It holds only buffers, which training sets in closed form. No single example is among them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(config.novelty_classes, config.pooled_size))
        self.bias = nn.Buffer(torch.empty(config.novelty_classes))
        self.directions = nn.Buffer(torch.empty(DIRECTIONS, config.pooled_size))
        self.summary_norm = Standardizer(MOMENTS * config.num_signals)
        self.centres = nn.Buffer(torch.empty(CENTRES, MOMENTS * config.num_signals))
        self.limits = nn.Buffer(torch.empty(2))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        for buffer in (self.weight, self.directions, self.centres):
            init.zeros_(buffer)
        init.ones_(self.bias)
        init.ones_(self.limits)

    def forward(self, features: Tensor, summary: Tensor) -> Tensor:
        """Returns the novelty [B] of standardised `features` [B, F] and their series' `summary`."""
        with maybe_autocast(features.device.type, enabled=False):
            features = features.detach().to(torch.promote_types(features.dtype, torch.float32))
            scores = features @ self.weight.to(features).T + self.bias
            return (self.terms(scores, features, summary) / self.limits).amax(1)

    def terms(self, scores: Tensor, features: Tensor, summary: Tensor) -> Tensor:
        """Returns both terms of the maximum, [B, 2], before their limits. `scores` are the second readout's."""
        doubt = (scores.square().sum(1) - 2 * scores.amax(1) + 1).clamp(min=0).sqrt()
        directions = self.directions.to(features)
        residual = (features - features @ directions.T @ directions).square().mean(1).sqrt()
        mismatch = (self.summary_norm(summary)[:, None] - self.centres).square().sum(2).amin(1).sqrt()
        return torch.stack(((doubt + 0.2) * residual * (mismatch + 0.5).sqrt(), mismatch), dim=1)


def detector_logits(novelty: Tensor) -> Tensor:
    """Returns the logits [B, 2] of `normal` and `unknown`. They only restate the novelty."""
    return torch.stack((torch.zeros_like(novelty), SHARPNESS * novelty.clamp(min=1e-6).log()), dim=1)
