"""The control: standard attention."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..common.context import MixerContext
from ..common.dispatch import is_bare
from ..t_attention.channel_weights import GateAndPath, TemporalKernel, filter_in_time
from ..t_attention.temporal import temporal_taps
from .cache import Layout, cached_layout
from .interface import AttentionMixer


class ProjectingMixer(AttentionMixer):
    """Attention with Q, K, V and output matrices, under Llama's names.

    With a temporal kernel, each projection reads its own z_t = Σ_s w_s ⊙ x_{t-s}, as in T-Attention.
    """

    def __init__(self, config: PreTrainedConfig, layer_idx: int, key_value_heads: int) -> None:
        super().__init__(config, layer_idx)
        hidden = config.hidden_size
        self.head_width = hidden // config.num_attention_heads
        self.num_key_value_groups = config.num_attention_heads // key_value_heads
        self.kernel = TemporalKernel("qkv", self.kernel_size, hidden) if self.kernel_size > 1 else None
        self.q_proj = nn.Linear(hidden, hidden, bias=False)
        self.k_proj = nn.Linear(hidden, key_value_heads * self.head_width, bias=False)
        self.v_proj = nn.Linear(hidden, key_value_heads * self.head_width, bias=False)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)
        self.gate_and_path = GateAndPath(self.kernel_size, hidden) if config.gate_and_path else None

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if self.gate_and_path is None:
            output, weights = self._attend_heads(self.project(hidden_states, context, cache), context, cache, **kwargs)
            return self.o_proj(output), weights
        layout = cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        output, weights = self._attend_heads(self._heads(hidden_states, layout), context, cache, **kwargs)
        return self.gate_and_path(self.o_proj(output), hidden_states, *layout), weights

    def project(self, hidden_states: Tensor, context: MixerContext, cache: Cache | None) -> list[Tensor]:
        """Query, key and value, each [batch, time, heads, width]."""
        return self._heads(
            hidden_states, cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        )

    def _heads(self, inputs: Tensor, layout: Layout) -> list[Tensor]:
        projections = zip((self.q_proj, self.k_proj, self.v_proj), self._sources(inputs, layout), strict=True)
        return [projection(z.to(inputs.dtype)).unflatten(-1, (-1, self.head_width)) for projection, z in projections]

    def _sources(self, inputs: Tensor, layout: Layout) -> list[Tensor]:
        if self.kernel is None:
            return [inputs] * 3
        if is_bare(self.kernel, TemporalKernel):
            return [filter_in_time(inputs, *layout, lags, None, None) for lags in self.kernel.weight.unbind(1)]
        return self.kernel(temporal_taps(inputs, self.kernel_size, *layout), "qkv")

    def _attend_heads(
        self, heads: list[Tensor], context: MixerContext, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """From what `project` gives to what `attend` gives."""
        raise NotImplementedError


class DotProductMixer(ProjectingMixer):
    """out = W_o softmax(W_q x (W_k x)ᵀ / √head) W_v x, with grouped key-value heads: Llama's, if it has no kernel."""

    name = "dot_product"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.num_key_value_heads or config.num_attention_heads)
        self.rotary_width = self.head_width

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        super().check_config(config)
        if config.num_key_value_heads and config.num_attention_heads % config.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({config.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({config.num_key_value_heads})"
            )

    def _attend_heads(
        self, heads: list[Tensor], context: MixerContext, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = heads
        query, key = self.with_positions(query, context.rotations), self.with_positions(key, context.rotations)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        return self.attend(query, key, value, context, **kwargs)
