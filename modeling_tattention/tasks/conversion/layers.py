"""Runs a model a few layers at a time, so that what two variants of it share is computed once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tattention.models.common.mixing import MixerContext, build_context
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM


def embed_windows(model: TAttentionForCausalLM, windows: Tensor) -> tuple[Tensor, MixerContext]:
    """Returns the first layer's inputs for `windows` [count, time], and a context that fits any of these rows."""
    embeddings = model.model.embed_tokens(windows.to(model.device))
    context = build_context(model.config, embeddings[:1], None, None, None)
    return model.model._add_positions(embeddings, context, from_zero=True), context


def after_mixer(block: Any, context: MixerContext, states: Tensor) -> Tensor:
    return states + block.mixer(block.input_layernorm(states), context)[0]


def after_mlp(block: Any, states: Tensor) -> Tensor:
    return states + block.mlp(block.post_attention_layernorm(states))


@torch.no_grad()
def by_window(function: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """Applies `function` to [count, time, width], a window at a time to bound the memory."""
    return torch.cat([function(window) for window in states.split(1)])


def log_probabilities(model: TAttentionForCausalLM, states: Tensor) -> Tensor:
    """Turns the last layer's output into log-probabilities [..., vocabulary]."""
    return model.lm_head(model.model.norm(states)).float().log_softmax(dim=-1)


def divergence(original: Tensor, changed: Tensor) -> Tensor:
    """Returns KL(original ‖ changed) in nats a token, from log-probabilities [..., vocabulary]."""
    return F.kl_div(changed.flatten(0, -2), original.flatten(0, -2), reduction="batchmean", log_target=True)
