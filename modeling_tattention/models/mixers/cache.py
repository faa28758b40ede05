"""The temporal kernel's history and a scan's state in transformers' stock caches."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import (
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from ..common.attention import NO_PREFIX_TUNING
from ..common.context import MixerContext
from ..common.kernel_cache import KernelCacheLayer
from ..common.state_cache import Scan, StateCacheLayer
from ..t_attention.temporal import histories, temporal_convolution, temporal_taps

Result = TypeVar("Result")


def prepare_cache(config: PreTrainedConfig, cache: Cache | None) -> Cache:
    """A cache with the layers that this model needs. A new `DynamicCache()` is filled in place."""
    if cache is None:
        cache = DynamicCache(config=config)
    elif not cache.layers:
        cache.layers.extend(DynamicCache(config=config).layers)
    for index, layer in enumerate(cache.layers):
        if type(layer) is LinearAttentionAndFullAttentionLayer and not (layer.is_initialized or layer.record_past):
            cache.layers[index] = KernelCacheLayer()
        elif type(layer) is LinearAttentionLayer and not layer.has_previous_state[0]:
            cache.layers[index] = own = StateCacheLayer(isinstance(cache, StaticCache))
            if layer.record_past:
                own.activate_past_recording()
    return cache


def cached_scan(
    scan: Scan, sequences: list[Tensor], context: MixerContext, cache: Cache | None, layer_idx: int
) -> Tensor:
    """The output of `scan` on `sequences`, each [batch, time, ...]; reads and advances the state in `cache`."""
    starts = None
    if context.reach is not None:
        starts = context.reach == 0 if context.is_real is None else (context.reach == 0) & context.is_real
    arguments = [*sequences, context.is_real, starts]
    if cache is None:
        return scan(*arguments)[0]
    layer = cache.layers[layer_idx]
    if not isinstance(layer, StateCacheLayer):
        raise _no_room(layer_idx, "a state-space mixer's state")
    return layer.advance(scan, sequences[0].shape[1], arguments)


def cached_taps(
    inputs: Tensor, kernel_size: int, context: MixerContext, cache: Cache | None, layer_idx: int
) -> list[Tensor]:
    """The kernel's taps for `inputs` [batch, time, channels]; reads and advances the history in `cache`."""
    return with_history(partial(temporal_taps, inputs, kernel_size), inputs, kernel_size, context, cache, layer_idx)


def cached_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor, context: MixerContext, cache: Cache | None, layer_idx: int
) -> Tensor:
    """Like `cached_taps`, for a mixer that applies one kernel `weight` [kernel_size, channels] to them."""
    convolve = partial(temporal_convolution, inputs, weight, bias)
    return with_history(convolve, inputs, len(weight), context, cache, layer_idx)


def with_history(
    use: Callable[[Tensor | None, Tensor | None, Tensor | None], Result],
    inputs: Tensor,
    kernel_size: int,
    context: MixerContext,
    cache: Cache | None,
    layer_idx: int,
) -> Result:
    """`use(history, is_real, reach)`, after which `inputs` join the history.

    One column of the stock convolution state holds the whole history as it stands after one token. A padded step can
    then leave the history as it is, and `crop` still takes back one column per token.
    """
    if cache is None or kernel_size == 1:
        return use(None, context.is_real, context.reach)
    if not isinstance(cache.layers[layer_idx], LinearAttentionCacheLayerMixin):
        raise _no_room(layer_idx, "the temporal kernel's history")
    batch, length, channels = inputs.shape
    layer = cache.layers[layer_idx]
    is_step = length == 1 and context.is_real is None and not torch.is_grad_enabled()
    if is_step and isinstance(layer, KernelCacheLayer) and (history := layer.slide(inputs)) is not None:
        return use(history, None, context.reach)
    columns = cache.get_conv_state(layer_idx)  # [batch, (kernel_size - 1) · channels, recorded tokens]
    history = None
    if columns is not None and columns.shape[-1] > 0:
        history = columns[..., -1].reshape(batch, kernel_size - 1, channels)

    result = use(history, context.is_real, context.reach)
    to_record = length if cache.is_recording_past(layer_idx) else 1
    recorded = histories(inputs, kernel_size - 1, history, context.is_real, to_record)
    cache.update_conv_state(recorded.flatten(2).transpose(1, 2), layer_idx, conv_kernel_size=1)
    return result


def _no_room(layer_idx: int, content: str) -> ValueError:
    return ValueError(
        f"layer {layer_idx} of this cache has no room for {content}: "
        f"use DynamicCache or StaticCache, built with config=model.config. {NO_PREFIX_TUNING}"
    )
