"""Cross-entropy over a vocabulary, from the logits or without ever holding them all."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .dispatch import has_kernel, may_recompute

IGNORED = -100


@has_kernel("cross_entropy")
def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For [rows, vocabulary] and [rows]. In fp32, as transformers' losses are."""
    return F.cross_entropy(logits.float(), targets, reduction="sum")


@has_kernel("head_loss")
def summed_head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, differentiated: bool) -> Tensor:
    """The same for the logits hidden · weightᵀ, of which only a block exists at a time, in the backward pass too."""

    def block_loss(rows: Tensor, weight: Tensor, wanted: Tensor) -> Tensor:
        return summed_cross_entropy(F.linear(rows, weight), wanted)

    blocks = list(zip(hidden.split(rows_at_once(weight)), targets.split(rows_at_once(weight)), strict=True))
    if differentiated and len(blocks) > 1 and may_recompute():
        return torch.stack([checkpoint(block_loss, x, weight, y, use_reentrant=False) for x, y in blocks]).sum()
    return torch.stack([block_loss(x, weight, y) for x, y in blocks]).sum()


def rows_at_once(weight: Tensor) -> int:
    """16 MB of logits on a CPU and 512 MB elsewhere, but enough rows to repay reading the whole matrix."""
    return max(256, (1 << 22 if weight.is_cpu else 1 << 27) // weight.shape[0])


def per_target(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """`count` is Trainer's `num_items_in_batch`: the targets of all batches that make one step."""
    if count is None:
        return total / (targets != IGNORED).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
