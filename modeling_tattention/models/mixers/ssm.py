"""The time-invariant state-space mixer."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from ..common.starting import start_if_alone
from ..common.state_cache import Scan
from ..state_space.block import StateSpaceMixer, at_least_fp32
from ..state_space.scan import DiagonalSystem, ssm_scan


class SSMMixer(StateSpaceMixer):
    """s_t = exp(Δ A) s_{t-1} + Δ x_t;  y_t = Re(C s_t) + D x_t, in each channel.

    A = −rate + i · frequency is diagonal, and stable whatever the weights are. It starts as in S4D-Lin.
    """

    name = "ssm"
    segment_tokens = 4096  # each segment builds the convolution kernel anew

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        width, modes = config.ssm_expand * config.hidden_size, config.ssm_state_size // 2
        super().__init__(config, layer_idx, width, heads=width)
        self.log_rate_bias = nn.Parameter(torch.empty(width, modes))
        self.frequency_bias = nn.Parameter(torch.empty(width, modes))
        self.readout = nn.Parameter(torch.empty(width, modes, 2))  # complex
        start_if_alone(self)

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
