"""Attention for the Wiener scores that SDPA cannot fuse, in memory that grows linearly with the length."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.utils.generic import maybe_autocast

from ..common.mixing import apply_mask
from .features import signal

TILE_ELEMENTS = 1 << 21  # 8 MB in fp32
POSITION_DIGITS, DIGIT_BASE = 3, 128


def position_digits(positions: Tensor, like: Tensor) -> Tensor:
    """Positions as three digits in base 128, [..., 3]. bf16 holds each digit exactly, but no position above 256."""
    digits = positions % DIGIT_BASE, positions // DIGIT_BASE % DIGIT_BASE, positions // DIGIT_BASE**2
    return torch.stack(digits, dim=-1).to(like.dtype)


def distance_slopes(num_heads: int, like: Tensor) -> Tensor:
    """What each digit of a key's position adds to a head's score, [heads, 3]; the slopes are ALiBi's, 2^(-8h/heads).

    Under a causal mask, slope · key position differs from −slope · distance by a constant that the softmax ignores.
    """
    slopes = 2 ** (-8 / num_heads * torch.arange(1, num_heads + 1, dtype=like.dtype, device=like.device))
    return slopes[:, None] * DIGIT_BASE ** torch.arange(POSITION_DIGITS, device=like.device)


def penalised_errors(query: Tensor, key: Tensor, penalty: Tensor) -> Tensor:
    """‖W ⊙ (v − δ)‖² with a filter for every pair, [batch, heads, Tq, Tk], for any penalty W of [heads or 1, n].

    `query` holds the parts of Q side by side, and `key` those of m·A and m·B; see features.py.
    """
    q_real, q_imaginary = query[..., :, None, :].chunk(2, dim=-1)
    a_real, a_imaginary, b = key[..., None, :, :].chunk(3, dim=-1)
    real = a_real * q_real + a_imaginary * q_imaginary - b
    length = penalty.shape[-1]
    errors = signal(torch.stack((real, a_imaginary * q_real - a_real * q_imaginary), dim=-2), length, length)
    return (errors * penalty[:, None, None]).square().sum(-1)


def single_query_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(query · key) · value for a query of [batch, heads, 1, width]; gives [batch, 1, heads, value width]."""
    scores = query @ key.mT
    if mask is None:
        return (scores.softmax(-1) @ value).transpose(1, 2)
    weights = apply_mask(scores, mask).softmax(-1)
    if mask.dtype == torch.bool:  # as from SDPA, a query that sees nothing gets nothing
        weights = weights * mask
    return (weights @ value).transpose(1, 2)


def tiled_attention(
    score: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    dropout: float = 0.0,
    cost_per_pair: int = 1,
    keep_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """softmax(score(query, key)) · value over tiles of queries, which the backward pass recomputes one at a time.

    Takes [batch, heads, tokens, width] each, and a boolean or additive mask [batch, 1, Tq or 1, Tk]. With `causal`,
    query i sees the keys up to i. Gives [batch, Tq, heads, width], and the weights if they are to be kept.
    """
    batch, heads, num_queries, _ = query.shape
    num_keys = key.shape[2]
    rows, starts = num_queries, range(1)
    if not isinstance(batch * num_queries * num_keys, torch.SymInt):  # a count of tiles would fix an export's sizes
        rows = max(1, TILE_ELEMENTS // (batch * heads * num_keys * cost_per_pair))
        if torch.compiler.is_compiling():  # every tile is unrolled into the graph
            rows = max(rows, -(-num_queries // 8))
        starts = range(0, num_queries, rows)

    def attend(start: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        end = min(start + rows, num_queries)
        seen = end if causal else num_keys
        with maybe_autocast(query.device.type, enabled=False):
            scores = score(query[:, :, start:end], key[:, :, :seen])
        if causal:
            scores = apply_mask(scores, torch.ones(end - start, seen, dtype=torch.bool, device=key.device).tril(start))
        elif mask is not None:
            scores = apply_mask(scores, mask.expand(-1, -1, num_queries, -1)[:, :, start:end])
        weights = F.dropout(scores.softmax(-1).to(value.dtype), dropout)
        return weights @ value[:, :, :seen], F.pad(weights, (0, num_keys - seen)) if keep_weights else None

    recompute = torch.is_grad_enabled() and rows < num_queries
    tiles = [
        checkpoint(attend, start, query, key, value, use_reentrant=False)
        if recompute
        else attend(start, query, key, value)
        for start in starts
    ]
    output = torch.cat([tile for tile, _ in tiles], dim=2).transpose(1, 2)
    return output, torch.cat([weights for _, weights in tiles if weights is not None], dim=2) if keep_weights else None
