"""Wiener attention as a mixer of the causal language model."""

from typing import Any

from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.integrations.accelerate import force_accelerate_hooks

from ..common.attention import check_heads, extend_cache
from ..common.context import MixerContext
from ..wiener.scores import WienerScores
from .dot_product import ProjectingMixer


class WienerMixer(ProjectingMixer):
    """out = W_o softmax(−scale · WSM²(W_q x, W_k x) / √head) W_v x. The cache holds the keys' features.

    The metric changes when q and k are rotated together, so under rotary positions this mixer does not rotate: it
    takes a linear bias by distance instead.
    """

    name = "wiener"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.num_attention_heads)
        self.scores = WienerScores(config, causal=True, distance_bias=config.position_embedding == "rotary")

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        return False

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=False)

    def _attend_heads(
        self, heads: list[Tensor], context: MixerContext, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if kwargs.get("is_causal") is False and self.scores.distance_bias:
            raise ValueError(
                "is_causal=False does not suit the wiener mixer's bias by distance, which only looks back: "
                "set position_embedding to 'sinusoidal' or 'learned'"
            )
        query, key, value = (role.transpose(1, 2) for role in heads)
        key = self._keys(key, context.position_ids)
        if cache is not None:
            key, value = extend_cache(cache, key, value, self.layer_idx)
        output, weights = self.scores(query, key, value, context.attention_mask, **kwargs)
        return output.flatten(2), weights

    @force_accelerate_hooks("scores")  # its weights may be offloaded
    def _keys(self, key: Tensor, position_ids: Tensor) -> Tensor:
        return self.scores.keys(key, position_ids)
