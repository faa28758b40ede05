"""The dynamic cache layer of an attention mixer with a temporal kernel."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer

from .dispatch import is_eager

SPARE_TOKENS = 64


class _Room:
    """Storage that continues beyond the tensor which it gave out last. What it has given out is never written again."""

    def __init__(self) -> None:
        self.storage: Tensor | None = None
        self.given: Tensor | None = None

    def extended(self, cached: Tensor, new: Tensor) -> Tensor:
        """`cached` and `new`, [batch, heads, tokens, width] each, joined along the tokens."""
        given = self.widened(cached, new.shape[-2])
        given.data[:, :, cached.shape[-2] :] = new  # `data`: to autograd, too, what was given is unchanged
        return given

    def widened(self, cached: Tensor, count: int) -> Tensor:
        """`cached`, and `count` more tokens that are yet to be written."""
        (batch, heads, length, width), storage = cached.shape, self.storage
        # After a crop, a reordering, or an update by a shallow copy of the layer, `cached` is another tensor.
        if cached is not self.given or storage is None or not _takes(storage, length + count):
            self.storage = storage = cached.new_empty(batch, heads, length + count + SPARE_TOKENS, width)
            storage[:, :, :length] = cached
        self.given = storage.narrow(2, 0, length + count)
        return self.given


def _takes(storage: Tensor, tokens: int) -> bool:
    return tokens <= storage.shape[2] and (torch.is_inference_mode_enabled() or not storage.is_inference())


class KernelCacheLayer(LinearAttentionAndFullAttentionLayer):
    """The stock hybrid layer copies all its keys and values for each new token. This one writes into spare room, unless
    autograd or a tracer is watching. It also takes the history along when rows are repeated or selected.
    """

    def __init__(self, number_of_states: int = 1) -> None:
        super().__init__(number_of_states)
        self.rooms = _Room(), _Room()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        is_watched = torch.is_grad_enabled() or not is_eager()
        if is_watched or not (_continues(keys, key_states) and _continues(values, value_states)):
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys = self.rooms[0].extended(cast(Tensor, keys), key_states)
        self.values = self.rooms[1].extended(cast(Tensor, values), value_states)
        return self.keys, self.values

    def room_for(self, token: Tensor) -> tuple[Tensor, Tensor, int] | None:
        """Counts in one more key and value, for the caller to write: gives their storage, and the slot there.

        None unless the layer holds heads like those of `token` [batch, 1, channels].
        """
        keys, values, (key_room, value_room) = self.keys, self.values, self.rooms
        if keys is None or values is None or keys.ndim != 4 or keys.shape != values.shape or keys.dtype != token.dtype:
            return None
        batch, heads, slot, width = keys.shape
        if token.shape != (batch, 1, heads * width):
            return None
        self.keys, self.values = key_room.widened(keys, 1), value_room.widened(values, 1)
        return cast(Tensor, key_room.storage).data, cast(Tensor, value_room.storage).data, slot

    def slide(self, token: Tensor, state_idx: int) -> Tensor | None:
        """The history before `token` [batch, 1, channels], which joins it. None if there is none yet, or a record."""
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
        self.rooms = _Room(), _Room()

    def offload(self) -> None:
        DynamicLayer.offload(self)  # not the history, which is read before the cache waits for its prefetch
        self.rooms = _Room(), _Room()


def _continues(cached: Tensor | None, new: Tensor) -> bool:
    """Otherwise `copy_` would broadcast or round where `cat` refuses or promotes."""
    if cached is None or cached.ndim != 4 or cached.dtype != new.dtype:
        return False
    (batch, heads, _, width), shape = new.shape, cached.shape
    return (shape[0], shape[1], shape[3]) == (batch, heads, width)
