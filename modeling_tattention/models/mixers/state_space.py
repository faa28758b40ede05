"""The two state-space mixers, and the block around their scans, which is Mamba-2's."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.cache import Scan, StateCacheLayer, cached_layout, cached_scan
from ..common.mixing import Mixer, MixerContext
from ..common.operations import at_least_fp32
from ..common.pretrained import init_if_standalone
from ..common.temporal import is_eager_cpu, temporal_convolution
from ..state_space.scan import DiagonalSystem, ssm_scan
from ..state_space.selective_scan import selective_scan

FIRST_STEP_RANGE = (1e-3, 1e-1)
FIRST_RATE_RANGE = (1.0, 16.0)
SHORTEST_SEGMENT = 256


class StateSpaceMixer(Mixer):
    """z, u = W_in x;  out = W_out RMSNorm(scan(silu(kernel(u))) ⊙ silu(z)).

    Everything between the two matrices runs in at least fp32. The weights that set the scan's time scales are named
    `*_bias`, so that Trainer's weight decay spares them.
    """

    default_temporal_kernel = 4
    segment_tokens: ClassVar[int]  # over all rows; see `forward`

    def __init__(
        self, config: PreTrainedConfig, layer_idx: int, width: int, heads: int, filtered: int = 0, unfiltered: int = 0
    ) -> None:
        """The scan's `width` channels share a step size within each of `heads`. `filtered` and `unfiltered` are its
        further inputs that do and do not pass the temporal kernel."""
        super().__init__(config, layer_idx)
        self.widths = [width, width + filtered, unfiltered]
        self.in_proj = nn.Linear(config.hidden_size, sum(self.widths), bias=False)
        self.kernel_weight = nn.Parameter(torch.empty(self.kernel_size, width + filtered))
        self.kernel_bias = nn.Parameter(torch.empty(width + filtered))
        self.step_bias = nn.Parameter(torch.empty(heads))
        self.skip = nn.Parameter(torch.empty(heads))
        self.output_norm = nn.Parameter(torch.empty(width))
        self.out_proj = nn.Linear(width, config.hidden_size, bias=False)

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        return "linear_attention"

    def reset_parameters(self) -> None:
        init.uniform_(self.kernel_weight, -(self.kernel_size**-0.5), self.kernel_size**-0.5)
        init.zeros_(self.kernel_bias)
        step = torch.empty_like(self.step_bias, dtype=torch.float32).uniform_(*map(math.log, FIRST_STEP_RANGE)).exp()
        init.copy_(self.step_bias, step.expm1().log())  # the inverse of softplus
        init.ones_(self.skip)
        init.ones_(self.output_norm)

    def scan_of(self, filtered: Tensor, unfiltered: Tensor) -> tuple[Scan, list[Tensor]]:
        """Returns the scan with this layer's weights bound, and its arguments before `is_real` and `starts`."""
        raise NotImplementedError

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Eagerly on a CPU, a long sequence goes through in segments that hand their state on as in decoding. Tensors
        that outgrow the processor's caches would make each token dearer the longer the sequence is."""
        batch, length, _ = hidden_states.shape
        if is_eager_cpu(hidden_states):
            size = SHORTEST_SEGMENT * max(1, self.segment_tokens // (SHORTEST_SEGMENT * batch))
            if length > size:
                return self._mix_in_segments(hidden_states, context, cache, size), None
        return self._mix(hidden_states, context, cache), None

    def _mix_in_segments(self, hidden_states: Tensor, context: MixerContext, cache: Cache | None, size: int) -> Tensor:
        if cache is None:
            cache = Cache(layers=[StateCacheLayer(is_static=False)] * (self.layer_idx + 1))  # only the last is used
        outputs = []
        for index, segment in enumerate(hidden_states.split(size, dim=1)):
            steps = slice(index * size, (index + 1) * size)
            is_real, reach = (None if x is None else x[:, steps] for x in (context.is_real, context.reach))
            outputs.append(self._mix(segment, replace(context, is_real=is_real, reach=reach), cache))
        return torch.cat(outputs, dim=1)

    def _mix(self, hidden_states: Tensor, context: MixerContext, cache: Cache | None) -> Tensor:
        projected = self.in_proj(hidden_states)
        with maybe_autocast(projected.device.type, enabled=False):
            gate, inputs, unfiltered = at_least_fp32(projected).split(self.widths, dim=-1)
            kernel = at_least_fp32(self.kernel_weight), at_least_fp32(self.kernel_bias)
            layout = cached_layout(inputs, self.kernel_size, context, cache, self.layer_idx)
            filtered = F.silu(temporal_convolution(inputs, *kernel, *layout))
            output = cached_scan(*self.scan_of(filtered, unfiltered), context, cache, self.layer_idx)
            gated = output.flatten(2) * F.silu(gate)
            normed = F.rms_norm(gated, gated.shape[-1:], at_least_fp32(self.output_norm), self.config.rms_norm_eps)
        return self.out_proj(normed.to(projected.dtype))


class SSMMixer(StateSpaceMixer):
    """s_t = exp(Δ A) s_{t-1} + Δ x_t;  y_t = Re(C s_t) + D x_t, in each channel.

    A = −rate + i · frequency is diagonal, and stable whatever the weights are. It starts as in S4D-Lin.
    """

    name = "ssm"
    segment_tokens = 4096  # each segment builds the scan's convolution anew

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        width, modes = config.ssm_expand * config.hidden_size, config.ssm_state_size // 2
        super().__init__(config, layer_idx, width, heads=width)
        self.log_rate_bias = nn.Parameter(torch.empty(width, modes))
        self.frequency_bias = nn.Parameter(torch.empty(width, modes))
        self.readout = nn.Parameter(torch.empty(width, modes, 2))  # complex
        init_if_standalone(self)

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        if config.ssm_state_size % 2:
            raise ValueError(f"ssm_state_size must be even, as it holds complex numbers, not {config.ssm_state_size}")
        if config.ssm_chunk_size & (config.ssm_chunk_size - 1):
            raise ValueError(f"ssm_chunk_size must be a power of two, not {config.ssm_chunk_size}")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.constant_(self.log_rate_bias, math.log(0.5))
        init.copy_(self.frequency_bias, math.pi * torch.arange(self.readout.shape[1], device=self.readout.device))
        init.normal_(self.readout)

    def scan_of(self, filtered: Tensor, unfiltered: Tensor) -> tuple[Scan, list[Tensor]]:
        step = F.softplus(at_least_fp32(self.step_bias))[:, None]
        system = DiagonalSystem(
            log_decay=-step * at_least_fp32(self.log_rate_bias).exp(),
            angle=step * self.frequency_bias,
            readout=step[..., None] * self.readout,
            skip=at_least_fp32(self.skip),
        )
        return partial(ssm_scan, system=system, chunk_size=self.config.ssm_chunk_size), [filtered]


class SelectiveSSMMixer(StateSpaceMixer):
    """S_t = exp(−rate · Δ_t) S_{t-1} + Δ_t B_t x_tᵀ;  y_t = S_tᵀ C_t + D x_t, in each head: Mamba-2 with one group.

    Δ, B and C are computed from the token, so it chooses what to forget, what to store and what to read.
    """

    name = "selective_ssm"
    segment_tokens = 1024

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        width, heads = self._width_and_heads(config)
        size = config.selective_ssm_state_size
        super().__init__(config, layer_idx, width, heads, filtered=2 * size, unfiltered=heads)
        self.filtered_widths = [width, size, size]
        self.log_rate_bias = nn.Parameter(torch.empty(heads))
        init_if_standalone(self)

    @staticmethod
    def _width_and_heads(config: PreTrainedConfig) -> tuple[int, int]:
        expand = config.selective_ssm_expand
        return expand * config.hidden_size, config.selective_ssm_num_heads or expand * config.num_attention_heads

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        width, heads = cls._width_and_heads(config)
        if width % heads:
            source = "" if config.selective_ssm_num_heads else ", by default selective_ssm_expand · num_attention_heads"
            raise ValueError(
                f"selective_ssm_expand · hidden_size ({width}) must be a multiple of "
                f"selective_ssm_num_heads ({heads}{source})"
            )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.copy_(self.log_rate_bias, torch.empty_like(self.log_rate_bias).uniform_(*FIRST_RATE_RANGE).log())

    def scan_of(self, filtered: Tensor, unfiltered: Tensor) -> tuple[Scan, list[Tensor]]:
        inputs, write, read = filtered.split(self.filtered_widths, dim=-1)
        step = F.softplus(unfiltered + self.step_bias)
        rate, skip = at_least_fp32(self.log_rate_bias).exp(), at_least_fp32(self.skip)
        scan = partial(selective_scan, rate=rate, skip=skip, chunk_size=self.config.selective_ssm_chunk_size)
        return scan, [inputs.unflatten(-1, (step.shape[-1], -1)), step, write, read]
