"""Pads batches to a few lengths. Apple's MPS builds and keeps a graph for each shape, so new lengths cost memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F

from modeling_tattention.models.wiener.pipeline import source_limit, target_limit
from tattention_runtime.data.text.windows import IGNORED

LEAST_STRIDE = 8


def usual_length(length: int, limit: int) -> int:
    """Rounds up to a multiple of 8, and from 64 on to one of four lengths in each octave, but not beyond `limit`."""
    stride = max(LEAST_STRIDE, 1 << max(0, (length - 1).bit_length() - 3))
    return max(length, min(limit, length + -length % stride))


def in_usual_lengths(batch: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Pads a batch of token ids on the right, where the padding is masked or comes after every target."""
    padded = dict(batch)
    if "input_ids" not in batch:
        return padded
    is_pair, pad = config.is_encoder_decoder, getattr(config, "pad_token_id", None) or 0
    limit = source_limit(config if is_pair else config.get_text_config())
    fills = {"input_ids": (pad, limit), "attention_mask": (0, limit)}
    limit = target_limit(config) if is_pair else limit
    fills |= {"decoder_input_ids": (pad, limit), "shift_labels": (IGNORED, limit)}
    if is_pair or "shift_labels" in batch:  # a classifier's labels have no time axis
        fills["labels"] = IGNORED, limit
    for name in fills.keys() & batch.keys():
        (fill, limit), length = fills[name], batch[name].shape[1]
        padded[name] = F.pad(batch[name], (0, usual_length(length, limit) - length), value=fill)
    return padded


def collate_in_usual_lengths(collate: Callable[[Any], Mapping[str, Any]], config: Any, examples: Any) -> dict[str, Any]:
    return in_usual_lengths(collate(examples), config)
