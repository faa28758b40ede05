"""The selective state-space mixer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from ..common.starting import start_if_alone
from ..common.state_cache import Scan
from ..state_space.block import StateSpaceMixer, at_least_fp32
from ..state_space.selective_scan import selective_scan

FIRST_RATE_RANGE = (1.0, 16.0)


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
        start_if_alone(self)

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
