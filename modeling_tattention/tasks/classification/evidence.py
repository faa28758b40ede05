"""Why a series got its label: the lead of that label's logit over the next, split among the steps and the channels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_tattention.models.reservoir.shares import features_of, sums_per_step

MOST_ORDERS, TERMS = 16, 1 << 30  # orders of the channels, and fewer if they would need more than so many terms
CHUNK_STEPS = 64


class Evidence(NamedTuple):
    """`prior` and all of `parts` add up to the lead, or to the output if it has no rival."""

    output: int
    rival: int | None
    prior: float  # for a series whose features are those of the average training series
    parts: Tensor  # [time, channels]


@torch.no_grad()
def evidence_for(model: Any, series: Tensor) -> Evidence:
    """Explains the output for a standardised `series` [time, channels]. The model must pool by shares.

    A step's part is exact. It is split among the channels by their Shapley values, from a sample of the orders in which
    they could be added to a series that stays at the training mean. That series' own part is split evenly.
    """
    (length, channels), logits = series.shape, model(series[None], use_cache=False).logits[0]
    output, *others = logits.argsort(descending=True).tolist()
    rival = others[0] if others and model.config.problem_type in (None, "single_label_classification") else None
    direction = torch.zeros_like(model.score.bias)
    direction[output] = 1
    if rival is not None:
        direction[rival] = -1
    prior = float(direction.cpu().double() @ model.in_target_units(model.score.bias.cpu().double()))
    direction *= direction.new_tensor(model.config.target_std or 1.0)
    weights = direction @ model.score.weight / model.feature_norm.spread

    def with_only(kept: Tensor) -> Tensor:
        is_kept = torch.isin(torch.arange(channels), kept).to(series.device)
        return _by_step(model, series.where(is_kept, 0), weights)

    pairs = min(max(1, TERMS // (2 * channels * length * len(weights))), MOST_ORDERS // 2) if channels > 2 else 1
    random = torch.Generator().manual_seed(0)
    orders = [torch.randperm(channels, generator=random) for _ in range(pairs)]
    nothing, everything = with_only(orders[0][:0]), with_only(orders[0])
    parts = (nothing / channels)[:, None].repeat(1, channels)
    for order in [*orders, *(order.flip(0) for order in orders)]:
        stages = [nothing, *(with_only(order[:count]) for count in range(1, channels)), everything]
        parts[:, order] += torch.stack(stages, dim=1).diff(dim=1) / (2 * pairs)
    return Evidence(output, rival, prior, parts)


def _by_step(model: Any, series: Tensor, weights: Tensor) -> Tensor:
    """Returns each step's part. A group reacts to input of a few gaps ago, so its terms are moved back by as much."""
    config, thresholds, length = model.config, model.model.thresholds.values, len(series)
    outputs, steps = model.model.unpooled(input_values=series[None]), torch.tensor(length, device=series.device)
    chunks = outputs.split(CHUNK_STEPS, dim=1)
    count = torch.stack([(chunk[0, ..., None] > thresholds).sum(0).flatten() for chunk in chunks]).sum(0)
    lags = torch.tensor(config.gaps) * (config.max_delay + 2 * bool(config.num_scales)) // 2
    found, previous = torch.zeros(length, dtype=torch.float64), torch.zeros_like(outputs[:, 0])
    for start, chunk in zip(range(0, length, CHUNK_STEPS), chunks, strict=True):
        sums = sums_per_step(chunk, previous, thresholds, chunk.new_full((1,), start))[0]
        terms = (features_of(sums, steps, count) - model.feature_norm.centre / length) * weights
        by_group, previous = terms.view(len(sums), 4, len(lags), -1).sum((1, 3)), chunk[:, -1]
        places = (torch.arange(start, start + len(sums))[:, None] - lags).clamp(min=0)
        found.index_add_(0, places.flatten(), by_group.flatten().cpu().double())
    return found
