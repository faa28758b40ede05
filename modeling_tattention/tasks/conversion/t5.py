"""Turns a T5, Flan-T5 or mT5 into a `WienerSeq2Seq`. Its weights are kept, and its scores become Wiener's."""

import logging
import re
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCardData

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.wiener.configuration import WienerConfig
from modeling_tattention.models.wiener.modeling import WienerSeq2Seq
from modeling_tattention.models.wiener.prefix import set_prefix
from modeling_tattention.tasks.conversion.gains import GAINS, carriers, fit_gains, sample_batch
from modeling_tattention.tasks.conversion.original import (
    foreign_storage,
    load_original,
    read_fields,
    reading_fields,
    refuse,
)
from modeling_tattention.training.card import _as_text
from modeling_tattention.training.loading import no_load_report, reading_model
from tattention_runtime.errors import InputError
from tattention_runtime.sentences import T5_PREFIX

logger = logging.getLogger(__name__)

CLASSES = {"t5": "T5ForConditionalGeneration", "mt5": "MT5ForConditionalGeneration"}
ARCHITECTURES = {*CLASSES.values(), "T5WithLMHeadModel"}  # the last is the first checkpoints' name
MLPS = {"relu": "relu", "gated-gelu": "geglu", "gated-silu": "swiglu"}
ACTIVATIONS = {"relu": ("relu",), "geglu": ("gelu_new", "gelu_pytorch_tanh"), "swiglu": ("silu", "swish")}
TRAINED_LENGTH, BEAMS = 512, 4
# From T5's names of weights to ours, in this order.
RENAMED = {
    r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias": "relative_bias",
    r"layer\.0\.layer_norm": "self_attn_norm",
    r"(?<=decoder\.)(block\.\d+)\.layer\.1\.layer_norm": r"\1.cross_attn_norm",
    r"layer\.\d\.layer_norm": "mlp_norm",
    r"layer\.0\.SelfAttention\.(\w)": r"self_attn.\1_proj",
    r"layer\.1\.EncDecAttention\.(\w)": r"cross_attn.\1_proj",
    r"layer\.\d\.DenseReluDense": "mlp",
    r"\.wi_0": ".gate_proj",
    r"\.wi(_1)?": ".up_proj",
    r"\.wo": ".down_proj",
    "final_layer_norm": "norm",
    "block": "layers",
    "^(?=encoder|decoder)": "model.",
}


def is_t5(fields: dict[str, Any]) -> bool:
    return str(fields.get("model_type")) in CLASSES


def convert_t5(source: str, prefix: str | None) -> tuple[WienerSeq2Seq, Any, dict[str, Any]]:
    """Returns the new model in fp32, its tokenizer, and the figures that the command prints."""
    fields = read_fields(source)
    with reading_fields(source):
        refuse(source, _obstacles(fields))
    tokenizer = load_tokenizer(source)
    t5 = load_original(source, getattr(transformers, CLASSES[fields["model_type"]]), "T5", torch.float32)
    if len(tokenizer) > t5.config.vocab_size:
        raise InputError(f"{source}: its tokenizer has {len(tokenizer)} tokens, but the model {t5.config.vocab_size}")
    if t5.get_decoder().embed_tokens.weight is not t5.get_encoder().embed_tokens.weight:
        refuse(source, iter(["a decoder with embeddings of its own"]))
    with reading_model(source):
        model = from_t5(t5)
    config, generation = model.config, model.generation_config
    config.converted_from = Path(source).name if Path(source).is_absolute() else source  # a path is private
    if (prefix := fields.get("prefix") if prefix is None else prefix) is not None:
        set_prefix(config, tokenizer, prefix)
    else:
        logger.warning("without --prefix, the model must be told its task at each use, as by --prefix %r", T5_PREFIX)
    generation.num_beams = generation.num_beams or BEAMS
    generation.max_length = max(generation.max_length or 0, config.max_position_embeddings)  # or it would stop at 20
    tokenizer.model_max_length = config.max_position_embeddings
    tokenizer.clean_up_tokenization_spaces = False  # it would take French's space from before "?", and an export not

    divergence = fit_gains(model, t5, sample_batch(t5, tokenizer, T5_PREFIX if prefix is None else prefix))
    report = {"weights": model.num_parameters(), "wiener_layers": len(carriers(model))}
    gains = dict(zip(("query_gain", "key_gain"), config.wiener_carrier or (), strict=True))
    return model, tokenizer, report | gains | {"divergence": divergence}


def from_t5(t5: Any) -> WienerSeq2Seq:
    """Returns a model that shares the memory of `t5`'s weights. Its heads' own gains are still to be fitted."""
    original = t5.config
    config = WienerConfig(
        vocab_size=original.vocab_size,
        hidden_size=original.d_model,
        intermediate_size=original.d_ff,
        encoder_layers=original.num_layers,
        decoder_layers=original.num_decoder_layers,
        num_attention_heads=original.num_heads,
        head_width=original.d_kv,
        mlp=MLPS[original.feed_forward_proj],
        relative_buckets=original.relative_attention_num_buckets,
        relative_max_distance=original.relative_attention_max_distance,
        logit_scale=original.d_model**-0.5 if _scales_output(original) else 1.0,
        wiener_carrier=list(GAINS),
        wiener_normalize=False,
        max_position_embeddings=getattr(original, "n_positions", None) or TRAINED_LENGTH,
        rms_norm_eps=original.layer_norm_epsilon,
        # Whatever the config says, transformers leaves a head untied if the checkpoint holds one of its own.
        tie_word_embeddings=t5.lm_head.weight is t5.get_input_embeddings().weight,
        pad_token_id=original.pad_token_id,
        eos_token_id=original.eos_token_id,
        decoder_start_token_id=getattr(original, "decoder_start_token_id", None),
    )
    repeated = ("shared.weight", "decoder.embed_tokens.weight")
    weights = {_our_name(name): weight for name, weight in t5.state_dict().items() if name not in repeated}
    with no_load_report():
        model = WienerSeq2Seq.from_pretrained(None, config=config, state_dict=weights, dtype=t5.dtype)
    model.generation_config = generation = deepcopy(t5.generation_config)
    generation._from_model_config = False
    if generation.decoder_start_token_id is None:
        generation.decoder_start_token_id = config.decoder_start_token_id
    return model


def t5_card(name: str, config: Any, report: dict[str, Any]) -> str:
    origin, prefix = config.converted_from, getattr(config, "prefix", None)
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="translation",
        tags=["tattention", config.model_type],
        base_model=origin if "/" in origin else None,
    )
    given = f", prefix={T5_PREFIX!r}" if prefix is None else ""
    code = 'from transformers import pipeline\n\nrun = pipeline("text-translation", model=NAME, trust_remote_code=True)'
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_as_text(name)}",
        f"A WienerSeq2Seq with {report['weights']:,} weights, made from {_as_text(origin)} by `tattention convert`. "
        f"All {report['wiener_layers']} attention layers have Wiener scores, and nothing was trained. "
        "**Its knowledge is the original's**, as are its licence, limits and biases.",
        f"On a few built-in sentences, its predictions diverge from the original's by {report['divergence']:.2g} nats "
        "a token. It has not been tested on other data.",
        "## Use",
        f'```python\n{code}\nrun("The ferry leaves at noon."{given})\n```',
        "After `import modeling_tattention`, no remote code is needed.",
    ]
    if prefix:
        sections[-1] += (
            f' The pipeline and `generate()` put the prefix "{_as_text(prefix)}" before each source. To train or score '
            "with your own code, put `config.prefix` there yourself."
        )
    return "\n\n".join(sections) + "\n\n"


def _our_name(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _scales_output(config: Any) -> bool:
    """mT5's class never does, whatever its config holds."""
    return config.model_type == "t5" and config.scale_decoder_outputs


def _obstacles(fields: dict[str, Any]) -> Iterator[str]:
    if others := sorted(set(fields.get("architectures") or ()) - ARCHITECTURES):
        yield f"the architecture {others[0]}, only for {CLASSES[fields['model_type']]}"
    kind = fields.get("feed_forward_proj", "relu" if fields["model_type"] == "t5" else "gated-gelu")
    if kind not in MLPS:
        yield f"an MLP other than {', '.join(MLPS)} (feed_forward_proj={kind!r})"
    else:  # transformers derives these two, but follows a config that states them otherwise
        if fields.get("dense_act_fn") not in (None, *ACTIVATIONS[MLPS[kind]]):
            yield f"the activation {fields['dense_act_fn']!r} in a {kind} MLP (dense_act_fn)"
        if fields.get("is_gated_act") not in (None, kind != "relu"):
            yield f"is_gated_act={fields['is_gated_act']!r} in a {kind} MLP"
    yield from foreign_storage(fields, "AutoModelForSeq2SeqLM")
