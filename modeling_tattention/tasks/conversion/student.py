"""The model with some mixers swapped, before it has learned anything."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.models.mixers.dot_product import DotProductMixer, ProjectedAttention
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.conversion.llama import SHARED_FIELDS, assemble
from modeling_tattention.training.options import checked_options, reported_as
from tattention_runtime.errors import InputError

INHERITED_FIELDS = (*SHARED_FIELDS, "rope_theta", "attention_dropout")
# Fields that would change what is kept of the model, or that the conversion sets.
FIXED_FIELDS = {*SHARED_FIELDS, "rope_theta", "position_embedding", "words_per_curve", "update", "mixers", "dtype"}
FIXED_FIELDS |= {"ngram_length", "ngram_rows"}


def swapped_config(
    original: TAttentionConfig, layers: Collection[int], mixer: str, options: Mapping[str, Any]
) -> TAttentionConfig:
    """`options` are config fields for the new mixer. None of them may change a layer that is kept."""
    if mixer == DotProductMixer.name:
        raise InputError(f"--mixer {mixer} is what the checkpoint has already; choose another")
    options = checked_options("model", options, TAttentionConfig)
    if fixed := sorted(FIXED_FIELDS & set(options)):
        raise InputError(f"model.{fixed[0]} cannot be set in a conversion; only the new mixer's settings can")
    if isinstance(options.get("temporal_kernel"), int):
        options["temporal_kernel"] = {mixer: options["temporal_kernel"]}
    inherited = {name: getattr(original, name) for name in INHERITED_FIELDS}
    mixers = [mixer if index in layers else name for index, name in enumerate(original.layer_mixers)]
    with reported_as("model"):
        config = TAttentionConfig(**(inherited | options), mixers=mixers)
    if DotProductMixer.temporal_kernel(config) > 1:
        raise InputError("model.temporal_kernel for dot_product would change the layers that are kept")
    return config


def build_student(
    teacher: TAttentionForCausalLM, config: TAttentionConfig, layers: Collection[int]
) -> TAttentionForCausalLM:
    """Returns a model in which only the blocks in `layers` can be trained. The MLPs above the first of them get output
    matrices of their own, for fitting. All other weights are the teacher's, and take no more memory."""
    changing = tuple(
        f"model.layers.{layer}." if layer in layers else f"model.layers.{layer}.mlp.down_proj."
        for layer in range(min(layers), config.num_hidden_layers)
    )
    weights = teacher.state_dict(keep_vars=True)
    shared = {name: weight for name, weight in weights.items() if not name.startswith(changing)}
    copied = {name: weights[name].clone() for name in weights.keys() - shared.keys() if ".mixer." not in name}
    student = assemble(config, shared | copied, teacher.dtype, deepcopy(teacher.generation_config))
    student.requires_grad_(False).load_state_dict(shared, strict=False, assign=True)
    student.to(teacher.device)
    for layer in layers:
        block: Any = student.model.layers[layer].requires_grad_(True)
        if isinstance(block.mixer, ProjectedAttention):
            _inherit_projections(block.mixer, teacher.model.layers[layer].mixer)
    return student


@torch.no_grad()
def _inherit_projections(mixer: ProjectedAttention, original: Any) -> None:
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        weight: Tensor = getattr(mixer, name).weight
        heads = getattr(original, name).weight.unflatten(0, (-1, mixer.head_width))
        group = len(weight) // mixer.head_width // len(heads)  # above 1 where grouped heads become separate ones
        weight.copy_(heads.repeat_interleave(group, dim=0).flatten(0, 1))
