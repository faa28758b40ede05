"""The attention and the blocks of the encoder-decoder."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..common.cache import extend_cache
from ..common.operations import RMSNorm, SwiGLU, dropped
from ..mixers.wiener import WienerAttention
from .carrier import CarrierScores
from .scores import DotScores, WienerScores

SIMILARITIES: dict[str, type[DotScores]] = {"wiener": WienerScores, "dot_product": DotScores}


class GeGLU(SwiGLU):
    """W_down (gelu(W_gate x) ⊙ W_up x), as in Flan-T5 and mT5."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.gate_proj(hidden_states), approximate="tanh") * self.up_proj(hidden_states))


class ReluMLP(nn.Module):
    """W_down relu(W_up x), as in T5."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(F.relu(self.up_proj(hidden_states)))


MLPS: dict[str, type[nn.Module]] = {"swiglu": SwiGLU, "geglu": GeGLU, "relu": ReluMLP}


class Seq2SeqAttention(WienerAttention):
    """`WienerAttention` with the encoder-decoder's cache. Given `source`, it attends to the encoder's output."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int, causal: bool) -> None:
        scores = (CarrierScores if config.wiener_carrier else SIMILARITIES[config.similarity])(config, causal)
        width, inner = config.hidden_size, scores.num_heads * scores.width
        super().__init__(inner, scores.num_heads, positions=False, scores=scores)
        if inner != width:
            self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, inner, bias=False) for _ in "qkv")
            self.o_proj = nn.Linear(inner, width, bias=False)
        self.layer_idx = layer_idx

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        source: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query = self.queries(hidden_states)
        if source is not None and cache is not None and cache.is_updated.get(self.layer_idx):
            cached: Any = cache.cross_attention_cache.layers[self.layer_idx]
            keys, value = cached.keys, cached.values
        else:
            keys, value = self.keys_and_values(hidden_states if source is None else source)
            if cache is not None and source is None:
                keys, value = extend_cache(cache.self_attention_cache, keys, value, self.layer_idx)
            elif cache is not None:
                keys, value = cache.cross_attention_cache.update(keys, value, self.layer_idx)
                cache.is_updated[self.layer_idx] = True
        if source is not None and keys.shape[2] > source.shape[1]:  # a static cache
            keys, value = keys[:, :, : source.shape[1]], value[:, :, : source.shape[1]]
        if not self.scores.is_causal:  # the option speaks of the decoder's own tokens
            kwargs.pop("is_causal", None)
        output, weights = self.scores(query, keys, value, mask, **kwargs)
        return self.o_proj(output.flatten(2)), weights


class Seq2SeqBlock(GradientCheckpointingLayer):
    """Self-attention, in the decoder also attention to the source, and an MLP; each normalised first, then added."""

    def __init__(self, config: PreTrainedConfig, layer_idx: int, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Seq2SeqAttention(config, layer_idx, causal=is_decoder)
        if is_decoder:
            self.cross_attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.cross_attn = Seq2SeqAttention(config, layer_idx, causal=False)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLPS[config.mlp](config.hidden_size, config.intermediate_size)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None,
        source: Tensor | None = None,
        source_mask: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        attended, _ = self.self_attn(self.self_attn_norm(hidden_states), mask, cache=cache, **kwargs)
        hidden_states = hidden_states + dropped(self.dropout, attended)
        if source is not None:
            attended, _ = self.cross_attn(self.cross_attn_norm(hidden_states), source_mask, source, cache, **kwargs)
            hidden_states = hidden_states + dropped(self.dropout, attended)
        return hidden_states + dropped(self.dropout, self.mlp(self.mlp_norm(hidden_states)))
