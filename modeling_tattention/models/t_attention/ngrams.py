"""Embeddings of the last few tokens together, in a hashed table.

With a small vocabulary, a model spends most of its layers on spelling words and recalling phrases. A table holds those
for the price of a lookup.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .temporal import temporal_taps

# Checkpoints depend on these. Every product fits in 63 bits.
PRIME, STRIDE, SCATTER = 2**31 - 1, 1_000_003, 48_271


class NgramEmbedding(nn.Embedding):
    """The sum of a row for the last two tokens, one for the last three, and so on up to `length`. It starts at zero."""

    def __init__(self, length: int, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.length = length

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)

    def forward(self, tokens: Tensor, *layout: Tensor | None) -> Tensor:
        """tokens [batch, time, 1] are ids plus one, so that 0 is no token. `layout` is as for `temporal_taps`."""
        key, *earlier = temporal_taps(tokens, self.length, *layout)
        keys = []
        for tap in earlier:
            key = (key * STRIDE + tap + 1) % PRIME
            keys.append(key)
        rows = torch.cat(keys, dim=-1) * SCATTER % PRIME % self.num_embeddings
        return F.embedding(rows, self.weight, sparse=self.sparse).sum(-2)
