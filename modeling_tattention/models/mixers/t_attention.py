"""T-Attention: attention whose Q, K, V and output matrices are learned functions of each channel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from ..common.attention import check_heads
from ..common.context import MixerContext
from ..common.dispatch import can_fuse, compiles_a_backward_pass
from ..common.positions import position_table, rotate_step, step_turns
from ..t_attention.bases import BasisSettings
from ..t_attention.channel_weights import FunctionProjection, TemporalKernel
from ..t_attention.projection import resample_channels
from ..t_attention.qkv import fused_qkv
from ..t_attention.temporal import temporal_taps
from .cache import cached_taps, cached_window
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

    @property
    def basis(self) -> BasisSettings:
        """The projection's, which an adapter may have wrapped."""
        return next(module.basis for module in self.projection.modules() if isinstance(module, FunctionProjection))

    @staticmethod
    def _caches_input(config: PreTrainedConfig) -> bool:
        return config.t_attention_cache == "input" and config.t_attention_attends

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        return "full_attention" if cls._caches_input(config) else super().cache_layer_type(config)

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=config.projection_size is None)
        if config.projection_size is not None:
            check_heads("projection_size", config, rotated=True)

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if cache is not None and self.caches_input:
            return self.attend(*self._from_input_cache(hidden_states, context, cache), context, **kwargs)

        if cache is not None and self.attends and not self.resamples and self._may_fuse():
            window = cached_window(hidden_states, self.kernel_size, context, cache, self.layer_idx)
            if window is not None:
                query, key, value = self._project_step(window, context)
                return self.attend(query, *cache.update(key, value, self.layer_idx), context, **kwargs)

        taps = cached_taps(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        if not self.attends:
            (value,) = self._project(taps, "v", context.rotations)
            if cache is not None:  # one number a token, from which the cache tells its length
                cache.update(value[:, :1, :, :1], value[:, :1, :, :1], self.layer_idx)
            return value.transpose(1, 2).flatten(2), None

        if compiles_a_backward_pass() and _can_repeat(self.kernel) and _can_repeat(self.projection):
            # Left to itself, the compiler keeps z for each role. Computing it again is quicker than storing it.
            query, key, value = checkpoint(self._project, taps, "qkv", context.rotations, use_reentrant=False)
        else:
            query, key, value = self._project(taps, "qkv", context.rotations)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        return self.attend(query, key, value, context, **kwargs)

    def _project(self, taps: Sequence[Tensor], roles: str, rotations: dict[int, Tensor]) -> list[Tensor]:
        """[batch, heads, time, width] for each of `roles`, in the input's dtype."""
        is_rotated = False
        if roles == "qkv" and self._may_fuse():
            is_rotated = not self.resamples
            table = rotations.get(self.score_width) if is_rotated else None
            weights = self.kernel(None, roles), self.projection(None, roles)
            projected = fused_qkv(taps, *weights, table, self.basis)
        else:
            projected = self.projection(self.kernel(taps, roles), roles)
        results = []
        for role, channels in zip(roles, projected, strict=True):
            heads = channels.unflatten(-1, (self.num_heads, -1))
            if role == "v" or is_rotated:
                heads = heads.transpose(1, 2)
            else:
                heads = self.with_positions(resample_channels(heads, self.score_width), rotations)
            results.append(heads.to(taps[0].dtype))
        return results

    def _project_step(self, window: Tensor, context: MixerContext) -> Sequence[Tensor]:
        """`_project` for one token. A decoding step is bound by the number of calls, so the roles share each one."""
        width = self.score_width
        roles = self.projection(self.kernel(window, "qkv"), "qkv").view(-1, 3, self.num_heads, 1, width)
        if context.rotations:
            if width not in context.step_turns:
                context.step_turns[width] = step_turns(context.rotations[width])
            roles = rotate_step(roles, context.step_turns[width])
        return (roles if roles.dtype == window.dtype else roles.to(window.dtype)).unbind(1)

    def _may_fuse(self) -> bool:
        """Hooks on these modules expect each role's activations, which only the plain steps pass through them."""
        return can_fuse() and not (_has_hooks(self.kernel) or _has_hooks(self.projection))

    def _from_input_cache(self, inputs: Tensor, context: MixerContext, cache: Cache) -> tuple[Tensor, Tensor, Tensor]:
        """Query, keys and values, from a cache of the mixer's inputs alone: half the memory, recomputed at each step.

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
        all_inputs, layout = cache.update(inputs[:, None], layout[:, None], self.layer_idx)

        positions, reach = layout[:, 0].unbind(-1)
        taps = temporal_taps(all_inputs[:, 0], self.kernel_size, None, reach >= 0, torch.maximum(reach, ~reach))
        rotations = {}
        if context.rotations:
            table = position_table(positions, self.score_width, self.config.rope_theta, inputs.dtype)
            rotations = {self.score_width: table}
        if self._may_fuse():  # all three then cost less than two plain ones
            query, key, value = self._project(taps, "qkv", rotations)
            return query[:, :, slots], key, value
        (query,) = self._project([tap[:, slots] for tap in taps], "q", context.rotations)
        key, value = self._project(taps, "kv", rotations)
        return query, key, value


def _can_repeat(module: nn.Module) -> bool:
    """Whether a call has no side effect, as a hook, a parametrisation or a replaced `forward` may have."""
    is_watched = _has_hooks(module) or nn.modules.module._has_any_global_hook()
    return not (is_watched or hasattr(module, "parametrizations") or "forward" in module.__dict__)


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
