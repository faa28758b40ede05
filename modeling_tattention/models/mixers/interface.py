"""The interface of a sequence mixer, and the softmax attention that several of them share."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..common.attention import check_heads, run_backend
from ..common.context import MixerContext
from ..common.positions import rotate


class Mixer(nn.Module):
    """Moves information along the sequence, causally. Subclasses are listed in `MIXERS`."""

    name: ClassVar[str]
    default_temporal_kernel: ClassVar[int] = 1
    attends = False  # whether it has attention, which `is_causal=False` lets look ahead
    rotary_width: int | None = None  # the head width that this mixer wants a rotary table for

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.kernel_size = self.temporal_kernel(config)

    @classmethod
    def temporal_kernel(cls, config: PreTrainedConfig) -> int:
        size = config.temporal_kernel
        if isinstance(size, dict):
            size = size.get(cls.name)
        return cls.default_temporal_kernel if size is None else size

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        """transformers' name for the cache layer that this mixer needs."""
        return "hybrid" if cls.temporal_kernel(config) > 1 else "full_attention"

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        """Whether it caches keys and values of Llama's shape and nothing else, as some tools take for granted."""
        return cls.cache_layer_type(config) == "full_attention"

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        """Raises ValueError if this mixer cannot be built from `config`."""

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, time, hidden] → the same shape, and the attention weights where they were formed."""
        raise NotImplementedError


class AttentionMixer(Mixer):
    """A mixer that ends in softmax attention, on whichever backend the model was loaded with."""

    attends = True
    is_causal = True  # read by the backends, as is the next
    num_key_value_groups = 1

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=True)

    def with_positions(self, heads: Tensor, rotations: dict[int, Tensor]) -> Tensor:
        """[batch, time, heads, width] → [batch, heads, time, width], rotated if positions are rotary."""
        if rotations:
            heads = rotate(heads, rotations[int(heads.shape[-1])])
        return heads.transpose(1, 2)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: MixerContext, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Takes [batch, heads, tokens, width] each; gives [batch, time, heads · width] and the weights or None."""
        output, weights = run_backend(
            self, query, key, value, context.attention_mask, query.shape[-1] ** -0.5, **kwargs
        )
        return output.flatten(2), weights
