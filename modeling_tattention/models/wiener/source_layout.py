"""Padding and packing of an encoder's input: its positions, and who may attend to which of its tokens."""

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.import_utils import is_tracing


def real_tokens(attention_mask: Tensor | None, inputs: Tensor) -> Tensor | None:
    """Checks the mask against `inputs` [batch, time, ...], and returns it as booleans."""
    if attention_mask is not None and attention_mask.shape != inputs.shape[:2]:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}, but the source is {list(inputs.shape[:2])}"
        )
    return None if attention_mask is None else attention_mask.bool()


def count_positions(is_real: Tensor | None, inputs: Tensor) -> Tensor:
    if is_real is None:
        return torch.arange(inputs.shape[1], device=inputs.device)[None]
    return (is_real.cumsum(1) - 1).clamp(min=0)


def document_numbers(position_ids: Tensor, is_real: Tensor | None) -> Tensor:
    """Returns which packed document each token belongs to, counted from 0; a real token at position 0 starts one."""
    starts = position_ids == 0 if is_real is None else (position_ids == 0) & is_real
    return (starts.cumsum(1) - 1).clamp(min=0)


def check_packed_pairs(source: Tensor | None, target: Tensor | None, cache: Cache | None) -> None:
    """Checks that the document numbers of both sides pair up. A side without any is one document."""
    counts = [0 if numbers is None else numbers[:, -1] for numbers in (source, target)]
    if (source is None and target is None) or is_tracing():
        return
    if torch.as_tensor(counts[0] != counts[1]).any():
        raise ValueError("position_ids and decoder_position_ids must mark equally many packed documents in each row")
    if torch.as_tensor(counts[0]).any() and cache is not None and cache.get_seq_length() > 0:
        raise ValueError("packed pairs cannot go on from a cache")


def source_mask(is_real: Tensor | None, documents: Tensor | None, query_documents: Tensor | None) -> Tensor | None:
    """Returns [batch, 1, queries or 1, source tokens]. Without packing it has one row, so memory stays linear."""
    mask = None if is_real is None else is_real[:, None, None]
    if documents is None or query_documents is None:
        return mask
    same = (query_documents[:, :, None] == documents[:, None])[:, None]
    return same if mask is None else same & mask
