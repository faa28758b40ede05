"""Keeps the temporal kernel's history and a scan's state in transformers' stock caches."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, QuantizedCache, StaticCache
from transformers.cache_utils import (
    DynamicLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from .mixing import MixerContext
from .operations import is_eager
from .temporal import histories

SPARE_TOKENS = 64
NO_PREFIX_TUNING = "Prefix tuning needs plain attention: use prompt tuning or LoRA instead"

# The arguments that follow the inputs in `temporal_taps`: history, is_real and reach.
TapLayout = tuple[Tensor | None, Tensor | None, Tensor | None]
# A scan takes tensors [batch, time, ...] or None, and `state=`. It returns the output and the last state.
Scan = Callable[..., tuple[Tensor, Tensor]]


def check_cache(model: Any, cache: Cache) -> None:
    if not isinstance(cache, Cache):
        raise ValueError(f"cache must be one of transformers' caches, not a {type(cache).__name__}")
    if cache.offloading and model.device.type == "cpu" and not all(cache.is_linear or [False]):
        raise ValueError("an offloaded cache needs a model on a GPU")
    if model.training and model.gradient_checkpointing and torch.is_grad_enabled() and cache.get_seq_length() > 0:
        raise ValueError("activation checkpointing drops the cache, so it cannot go on from one that holds tokens")


def prepare_cache(config: PreTrainedConfig, cache: Cache | None) -> Cache:
    """Returns a cache with the layers that this model needs. A new `DynamicCache()` is filled in place."""
    if cache is None:
        cache = DynamicCache(config=config)
    elif not cache.layers:
        cache.layers.extend(DynamicCache(config=config).layers)
    elif isinstance(cache, QuantizedCache):
        config.require_plain_cache("a quantized cache", "use a dynamic or a static one")
    elif torch.compiler.is_exporting() and isinstance(cache, StaticCache) and not any(map(_has_history, cache.layers)):
        # The temporal kernel's history would begin inside the trace, so each call of the program would lack it.
        config.require_plain_cache("an export with an empty static cache", "use `tattention export`")
    for index, layer in enumerate(cache.layers):
        own: KernelCacheLayer | StateCacheLayer
        if type(layer) is LinearAttentionAndFullAttentionLayer and not layer.is_initialized:
            cache.layers[index] = own = KernelCacheLayer(layer.number_of_states)
        elif type(layer) is LinearAttentionLayer and not layer.has_previous_state[0]:
            cache.layers[index] = own = StateCacheLayer(isinstance(cache, StaticCache), layer.number_of_states)
        else:
            continue
        if layer.record_past:
            own.activate_past_recording()
    return cache


def cached_layout(
    inputs: Tensor, kernel_size: int, context: MixerContext, cache: Cache | None, layer_idx: int, state_idx: int = 0
) -> TapLayout:
    """Returns (history, is_real, reach) for `temporal_taps`, and adds `inputs` to the history in `cache`.

    One column of the stock convolution state holds the whole history as it stands after one token. A padded step can
    then leave the history as it is, and `crop` still takes back one column per token.
    """
    if cache is None or kernel_size == 1:
        return None, context.is_real, context.reach
    if hasattr(cache, "is_stream"):
        return (
            cast(Any, cache).slide("last_ids" if state_idx else f"history_{layer_idx}", inputs, kernel_size - 1),
            None,
            None,
        )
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
        raise _lost_history(layer_idx)

    to_record = length if cache.is_recording_past(layer_idx) else 1
    recorded = histories(inputs, kernel_size - 1, history, context.is_real, to_record)
    cache.update_conv_state(recorded.flatten(2).transpose(1, 2), layer_idx, state_idx, conv_kernel_size=1)
    return history, context.is_real, context.reach


def cached_tokens(tokens: Tensor, size: int, has_gaps: bool, cache: Any, state_idx: int) -> Tensor:
    """Returns `tokens` [batch, time] behind at least the last `size` cached ones, and adds them to the first layer.

    Zeros stand for padding. If `tokens` has such gaps, the result has them moved to the start of each row.
    """
    if cache is None:
        return _gaps_first(tokens) if has_gaps else tokens
    layer = cache.layers[0]
    if state_idx >= getattr(layer, "number_of_states", 0):
        raise _no_room(0, "the ids for the matches")
    if not layer.has_previous_state[state_idx]:
        if not layer.is_compileable and layer.get_seq_length() > 0:
            raise _lost_history(0)
        width = layer.conv_kernel_size[state_idx] or size
        cache.update_conv_state(tokens.new_zeros(len(tokens), 1, width), 0, state_idx)
    held = layer.conv_states[state_idx]  # [batch, 1, tokens]
    if held.shape[-1] < size:
        raise _lost_history(0)
    joined = torch.cat((held[:, 0].to(tokens.device), tokens), dim=1)
    if layer.record_past:  # `crop` takes back a column for each token, so the gaps stay, and take more room
        layer.conv_states[state_idx] = joined[:, None]
        layer.conv_kernel_size[state_idx] += int((tokens == 0).sum(1).max()) if has_gaps else 0
    if has_gaps or layer.conv_kernel_size[state_idx] > size:
        joined = _gaps_first(joined)
    if not layer.record_past:
        held.copy_(joined[:, None, -held.shape[-1] :])
    return joined


def _gaps_first(tokens: Tensor) -> Tensor:
    return tokens.gather(1, tokens.sign().argsort(dim=1, stable=True))


def cached_scan(
    scan: Scan, sequences: list[Tensor], context: MixerContext, cache: Cache | None, layer_idx: int
) -> Tensor:
    """Runs `scan` on `sequences`, each [batch, time, ...], from the state in `cache`, which it advances."""
    if hasattr(cache, "is_stream"):
        return cast(Any, cache).advance(f"scan_{layer_idx}", scan, sequences)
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


def extend_cache(cache: Cache, key: Tensor, value: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
    """Calls `cache.update`, after checking that the cached keys are as wide as the mixer's."""
    held = getattr(cache.layers[layer_idx], "keys", None) if layer_idx < len(cache.layers) else None
    if held is not None and held.ndim == 4 and held.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"layer {layer_idx} of this cache holds keys of width {held.shape[-1]}, but the model's have width "
            f"{key.shape[-1]}. {NO_PREFIX_TUNING}"
        )
    return cache.update(key, value, layer_idx)


def _has_history(layer: Any) -> bool:
    return any(getattr(layer, "has_previous_state", {}).values())


def _lost_history(layer_idx: int) -> ValueError:
    return ValueError(
        f"layer {layer_idx} of this cache lacks the last tokens that the model reads: it was cropped beyond what it "
        f"had recorded, or built from keys and values alone. {NO_PREFIX_TUNING}"
    )


def _no_room(layer_idx: int, content: str) -> ValueError:
    return ValueError(
        f"layer {layer_idx} of this cache has no room for {content}: "
        f"use DynamicCache or StaticCache, built with config=model.config. {NO_PREFIX_TUNING}"
    )


class KernelCacheLayer(LinearAttentionAndFullAttentionLayer):
    """The dynamic cache layer of an attention mixer with a temporal kernel.

    The stock hybrid layer copies all its keys and values for each new token. This one writes into spare room, unless
    autograd or a tracer is watching. It also takes the history along when rows are repeated or selected.

    Under a sliding window it forgets old keys and values, after each update or, while it records, after each crop.
    """

    def __init__(self, number_of_states: int = 1) -> None:
        super().__init__(number_of_states)
        self.rooms = _Room(), _Room()
        self.kept: float | None = None  # how many keys it needs to hold; None for all
        self.forgotten, self.floor = 0, 0.0  # the keys that it has dropped, and those that were left then

    def keep_last(self, count: float) -> None:
        self.kept = max(count, self.kept or 0) if self.record_past else count

    def get_seq_length(self) -> int:
        return self.forgotten + super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_seq_length() + query_length, self.forgotten

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        is_watched = torch.is_grad_enabled() or not is_eager()
        if is_watched or not (_continues(keys, key_states) and _continues(values, value_states)):
            keys, values = super().update(key_states, value_states, *args, **kwargs)
        else:
            self.keys = keys = self.rooms[0].extended(cast(Tensor, keys), key_states)
            self.values = values = self.rooms[1].extended(cast(Tensor, values), value_states)
        if not self.record_past:
            self._forget()
        return keys, values

    def crop(self, tokens_to_remove: int) -> None:
        held = super().get_seq_length() + tokens_to_remove
        if self.record_past and self.forgotten and held < self.floor:
            raise ValueError(f"cannot crop {-tokens_to_remove} tokens: the sliding window has moved past those before")
        super().crop(tokens_to_remove)
        self._forget()

    def _forget(self) -> None:
        if self.kept is None or (excess := super().get_seq_length() - self.kept) <= 0:
            return
        self.keys, self.values = (cast(Tensor, x)[:, :, int(excess) :] for x in (self.keys, self.values))
        if excess > SPARE_TOKENS:  # a view would keep a long prompt in memory
            self.keys, self.values, self.rooms = self.keys.clone(), self.values.clone(), (_Room(), _Room())
        self.forgotten, self.floor = self.forgotten + int(excess), self.kept

    def room_for(self, token: Tensor) -> tuple[Tensor, Tensor, int] | None:
        """Grows the layer by one key and value for the caller to write, and returns their storage and slot.

        It returns None unless the layer holds heads like those of `token` [batch, 1, channels].
        """
        keys, values, (key_room, value_room) = self.keys, self.values, self.rooms
        if keys is None or values is None or keys.ndim != 4 or keys.shape != values.shape or keys.dtype != token.dtype:
            return None
        batch, heads, slot, width = keys.shape
        if token.shape != (batch, 1, heads * width):
            return None
        self.keys, self.values = key_room.widened(keys, 1), value_room.widened(values, 1)
        if not self.record_past:
            self._forget()
        return cast(Tensor, key_room.storage).data, cast(Tensor, value_room.storage).data, slot

    def slide(self, token: Tensor, state_idx: int) -> Tensor | None:
        """Returns the history and then adds `token` [batch, 1, channels]; or None if it is empty or being recorded."""
        column = self.conv_states[state_idx]
        if column is None or self.record_past or not self.has_previous_state[state_idx]:
            return None
        batch, _, channels = token.shape
        window = torch.cat((column.reshape(batch, -1, channels), token), dim=1)
        column.copy_(window.view(batch, -1, 1)[:, channels:])
        self.increase_count(state_idx)
        return window[:, :-1]

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        super().reorder_cache(beam_idx)
        self.rooms = _Room(), _Room()

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.keys is not None:
            self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.keys is not None:
            self.reorder_cache(cast(torch.LongTensor, torch.arange(len(self.keys), device=self.keys.device)[indices]))

    def reset(self) -> None:
        super().reset()
        self.rooms, self.forgotten = (_Room(), _Room()), 0

    def offload(self) -> None:
        DynamicLayer.offload(self)  # not the history, which is read before the cache waits for its prefetch
        self.rooms = _Room(), _Room()


class _Room:
    """Storage for keys or values, with spare room for more tokens. A view that it has returned never changes."""

    def __init__(self) -> None:
        self.storage: Tensor | None = None
        self.given: Tensor | None = None

    def extended(self, cached: Tensor, new: Tensor) -> Tensor:
        """Joins `cached` and `new`, [batch, heads, tokens, width] each, along the tokens."""
        given = self.widened(cached, new.shape[-2])
        given.data[:, :, cached.shape[-2] :] = new  # `data`: to autograd, too, what was given is unchanged
        return given

    def widened(self, cached: Tensor, count: int) -> Tensor:
        """Returns `cached`, followed by `count` more tokens that are yet to be written."""
        (batch, heads, length, width), storage = cached.shape, self.storage
        # After a crop, a reordering, or an update by a shallow copy of the layer, `cached` is another tensor.
        if cached is not self.given or storage is None or not _takes(storage, length + count):
            self.storage = storage = cached.new_empty(batch, heads, length + count + SPARE_TOKENS, width)
            storage[:, :, :length] = cached
        self.given = storage.narrow(2, 0, length + count)
        return self.given


def _takes(storage: Tensor, tokens: int) -> bool:
    return tokens <= storage.shape[2] and (torch.is_inference_mode_enabled() or not storage.is_inference())


def _continues(cached: Tensor | None, new: Tensor) -> bool:
    """Whether `new` has the sizes and dtype of `cached`. If not, `copy_` would broadcast or round in silence."""
    if cached is None or cached.ndim != 4 or cached.dtype != new.dtype:
        return False
    (batch, heads, _, width), shape = new.shape, cached.shape
    return (shape[0], shape[1], shape[3]) == (batch, heads, width)


class RecordedScan(NamedTuple):
    scan: Scan
    length: int
    sequences: list[Tensor | None]
    state: Tensor | None  # the one before


class StateCacheLayer(LinearAttentionLayer):
    """The cache layer of a state-space mixer: a state of constant size that can still be rolled back.

    The stock layer counts only the tokens that pass its convolution, and must hold a whole state for each token that
    may be cropped. This one records a scan's inputs, which are far smaller, and `crop` scans the kept ones again.

    In a static cache the length and the state are tensors that stay in place, so that a compiled step is traced once.
    """

    keys = values = None  # iterating over a cache reads these

    def __init__(self, is_static: bool, number_of_states: int = 1) -> None:
        super().__init__(number_of_states)
        self.is_static = is_static
        self.length: Any = 0
        self.recorded: list[RecordedScan] = []

    def advance(self, scan: Scan, length: int, sequences: list[Tensor | None]) -> Tensor:
        """Runs `scan` on `length` more tokens from the cached state, and keeps the new one."""
        before = self.recurrent_states[0]
        is_exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if is_exported and before is not None and not self.is_static:  # its length would become a constant
            raise NotImplementedError("a state-space mixer's decoding step can be exported only with a static cache")
        output, after = scan(*sequences, state=before)
        if self.record_past:
            self.recorded.append(RecordedScan(scan, length, sequences, before))
        else:
            self.recorded = []
        # Autograd and the record may both still need the state before.
        in_place = self.is_static and not (self.record_past or torch.is_grad_enabled())
        if in_place and before is not None and not before.requires_grad:
            before.copy_(after)
        else:
            self.recurrent_states[0] = after.contiguous()
        if self.is_static and before is None:
            self.length = torch.zeros((), dtype=torch.long, device=after.device)
            if not torch.compiler.is_compiling():
                torch._dynamo.mark_static_address(self.length)
                torch._dynamo.mark_static_address(self.recurrent_states[0])
        self.length += length
        return output

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        excess, available = -int(tokens_to_remove), sum(call.length for call in self.recorded)
        if self.record_past and excess > available:
            raise ValueError(
                f"cannot crop {excess} tokens: the cache has recorded {available} since it was last cropped"
            )
        super().crop(tokens_to_remove)  # the kernel's history, and the checks on the call
        self.length -= excess
        while excess > 0:
            scan, length, sequences, state = self.recorded.pop()
            if excess < length:
                _, state = scan(*(None if x is None else x[:, :-excess] for x in sequences), state=state)
            self.recurrent_states[0] = state
            excess -= length
        self.recorded = []

    def reset(self) -> None:
        super().reset()
        self.length *= 0
        self.recorded = []
        state = self.recurrent_states[0]
        keeps_place = self.is_static and state is not None and not state.requires_grad
        self.recurrent_states[0] = cast(Tensor, state).zero_() if keeps_place else None

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        def chosen(rows: Tensor | None) -> Tensor | None:
            return None if rows is None else rows[beam_idx.to(rows.device)]

        super().reorder_cache(beam_idx)
        self.recurrent_states[0] = chosen(self.recurrent_states[0])
        self.recorded = [
            call._replace(sequences=[chosen(x) for x in call.sequences], state=chosen(call.state))
            for call in self.recorded
        ]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (state := self.recurrent_states[0]) is not None:
            self.batch_select_indices(torch.arange(len(state)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if (state := self.recurrent_states[0]) is not None:
            self.reorder_cache(cast(torch.LongTensor, torch.arange(len(state), device=state.device)[indices]))
