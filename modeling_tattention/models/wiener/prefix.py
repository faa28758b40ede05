"""The text before each source that tells a T5 what to translate into, as the tokens that `generate` puts there."""

from typing import Any

import torch
from torch import Tensor

from tattention_runtime.sentences import with_prefix


def set_prefix(config: Any, tokenizer: Any, prefix: str) -> None:
    """Stores the prefix. A converted model also gets its tokens, if they are the same before any text."""
    config.prefix = prefix
    if getattr(config, "converted_from", None):
        ids = tokenizer.encode(prefix.strip(), add_special_tokens=False, split_special_tokens=True)
        stands_alone = tokenizer.encode(with_prefix(prefix, "a")) == ids + tokenizer.encode("a")
        config.prefix_ids = {prefix: ids} if ids and stands_alone else {}


def prefix_ids(config: Any) -> list[int]:
    """The tokens are stored under their text, so that they lapse when `config.prefix` is changed by hand."""
    return getattr(config, "prefix_ids", {}).get(getattr(config, "prefix", None), [])


def as_given(config: Any) -> dict[str, Any]:
    """Returns the keywords under which any model's `generate` leaves its input as it is."""
    return {"add_prefix": False} if prefix_ids(config) else {}


def prefixed(prefix: list[int], input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns ids and mask with the prefix before the rows that lack it, and padding before the others; or None."""
    ranks, wanted = attention_mask.bool().cumsum(1) - 1, input_ids.new_tensor(prefix)
    matches = (input_ids == wanted[ranks.clamp(0, len(prefix) - 1)]) & attention_mask.bool() & (ranks < len(prefix))
    lacks = matches.sum(1, keepdim=True) < len(prefix)
    if not lacks.any():
        return None
    before = lacks.expand(-1, len(prefix)).to(attention_mask.dtype)
    return torch.cat((wanted.expand_as(before), input_ids), 1), torch.cat((before, attention_mask), 1)
