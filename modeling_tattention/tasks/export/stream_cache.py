"""The cache of an exported model: named tensors that go in with each call, and come out changed."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan as traced_loop
from transformers import Cache

from modeling_tattention.models.common.cache import Scan
from modeling_tattention.tasks.export.matches import stream_matches


class StreamCache(Cache):
    """For rows without padding, all at `position`. Nothing is changed in place, and no branch depends on a length.

    What is missing from `before` is taken as at the start of a stream. So a first call finds out what the state is.
    Under a sliding `window`, `before` holds only the keys and values that a new token can see.
    """

    is_stream = True  # the model then calls `slide`, `advance`, `window_mask` and `find_matches`

    def __init__(self, position: Tensor, before: Mapping[str, Tensor], window: int | None = None) -> None:
        super().__init__(layers=[])
        self.position, self.before, self.window = position, before, window
        self.after: dict[str, Tensor] = {}
        self.added: dict[str, Tensor] = {}  # the keys and values of this call alone

    def get_seq_length(self, layer_idx: int | None = 0) -> Any:
        return self.position

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        names = f"keys_{layer_idx}", f"values_{layer_idx}"
        for name, new in zip(names, (key_states, value_states), strict=True):
            self.added[name] = new
            self.after[name] = torch.cat((self.before[name], new), dim=2) if name in self.before else new
        return tuple(self.after[name] for name in names)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._held_keys() + query_length, 0

    def _held_keys(self) -> int:
        return next((x.shape[2] for name, x in self.before.items() if name.startswith("keys_")), 0)

    def window_mask(self, length: int) -> Tensor:
        """Returns which keys each of `length` new tokens sees: [1, 1, length, held + length]."""
        held = self._held_keys()
        distances = torch.arange(length)[:, None] + held - torch.arange(held + length)
        return ((distances >= 0) & (distances < cast(int, self.window)))[None, None]

    def find_matches(self, ids: Tensor, config: Any) -> tuple[Tensor, Tensor]:
        return stream_matches(ids, self.before, self.after, config)

    def slide(self, name: str, inputs: Tensor, past: int) -> Tensor:
        """The `past` steps before `inputs` [batch, time, channels], which then join them."""
        history = self.before[name] if name in self.before else inputs.new_zeros(len(inputs), past, inputs.shape[2])
        self.after[name] = torch.cat((history, inputs), dim=1)[:, -past:]
        return history

    def advance(self, name: str, scan: Scan, sequences: list[Tensor]) -> Tensor:
        """One step at a time, in a loop that stays a loop when it is traced."""
        if name not in self.before:
            output, self.after[name] = scan(*sequences, state=None)
            return output

        def step(state: Tensor, rows: list[Tensor]) -> tuple[Tensor, Tensor]:
            output, state = scan(*(row[:, None] for row in rows), state=state)
            return state.contiguous(), output[:, 0].clone()

        self.after[name], outputs = traced_loop(step, self.before[name], [x.transpose(0, 1) for x in sequences])
        return outputs.transpose(0, 1)
