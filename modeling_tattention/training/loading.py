"""Loads a model for the commands, with one-line errors and no weight left to chance."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.training.options import checked_options
from tattention_runtime.data.files import find_local
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.exported.folder import TEXT_CLASSIFIER, is_exported

_HEADS = {"ForSequenceClassification": TEXT_CLASSIFIER, "ForTokenClassification": "token classification"}
_KINDS = {
    AutoModel: ("language", *_HEADS.values()),
    AutoModelForSeq2SeqLM: ("translation",),
    AutoModelForSequenceClassification: ("reservoir", TEXT_CLASSIFIER),
}


def model_kind(config: PreTrainedConfig) -> str:
    if isinstance(config, ReservoirAttentionConfig):
        return "reservoir"
    heads = [kind for head, kind in _HEADS.items() if head in "".join(config.architectures or ())]
    return heads[0] if heads else "translation" if config.is_encoder_decoder else "language"


def load_model(
    source: str,
    auto_class: Any,
    overrides: Mapping[str, Any] | None = None,
    dtype: Any = "auto",
    new_head: bool = False,
) -> PreTrainedModel:
    """Loads any model of `auto_class` from a folder or the Hub. Code that comes with it is never run.

    With `new_head`, only the body is taken from it.
    """
    config = load_config(source)
    found, wanted = model_kind(config), _KINDS.get(AutoModel if new_head else auto_class, ("language",))
    if found not in wanted:
        raise InputError(f"{source}: a {found} model, but this command needs a {' or '.join(wanted[:2])} model")
    if (length := getattr(config, "ngram_length", 0)) and (overrides or {}).get("ngram_length", length) != length:
        raise InputError(f"model.ngram_length cannot be changed with --model: the weights of {source} are for {length}")
    with reading_model(source) as location, no_load_report():
        config.update(checked_options("model", overrides or {}, type(config)))
        model, report = auto_class.from_pretrained(
            location,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )

    misfits = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    misfits |= set(report["unexpected_keys"] if overrides else ())
    if new_head:
        misfits = {name for name in misfits if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name}
    if misfits:
        changed = f" with the given {', '.join(f'model.{name}' for name in overrides)}" if overrides else ""
        raise InputError(
            f"{source}: its weights do not fit {type(model).__name__}{changed}, starting at {min(misfits)}"
        )
    return model


def load_config(source: str) -> PreTrainedConfig:
    with reading_model(source) as location:
        return AutoConfig.from_pretrained(location, trust_remote_code=False)


@contextmanager
def reading_model(source: str) -> Iterator[str]:
    """Yields the path or Hub id to load from, and turns a failure to load into one line."""
    path = find_local(source, allow_bare_name=True)
    if path is not None and not (path / "config.json").is_file():
        if is_exported(path):
            raise InputError(
                f"{source}: an exported model, but this command needs the checkpoint that it was made from"
            )
        unfinished = "; its training has not finished: use --resume" if any(path.glob("checkpoint-*")) else ""
        raise InputError(f"{source}: not a model folder (it has no config.json){unfinished}")
    try:
        yield str(path or source)
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        cause = "cannot load the model" if path else "no such folder, and no model could be had from the Hub"
        raise InputError(f"{source}: {cause} ({one_line(error)})") from error


def context_length_of(model: PreTrainedModel) -> int:
    """Returns the most tokens that the model attends to at once, or 1,024 if its config names no limit."""
    if span := getattr(model.config, "attention_span", None):
        return span
    return source_limit(model.config if model.config.is_encoder_decoder else model.config.get_text_config())


@contextmanager
def no_load_report() -> Iterator[None]:
    """transformers prints a table of the weights that do not fit; the caller raises one line instead."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
