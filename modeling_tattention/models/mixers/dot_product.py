"""The control: standard attention."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..common.context import MixerContext
from ..t_attention.channel_weights import TemporalKernel
from .cache import cached_taps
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

    def project(self, hidden_states: Tensor, context: MixerContext, cache: Cache | None) -> list[Tensor]:
        """Query, key and value, each [batch, time, heads, width]."""
        sources = [hidden_states] * 3
        if self.kernel is not None:
            taps = cached_taps(hidden_states, self.kernel_size, context, cache, self.layer_idx)
            sources = [z.to(hidden_states.dtype) for z in self.kernel(taps, "qkv")]
        return [
            projection(source).unflatten(-1, (-1, self.head_width))
            for projection, source in zip((self.q_proj, self.k_proj, self.v_proj), sources, strict=True)
        ]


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

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.project(hidden_states, context, cache)
        query, key = self.with_positions(query, context.rotations), self.with_positions(key, context.rotations)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        output, weights = self.attend(query, key, value, context, **kwargs)
        return self.o_proj(output), weights
