"""T5's positions: each head adds a learned bias to its scores, by how far the key is from the query."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers import initialization as init

from ..common.mixing import allowed_pairs, apply_mask


def bucket_table(count: int, reach: int, causal: bool) -> Tensor:
    """Returns the bucket of each offset of a key from its query, from −reach to reach.

    Half of a direction's buckets hold one distance each, and the others grow geometrically. The arithmetic is T5's, in
    fp32, since several distances lie exactly between two buckets.
    """
    offsets = torch.arange(-reach, reach + 1, device="cpu")
    count = count if causal else count // 2
    distances, exact = (-offsets).clamp(min=0) if causal else offsets.abs(), count // 2
    far = exact + (torch.log(distances.clamp(min=1).float() / exact) / math.log(reach / exact) * (count - exact)).long()
    buckets = torch.where(distances < exact, distances, far.clamp(max=count - 1))
    return buckets if causal else buckets + count * (offsets > 0)


class RelativeBias(nn.Module):
    """Turns a stack's attention mask into an additive one with the bias, [batch or 1, heads, queries, keys]."""

    buckets: Tensor

    def __init__(self, config: PreTrainedConfig, causal: bool) -> None:
        super().__init__()
        self.reach, self.causal = config.relative_max_distance, causal
        self.weight = nn.Parameter(torch.zeros(config.relative_buckets, config.num_attention_heads))
        self.register_buffer("buckets", bucket_table(len(self.weight), self.reach, causal).to(self.weight.device))

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        init.copy_(self.buckets, bucket_table(len(self.weight), self.reach, self.causal))

    def forward(self, offsets: Tensor, mask: Tensor | None) -> Tensor:
        """`offsets` [batch or 1, queries, keys] holds each key's position minus its query's."""
        buckets = F.embedding(offsets.clamp(-self.reach, self.reach) + self.reach, self.buckets[:, None])[..., 0]
        bias = F.embedding(buckets, self.weight).permute(0, 3, 1, 2)
        return (bias if mask is None else apply_mask(bias, mask)).contiguous()


def decoder_offsets(
    mask: Tensor | None, inputs: Tensor, cache: Cache | None, causal: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the offsets of a decoder's keys, and its mask, written out if None stood for the causal one.

    Only the keys that a query sees count towards an offset. That holds with padding, packing and any cache.
    """
    length = inputs.shape[1]
    slots = torch.arange(length, device=inputs.device)[:, None] + (0 if cache is None else cache.get_seq_length())
    if mask is not None:
        seen = allowed_pairs(mask).expand(-1, length, -1).cumsum(-1)
        return seen - seen.gather(-1, slots.expand(seen.shape[0], -1, -1)), mask
    keys = length if cache is None else cache.get_mask_sizes(length, 0)[0]
    offsets = (torch.arange(keys, device=inputs.device) - slots)[None]
    return offsets, (offsets <= 0)[None] if causal else None
