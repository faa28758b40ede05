"""Loads a Llama checkpoint into our backbone exactly, or says what stands in the way."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.conversion.original import (
    foreign_storage,
    load_original,
    read_fields,
    reading_fields,
    refuse,
)
from modeling_tattention.training.loading import no_load_report, reading_model

# Fields with the same name and meaning in both configs.
SHARED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "initializer_range",
    "tie_word_embeddings",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)
# Field → what it asks for, and the values, beside None, at which it asks for nothing. Some are not Llama's own, but
# transformers or the code that trained the checkpoint acts on them.
UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "hidden_act": ("an activation other than SiLU", ("silu", "swish")),
    "attention_bias": ("biases", (False,)),
    "mlp_bias": ("biases", (False,)),
    "rope_interleaved": ("interleaved rotary pairs", (False,)),
    "sliding_window": ("a sliding window", ()),
    "attention_chunk_size": ("chunked attention", ()),
    "is_causal": ("bidirectional attention", (True,)),
    "use_bidirectional_attention": ("bidirectional attention", (False,)),
    "per_layer_config": ("layers that differ", ({},)),
}


def read_llama_config(source: str) -> TAttentionConfig:
    """Returns our config for the same function. It reads no weights, so a refusal is quick."""
    fields = read_fields(source)
    with reading_model(source), no_load_report():
        with reading_fields(source):
            refuse(source, _foreign_architecture(fields))
            refuse(source, _unsupported_features(fields))
            llama: Any = LlamaConfig.from_dict(fields)
        return TAttentionConfig(
            **{name: getattr(llama, name) for name in SHARED_FIELDS},
            mixers="dot_product",
            rope_theta=llama.rope_parameters["rope_theta"],
            attention_dropout=llama.attention_dropout or 0.0,
        )


def load_llama(source: str, config: TAttentionConfig) -> TAttentionForCausalLM:
    """Returns our model with the checkpoint's weights, in the dtype of its files, and its generation config."""
    llama = load_original(source, LlamaForCausalLM, "Llama", "auto")
    # Whatever the config says, transformers leaves a head untied if the checkpoint holds one of its own.
    config = copy(config)
    config.tie_word_embeddings = llama.lm_head.weight is llama.model.embed_tokens.weight
    weights = {name.replace(".self_attn.", ".mixer."): weight for name, weight in llama.state_dict().items()}
    return assemble(config, weights, llama.dtype, llama.generation_config)


def assemble(
    config: TAttentionConfig, weights: dict[str, Tensor], dtype: torch.dtype, generation: GenerationConfig | None
) -> TAttentionForCausalLM:
    """Builds a model that shares the memory of those `weights` that are of `dtype` already. Absent ones are new."""
    with no_load_report():
        model = TAttentionForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    model.generation_config = generation or model.generation_config
    return model


def _foreign_architecture(fields: dict[str, Any]) -> Iterator[str]:
    classes = fields.get("architectures") or []
    if fields.get("model_type") != "llama" or any(name.lower() != "llamaforcausallm" for name in classes):
        named = f"{', '.join(classes)} " if classes else ""
        yield f"the architecture {named}(model_type={fields.get('model_type')!r}), only for LlamaForCausalLM and T5"


def _unsupported_features(fields: dict[str, Any]) -> Iterator[str]:
    for name, (feature, harmless) in UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            yield f"{feature} ({name}={fields[name]!r})"
    yield from _unsupported_rotation(fields)
    if other_layers := sorted(set(fields.get("layer_types") or ()) - {"full_attention"}):
        yield f"{', '.join(other_layers)} (layer_types)"
    yield from foreign_storage(fields, "AutoModelForCausalLM")
    width, heads = (fields.get(name, getattr(LlamaConfig, name)) for name in ("hidden_size", "num_attention_heads"))
    if fields.get("head_dim") is not None and fields["head_dim"] * heads != width:
        yield f"a head_dim ({fields['head_dim']}) other than hidden_size / num_attention_heads ({width} / {heads})"


def _unsupported_rotation(fields: dict[str, Any]) -> Iterator[str]:
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"  # the older name wins, as in Llama
    given = fields.get(name) or {}
    rotation = {"partial_rotary_factor": fields.get("partial_rotary_factor")}
    rotation |= given if isinstance(given, dict) else {"rope_type": given}
    kind = rotation.get("rope_type", rotation.get("type", "default"))
    if kind != "default":
        yield f"the rotary scaling {kind!r} ({name})"
    elif unknown := sorted(set(rotation) - {"rope_type", "type", "rope_theta", "partial_rotary_factor"}):
        yield f"the rotary setting {unknown[0]!r} ({name})"
    if rotation["partial_rotary_factor"] not in (None, 1):
        yield f"rotating a part of each head (partial_rotary_factor={rotation['partial_rotary_factor']})"
