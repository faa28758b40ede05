"""The block that both state-space mixers put around their scan, which is Mamba-2's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init

from .layer_cache import cached_scan, cached_taps
from .layer_context import MixerContext
from .layer_mixer import Mixer
from .layer_state_cache import Scan
from .ops_temporal import apply_kernel

FIRST_STEP_RANGE = (1e-3, 1e-1)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class StateSpaceMixer(Mixer):
    """z, u = W_in x;  out = W_out RMSNorm(scan(silu(kernel(u))) ⊙ silu(z)).

    Everything between the two matrices runs in at least fp32. The weights that set the scan's time scales are named
    `*_bias`, so that Trainer's weight decay spares them.
    """

    default_temporal_kernel = 4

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
        projected = self.in_proj(hidden_states)
        with torch.autocast(projected.device.type, enabled=False):
            gate, inputs, unfiltered = at_least_fp32(projected).split(self.widths, dim=-1)
            taps = cached_taps(inputs, self.kernel_size, context, cache, self.layer_idx)
            filtered = F.silu(apply_kernel(taps, at_least_fp32(self.kernel_weight)) + self.kernel_bias)
            output = cached_scan(*self.scan_of(filtered, unfiltered), context, cache, self.layer_idx)
            gated = output.flatten(2) * F.silu(gate)
            normed = F.rms_norm(gated, gated.shape[-1:], at_least_fp32(self.output_norm), self.config.rms_norm_eps)
        return self.out_proj(normed.to(projected.dtype)), None
