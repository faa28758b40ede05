"""Softmax attention, on whichever backend a model was loaded with."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import maybe_autocast

from .layout import apply_mask, causal_pairs

EXPORTED_ATTENTION = "tattention_export"  # the backend of a model while it is exported
NO_PREFIX_TUNING = "Prefix tuning needs plain attention: use prompt tuning or LoRA instead"


def run_backend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Softmax attention on the backend of `module.config`; gives [batch, time, heads, width]."""
    name = module.config._attn_implementation or "sdpa"  # none is set for a mixer outside a model
    if name.startswith("paged"):  # it gets no mask, and would see later tokens
        raise ValueError(f"attn_implementation={name!r} is for continuous batching: use 'sdpa' or 'eager'")
    backend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention)
    dropout = module.config.attention_dropout if module.training else 0.0
    attend = partial(backend, module, dropout=dropout, scaling=scaling, **kwargs)
    if not (query.is_cpu and torch.is_autocast_enabled("cpu")) or query.dtype == torch.float64:
        return attend(query, key, value, mask)
    # On a CPU, 16 bits pay only for the large matrix products; attention is quicker in fp32.
    with torch.autocast("cpu", enabled=False):
        mask = mask.float() if isinstance(mask, Tensor) and mask.is_floating_point() else mask
        return attend(query.float(), key.float(), value.float(), mask)


def extend_cache(cache: Cache, key: Tensor, value: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
    """`cache.update`, for a mixer whose keys need not be as wide as a head."""
    held = getattr(cache.layers[layer_idx], "keys", None) if layer_idx < len(cache.layers) else None
    if held is not None and held.ndim == 4 and held.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"layer {layer_idx} of this cache holds keys of width {held.shape[-1]}, but the model's have width "
            f"{key.shape[-1]}. {NO_PREFIX_TUNING}"
        )
    return cache.update(key, value, layer_idx)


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
    if module.num_key_value_groups > 1:
        key, value = (heads.repeat_interleave(module.num_key_value_groups, dim=1) for heads in (key, value))
    with maybe_autocast(query.device.type, enabled=False):
        scores = (query.to(exact) * scaling) @ key.to(exact).transpose(2, 3)
    if attention_mask is None and module.is_causal and kwargs.get("is_causal") is not False:
        attention_mask = causal_pairs(scores)
    if attention_mask is not None:
        scores = apply_mask(scores, attention_mask)
    weights = F.dropout(scores.softmax(dim=-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights
