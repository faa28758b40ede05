"""The temporal kernel's history and a scan's state in transformers' stock caches."""

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, QuantizedCache, StaticCache
from transformers.cache_utils import (
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from ..common.attention import NO_PREFIX_TUNING
from ..common.context import MixerContext
from ..common.kernel_cache import KernelCacheLayer
from ..common.state_cache import Scan, StateCacheLayer
from ..common.stream_cache import StreamCache
from ..t_attention.temporal import histories, temporal_convolution

# The arguments that follow the inputs in `temporal_taps`: history, is_real and reach.
Layout = tuple[Tensor | None, Tensor | None, Tensor | None]


def prepare_cache(config: PreTrainedConfig, cache: Cache | None) -> Cache:
    """A cache with the layers that this model needs. A new `DynamicCache()` is filled in place."""
    if cache is None:
        cache = DynamicCache(config=config)
    elif not cache.layers:
        cache.layers.extend(DynamicCache(config=config).layers)
    elif isinstance(cache, QuantizedCache):
        config.require_plain_cache("a quantized cache", "use a dynamic or a static one")
    for index, layer in enumerate(cache.layers):
        if type(layer) is LinearAttentionAndFullAttentionLayer and not (layer.is_initialized or layer.record_past):
            cache.layers[index] = KernelCacheLayer(layer.number_of_states)
        elif type(layer) is LinearAttentionLayer and not layer.has_previous_state[0]:
            cache.layers[index] = own = StateCacheLayer(isinstance(cache, StaticCache), layer.number_of_states)
            if layer.record_past:
                own.activate_past_recording()
    return cache


def cached_scan(
    scan: Scan, sequences: list[Tensor], context: MixerContext, cache: Cache | None, layer_idx: int
) -> Tensor:
    """The output of `scan` on `sequences`, each [batch, time, ...]; reads and advances the state in `cache`."""
    if isinstance(cache, StreamCache):
        return cache.advance(f"scan_{layer_idx}", scan, sequences)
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


def cached_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor, context: MixerContext, cache: Cache | None, layer_idx: int
) -> Tensor:
    """The kernel `weight` [kernel_size, channels] on `inputs`; reads and advances the history in `cache`."""
    return temporal_convolution(inputs, weight, bias, *cached_layout(inputs, len(weight), context, cache, layer_idx))


def cached_layout(
    inputs: Tensor, kernel_size: int, context: MixerContext, cache: Cache | None, layer_idx: int, state_idx: int = 0
) -> Layout:
    """What a kernel needs to find the taps of `inputs` [batch, time, channels], which then join the history in `cache`.

    One column of the stock convolution state holds the whole history as it stands after one token. A padded step can
    then leave the history as it is, and `crop` still takes back one column per token.
    """
    if cache is None or kernel_size == 1:
        return None, context.is_real, context.reach
    if isinstance(cache, StreamCache):
        return cache.slide("last_ids" if state_idx else f"history_{layer_idx}", inputs, kernel_size - 1), None, None
    layer = cache.layers[layer_idx]
    if not isinstance(layer, LinearAttentionCacheLayerMixin) or state_idx >= layer.number_of_states:
        raise _no_room(layer_idx, "the ids for the n-grams" if state_idx else "the temporal kernel's history")
    batch, length, channels = inputs.shape
    is_step = length == 1 and context.is_real is None and not torch.is_grad_enabled()
    if is_step and isinstance(layer, KernelCacheLayer) and (history := layer.slide(inputs, state_idx)) is not None:
        return history, None, context.reach
    columns = cache.get_conv_state(layer_idx, state_idx)  # [batch, (kernel_size - 1) · channels, recorded tokens]
    history = None
    if columns is not None and columns.shape[-1] > 0:  # a copy, as the update is in place
        history = columns[..., -1].reshape(batch, kernel_size - 1, channels).clone()
    elif not layer.is_compileable and layer.get_seq_length() > 0:  # any other cannot be cropped, and is spared the wait
        raise ValueError(
            f"layer {layer_idx} of this cache lacks the last tokens that a kernel reads: it was cropped beyond what it "
            f"had recorded, or built from keys and values alone. {NO_PREFIX_TUNING}"
        )

    to_record = length if cache.is_recording_past(layer_idx) else 1
    recorded = histories(inputs, kernel_size - 1, history, context.is_real, to_record)
    cache.update_conv_state(recorded.flatten(2).transpose(1, 2), layer_idx, state_idx, conv_kernel_size=1)
    return history, context.is_real, context.reach


def _no_room(layer_idx: int, content: str) -> ValueError:
    return ValueError(
        f"layer {layer_idx} of this cache has no room for {content}: "
        f"use DynamicCache or StaticCache, built with config=model.config. {NO_PREFIX_TUNING}"
    )
