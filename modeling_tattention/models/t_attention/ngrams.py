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
ANY, NONE = -1, -2  # as a row's owner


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
    """The sum of the rows of a token's n-grams. Rows start at zero, and serve every n-gram that is hashed to them."""

    owners: Tensor

    def __init__(self, length: int, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.length = length
        self.register_buffer("owners", torch.full((rows,), ANY, dtype=torch.int32))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        if hasattr(self, "owners"):  # not yet when `nn.Embedding` calls this
            init.constant_(self.owners, ANY)

    def reserve(self, keys: Tensor) -> None:
        """Lets each row serve only the first of `keys` that is hashed to it. All other n-grams then add nothing."""
        ranks = torch.arange(len(keys), device=keys.device)
        first = ranks.new_full(self.owners.shape, len(keys)).scatter_reduce(0, self._rows(keys), ranks, "amin")
        self.owners.copy_(F.pad(keys, (0, 1), value=NONE)[first])

    def forward(self, tokens: Tensor, *layout: Tensor | None) -> Tensor:
        keys = ngram_keys(tokens, self.length, *layout)
        rows = self._rows(keys)
        owners = self.owners[rows]
        is_served = (owners == keys) | (owners == ANY)
        return (F.embedding(rows, self.weight, sparse=self.sparse) * is_served[..., None]).sum(-2)

    def _rows(self, keys: Tensor) -> Tensor:
        return keys * SCATTER % PRIME % self.num_embeddings
