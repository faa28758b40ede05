"""Where the padding and the documents lie in a batch, worked out from masks and positions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def document_reach(position_ids: Tensor, is_real: Tensor, rank: Tensor) -> Tensor:
    """How many earlier real tokens belong to each token's own document. All shapes are [batch, time].

    `rank` counts all real tokens before each one, cached ones included. A document starts where the positions of two
    neighbouring real tokens do not rise, and never lies further back than position 0. The second rule needs no state,
    so it also holds for documents that began in the cache.
    """
    restarts = (position_ids.diff(dim=1) <= 0) & is_real[:, 1:] & is_real[:, :-1]
    first_rank = torch.where(F.pad(restarts, (1, 0)), rank, 0).cummax(dim=1).values
    return torch.where(is_real, torch.minimum(rank - first_rank, position_ids.clamp(min=0)), rank)


def allowed_pairs(mask: Tensor) -> Tensor:
    """A boolean or additive attention mask [batch, heads, queries, keys] → boolean [batch, queries, keys]."""
    # Additive masks block with anything from -1e4 to -inf.
    return (mask > -1e3 if mask.is_floating_point() else mask.bool()).any(dim=1)


def causal_pairs(scores: Tensor) -> Tensor:
    """[queries, keys], for `scores` [..., queries, keys] whose queries are the last of the keys."""
    queries, keys = scores.shape[-2:]
    slots = torch.arange(keys, device=scores.device)
    return slots <= torch.arange(queries, device=scores.device)[:, None] + (keys - queries)


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """Blocked scores become the lowest number of their own dtype, so a row with no key stays finite."""
    lowest = torch.finfo(scores.dtype).min
    if not mask.is_floating_point():
        return scores.masked_fill(~mask.bool(), lowest)
    # The lowest fp16 number would not outweigh an fp32 score.
    return (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min, lowest)
