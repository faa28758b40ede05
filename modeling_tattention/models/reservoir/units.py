"""The reservoir's weights: its units, and the standardisation of what enters and leaves them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.pretrained import init_if_standalone
from .configuration import ReservoirAttentionConfig
from .recurrence import Units
from .wiring import draw_groups, draw_route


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
        if config.group_size:
            self.delay = nn.Buffer(torch.empty_like(self.route))
        init_if_standalone(self)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draws weights large enough for untrained units to be useful, and small enough for them to forget."""
        unit, gain = self.config.unit_size**-0.5, self.config.weight_gain
        for tensor, deviation in (
            (self.query_key_weight, 0.5 * unit * gain),
            (self.value_weight, 0.5 * unit),
            (self.out_weight, 0.5 * unit * gain),
            *((bias, 0.3 * gain) for bias in (self.query_key_bias, self.value_bias)),
            (self.in_weight, unit),
            (self.in_bias, 0.5 * gain),
        ):
            init.normal_(tensor, std=deviation, generator=generator)
        init.zeros_(self.out_bias)
        if self.config.group_size:
            for buffer, values in zip((self.route, self.delay), draw_groups(self.config), strict=True):
                init.copy_(buffer, values)
        else:
            init.copy_(self.route, draw_route(self.config))

    def forward(self, dtype: torch.dtype) -> Units:
        config, device, size = self.config, self.route.device, self.config.unit_size
        memory: list[Tensor] = [self.in_weight, self.in_bias, self.out_weight, self.out_bias]
        if len(self.in_weight) < self.num_remembering:
            shared = torch.arange(self.num_remembering, device=device) % len(self.in_weight)
            memory = [tensor[shared] for tensor in memory]
        with maybe_autocast(device.type, enabled=False):
            layers = torch.cat((self.query_key_weight, self.query_key_bias[..., None]), dim=2)
            query, key = layers.to(dtype).split(size, dim=1)
            probe = key[..., :size].mT @ query * size**-0.5
        attention = probe[..., :size], probe[..., size], self.value_weight, self.value_bias

        def padded(tensor: Tensor, before: int, after: int) -> Tensor:
            return F.pad(tensor.to(dtype), (0, 0) * (tensor.ndim - 1) + (before, after))

        slowness = torch.linspace(0, 1, config.group_size or config.num_units, dtype=dtype, device=device)
        leak = config.max_leak * (config.min_leak / config.max_leak) ** slowness
        strides = [stride for _, stride in config.clocks]
        leak = leak.repeat(len(strides))
        if max(strides) > 1:  # an update makes up for the steps of rest
            leak = 1 - (1 - leak) ** leak.new_tensor(strides).repeat_interleave(len(slowness))
        return Units._make(
            [padded(tensor, 0, config.num_memory_only_units) for tensor in attention]
            + [padded(tensor, config.num_attention_only_units, 0) for tensor in memory]
            + [leak, self.route, self.delay if config.group_size else self.route * 0]
        )


class Thresholds(nn.Module):
    """[H, K], for pooling by shares. The closed form sets them to values that the outputs took in training."""

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.empty(config.hidden_size, config.num_thresholds))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        init.normal_(self.values, std=0.7)


class Standardizer(nn.Module):
    """(x − centre) / spread, by statistics of the training data. It changes nothing until they are set."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    def reset_parameters(self) -> None:
        init.zeros_(self.centre)
        init.ones_(self.spread)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre).div_(self.spread)
