"""The six baselines of the T-Attention paper's Table 4, plugged in from outside the package, as a user's mixer is.

The paper describes each in a line at most, so these follow the methods that it names. The sparse ones compute only the
scores that their pattern needs, in whole blocks. All are for training and scoring on full windows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from modeling_tattention.models.common.mixing import Mixer, MixerContext
from modeling_tattention.models.mixers.dot_product import DotProductMixer
from modeling_tattention.models.t_attention.configuration import MIXERS


@contextmanager
def registered(*mixers: type[Mixer]) -> Iterator[None]:
    """Lets configs name `mixers`, and then leaves the registry as it was."""
    before = dict(MIXERS)
    MIXERS.update({mixer.name: mixer for mixer in mixers})
    try:
        yield
    finally:
        MIXERS.clear()
        MIXERS.update(before)


class Baseline(DotProductMixer):
    """out = W_o mix(W_q x, W_k x, W_v x), with rotary positions if the model has them."""

    @classmethod
    def check_config(cls, config: PreTrainedConfig) -> None:
        super().check_config(config)
        if config.attention_dropout or config.num_key_value_heads not in (None, config.num_attention_heads):
            raise ValueError(f"the {cls.name} baseline supports neither attention_dropout nor num_key_value_heads")

    def forward(
        self, hidden_states: Tensor, context: MixerContext, cache: Cache | None = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        if cache is not None:
            raise ValueError(f"the {self.name} baseline keeps no cache: pass use_cache=False")
        if context.is_real is not None or context.reach is not None:
            raise ValueError(f"the {self.name} baseline takes neither padding nor packed documents")
        if kwargs.get("output_attentions"):
            raise ValueError(f"the {self.name} baseline does not give its attention weights")
        query, key, value = self.project(hidden_states, "qkv")
        query, key = (self.with_positions(heads, context.rotations) for heads in (query, key))
        mixed = self.mix(query * self.head_width**-0.5, key, value.transpose(1, 2), hidden_states)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        """The scaled query, key, value and result: [batch, heads, time, width]. `inputs`: [batch, time, hidden]."""
        raise NotImplementedError


class EagerAttention(Baseline):
    """Full causal attention that forms its square of weights."""

    name = "eager"

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        return _hidden(query @ key.mT, _distances(query) < 0).softmax(-1) @ value


class FusedAttention(Baseline):
    """The same function in torch's fused kernel, which works in tiles as FlashAttention does."""

    name = "fused"

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=1.0)


class LocalAttention(Baseline):
    """Each token sees the last `window` tokens, itself included."""

    name = "local"
    window = 16

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        return _local_attention(query, key, value, self.window)


class StridedAttention(Baseline):
    """The last `stride` tokens and every `stride`-th one before them, in one softmax (after Child et al., 2019)."""

    name = "strided"
    stride = 16

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        # With the tokens in rows of `stride`, those a multiple of it apart share a column.
        queries, keys, values = (_blocks(heads, self.stride) for heads in (query, key, value))
        far = queries.transpose(2, 3) @ keys.transpose(2, 3).mT  # [batch, heads, column, row, earlier row]
        far = _hidden(far, _distances(far) < 1).transpose(2, 3)
        weights = torch.cat((_window_scores(queries, keys), far), dim=-1).softmax(-1)
        near, far = weights[..., : 2 * self.stride], weights[..., 2 * self.stride :]
        mixed = near @ _with_previous(values) + (far.transpose(2, 3) @ values.transpose(2, 3)).transpose(2, 3)
        return mixed.flatten(2, 3)[:, :, : query.shape[2]]


class NativeSparseAttention(Baseline):
    """A gated sum of three attentions (after Yuan et al., 2025), which here share their keys and values.

    1. Compressed: over one summary of each finished block, a learned weighted sum of its tokens.
    2. Selected: over the tokens of the `num_selected` finished blocks whose summaries score highest.
    3. Local: over the last `window` tokens.
    """

    name = "native_sparse"
    block, num_selected, window = 8, 2, 16

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.key_pool = nn.Linear(self.block, 1, bias=False)  # what is added to a plain mean's weights
        self.value_pool = nn.Linear(self.block, 1, bias=False)
        self.gates = nn.Linear(config.hidden_size, 3 * config.num_attention_heads)

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        keys, values = _blocks(key, self.block), _blocks(value, self.block)
        tokens = torch.arange(query.shape[2], device=query.device)[:, None]
        ends = (torch.arange(keys.shape[2], device=query.device) + 1) * self.block - 1  # each block's last token
        scores = _hidden(query @ self._summaries(keys, self.key_pool).mT, ends > tokens)
        compressed = scores.softmax(-1) @ self._summaries(values, self.value_pool)

        chosen = scores.topk(min(self.num_selected, len(ends))).indices  # [batch, heads, time, selected]
        token_scores = (_gathered(keys, chosen) * query[..., None, :]).sum(-1).unflatten(-1, (-1, self.block))
        is_unfinished = (chosen + 1) * self.block - 1 > tokens
        weights = _hidden(token_scores, is_unfinished[..., None]).flatten(-2).softmax(-1)
        selected = (weights[..., None] * _gathered(values, chosen)).sum(-2)

        gates = self.gates(inputs).sigmoid().unflatten(-1, (3, -1, 1)).permute(2, 0, 3, 1, 4)
        # Before the first block is finished, those two softmaxes have only hidden tokens to choose from.
        distant = torch.where(tokens >= ends[0], gates[0] * compressed + gates[1] * selected, 0)
        return distant + gates[2] * _local_attention(query, key, value, self.window)

    def _summaries(self, blocks: Tensor, pool: nn.Linear) -> Tensor:
        return (blocks * (pool.weight.mT + 1 / self.block)).sum(-2)


class Retention(Baseline):
    """RetNet's multi-scale retention (Sun et al., 2023) in its parallel form, with values as wide as keys.

    out_t = silu(W_g x_t) ⊙ norm(Σ_{s ≤ t} γ^(t−s) (q_t · k_s) v_s), for each head h with γ = 1 − 2^(−5−h).
    """

    name = "retention"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.gate_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def mix(self, query: Tensor, key: Tensor, value: Tensor, inputs: Tensor) -> Tensor:
        exact = torch.promote_types(query.dtype, torch.float32)  # 16 bits would round γ to 1
        rates = 1 - 2 ** (-5 - torch.arange(query.shape[1], device=query.device, dtype=exact))
        distances = _distances(query)
        decay = torch.where(distances < 0, 0, rates[:, None, None] ** distances.abs()).to(query.dtype)
        retained = (query @ key.mT * decay) @ value
        normed = F.rms_norm(
            retained - retained.mean(-1, keepdim=True), (self.head_width,), eps=self.config.rms_norm_eps
        )
        return normed * F.silu(self.gate_proj(inputs)).unflatten(-1, (-1, self.head_width)).transpose(1, 2)


BASELINES = (EagerAttention, FusedAttention, LocalAttention, StridedAttention, NativeSparseAttention, Retention)


def _distances(rows: Tensor) -> Tensor:
    """How far row i lies after row j, for the rows of [..., rows, width]."""
    index = torch.arange(rows.shape[-2], device=rows.device)
    return index[:, None] - index


def _hidden(scores: Tensor, hide: Tensor) -> Tensor:
    """Finite, so that a row with nothing to see gives no NaN."""
    return torch.where(hide, torch.finfo(scores.dtype).min, scores)


def _blocks(heads: Tensor, size: int) -> Tensor:
    """[batch, heads, time, width] → [batch, heads, blocks, size, width], filled up with zeros."""
    return F.pad(heads, (0, 0, 0, -heads.shape[2] % size)).unflatten(2, (-1, size))


def _with_previous(blocks: Tensor) -> Tensor:
    """Each block behind the one before it: [batch, heads, blocks, 2 · size, width]."""
    return torch.cat((F.pad(blocks[:, :, :-1], (0, 0, 0, 0, 1, 0)), blocks), dim=3)


def _window_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Scores of each block against `_with_previous(keys)`, hidden outside a window as long as a block."""
    count, size = queries.shape[2:4]
    tokens = torch.arange(-size, count * size, device=queries.device)
    seen = tokens.unfold(0, 2 * size, size)[:, None]  # [blocks, 1, 2 · size]
    distances = tokens[size:].view(count, size, 1) - seen
    return _hidden(queries @ _with_previous(keys).mT, (distances < 0) | (distances >= size) | (seen < 0))


def _local_attention(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    weights = _window_scores(_blocks(query, window), _blocks(key, window)).softmax(-1)
    return (weights @ _with_previous(_blocks(value, window))).flatten(2, 3)[:, :, : query.shape[2]]


def _gathered(blocks: Tensor, chosen: Tensor) -> Tensor:
    """The tokens of each query's chosen blocks: [batch, heads, time, selected · size, width]."""
    batch, heads, count, _, width = blocks.shape
    first = torch.arange(0, batch * heads * count, count, device=blocks.device).view(batch, heads, 1, 1)
    return blocks.flatten(0, 2).index_select(0, (chosen + first).flatten()).view(*chosen.shape[:3], -1, width)
