"""The cache layer of a state-space mixer: a state of constant size that can still be rolled back."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

# Takes tensors [batch, time, ...] or None, and `state=`; gives the output and the last state.
Scan = Callable[..., tuple[Tensor, Tensor]]


class RecordedScan(NamedTuple):
    scan: Scan
    length: int
    sequences: list[Tensor | None]
    state: Tensor | None  # the one before


class StateCacheLayer(LinearAttentionLayer):
    """The stock layer counts only the tokens that pass its convolution, and must hold a whole state for each token that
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
