"""What every mixer needs to know about a batch, worked out once per forward pass."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig, StaticCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, create_causal_mask
from transformers.utils.import_utils import is_tracing

from .layout import allowed_pairs, document_reach


@dataclass
class MixerContext:
    """The layout of the tokens in this call. None always means the plain case, which takes the fastest path."""

    position_ids: Tensor  # [batch or 1, time]
    attention_mask: Any = None  # in the form that the attention backend takes; None: causal
    is_real: Tensor | None = None  # [batch, time], False on padding
    reach: Tensor | None = None  # [batch, time], earlier tokens in the same document; None: one document a row
    rotations: dict[int, Tensor] = field(default_factory=dict)  # rotary table by head width


def build_context(
    config: PreTrainedConfig,
    inputs: Tensor,
    attention_mask: Tensor | dict[str, Tensor | None] | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    attends: bool = True,
    lookback: float = 0,
) -> MixerContext:
    """`inputs` [batch, time, ...] gives the sizes, the device and the dtype of an additive mask.

    `attends` is False for a model without attention, which is spared a mask that grows with the square of the length.
    `lookback` is how many earlier tokens the model's kernels and scans read.
    """
    batch, length = inputs.shape[:2]
    new_real = None
    if isinstance(attention_mask, dict):  # as `generate` prepares it for a static cache
        new_real = None if attends else attention_mask["linear_attention"]  # covers these tokens alone
        attention_mask = attention_mask["full_attention"] if attends else None
    past = cache.get_seq_length() if cache is not None else 0
    slots = torch.arange(length, device=inputs.device) + past  # where these tokens stand among the keys

    # 1. Padding, and each token's rank among the real ones.
    real_keys, pairs = _real_keys(attention_mask, batch, length, cache)
    if real_keys is not None and pairs is None and _known_true(real_keys):
        # A static cache has empty slots, and some backends learn only from the mask where they begin.
        has_empty_slots = attends and cache is not None and cache.get_mask_sizes(length, 0)[0] > real_keys.shape[1]
        real_keys, attention_mask = None, attention_mask if has_empty_slots else None
    if real_keys is not None:
        is_real, rank = real_keys[:, slots], (real_keys.cumsum(1) - 1).clamp(min=0)[:, slots]
    elif new_real is not None:  # cached padding is counted too, which `position_ids` corrects
        is_real, rank = new_real.bool(), (new_real.bool().cumsum(1) - 1 + past).clamp(min=0)
    else:
        is_real, rank = None, slots[None]
    if is_real is not None and _known_true(is_real):
        is_real = None

    # 2. Packed documents, told by the positions or by a mask over pairs.
    reach = None
    if position_ids is not None and not _fits(position_ids, batch, length):
        raise ValueError(f"position_ids has shape {list(position_ids.shape)}, but the input is {[batch, length]}")
    if position_ids is not None and not _known_true(position_ids == rank):
        real = is_real if is_real is not None else torch.ones(batch, length, dtype=torch.bool, device=inputs.device)
        reach = document_reach(position_ids.expand(batch, -1), real, rank)
    if pairs is not None:
        is_earlier = torch.arange(pairs.shape[-1], device=slots.device) < slots[:, None]
        visible = (pairs & is_earlier).sum(-1)
        visible = visible if is_real is None else torch.where(is_real, visible, rank)
        reach = visible if reach is None else torch.minimum(reach, visible)
    if reach is not None and _known_true(reach == rank):
        reach = None
    if reach is not None and pairs is not None and real_keys is not None and lookback and not is_tracing(pairs):
        is_read = real_keys.cumsum(1)[:, None] > (rank - visible.clamp(max=min(lookback, pairs.shape[-1])))[..., None]
        if (is_read & is_earlier & real_keys[:, None] & real_keys[:, slots, None] & ~pairs).any():
            raise ValueError(
                "this 4D attention_mask hides tokens within a document, as a tree of branches does, but the model's "
                "kernels, scans or n-grams would read them: give each branch a row of its own"
            )

    # 3. The mask for attention. The stock one notices packing only when there is neither a mask nor a cache.
    is_causal = getattr(config, "is_causal", True) is not False
    if (
        attends
        and attention_mask is None
        and isinstance(cache, StaticCache)
        and not (is_causal and cache.is_compileable)
    ):
        # In these cases it would let attention see the empty slots.
        keys = torch.arange(cache.get_mask_sizes(length, 0)[0], device=slots.device)
        attention_mask = (keys <= slots[-1]).expand(batch, -1)
    if not attends:
        mask = None
    elif reach is None or pairs is not None:
        mask = create_causal_mask(config, inputs, attention_mask, cache)
    elif not is_causal:
        raise ValueError("is_causal=False does not work on packed documents: give each a row of its own")
    else:
        mask = _packed_mask(config, inputs, real_keys, rank - reach, cache)
    return MixerContext(rank if position_ids is None else position_ids, mask, is_real, reach)


def _fits(position_ids: Tensor, batch: int, length: int) -> bool:
    return position_ids.ndim == 2 and position_ids.shape[1] == length and position_ids.shape[0] in (1, batch)


def _known_true(flags: Tensor) -> bool:
    """Waits for the device, as the stock mask does: once for the whole model, which lets every layer take less."""
    return not is_tracing(flags) and bool(flags.all())


def _real_keys(
    mask: Tensor | None, batch: int, length: int, cache: Cache | None
) -> tuple[Tensor | None, Tensor | None]:
    """Which of the cached and new tokens are real, [batch, keys]; and the allowed pairs, if the mask is over pairs."""
    if mask is None:
        return None, None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        raise ValueError("attention_mask must be a tensor of [batch, tokens] or [batch, heads, queries, keys]")
    if not is_tracing(mask):
        past = int(cache.get_seq_length()) if cache is not None else 0
        widest = past + length
        if cache is not None and not (cache.layers and all(cache.is_linear)):
            widest = cache.get_mask_sizes(length, 0)[0]  # a static cache's capacity
        if not past + length <= mask.shape[-1] <= widest or mask.shape[0] not in (1, batch):
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, but it must cover {batch} rows of "
                f"{past} cached and {length} new tokens"
            )
    if mask.ndim == 2:
        return mask.bool().expand(batch, -1), None
    pairs = allowed_pairs(mask).expand(batch, length, -1)
    return pairs.any(dim=1), pairs


def _packed_mask(
    config: PreTrainedConfig, inputs: Tensor, real_keys: Tensor | None, first_rank: Tensor, cache: Cache | None
) -> Any:
    """A causal mask in which each query sees the real keys from `first_rank` [batch, time] on."""
    batch, length = inputs.shape[:2]
    past = cache.get_seq_length() if cache is not None else 0
    num_keys = cache.get_mask_sizes(length, 0)[0] if cache is not None else length
    if real_keys is None:
        real_keys = torch.ones(batch, num_keys, dtype=torch.bool, device=inputs.device)
    real_keys = F.pad(real_keys, (0, num_keys - real_keys.shape[1]))
    key_rank = torch.where(real_keys, real_keys.cumsum(1) - 1, -1)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key_rank[row, key] >= first_rank[row, query - past])

    return ALL_MASK_ATTENTION_FUNCTIONS[config._attn_implementation](
        batch_size=batch,
        q_length=length,
        kv_length=num_keys,
        q_offset=past,
        mask_function=sees,
        allow_is_causal_skip=False,
        dtype=inputs.dtype,
        config=config,
        device=inputs.device,
    )
