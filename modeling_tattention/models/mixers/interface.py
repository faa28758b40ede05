"""The interface of a sequence mixer, and the softmax attention that several of them share."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .layer_context import MixerContext
from .ops_layout import apply_mask
from .ops_position import rotate


class Mixer(nn.Module):
    """Moves information along the sequence, causally. Subclasses are listed in `MIXERS`."""

    name: ClassVar[str]
    default_temporal_kernel: ClassVar[int] = 1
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
    def check_config(cls, config: PreTrainedConfig) -> None:
        """Raises ValueError if this mixer cannot be built from `config`."""

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, time, hidden] → the same shape, and the attention weights where they were formed."""
        raise NotImplementedError


class AttentionMixer(Mixer):
    """A mixer that ends in softmax attention, on whichever backend the model was loaded with."""

    is_causal = True  # read by the backends, as is the next
    num_key_value_groups = 1

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=True)

    def with_positions(self, heads: Tensor, rotations: dict[int, Tensor]) -> Tensor:
        """[batch, time, heads, width] → [batch, heads, time, width], rotated if positions are rotary."""
        if rotations:
            heads = rotate(heads, rotations[heads.shape[-1]])
        return heads.transpose(1, 2)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: MixerContext, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Takes [batch, heads, tokens, width] each; gives [batch, time, heads · width] and the weights or None."""
        output, weights = run_backend(
            self, query, key, value, context.attention_mask, query.shape[-1] ** -0.5, **kwargs
        )
        return output.flatten(2), weights


def run_backend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Softmax attention on the backend of `module.config`; gives [batch, time, heads, width]."""
    backend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager_attention)
    dropout = module.config.attention_dropout if module.training else 0.0
    return backend(module, query, key, value, mask, dropout=dropout, scaling=scaling, **kwargs)


def check_heads(field: str, config: PreTrainedConfig, rotated: bool) -> None:
    """The width in `field` must split into heads, and rotary positions turn channels in pairs."""
    width, heads = getattr(config, field), config.num_attention_heads
    if width % heads:
        raise ValueError(f"{field} ({width}) must be a multiple of num_attention_heads ({heads})")
    if rotated and config.position_embedding == "rotary" and width // heads % 2:
        raise ValueError(
            f"rotary positions need an even head width, but {field} ({width}) / num_attention_heads ({heads}) "
            f"is {width // heads}"
        )


def eager_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The backend that forms the weights, for `output_attentions`. Scores are fp32, since they overflow fp16."""
    exact = torch.promote_types(query.dtype, torch.float32)
    key, value = (heads.repeat_interleave(module.num_key_value_groups, dim=1) for heads in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.to(exact) * scaling) @ key.to(exact).transpose(2, 3)
    if attention_mask is not None:
        scores = apply_mask(scores, attention_mask)
    weights = F.dropout(scores.softmax(dim=-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights
