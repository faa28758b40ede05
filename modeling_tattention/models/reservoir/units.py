"""The reservoir's weights: its units, and the standardisation of what enters and leaves them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration import ReservoirAttentionConfig
from .recurrence import Units

# How far the scales of a unit's inputs are mixed, as a share of all scales. A unit that sees slopes over 1 step and
# over 100 steps finds no pattern in either.
SCALE_JITTER = 0.1


def draw_route(config: ReservoirAttentionConfig) -> Tensor:
    """H indices into [inputs ; previous outputs]: every input at least once, evenly spaced, and no output twice."""
    random: dict[str, Any] = {"generator": torch.Generator().manual_seed(config.wiring_seed), "device": "cpu"}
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


class ReservoirUnits(nn.Module):
    """In order: attention-only units, whole units, memory-only units. Calling it gives what the recurrence needs."""

    route: Tensor

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__()
        self.config = config
        size, attending = config.unit_size, config.num_units - config.num_memory_only_units
        self.num_remembering = config.num_units - config.num_attention_only_units
        memories = config.num_memories or self.num_remembering

        def weights(*shape: int, is_fixed: bool = False) -> Tensor:
            # A buffer, since loading a model makes all its parameters trainable again.
            return (nn.Buffer if is_fixed or not shape[0] else nn.Parameter)(torch.empty(shape))

        self.query_key_weight = weights(attending, 2 * size, size, is_fixed=config.fixed_query_key)
        self.query_key_bias = weights(attending, 2 * size, is_fixed=config.fixed_query_key)
        self.value_weight, self.value_bias = weights(attending, size, size), weights(attending, size)
        self.in_weight, self.in_bias = weights(memories, 4 * size, size), weights(memories, 4 * size)
        self.out_weight, self.out_bias = weights(memories, size, 4 * size), weights(memories, size)
        self.route = nn.Buffer(torch.empty(config.hidden_size, dtype=torch.long))

    def reset_parameters(self) -> None:
        """Large enough for untrained units to be useful, and small enough for their outputs to forget the start."""
        unit = self.config.unit_size**-0.5
        for tensor, deviation in (
            *((weight, 0.5 * unit) for weight in (self.query_key_weight, self.value_weight, self.out_weight)),
            *((bias, 0.3) for bias in (self.query_key_bias, self.value_bias)),
            (self.in_weight, unit),
            (self.in_bias, 0.5),
        ):
            init.normal_(tensor, std=deviation)
        init.zeros_(self.out_bias)
        init.copy_(self.route, draw_route(self.config))

    def forward(self, dtype: torch.dtype) -> Units:
        config, device = self.config, self.route.device
        memory: list[Tensor] = [self.in_weight, self.in_bias, self.out_weight, self.out_bias]
        if len(self.in_weight) < self.num_remembering:
            shared = torch.arange(self.num_remembering, device=device) % len(self.in_weight)
            memory = [tensor[shared] for tensor in memory]
        slowness = torch.linspace(0, 1, config.num_units, dtype=dtype, device=device)
        return Units(
            self.route,
            config.max_leak * (config.min_leak / config.max_leak) ** slowness,
            torch.cat((self.query_key_weight.to(dtype), self.value_weight.to(dtype)), dim=1),
            torch.cat((self.query_key_bias.to(dtype), self.value_bias.to(dtype)), dim=1),
            *(tensor.to(dtype) for tensor in memory),
        )


class Standardizer(nn.Module):
    """(x − centre) / spread, by statistics of the training data. It changes nothing until they are set."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.empty(size)), nn.Buffer(torch.empty(size))

    def reset_parameters(self) -> None:
        init.zeros_(self.centre)
        init.ones_(self.spread)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.spread
