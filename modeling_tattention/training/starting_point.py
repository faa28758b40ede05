"""What a run starts from: the config and tokenizer of a new model, or an existing model with its tokenizer."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import Recipe, load_preset
from modeling_tattention.data.tokenizer import load_tokenizer, train_tokenizer
from modeling_tattention.training.loading import load_model
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.data.text.encoding import separator_id
from tattention_runtime.errors import InputError


def new_config(kind: Any, recipe: Recipe, defaults: dict[str, Any], fields: dict[str, Any]) -> Any:
    """From `defaults`, the recipe's preset, its `model` section and `fields`, each of which overrides those before."""
    preset = load_preset(recipe.preset, kind.model_type) if recipe.preset else {}
    with reported_as("model"):
        return kind(**checked_options("model", {**defaults, **preset, **recipe.model}, kind) | fields)


def new_tokenizer(choice: str | None, text: Corpus, size: int, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    """Trained to at most `size` tokens, or loaded. `settings` are the config fields that the user has set."""
    if choice is None or choice in ("bpe", "char"):
        return train_tokenizer(text, "char" if choice == "char" else "bpe", size)
    tokenizer = load_tokenizer(choice)
    if settings.get("vocab_size") not in (None, _rows_for(tokenizer)):
        raise InputError(f"model.vocab_size is {size}, but {choice} has {len(tokenizer)} tokens")
    return tokenizer


def tokenizer_fields(tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The config fields that follow from the tokenizer."""
    ids = {"bos": tokenizer.bos_token_id, "pad": tokenizer.pad_token_id, "eos": separator_id(tokenizer)}
    fields = {f"{role}_token_id": token_id for role, token_id in ids.items()}
    for name, token_id in fields.items():
        if settings.get(name, token_id) != token_id:
            raise InputError(f"model.{name} comes from the tokenizer, which has {token_id}")
    return fields | {"vocab_size": _rows_for(tokenizer)}


def starting_model(run: Run, auto_class: Any, choice: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The checkpoint to resume, or the model to fine-tune."""
    source = run.starting_model
    assert source is not None
    if run.checkpoint is not None:
        return load_model(source, auto_class), load_tokenizer(source)
    if choice in ("bpe", "char"):
        raise InputError(f"--model keeps its own tokenizer, so a new {choice} tokenizer cannot be trained")
    # In fp32, since small updates vanish in 16-bit weights.
    model = load_model(source, auto_class, run.recipe.model, dtype=torch.float32)
    tokenizer = load_tokenizer(choice or source)
    rows = getattr(model.get_input_embeddings(), "num_embeddings", None) or model.config.get_text_config().vocab_size
    if _rows_for(tokenizer) > rows:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {rows}")
    return model, tokenizer


def _rows_for(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1
