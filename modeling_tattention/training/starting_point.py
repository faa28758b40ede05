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
    """Builds a config from `defaults`, the recipe's preset, its `model` section and `fields`; the later ones win."""
    preset = load_preset(recipe.preset, kind.model_type) if recipe.preset else {}
    with reported_as("model"):
        return kind(**checked_options("model", {**defaults, **preset, **recipe.model}, kind) | fields)


def new_tokenizer(choice: str | None, text: Corpus, size: int, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    """Trains a tokenizer of at most `size` tokens, or loads `choice`. `settings` are the user's config fields."""
    if choice is None or choice in ("bpe", "char"):
        return train_tokenizer(text, "char" if choice == "char" else "bpe", size)
    tokenizer = load_tokenizer(choice)
    if settings.get("vocab_size") not in (None, _rows_for(tokenizer)):
        raise InputError(f"model.vocab_size is {size}, but {choice} has {len(tokenizer)} tokens")
    return tokenizer


def tokenizer_fields(tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config fields that follow from the tokenizer."""
    ids = {"bos": tokenizer.bos_token_id, "pad": tokenizer.pad_token_id, "eos": separator_id(tokenizer)}
    fields = {f"{role}_token_id": token_id for role, token_id in ids.items()}
    for name, token_id in fields.items():
        if settings.get(name, token_id) != token_id:
            raise InputError(f"model.{name} comes from the tokenizer, which has {token_id}")
    return fields | {"vocab_size": _rows_for(tokenizer)}


def starting_model(run: Run, auto_class: Any, choice: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Loads the checkpoint to resume, or the model to fine-tune."""
    source = run.starting_model
    assert source is not None
    if run.checkpoint is not None:
        return keep_positions(load_model(source, auto_class)), load_tokenizer(source)
    if choice in ("bpe", "char"):
        raise InputError(f"--model keeps its own tokenizer, so a new {choice} tokenizer cannot be trained")
    # In fp32, since small updates vanish in 16-bit weights.
    model = load_model(source, auto_class, run.recipe.model, dtype=torch.float32)
    tokenizer = load_tokenizer(choice or source)
    rows = getattr(model.get_input_embeddings(), "num_embeddings", None) or model.config.get_text_config().vocab_size
    if _rows_for(tokenizer) > rows:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {rows}")
    return keep_positions(model), tokenizer


def keep_positions(model: Any) -> Any:
    """Freezes Marian's sinusoidal positions, which its class does not save but `from_pretrained` makes trainable.

    Positions that were trained before cannot be computed anew, so those go on being trained, and are saved.
    """
    for name in list(model._keys_to_ignore_on_save or ()):
        table = model.get_submodule(name.rpartition(".")[0])
        computed = table.create_weight()
        precisions = (torch.float32, torch.float16, torch.bfloat16)  # in which a published model may have stored them
        if any(torch.equal(table.weight, computed.to(dtype).to(computed.dtype)) for dtype in precisions):
            table.weight.requires_grad_(False).copy_(computed)
        else:
            model._keys_to_ignore_on_save.remove(name)
    return model


def _rows_for(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1
