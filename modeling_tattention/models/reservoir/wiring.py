"""What each of the H slots of the units carries: an index into [inputs ; previous outputs], and an input's delay."""

import math
from typing import Any

import torch
from torch import Tensor

from .configuration import ReservoirAttentionConfig

# How far the scales of a unit's inputs are mixed, as a share of all scales. A unit that sees slopes over 1 step and
# over 100 steps finds no pattern in either.
SCALE_JITTER = 0.1
GROUP_SCALE_JITTER = 0.6  # the same in a group, in octaves around its gap
SLOPE_SHARE = 0.6  # the rest are curvatures


def draw_route(config: ReservoirAttentionConfig) -> Tensor:
    """Without groups: every input at least once, evenly spaced, and no output twice."""
    random = _seeded(config)
    width, num_inputs = config.hidden_size, config.routed_size
    count = max(num_inputs, round(config.input_fraction * width))
    slots = torch.arange(count, device="cpu")
    channels = torch.randperm(num_inputs, **random)[slots % num_inputs]
    # Finer scales go to the faster units.
    scale = channels / num_inputs if config.num_scales else 0
    order = (scale + SCALE_JITTER * torch.randn(count, dtype=torch.float32, **random)).argsort(stable=True)
    route = num_inputs + torch.randperm(width, **random)
    route[slots * width // count] = channels[order]
    return route


def draw_groups(config: ReservoirAttentionConfig) -> tuple[Tensor, Tensor]:
    """The route and the delays. A group hears its own outputs only, and every channel fills at least one slot."""
    random, gaps, channels = _seeded(config), torch.tensor(config.gaps, device="cpu")[:, None], config.num_signals
    groups, width = len(gaps), config.hidden_size // len(gaps)
    count = max(math.ceil(channels / groups), round(config.input_fraction * width))
    floats: dict[str, Any] = random | {"dtype": torch.float32}

    octave = gaps.log2() + GROUP_SCALE_JITTER * torch.randn(groups, count, **floats)
    kind = 1 + 2 * octave.round().clamp(0, config.num_scales - 1).long()
    kind += torch.rand(groups, count, **floats) > SLOPE_SHARE
    kind[torch.tensor(config.sees_values, device="cpu")] = 0
    rounds = torch.rand(math.ceil(groups * count / channels), channels, **floats)
    channel = rounds.argsort(dim=1, stable=True).flatten()[: groups * count].view(groups, count)

    slots, first = torch.arange(count, device="cpu") * width // count, width * torch.arange(groups, device="cpu")
    route = config.routed_size + first[:, None] + torch.rand(groups, width, **floats).argsort(dim=1, stable=True)
    delay = torch.zeros_like(route)
    route[:, slots] = kind * channels + channel
    delay[:, slots] = gaps * torch.randint(config.max_delay + 1, (groups, count), **random)
    return route.flatten(), delay.flatten()


def _seeded(config: ReservoirAttentionConfig) -> dict[str, Any]:
    return {"generator": torch.Generator().manual_seed(config.wiring_seed), "device": "cpu"}
