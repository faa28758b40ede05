"""The block that both state-space mixers put around their scan, which is Mamba-2's."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast

from ..common.context import MixerContext
from ..common.state_cache import Scan, StateCacheLayer
from ..mixers.cache import cached_convolution, cached_scan
from ..mixers.interface import Mixer
from ..t_attention.temporal import is_eager_cpu

FIRST_STEP_RANGE = (1e-3, 1e-1)
SHORTEST_SEGMENT = 256


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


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
        further inputs that do and do not pass the kernel."""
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
        """The scan with this layer's weights bound, and its arguments before `is_real` and `starts`."""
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
            filtered = F.silu(cached_convolution(inputs, *kernel, context, cache, self.layer_idx))
            output = cached_scan(*self.scan_of(filtered, unfiltered), context, cache, self.layer_idx)
            gated = output.flatten(2) * F.silu(gate)
            normed = F.rms_norm(gated, gated.shape[-1:], at_least_fp32(self.output_norm), self.config.rms_norm_eps)
        return self.out_proj(normed.to(projected.dtype))
