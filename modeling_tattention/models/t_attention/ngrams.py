"""Embeddings of the last few tokens together, in a hashed table.

With a small vocabulary, a model spends most of its layers on spelling words and recalling phrases. A table holds those
for the price of a lookup.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .temporal import temporal_taps

# Checkpoints depend on these. Every product fits in 63 bits.
PRIME, STRIDE, SCATTER = 2**31 - 1, 1_000_003, 48_271
# A row's owner is the key of the n-gram that it serves, or one of these. Only stored models have rows that serve any.
ANY, NONE, UNCOUNTED = -1, -2, -3
MOST_ROWS, ROWS_PER_NGRAM = 65_536, 3


def ngram_keys(tokens: Tensor, length: int, *layout: Tensor | None) -> Tensor:
    """[batch, time, length - 1]: a number for the last two tokens, one for the last three, and so on.

    tokens [batch, time, 1] are ids plus one, so that 0 is no token. `layout` is as for `temporal_taps`.
    """
    key, *earlier = temporal_taps(tokens, length, *layout)
    keys = []
    for tap in earlier:
        key = (key * STRIDE + tap + 1) % PRIME
        keys.append(key)
    return torch.cat(keys, dim=-1)


class NgramEmbedding(nn.Embedding):
    """The sum of the rows of a token's n-grams. Rows start at zero, and each serves the n-gram it is reserved for."""

    owners: Tensor

    def __init__(self, length: int, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.length, self.was_counted = length, False
        self.register_buffer("owners", torch.full((rows,), UNCOUNTED, dtype=torch.int32))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        if hasattr(self, "owners"):  # not yet when `nn.Embedding` calls this
            init.constant_(self.owners, UNCOUNTED)

    def is_counted(self) -> bool:
        """Whether the rows have their owners. A yes is remembered, so that training does not wait for the device."""
        self.was_counted = self.was_counted or (not self.owners.is_meta and int(self.owners[0]) != UNCOUNTED)
        return self.was_counted

    def train(self, mode: bool = True) -> Self:
        self.is_counted()  # loading ends with this call, and a compiled forward pass could not find out itself
        return super().train(mode)

    def reserve(self, keys: Tensor, rows: int | None) -> None:
        """Clears the table, and lets each row serve the first of `keys` that is hashed to it. None sizes it to them."""
        self.num_embeddings = rows = rows or min(MOST_ROWS, 1 + ROWS_PER_NGRAM * len(keys))
        ranks = torch.arange(len(keys))
        first = torch.full((rows,), len(keys)).scatter_reduce(0, self._rows(keys), ranks, "amin")
        self.owners, self.was_counted = F.pad(keys, (0, 1), value=NONE)[first].to(self.owners), True
        self.weight.data = self.weight.new_zeros(rows, self.embedding_dim)  # an optimizer may hold the parameter

    def forward(self, tokens: Tensor, *layout: Tensor | None) -> Tensor:
        keys = ngram_keys(tokens, self.length, *layout)
        rows = self._rows(keys)
        owners = self.owners[rows]
        is_served = (owners == keys) | (owners == ANY)
        total = (F.embedding(rows, self.weight, sparse=self.sparse) * is_served[..., None]).sum(-2)
        if not self.was_counted and self.training and total.requires_grad:
            total.register_hook(self._require_counts)
        return total

    def _require_counts(self, gradient: Tensor) -> None:
        if not (self.owners.is_meta or self.is_counted()):
            raise RuntimeError(
                "this model's table of n-grams is not ready for training: first call "
                "model.count_ngrams(examples, training_arguments), or build the model with ngram_length=1"
            )

    def _rows(self, keys: Tensor) -> Tensor:
        return keys * SCATTER % PRIME % self.num_embeddings
