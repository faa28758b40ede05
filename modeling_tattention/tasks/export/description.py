"""Describes a model for its exported folder, and refuses what cannot be exported."""

import math
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from modeling_tattention.tasks.lm.evaluate import hard_limit
from modeling_tattention.tasks.lm.generate import declared_stops
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.loading import context_length_of
from tattention_runtime.classification.labeller import labels_of
from tattention_runtime.data.text.encoding import separator_id
from tattention_runtime.errors import InputError
from tattention_runtime.exported.folder import FIELDS, LANGUAGE, RESERVOIR, TOKENIZER_FILE, TRANSLATION

MODEL_TYPES = ("t_attention", "wiener", "reservoir_attention")
READING_FIELDS = ["vocab_size", "input_size", "data_layout", "target_mean"]
READING_FIELDS += ["series_length", "window_length", "window_stride", "false_alarm_rate", "normal_labels"]
# Settings of `generate` that the runtime does not have, each with the value that does nothing.
IDLE_SETTINGS: dict[str, Any] = {"repetition_penalty": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1}
IDLE_SETTINGS |= dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0)
IDLE_SETTINGS |= {"min_new_tokens": 0, "num_beam_groups": 1, "typical_p": 1, "min_p": 0}
IDLE_SETTINGS |= dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"))
IDLE_SETTINGS |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"))


def refuse_config(source: str, config: Any, kind: str, int8: bool) -> None:
    refusals = {
        f"a model of type {config.model_type!r}, which is not tattention's; `tattention convert` takes Llama and T5": (
            config.model_type not in MODEL_TYPES
        ),
        f"a {kind} model": kind not in FIELDS,
        "is_causal=false, since a stream cannot look ahead": getattr(config, "is_causal", True) is False,
        "output_per_step; an export gives the logits after each call": getattr(config, "output_per_step", False),
        "a reservoir with --int8, as its matrices are too small to gain": int8 and kind == RESERVOIR,
    }
    for cause in filter(refusals.get, refusals):
        raise InputError(f"{source}: cannot export {cause}")


def describe(source: str, kind: str, model: Any, preprocessor: Any) -> dict[str, Any]:
    config, reads_text = model.config, model.config.vocab_size is not None
    limit = hard_limit(config) if config.model_type == "t_attention" else math.inf
    fields = {
        "tokenizer": _describe_tokenizer(source, preprocessor, config.vocab_size) if reads_text else None,
        "context_length": None if kind == RESERVOIR else context_length_of(model),
        "max_length": None if limit == math.inf else limit,
    }
    if kind in (LANGUAGE, TRANSLATION):
        return fields | _describe_generation(source, kind, model, preprocessor)
    label_set = labels_of(config)
    return fields | {
        "labels": label_set.names,
        "problem_type": label_set.problem_type,
        "channel_names": None if reads_text else preprocessor.channel_names,
        "reading": {name: getattr(config, name) for name in READING_FIELDS if hasattr(config, name)},
    }


def _describe_generation(source: str, kind: str, model: Any, tokenizer: Any) -> dict[str, Any]:
    settings, stops = model.generation_config, declared_stops(model)
    for name, idle in IDLE_SETTINGS.items():
        if getattr(settings, name, None) not in (None, [], idle):
            raise InputError(
                f"{source}: cannot export {name}, which the runtime ignores; remove it from generation_config.json"
            )
    if kind == LANGUAGE:
        separator, opener = separator_id(tokenizer), trained_opener(source, tokenizer)
        opening = [] if opener is None else [opener]
        ids = {"opening_ids": opening, "separator_id": separator, "stop_ids": sorted({separator, *stops})}
        return ids | {"any_length": model.config.reads_any_length, "has_matches": bool(model.config.match_reach)}
    start = settings.decoder_start_token_id
    prefix = getattr(model.config, "prefix", None)
    return {
        "prefix": prefix if hasattr(model.config, "converted_from") else prefix or "",  # None: each use must name one
        "start_id": model.config.decoder_start_token_id if start is None else start,
        "stop_ids": sorted(stops),
        "num_beams": settings.num_beams or 1,
        "length_penalty": 1.0 if settings.length_penalty is None else settings.length_penalty,
        "early_stopping": settings.early_stopping or False,
    }


def _describe_tokenizer(source: str, tokenizer: Any, vocab_size: int) -> dict[str, Any]:
    if not tokenizer.is_fast:
        raise InputError(f"{source}: cannot export {type(tokenizer).__name__}, a tokenizer without a tokenizer.json")
    if len(tokenizer) > vocab_size:
        raise InputError(f"{source}: its tokenizer has {len(tokenizer):,} tokens, but the model only {vocab_size:,}")
    return {
        "file": TOKENIZER_FILE,
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": tokenizer.all_special_ids,
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
    }


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    (folder / TOKENIZER_FILE).write_text(backend.to_str(), encoding="utf-8")
