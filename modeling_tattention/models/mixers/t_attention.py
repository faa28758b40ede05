"""T-Attention: attention whose Q, K, V and output matrices are learned functions of each channel."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from ..common.attention import check_heads, extend_cache
from ..common.context import MixerContext
from ..common.dispatch import is_bare, is_eager, may_recompute
from ..common.kernel_cache import KernelCacheLayer
from ..common.positions import position_table
from ..t_attention.bases import BasisSettings
from ..t_attention.channel_weights import FunctionProjection, GateAndPath, TemporalKernel
from ..t_attention.projection import resample_channels
from ..t_attention.qkv import attend_from_token, project_qkv
from ..t_attention.temporal import temporal_taps
from .cache import cached_layout
from .interface import AttentionMixer

# The mixer's output has unit scale before the gain, and the embeddings that it is added to start at 0.02.
# Under the time update, it is a step in radians.
INITIAL_GAIN = {"function": 0.02, "time": 0.3}


class TAttentionMixer(AttentionMixer):
    """out = gain ⊙ softmax(f_q(z_q) f_k(z_k)ᵀ / √head) f_v(z_v), where z is the temporal kernel's output.

    Heads are slices of the channels. With `t_attention_attends=False` it is the control out = gain ⊙ f_v(z_v).
    """

    name = "t_attention"
    default_temporal_kernel = 3

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.attends = config.t_attention_attends
        self.caches_input = self._caches_input(config)
        self.resamples = config.projection_size is not None
        self.num_heads = config.num_attention_heads
        self.score_width = self.rotary_width = (config.projection_size or config.hidden_size) // self.num_heads
        roles = "qkv" if self.attends else "v"
        basis = BasisSettings(config.basis, config.num_basis, config.gaussian_mean, config.gaussian_variance)
        self.kernel = TemporalKernel(roles, self.kernel_size, config.hidden_size)
        self.projection = FunctionProjection(roles, basis, config.hidden_size, INITIAL_GAIN[str(config.update)])
        self.gate_and_path = GateAndPath(self.kernel_size, config.hidden_size) if config.gate_and_path else None

    @staticmethod
    def _caches_input(config: PreTrainedConfig) -> bool:
        return config.t_attention_cache == "input" and config.t_attention_attends

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        return "full_attention" if cls._caches_input(config) else super().cache_layer_type(config)

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        keeps_heads = config.t_attention_attends and config.projection_size in (None, config.hidden_size)
        return keeps_heads and not cls._caches_input(config) and super().has_plain_cache(config)

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=config.projection_size is None)
        if config.projection_size is not None:
            check_heads("projection_size", config, rotated=True)

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if cache is not None and self.caches_input:
            return self._with_input_cache(hidden_states, context, cache, **kwargs)

        layout = cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        if cache is not None and (room := self._room_for_a_step(hidden_states, context, cache)):
            table = context.rotations.get(self.score_width)
            output, weights = attend_from_token(hidden_states, layout[0], *room, table, *self._weights()), None
        elif self.attends:
            query, key, value = self._project(hidden_states, context.rotations, *layout)
            if cache is not None:
                key, value = extend_cache(cache, key, value, self.layer_idx)
            output, weights = self.attend(query, key, value, context, **kwargs)
        else:
            taps = temporal_taps(hidden_states, self.kernel_size, *layout)
            (value,) = self._call_modules(taps, "v", context.rotations)
            if cache is not None:  # one number a token, from which the cache tells its length
                extend_cache(cache, value[:, :1, :, :1], value[:, :1, :, :1], self.layer_idx)
            output, weights = value.transpose(1, 2).flatten(2), None
        return output if self.gate_and_path is None else self.gate_and_path(output, hidden_states, *layout), weights

    def _room_for_a_step(
        self, inputs: Tensor, context: MixerContext, cache: Cache
    ) -> tuple[Tensor, Tensor, int] | None:
        """Only for a plain decoding step on a CPU, which is bound by the number of calls and so is taken in one."""
        if torch.is_grad_enabled() or not is_eager() or inputs.shape[1] != 1 or self.training or self.resamples:
            return None
        is_plain = context.attention_mask is None and context.is_real is None and context.reach is None
        if not (is_plain and self.attends and inputs.is_cpu and inputs.dtype == torch.float32 and self._is_bare()):
            return None
        layer = cache.layers[self.layer_idx]
        is_stock = type(layer) is KernelCacheLayer and self.config._attn_implementation == "sdpa"
        return cast(KernelCacheLayer, layer).room_for(inputs) if is_stock else None

    def _weights(self) -> tuple[Any, ...]:
        """The last arguments of `project_qkv`."""
        own = self.projection
        return own.basis, self.kernel.weight, own.slope, own.bias, own.coefficients, own.gain

    def _project(self, inputs: Tensor, rotations: dict[int, Tensor], *layout: Tensor | None) -> list[Tensor]:
        """q, k and v, each [batch, heads, time, width] in the input's dtype. `layout` is as for `temporal_taps`."""
        if not self._is_bare():
            return self._call_modules(temporal_taps(inputs, self.kernel_size, *layout), "qkv", rotations)
        table = None if self.resamples else rotations.get(self.score_width)
        project: Any = project_qkv
        if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and may_recompute():
            # Left to itself, the compiler keeps z for each role. Computing it again is quicker than storing it.
            project = partial(checkpoint, project_qkv, use_reentrant=False)
        projected = project(inputs, *layout, table, *self._weights())
        return self._heads(projected, "qkv", {} if table is not None else rotations, inputs.dtype)

    def _is_bare(self) -> bool:
        return is_bare(self.kernel, TemporalKernel) and is_bare(self.projection, FunctionProjection)

    def _call_modules(self, taps: Sequence[Tensor], roles: str, rotations: dict[int, Tensor]) -> list[Tensor]:
        """Step by step, as hooks and offloading need it."""
        return self._heads(self.projection(self.kernel(taps, roles), roles), roles, rotations, taps[0].dtype)

    def _heads(
        self, projected: Sequence[Tensor], roles: str, rotations: dict[int, Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        results = []
        for role, channels in zip(roles, projected, strict=True):
            heads = torch.unflatten(channels, -1, (self.num_heads, -1))
            if role == "v":
                heads = heads.transpose(1, 2)
            else:
                heads = self.with_positions(resample_channels(heads, self.score_width), rotations)
            results.append(heads if heads.dtype == dtype else heads.to(dtype))
        return results

    def _with_input_cache(
        self, inputs: Tensor, context: MixerContext, cache: Cache, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """From a cache of the mixer's inputs alone: half the memory, with keys and values recomputed at each step.

        The cache's slot for values holds two integers a token: its position, and its reach into its document, with
        the bits inverted (so negative) for padding.
        """
        batch, length, _ = inputs.shape
        slots = torch.arange(length, device=inputs.device) + cache.get_seq_length(self.layer_idx)
        positions = context.position_ids.expand(batch, -1)
        reach = context.reach if context.reach is not None else torch.full_like(positions, self.kernel_size)
        if context.is_real is not None:
            reach = torch.where(context.is_real, reach, ~reach)
        layout = torch.stack((positions, reach), dim=-1).to(torch.int32)
        all_inputs, layout = extend_cache(cache, inputs[:, None], layout[:, None], self.layer_idx)

        positions, reach = layout[:, 0].unbind(-1)
        all_inputs, is_real, reach = all_inputs[:, 0], reach >= 0, torch.maximum(reach, ~reach)
        rotations = {}
        if context.rotations:
            table = position_table(positions, self.score_width, self.config.rope_theta, inputs.dtype)
            rotations = {self.score_width: table}
        if self._is_bare():
            query, key, value = self._project(all_inputs, rotations, None, is_real, reach)
            query = query[:, :, slots]
        else:
            taps = temporal_taps(all_inputs, self.kernel_size, None, is_real, reach)
            (query,) = self._call_modules([tap[:, slots] for tap in taps], "q", context.rotations)
            key, value = self._call_modules(taps, "kv", rotations)
        output, weights = self.attend(query, key, value, context, **kwargs)
        if self.gate_and_path is not None:
            in_place = output.new_zeros(all_inputs.shape).index_copy(1, slots, output)
            output = self.gate_and_path(in_place, all_inputs, None, is_real, reach)[:, slots]
        return output, weights
