"""What every sequence mixer builds on: its interface, softmax attention, and a batch's padding and documents."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import maybe_autocast
from transformers.utils.import_utils import is_tracing

from .operations import is_on_host, rotate

EXPORTED_ATTENTION = "tattention_export"  # the backend of a model while it is exported
QUERY_BLOCK = 64
# In training on a device, masks are read only beyond so many tokens, where sparing attention one is worth a wait.
LONGEST_UNREAD = 1024


class Band(NamedTuple):
    """The mask of a long input under a sliding window, in a form that grows only linearly with the length."""

    key_ranks: Tensor  # [batch, keys], how many real tokens precede each key, or -1 for padding
    first_ranks: Tensor  # [batch, time], the rank of the first key that each query sees; they are the last of the keys
    span: int  # no query sees a key that lies further back

    def dense(self) -> Tensor:
        seen = (self.key_ranks[:, None] >= self.first_ranks[..., None])[:, None]
        return seen & causal_pairs(seen)


@dataclass
class MixerContext:
    """The positions, padding and documents of this call's tokens. None always means the plain, fastest case."""

    position_ids: Tensor  # [batch or 1, time]
    mask: Any = None  # `attention_mask`, or a `Band`
    is_real: Tensor | None = None  # [batch, time], False on padding
    reach: Tensor | None = None  # [batch, time], earlier tokens in the same document; None: one document a row
    rotations: dict[int, Tensor] = field(default_factory=dict)  # rotary table by head width
    rank: Tensor | None = None  # [batch or 1, time], earlier real tokens, cached ones too

    @property
    def attention_mask(self) -> Any:
        """The mask in the form that the attention backend takes. None means causal."""
        return self.mask.dense() if isinstance(self.mask, Band) else self.mask


class Mixer(nn.Module):
    """Moves information along the sequence, causally. Subclasses are listed in `MIXERS`."""

    name: ClassVar[str]
    default_temporal_kernel: ClassVar[int] = 1
    attends = False  # whether it has attention, which `is_causal=False` lets look ahead
    rotary_width: int | None = None  # the head width that this mixer wants a rotary table for

    def __init__(self, config: PreTrainedConfig, layer_idx: int, **layer: Any) -> None:
        super().__init__(**layer)  # a mixer may also inherit from the stand-alone layer that it adapts
        self.config = config
        self.layer_idx = layer_idx
        self.attention_dropout = config.attention_dropout
        self.kernel_size = self.temporal_kernel(config)

    @classmethod
    def temporal_kernel(cls, config: PreTrainedConfig) -> int:
        size = config.temporal_kernel
        if isinstance(size, dict):
            size = size.get(cls.name)
        return cls.default_temporal_kernel if size is None else size

    @classmethod
    def cache_layer_type(cls, config: PreTrainedConfig) -> str:
        """Returns transformers' name for the cache layer that this mixer needs."""
        return "hybrid" if cls.temporal_kernel(config) > 1 else "full_attention"

    @classmethod
    def has_plain_cache(cls, config: PreTrainedConfig) -> bool:
        """Whether it caches keys and values of Llama's shape and nothing else, as some tools take for granted."""
        return cls.cache_layer_type(config) == "full_attention"

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        """Raises ValueError if this mixer cannot be built from `config`."""

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Maps [batch, time, hidden] to the same shape. Also returns the attention weights, or None."""
        raise NotImplementedError


class AttentionMixer(Mixer):
    """A mixer that ends in softmax attention, on whichever backend the model was loaded with."""

    attends = True
    is_causal = True  # read by the backends, as is the next
    num_key_value_groups = 1

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        check_heads("hidden_size", config, rotated=True)

    def with_positions(self, heads: Tensor, rotations: dict[int, Tensor]) -> Tensor:
        """[batch, time, heads, width] → [batch, heads, time, width], rotated if positions are rotary."""
        if rotations:
            heads = rotate(heads, rotations[int(heads.shape[-1])])
        return heads.transpose(1, 2)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: MixerContext, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Takes [batch, heads, tokens, width] each; gives [batch, time, heads · width] and the weights or None."""
        output, weights = in_blocks(partial(softmax_attention, self, **kwargs), query, key, value, context.mask)
        return output.flatten(2), weights


def in_blocks(attend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, mask: Any) -> tuple[Tensor, Any]:
    """Calls `attend`. Under a `Band`, each block of queries becomes a row of its own, with the keys that it can see."""
    if not isinstance(mask, Band):
        return attend(query, key, value, mask)
    (batch, length), span = mask.first_ranks.shape, mask.span
    before, after = span + length - mask.key_ranks.shape[1], -length % QUERY_BLOCK

    def blocks(x: Tensor, before: int, size: int, fill: int = 0) -> Tensor:
        """[batch, heads, tokens, width] → [batch · blocks, heads, size, width]"""
        windows = F.pad(x, (0, 0, before, after), value=fill).unfold(2, size, QUERY_BLOCK)
        return windows.permute(0, 2, 1, 4, 3).flatten(0, 1).contiguous()

    key_ranks = blocks(mask.key_ranks[:, None, :, None], before, span + QUERY_BLOCK, fill=-1).mT
    seen = key_ranks >= blocks(mask.first_ranks[:, None, :, None], 0, QUERY_BLOCK)
    key, value = (blocks(x, before, span + QUERY_BLOCK) for x in (key, value))
    output, _ = attend(blocks(query, 0, QUERY_BLOCK), key, value, seen & causal_pairs(seen))
    return output.unflatten(0, (batch, -1)).flatten(1, 2)[:, :length], None


def softmax_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, width] each, and returns [batch, time, heads, width] and the weights or None.

    It runs on the backend that `module.config` names, and outside a model on SDPA.
    """
    name = getattr(module.config, "_attn_implementation", None) or "sdpa"
    if name.startswith("paged"):  # it gets no mask, and would see later tokens
        raise ValueError(f"attn_implementation={name!r} is for continuous batching: use 'sdpa' or 'eager'")
    backend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention)
    dropout = module.attention_dropout if module.training else 0.0
    attend = partial(backend, module, dropout=dropout, scaling=scaling or query.shape[-1] ** -0.5, **kwargs)
    if not (query.is_cpu and torch.is_autocast_enabled("cpu")) or query.dtype == torch.float64:
        return attend(query, key, value, mask)
    # On a CPU, 16 bits pay only for the large matrix products; attention is quicker in fp32.
    with torch.autocast("cpu", enabled=False):
        mask = mask.float() if isinstance(mask, Tensor) and mask.is_floating_point() else mask
        return attend(query.float(), key.float(), value.float(), mask)


def eager_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The backend that forms the weights, for `output_attentions`. Scores are fp32, since they overflow fp16."""
    exact = torch.promote_types(query.dtype, torch.float32)
    if module.num_key_value_groups > 1:
        key, value = (heads.repeat_interleave(module.num_key_value_groups, dim=1) for heads in (key, value))
    with maybe_autocast(query.device.type, enabled=False):
        scores = (query.to(exact) * scaling) @ key.to(exact).transpose(2, 3)
    if attention_mask is None and module.is_causal and kwargs.get("is_causal") is not False:
        attention_mask = causal_pairs(scores)
    if attention_mask is not None:
        scores = apply_mask(scores, attention_mask)
    weights = F.dropout(scores.softmax(dim=-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights


def check_heads(field: str, config: PreTrainedConfig, rotated: bool) -> None:
    """Checks that the width in `field` splits into heads, which rotary positions need to be of even width."""
    width, heads = getattr(config, field), config.num_attention_heads
    if width % heads:
        raise ValueError(f"{field} ({width}) must be a multiple of num_attention_heads ({heads})")
    if rotated and config.position_embedding == "rotary" and width // heads % 2:
        raise ValueError(
            f"rotary positions need an even head width, but {field} ({width}) / num_attention_heads ({heads}) "
            f"is {width // heads}"
        )


def causal_pairs(scores: Tensor) -> Tensor:
    """Returns a causal mask for `scores` [..., queries, keys] whose queries are the last of the keys."""
    queries, keys = scores.shape[-2:]
    slots = torch.arange(keys, device=scores.device)
    return slots <= torch.arange(queries, device=scores.device)[:, None] + (keys - queries)


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """Sets blocked scores to the lowest number of their dtype, so that a row with no key stays finite."""
    lowest = torch.finfo(scores.dtype).min
    if not mask.is_floating_point():
        return scores.masked_fill(~mask.bool(), lowest)
    # The lowest fp16 number would not outweigh an fp32 score.
    return (scores + mask).masked_fill(mask <= torch.finfo(mask.dtype).min, lowest)


def allowed_pairs(mask: Tensor) -> Tensor:
    """A boolean or additive attention mask [batch, heads, queries, keys] → boolean [batch, queries, keys]."""
    # Additive masks block with anything from -1e4 to -inf.
    return (mask > -1e3 if mask.is_floating_point() else mask.bool()).any(dim=1)


def check_layer(width: int, heads: int, dropout: float, **sizes: int | None) -> None:
    for name, size in {"width": width, "heads": heads, **sizes}.items():
        if size is not None and size < 1:
            raise ValueError(f"{name} must be positive, not {size}")
    if width % heads:
        raise ValueError(f"{width=} must be a multiple of {heads=}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")


def layer_context(x: Tensor, attention_mask: Tensor | None, width: int, causal: bool) -> tuple[Tensor, MixerContext]:
    """Checks the input of a stand-alone layer, and returns it with zeros on its padding, and its context."""
    if x.ndim != 3 or x.shape[2] != width or 0 in x.shape:
        raise ValueError(f"the input must be [batch, time, {width}] and not empty, but it is {list(x.shape)}")
    steps = torch.arange(x.shape[1], device=x.device)
    if attention_mask is None:
        return x, MixerContext(steps[None])
    if attention_mask.shape != x.shape[:2] or attention_mask.is_floating_point():
        raise ValueError(
            f"a mask must hold booleans or integers of shape {list(x.shape[:2])}, with 0 on padding, "
            f"not {attention_mask.dtype} of shape {list(attention_mask.shape)}"
        )
    is_real = attention_mask.bool()
    pairs = is_real[:, None, None] & (steps <= steps[:, None]) if causal else is_real[:, None, None]
    return x.masked_fill(~is_real[..., None], 0), MixerContext((is_real.cumsum(1) - 1).clamp(min=0), pairs, is_real)


def by_name(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options for an inner model, whose outputs are read by name.

    They may hold a `return_dict`: accelerate strips a forward's decorators when it unwraps a model of mixed precision.
    """
    return options | {"return_dict": True}


def input_sizes(input_ids: Tensor | None, inputs_embeds: Tensor | None, weight: Tensor, prefix: str = "") -> Tensor:
    """Checks the input, and gives a tensor [batch, time, ...] on its device and with the dtype of its embeddings."""
    if input_ids is not None and inputs_embeds is None:
        if input_ids.ndim != 2:
            raise ValueError(f"{prefix}input_ids must be [batch, time], not {list(input_ids.shape)}")
        sizes = weight.new_empty((*input_ids.shape, 0), device=input_ids.device)
    elif input_ids is None and inputs_embeds is not None:
        sizes = inputs_embeds
    else:
        raise ValueError(f"give exactly one of {prefix}input_ids and {prefix}inputs_embeds")
    if sizes.shape[1] == 0:
        raise ValueError(f"the {prefix}input has no tokens")
    return sizes


def embed(table: nn.Module, input_ids: Tensor | None, inputs_embeds: Tensor | None, is_real: Tensor | None) -> Tensor:
    """Returns the embeddings. Padding may hold anything, a wrong id or NaN included, so it is overwritten."""
    if input_ids is not None:
        inputs_embeds = table(input_ids if is_real is None else input_ids * is_real)
    assert inputs_embeds is not None
    # Not with zero, where the gradient of a norm is huge.
    return inputs_embeds if is_real is None else inputs_embeds.masked_fill(~is_real[..., None], 1.0)


def build_context(
    config: PreTrainedConfig,
    inputs: Tensor,
    attention_mask: Tensor | dict[str, Tensor | None] | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    attends: bool = True,
    lookback: float = 0,
) -> MixerContext:
    """Works out a call's positions, padding, documents and attention mask, once for all layers.

    `inputs` [batch, time, ...] gives the sizes, the device and the dtype of an additive mask.
    `attends` is False for a model without attention, which is spared a mask that grows with the square of the length.
    `lookback` is how many earlier tokens the model's temporal kernels and scans read.
    """
    batch, length = inputs.shape[:2]
    new_real = None
    if isinstance(attention_mask, dict):  # as `generate` prepares it for a static cache
        new_real = None if attends else attention_mask["linear_attention"]  # covers these tokens alone
        attention_mask = attention_mask["full_attention"] if attends else None
    past = cache.get_seq_length() if cache is not None else 0
    slots = torch.arange(length, device=inputs.device)  # where these tokens stand among the keys
    slots = slots if cache is None else slots + past
    is_causal = getattr(config, "is_causal", True) is not False

    # 1. Padding, and each token's rank among the real ones.
    real_keys, pairs = _real_keys(attention_mask, batch, length, cache)
    is_training_step = torch.is_grad_enabled() and cache is None and is_causal and pairs is None
    may_wait = not is_training_step or torch.compiler.is_compiling() or is_on_host(inputs) or length > LONGEST_UNREAD

    def known_true(flags: Tensor) -> bool:
        """Whether all flags are known to be set. This waits for the device, so that each layer can skip a mask."""
        return may_wait and not is_tracing(flags) and bool(flags.all())

    if real_keys is not None and pairs is None and known_true(real_keys):
        # A static cache has empty slots, and some backends learn only from the mask where they begin.
        has_empty_slots = attends and _key_slots(cache, length).stop > real_keys.shape[1]
        real_keys, attention_mask = None, attention_mask if has_empty_slots else None
    if real_keys is not None:
        is_real, rank = real_keys[:, slots], (real_keys.cumsum(1) - 1).clamp(min=0)[:, slots]
    elif new_real is not None:  # cached padding is counted too, which `position_ids` corrects
        is_real, rank = new_real.bool(), (new_real.bool().cumsum(1) - 1 + past).clamp(min=0)
    else:
        is_real, rank = None, slots[None]
    if is_real is not None and known_true(is_real):
        is_real = None

    # 2. Packed documents, told by the positions or by a mask over pairs.
    reach = None
    if position_ids is not None and not _fits(position_ids, batch, length):
        raise ValueError(f"position_ids has shape {list(position_ids.shape)}, but the input is {[batch, length]}")
    if position_ids is not None and not known_true(position_ids == rank):
        real = is_real if is_real is not None else torch.ones(batch, length, dtype=torch.bool, device=inputs.device)
        reach = document_reach(position_ids.expand(batch, -1), real, rank)
    if pairs is not None:
        is_earlier = torch.arange(pairs.shape[-1], device=slots.device) < slots[:, None]
        visible = (pairs & is_earlier).sum(-1)
        visible = visible if is_real is None else torch.where(is_real, visible, rank)
        reach = visible if reach is None else torch.minimum(reach, visible)
    if reach is not None and known_true(reach == rank):
        reach = None
    if reach is not None and pairs is not None and real_keys is not None and lookback and not is_tracing(pairs):
        is_read = real_keys.cumsum(1)[:, None] > (rank - visible.clamp(max=min(lookback, pairs.shape[-1])))[..., None]
        if (is_read & is_earlier & real_keys[:, None] & real_keys[:, slots, None] & ~pairs).any():
            raise ValueError(
                "this 4D attention_mask hides tokens within a document, as a tree of branches does, but the model's "
                "kernels, scans or n-grams would read them: give each branch a row of its own"
            )

    # 3. The mask for attention. The stock one notices packing only when there is neither a mask nor a cache.
    context = MixerContext(rank if position_ids is None else position_ids, None, is_real, reach, rank=rank)
    window = getattr(config, "sliding_window", None) if is_causal else None
    if window is not None and isinstance(cache, DynamicCache):
        _limit_cache(config, cache, real_keys, slots, window, keeps_all=pairs is not None)
    if attends and window is not None and (torch.compiler.is_exporting() or _key_slots(cache, length).stop > window):
        if pairs is not None:
            context.mask = _within_window(cast(Tensor, attention_mask), pairs, slots, window, cache)
        elif hasattr(cache, "is_stream"):
            context.mask = cast(Any, cache).window_mask(length)
        else:
            context.mask = _sliding_mask(config, inputs, real_keys, context, window, cache, may_wait)
        return context
    if (
        attends
        and attention_mask is None
        and isinstance(cache, StaticCache)
        and not (is_causal and cache.is_compileable)
    ):
        # In these cases it would let attention see the empty slots.
        keys = torch.arange(cache.get_mask_sizes(length, 0)[0], device=slots.device)
        attention_mask = (keys <= slots[-1]).expand(batch, -1)
    if attends and (reach is None or pairs is not None):
        may_skip = may_wait or attention_mask is None
        context.mask = create_causal_mask(config, inputs, attention_mask, cache, allow_is_causal_skip=may_skip)
    elif attends and not is_causal:
        raise ValueError("is_causal=False does not work on packed documents: give each a row of its own")
    elif attends:
        context.mask = _mask_from(config, inputs, real_keys, rank - cast(Tensor, reach), cache)
    return context


class _Slots(NamedTuple):
    start: int
    stop: int


def _key_slots(cache: Cache | None, length: int) -> _Slots:
    """Returns the slots of the keys that attention gets: a static cache's all, and a sliding one's last."""
    count, start = (length, 0) if cache is None or not cache.layers else cache.get_mask_sizes(length, 0)
    return _Slots(start, start + count)


def _spans(real_keys: Tensor, slots: Tensor, tokens: int) -> Tensor:
    """Returns how far back from each of `slots` its last `tokens` real predecessors lie: [batch, slots]."""
    before = F.pad(real_keys.cumsum(1), (1, 0))
    first = torch.searchsorted(before, (before[:, slots] - tokens).clamp(min=0), right=True) - 1
    return slots - first


def _limit_cache(
    config: Any, cache: Cache, real_keys: Tensor | None, slots: Tensor, window: int, keeps_all: bool
) -> None:
    """Tells the cache's layers how many keys later tokens can need. Padding among them takes more slots."""
    needed: float = window - 1 + config.recomputed_tokens
    if keeps_all or (real_keys is not None and is_tracing(real_keys)):
        needed = math.inf
    elif real_keys is not None:
        needed = max(needed, int(_spans(real_keys, slots + 1, int(needed)).max()))
    for layer in cache.layers:
        if hasattr(layer, "keep_last"):
            layer.keep_last(needed)


def _sliding_mask(
    config: PreTrainedConfig,
    inputs: Tensor,
    real_keys: Tensor | None,
    context: MixerContext,
    window: int,
    cache: Cache | None,
    may_wait: bool,
) -> Any:
    (batch, length), rank = inputs.shape[:2], cast(Tensor, context.rank)
    keys, is_static = _key_slots(cache, length), isinstance(cache, StaticCache)
    # Where the keys are not the last tokens, or their padding cannot be read, the mask has to cover all pairs.
    is_unread = real_keys is not None and (is_tracing(real_keys) or not may_wait)
    is_dense = is_static or torch.compiler.is_exporting() or is_unread
    is_plain = real_keys is None and context.reach is None
    if not is_dense and is_plain and length == 1 and keys.stop - keys.start <= window:
        return None  # the cache holds just the window
    first_ranks = (rank - (rank if context.reach is None else context.reach).clamp(max=window - 1)).expand(batch, -1)
    if is_dense or config._attn_implementation != "sdpa" or length < 2 * QUERY_BLOCK + window:
        return _mask_from(config, inputs, real_keys, first_ranks, cache)
    span = window - 1
    if real_keys is not None:
        slots = torch.arange(keys.stop - length, keys.stop, device=inputs.device)
        span = int((_spans(real_keys, slots, span) * real_keys[:, slots]).max())
    return Band(_key_ranks(real_keys, keys, inputs), first_ranks, span)


def _within_window(mask: Tensor, pairs: Tensor, slots: Tensor, window: int, cache: Cache | None) -> Tensor:
    """Hides from a 4D mask all but the last keys that it allows before each query."""
    earlier = pairs & (torch.arange(pairs.shape[-1], device=slots.device) < slots[:, None])
    is_hidden = (earlier & (earlier.sum(-1, keepdim=True) - earlier.cumsum(-1) >= window - 1))[:, None]
    mask = torch.where(is_hidden, torch.finfo(mask.dtype).min if mask.is_floating_point() else False, mask)
    return mask[..., _key_slots(cache, len(slots)).start :]


def _fits(position_ids: Tensor, batch: int, length: int) -> bool:
    return position_ids.ndim == 2 and position_ids.shape[1] == length and position_ids.shape[0] in (1, batch)


def _real_keys(
    mask: Tensor | None, batch: int, length: int, cache: Cache | None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns which cached and new tokens are real, [batch, keys], and for a 4D mask also its allowed pairs."""
    if mask is None:
        return None, None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4):
        raise ValueError("attention_mask must be a tensor of [batch, tokens] or [batch, heads, queries, keys]")
    if not is_tracing(mask):
        past = int(cache.get_seq_length()) if cache is not None else 0
        widest = past + length
        if cache is not None and not (cache.layers and all(cache.is_linear)):
            widest = _key_slots(cache, length).stop  # a static cache's capacity
        if not past + length <= mask.shape[-1] <= widest or mask.shape[0] not in (1, batch):
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, but it must cover {batch} rows of "
                f"{past} cached and {length} new tokens"
            )
    if mask.ndim == 2:
        return mask.bool().expand(batch, -1), None
    pairs = allowed_pairs(mask).expand(batch, length, -1)
    return pairs.any(dim=1), pairs


def document_reach(position_ids: Tensor, is_real: Tensor, rank: Tensor) -> Tensor:
    """Returns how many earlier real tokens belong to each token's own document. All shapes are [batch, time].

    `rank` counts all real tokens before each one, cached ones included. A document starts where the positions of two
    neighbouring real tokens do not rise, and never lies further back than position 0. The second rule needs no state,
    so it also holds for documents that began in the cache.
    """
    restarts = (position_ids.diff(dim=1) <= 0) & is_real[:, 1:] & is_real[:, :-1]
    first_rank = torch.where(F.pad(restarts, (1, 0)), rank, 0).cummax(dim=1).values
    return torch.where(is_real, torch.minimum(rank - first_rank, position_ids.clamp(min=0)), rank)


def _key_ranks(real_keys: Tensor | None, keys: _Slots, inputs: Tensor) -> Tensor:
    """Returns [batch, keys]: how many real tokens precede each key, or -1 for padding and empty slots."""
    if real_keys is None:
        return torch.arange(keys.start, keys.stop, device=inputs.device).expand(inputs.shape[0], -1)
    real_keys = F.pad(real_keys, (0, keys.stop - real_keys.shape[1]))
    return torch.where(real_keys, real_keys.cumsum(1) - 1, -1)[:, keys.start :]


def _mask_from(
    config: PreTrainedConfig, inputs: Tensor, real_keys: Tensor | None, first_rank: Tensor, cache: Cache | None
) -> Any:
    """Returns a causal mask in which each query sees the real keys from `first_rank` [batch, time] on."""
    batch, length = inputs.shape[:2]
    keys = _key_slots(cache, length)
    past = (cache.get_seq_length() if cache is not None else 0) - keys.start
    key_rank = _key_ranks(real_keys, keys, inputs)

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key_rank[row, key] >= first_rank[row, query - past])

    return ALL_MASK_ATTENTION_FUNCTIONS[config._attn_implementation](
        batch_size=batch,
        q_length=length,
        kv_length=keys.stop - keys.start,
        q_offset=past,
        mask_function=sees,
        allow_is_causal_skip=False,
        dtype=inputs.dtype,
        config=config,
        device=inputs.device,
    )
