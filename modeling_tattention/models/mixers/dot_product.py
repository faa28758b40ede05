"""The control, standard attention, and the four matrices that Wiener attention shares with it."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..common.cache import TapLayout, cached_layout
from ..common.mixing import AttentionMixer, MixerContext
from ..common.operations import call_with_adapters, is_bare
from ..common.temporal import GateAndPath, TemporalKernel, filter_in_time, gated_with_path, temporal_taps


class ProjectedAttention(nn.Module):
    """The Q, K, V and output matrices of an attention layer, under Llama's names.

    With a temporal kernel, each projection reads its own z_t = Σ_s w_s ⊙ x_{t-s}, as in T-Attention.
    """

    def __init__(self, width: int, heads: int, key_value_heads: int, temporal_kernel: int, gate_and_path: bool) -> None:
        super().__init__()
        self.head_width, self.num_key_value_groups = width // heads, heads // key_value_heads
        self.kernel_size = temporal_kernel
        self.kernel = TemporalKernel("qkv", temporal_kernel, width) if temporal_kernel > 1 else None
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, key_value_heads * self.head_width, bias=False)
        self.v_proj = nn.Linear(width, key_value_heads * self.head_width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.gate_and_path = GateAndPath(temporal_kernel, width) if gate_and_path else None

    def project(self, x: Tensor, roles: str, layout: TapLayout = (None, None, None)) -> list[Tensor]:
        """Returns [batch, time, heads, head width] for each of `roles`, which are letters of "qkv"."""
        inputs = [x] * len(roles) if self.kernel is None else [z.to(x.dtype) for z in self._filtered(x, roles, layout)]
        projected = [getattr(self, f"{role}_proj")(z) for role, z in zip(roles, inputs, strict=True)]
        return [channels.unflatten(-1, (-1, self.head_width)) for channels in projected]

    def output(self, mixed: Tensor, x: Tensor, layout: TapLayout) -> Tensor:
        return gated_with_path(self.gate_and_path, self.o_proj(mixed.flatten(2)), x, layout)

    def _filtered(self, x: Tensor, roles: str, layout: TapLayout) -> list[Tensor]:
        kernel: Any = self.kernel
        if not is_bare(kernel, TemporalKernel):
            return call_with_adapters(kernel, temporal_taps(x, self.kernel_size, *layout), roles)
        weights = dict(zip("qkv", kernel.weight.unbind(1), strict=True))
        return [filter_in_time(x, *layout, weights[role], None, None) for role in roles]


class DotProductMixer(AttentionMixer, ProjectedAttention):
    """out = W_o softmax(W_q x (W_k x)ᵀ / √head) W_v x, with grouped key-value heads: Llama's, if it has no kernel."""

    name = "dot_product"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(
            config,
            layer_idx,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            key_value_heads=config.num_key_value_heads or config.num_attention_heads,
            temporal_kernel=self.temporal_kernel(config),
            gate_and_path=config.gate_and_path,
        )
        self.rotary_width = self.head_width

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        layout = cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        query, key, value = self.project(hidden_states, "qkv", layout)
        query, key = self.with_positions(query, context.rotations), self.with_positions(key, context.rotations)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        mixed, weights = self.attend(query, key, value, context, **kwargs)
        return self.output(mixed, hidden_states, layout), weights

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        super().check_config(config)
        if config.num_key_value_heads and config.num_attention_heads % config.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({config.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({config.num_key_value_heads})"
            )
