"""One block of the backbone. Weight names are Llama's, with `mixer` in place of `self_attn`."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..common.context import MixerContext
from ..common.mlp import SwiGLU
from ..common.norm import RMSNorm
from ..curves.time_update import Travel, advance
from ..mixers.registry import MIXERS


class TAttentionBlock(GradientCheckpointingLayer):
    """h ← h + mixer(norm(h)); h ← h + mlp(norm(h)).

    Under the time update, t_attention gives a step Δt instead, and h ← h + f(t + Δt) − f(t) for the token's curve f.
    Such a block also takes and gives the tensors of a `Travel`, one by one, so that activation checkpointing sees them.
    """

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = MIXERS[config.layer_mixers[layer_idx]](config, layer_idx)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, config.intermediate_size)
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.moves_in_time = config.update == "time" and self.mixer.name == "t_attention"

    def forward(
        self, hidden_states: Tensor, context: MixerContext, *travel: Tensor, cache: Cache | None = None, **kwargs: Any
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        mixed, _ = self.mixer(self.input_layernorm(hidden_states), context, cache=cache, **kwargs)
        if not travel:
            return self._with_mlp(hidden_states + self._dropped(mixed))
        moved, move = advance(Travel(*travel), self._dropped(mixed))
        return self._with_mlp(hidden_states + move), moved.phases, moved.points

    def _with_mlp(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self._dropped(self.mlp(self.post_attention_layernorm(hidden_states)))

    def _dropped(self, update: Tensor) -> Tensor:
        dropout = self.dropout
        return dropout(update) if dropout.training else update  # a decoding step is bound by the number of calls
