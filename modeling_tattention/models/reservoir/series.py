"""What happens to a series [batch, time, channels] around the recurrence: gaps, scales, padding and pooling."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .shares import features_of, sums_per_step


class ReservoirState(NamedTuple):
    """All that a stream has to remember. Its size never changes, and no call alters the one that it is given."""

    inputs: Tensor  # [B, ·, channels], the last few
    outputs: Tensor  # [B, M+1, H], the last that a unit can attend to, or the block
    steps: Tensor  # [B], not counting padding
    total: Tensor  # [B, H], or the sums of shares; in float64 if possible, so that a step counts after millions
    maximum: Tensor  # [B, H]; these two are kept up only for "stats" pooling
    minimum: Tensor
    moments: Tensor  # [B, 3, signals], for the novelty; in the type of `total`


class RecentSteps(NamedTuple):
    """The state of a stream that forgets: its last steps, after padding if there have been too few."""

    values: Tensor  # [B, window, channels]
    is_real: Tensor  # [B, window]


def slide(recent: Any, values: Tensor, is_real: Tensor | None, window: int) -> RecentSteps:
    batch, _, channels = values.shape
    if window < 1:
        raise ValueError(f"window must be positive, not {window}")
    if recent is None:
        recent = values.new_zeros(batch, window, channels), values.new_zeros(batch, window, dtype=torch.bool)
    if len(recent) != 2 or recent[0].shape != (batch, window, channels):
        raise ValueError(f"the cache is not of this model, a window of {window} and a batch of {batch}")
    is_real = torch.cat((recent[1], recent[1].new_ones(values.shape[:2]) if is_real is None else is_real), dim=1)
    last = is_real.byte().argsort(dim=1, stable=True)[:, -window:]
    return RecentSteps(take_steps(torch.cat((recent[0], values), dim=1), last), take_steps(is_real, last))


def take_steps(values: Tensor, index: Tensor) -> Tensor:
    """values[b, index[b, t]], for `values` [B, T, ...]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], index]


def hold_missing(values: Tensor, before: Tensor) -> Tensor:
    """Replaces each NaN by its channel's last value. `before` [B, 1, channels] precedes the first step."""
    steps = torch.arange(1, values.shape[1] + 1, device=values.device)[:, None]
    timeline, is_present = torch.cat((before, values), dim=1), ~values.isnan()
    if not torch.compiler.is_exporting():
        return timeline.gather(1, (steps * is_present).cummax(1).values)
    ranks = is_present.long().cumsum(1)  # ONNX has no running maximum, so the step of each n-th value is looked up
    steps_by_rank = torch.zeros_like(timeline, dtype=torch.long).scatter(1, ranks * is_present, steps * is_present)
    return timeline.gather(1, steps_by_rank.gather(1, ranks))


def with_lengths(values: Tensor, config: Any) -> Tensor:
    """Adds a channel for each motion sensor: the length of its vector, which no turn of the sensor changes."""
    signals = [values]
    for axes in config.axes or ():
        mean, std = ([numbers[axis] for axis in axes] for numbers in (config.channel_mean, config.channel_std))
        size = math.hypot(*mean, *std)  # of a typical vector
        vectors = values[..., axes] * values.new_tensor([x / size for x in std])
        vectors = vectors + values.new_tensor([x / size for x in mean])
        signals.append(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True))
    return torch.cat(signals, dim=-1) if config.axes else values


def scale_reach(num_scales: int) -> int:
    """How many earlier steps `with_scales` needs."""
    return 3 * 2 ** (num_scales - 1) - 1 if num_scales else 0


def with_scales(values: Tensor, num_scales: int) -> Tensor:
    """[B, reach + T, I] → [B, T, I · (1 + 2 · num_scales)]: the values, then their slope and curvature at each scale.

    At scale d = 1, 2, 4, ... these are the first and second differences, d steps apart, of the mean of d steps.
    """
    length = values.shape[1] - scale_reach(num_scales)
    smooth = values.permute(2, 1, 0).contiguous()  # the kernel's layout, in which one channel is no short row either
    channels = [smooth]
    for lag in (2**scale for scale in range(num_scales)):
        slope = smooth[:, lag:] - smooth[:, :-lag]
        channels += [slope, slope[:, lag:] - slope[:, :-lag]]
        smooth = (smooth[:, lag:] + smooth[:, :-lag]) / 2
    return torch.cat([channel[:, -length:] for channel in channels]).permute(2, 1, 0)


def add_to_pooling(state: ReservoirState, outputs: Tensor, lengths: Tensor | None, pooling: str) -> ReservoirState:
    """Counts the first `lengths` steps of `outputs` [B, T, H], or all. `state.outputs` already ends with their last."""
    length, is_new = outputs.shape[1], (state.steps == 0)[:, None]
    state = state._replace(steps=state.steps + (length if lengths is None else lengths))
    if pooling in ("last", "shares"):
        return state
    steps, last = outputs.permute(1, 2, 0), state.outputs[:, -1]  # [T, H, B], the order in which the kernel writes
    if lengths is None:
        total = steps.sum(0)
    else:
        is_real = (torch.arange(length, device=outputs.device)[:, None, None] < lengths).to(steps.dtype)
        steps = steps * is_real
        total = steps.sum(0)
        if pooling == "stats":  # a repeat of the last output changes no extreme
            steps = steps.addcmul_(1 - is_real, last.T.contiguous())
    state = state._replace(total=state.total + total.T)
    if pooling == "mean":
        return state
    return state._replace(
        maximum=torch.maximum(torch.where(is_new, last, state.maximum), steps.amax(0).T),
        minimum=torch.minimum(torch.where(is_new, last, state.minimum), steps.amin(0).T),
    )


def pooled(state: ReservoirState, pooling: str) -> Tensor:
    """[B, pooled_size]. All zeros for a row that has had no step."""
    last = state.outputs[:, -1]
    if pooling == "last":
        return last
    if pooling == "shares":
        return features_of(state.total, state.steps).to(last.dtype)
    mean = (state.total / state.steps.clamp(min=1)[:, None]).to(last.dtype)
    return mean if pooling == "mean" else torch.cat((mean, state.maximum, state.minimum, last), dim=-1)


def pooled_per_step(before: ReservoirState, outputs: Tensor, pooling: str, thresholds: Tensor | None) -> Tensor:
    """What `pooled` would give after each step of `outputs` [B, T, H]."""
    if pooling == "last":
        return outputs
    counts = before.steps[:, None] + torch.arange(1, outputs.shape[1] + 1, device=outputs.device)
    if thresholds is not None:
        terms = sums_per_step(outputs, before.outputs[:, -1], thresholds, before.steps.to(before.total.dtype))
        return features_of(before.total[:, None] + terms.cumsum(1), counts).to(outputs.dtype)
    mean = ((before.total[:, None] + outputs.cumsum(1)) / counts[..., None]).to(outputs.dtype)
    if pooling == "mean":
        return mean
    is_new = (before.steps == 0)[:, None, None]
    maximum = torch.maximum(torch.where(is_new, outputs, before.maximum[:, None]), outputs.cummax(1).values)
    minimum = torch.minimum(torch.where(is_new, outputs, before.minimum[:, None]), outputs.cummin(1).values)
    return torch.cat((mean, maximum, minimum, outputs), dim=-1)
