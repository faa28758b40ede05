"""Wiener attention: a query is scored against a key by the filter that turns one into the other.

    out = W_o softmax(−scale · WSM²(W_q x, W_k x) / √head) W_v x

`wiener/features.py` defines the metric WSM, and `wiener/scores.py` computes the softmax. The metric changes when q and
k are rotated together, so in place of rotary positions each head takes a linear bias by distance.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.integrations.accelerate import force_accelerate_hooks

from ..common.cache import TapLayout, cached_layout, extend_cache
from ..common.mixing import AttentionMixer, MixerContext, apply_mask, check_heads, check_layer, in_blocks, layer_context
from ..wiener.scores import DotScores, WienerScores, WienerScoresConfig
from ..wiener.tiles import distance_slopes
from .dot_product import ProjectedAttention


class WienerAttention(ProjectedAttention):
    """Wiener attention as a layer for any PyTorch model. It maps [batch, time, width] to the same shape.

    Args:
        width, heads: The channels, and the attention heads that they are split into.
        causal: False lets each token attend to later ones too.
        positions: Whether each head prefers near tokens, by a fixed slope. It does not tell before from after.
        temporal_kernel: How many tokens a causal per-channel convolution before the projections spans. 1: none.
        gate_and_path: Whether the output is gated by the input, and the last tokens are added to it.
        dropout: On the attention weights.
        scores: The module that compares queries with keys, or the `wiener_` fields of `WienerScoresConfig` to build it
            from, as in `{"wiener_metric": "plain"}`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = True,
        positions: bool = True,
        temporal_kernel: int = 1,
        gate_and_path: bool = False,
        dropout: float = 0.0,
        scores: Mapping[str, Any] | DotScores | None = None,
    ) -> None:
        check_layer(width, heads, dropout, temporal_kernel=temporal_kernel)
        super().__init__(width, heads, heads, temporal_kernel, gate_and_path)
        if not isinstance(scores, DotScores):
            settings = WienerScoresConfig.of_layer(width, heads, dropout, scores or {})
            scores = WienerScores(settings, causal, distance_bias=positions and causal)
        self.width, self.has_positions, self.scores = width, positions, scores

    def forward(
        self,
        x: Tensor,
        source: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """Attends to `x` itself or, without positions, to all of `source` [batch, any time, width].

        The masks, [batch, time] each, are 1 or True on real tokens. Padding may stand anywhere and hold anything.
        """
        if source is None and source_mask is not None:
            raise ValueError("source_mask needs a source; the mask of `x` is attention_mask")
        causal = self.scores.is_causal and source is None
        x, context = layer_context(x, attention_mask, self.width, causal)
        layout = None, context.is_real, None
        if source is None:
            keys, value = self.keys_and_values(x, layout, context.position_ids)
            mask = self._bias_both_ways(context, keys) if self.has_positions and not causal else context.attention_mask
        else:
            source, seen = layer_context(source, source_mask, self.width, causal=False)
            if len(source) not in (1, len(x)):
                raise ValueError(f"the source has {len(source)} rows, but the input has {len(x)}")
            keys, value = self.keys_and_values(source, (None, seen.is_real, None), torch.zeros_like(seen.position_ids))
            mask = seen.attention_mask
        mixed, _ = self.scores(self.queries(x, layout), keys, value, mask, is_causal=causal)
        return self.output(mixed, x, layout)

    def queries(self, x: Tensor, layout: TapLayout = (None, None, None)) -> Tensor:
        return self.project(x, "q", layout)[0].transpose(1, 2)

    @force_accelerate_hooks("scores")  # its weights may be offloaded
    def keys_and_values(
        self, x: Tensor, layout: TapLayout = (None, None, None), position_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns what a cache holds: the keys' features and the values, each [batch, heads, time, ...]."""
        key, value = self.project(x, "kv", layout)
        return self.scores.keys(key.transpose(1, 2), position_ids), value.transpose(1, 2)

    def _bias_both_ways(self, context: MixerContext, like: Tensor) -> Tensor:
        """Returns an additive mask [batch, heads, time, time], since the keys' own bias only looks back."""
        positions = context.position_ids[:, None]
        bias = (
            -distance_slopes(self.scores.num_heads, like)[:, :1, None]
            * (positions[..., None] - positions[:, :, None]).abs()
        )
        return bias if context.attention_mask is None else apply_mask(bias, context.attention_mask)


class WienerMixer(AttentionMixer, WienerAttention):
    """`WienerAttention` in our backbone. Under rotary positions it takes the bias by distance."""

    name = "wiener"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        positions = config.position_embedding == "rotary"
        super().__init__(
            config,
            layer_idx,
            width=config.hidden_size,
            heads=config.num_attention_heads,
            positions=positions,
            temporal_kernel=self.temporal_kernel(config),
            gate_and_path=config.gate_and_path,
            scores=WienerScores(config, causal=True, distance_bias=positions),
        )

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if kwargs.get("is_causal") is False and self.has_positions:
            raise ValueError(
                "is_causal=False does not suit the wiener mixer's bias by distance, which only looks back: "
                "set position_embedding to 'sinusoidal' or 'learned'"
            )
        layout = cached_layout(hidden_states, self.kernel_size, context, cache, self.layer_idx)
        query = self.queries(hidden_states, layout)
        keys, value = self.keys_and_values(hidden_states, layout, context.position_ids)
        if cache is not None:
            keys, value = extend_cache(cache, keys, value, self.layer_idx)
        mixed, weights = in_blocks(partial(self.scores, **kwargs), query, keys, value, context.mask)
        return self.output(mixed, hidden_states, layout), weights

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        return False

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=False)
