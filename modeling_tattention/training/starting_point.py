"""What a run starts from: the tokenizer of a new model, or an existing model with its tokenizer."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.text.corpus import Corpus
from modeling_tattention.data.text.tokenizer import load_tokenizer, separator_id, train_tokenizer
from modeling_tattention.errors import InputError
from modeling_tattention.training.loading import load_model
from modeling_tattention.training.run import Run


def tokenizer_for(
    config: PreTrainedConfig, recipe: Recipe, choice: str | None, text: Corpus
) -> PreTrainedTokenizerBase:
    """Trains or loads the tokenizer of a new model, and fits the config's vocabulary and special tokens to it."""
    if choice is None or choice in ("bpe", "char"):
        tokenizer = train_tokenizer(text, "char" if choice == "char" else "bpe", config.vocab_size)
    else:
        tokenizer = load_tokenizer(choice)
        if recipe.model.get("vocab_size", _rows_for(tokenizer)) != _rows_for(tokenizer):
            raise InputError(f"model.vocab_size is {config.vocab_size}, but {choice} has {len(tokenizer)} tokens")
    config.vocab_size = _rows_for(tokenizer)
    special = {"bos": tokenizer.bos_token_id, "pad": tokenizer.pad_token_id, "eos": separator_id(tokenizer)}
    for role, token_id in special.items():
        if recipe.model.get(f"{role}_token_id", token_id) != token_id:
            raise InputError(f"model.{role}_token_id comes from the tokenizer, which has {token_id}")
        setattr(config, f"{role}_token_id", token_id)
    return tokenizer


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
    if _rows_for(tokenizer) > model.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {model.config.vocab_size}")
    return model, tokenizer


def _rows_for(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1
