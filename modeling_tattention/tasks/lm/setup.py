"""A new language model and its Trainer, as `train lm`, `compare` and the studies all make them."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments, set_seed

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.t_attention.configuration import ANY_LENGTH, TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training import optimizer, precision
from modeling_tattention.training.callbacks import OnEpochBegin, SparseRows
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.starting_point import new_config, tokenizer_fields
from tattention_runtime.data.text.windows import TrainingConversations, TrainingWindows, stacked

DEFAULT_CONTEXT_LENGTH, DEFAULT_CHAT_LENGTH = 128, 512
DEFAULT_VOCAB_SIZE = 1024
MAX_CHARACTERS = 16_384
COUNTED_PIECE = 65_536  # tokens

Windows = TrainingWindows | TrainingConversations


def lm_config(recipe: Recipe, data: TextData, **fields: Any) -> TAttentionConfig:
    """The preset gives way to the data's context length and characters, and those to the recipe's `model` section."""
    defaults = {"max_position_embeddings": DEFAULT_CONTEXT_LENGTH, "vocab_size": DEFAULT_VOCAB_SIZE}
    of_the_data = {"vocab_size": MAX_CHARACTERS} if data.tokenizer == "char" else {}
    of_the_data |= {"max_position_embeddings": data.context_length} if data.context_length else {}
    config = new_config(TAttentionConfig, Recipe(model=of_the_data).overridden_by(recipe), defaults, fields)
    if config.reads_any_length:
        config.max_position_embeddings = recipe.model.get("max_position_embeddings", ANY_LENGTH)
        if recipe.model.get("sliding_window") == "auto":
            config.sliding_window = window_length(recipe, data)
    return config


def window_length(recipe: Recipe, data: TextData, default: int = DEFAULT_CONTEXT_LENGTH) -> int:
    """Returns the tokens in a new model's training window. It learns all the positions that it is told to attend to."""
    window, positions = recipe.model.get("sliding_window"), recipe.model.get("max_position_embeddings")
    if data.context_length or isinstance(window, int):
        return data.context_length or cast(int, window)
    if positions and "context_length" not in recipe.data:
        return positions
    return min(default, positions or default)


def text_fields(tokenizer: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config fields that follow from the tokenizer of a plain text."""
    fields = tokenizer_fields(tokenizer, settings)
    return fields | {"separator_token_id": settings.get("separator_token_id", fields["eos_token_id"])}


def new_model(
    recipe: Recipe,
    data: TextData,
    fields: Mapping[str, Any],
    args: TrainingArguments,
    windows: Windows,
    steps: int,
) -> PreTrainedModel:
    """Returns a new model, whose table of n-grams, if it has one, is counted on the windows."""
    set_seed(args.seed)
    model = TAttentionForCausalLM(lm_config(recipe, data, **fields))
    epochs = steps * args.train_batch_size * args.world_size * args.gradient_accumulation_steps / len(windows)
    examples: Any = windows
    if isinstance(windows, TrainingWindows):  # they are cut anew in each epoch, so n-grams across their ends count too
        examples = np.array_split(windows.tokens, math.ceil(len(windows.tokens) / COUNTED_PIECE))
    model.count_ngrams(examples, epochs, overlap=1)
    return model


def collate(model: PreTrainedModel) -> Any:
    return partial(_collate, training_options(model))


def training_options(model: PreTrainedModel) -> dict[str, Any]:
    return {"skip_logits": True} if isinstance(model, TAttentionForCausalLM) else {}


def stand_in(recipe: Recipe, data: TextData, batch_size: int, **fields: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a model and a batch of random tokens, to be timed. It has no table of n-grams, which needs counting."""
    model = TAttentionForCausalLM(config := lm_config(recipe, data, **fields, ngram_length=1))
    ids = torch.randint(config.vocab_size, (batch_size, window_length(recipe, data)))
    batch = {"input_ids": ids, "labels": ids} | training_options(model)
    if memory := config.remembered_tokens:
        batch["earlier_ids"] = torch.randint(config.vocab_size, (batch_size, memory), dtype=torch.int32)
    return model, batch


def _collate(options: dict[str, Any], examples: list[Any]) -> dict[str, Any]:
    return {name: torch.from_numpy(ids) for name, ids in stacked(examples).items()} | options


def first_batch(model: PreTrainedModel, args: TrainingArguments, windows: Windows) -> dict[str, Any]:
    batch = collate(model)([windows[index] for index in range(args.train_batch_size)])
    return {name: value if isinstance(value, bool) else value.to(model.device) for name, value in batch.items()}


def takes_bf16(model: PreTrainedModel, args: TrainingArguments, windows: Windows, steps: int) -> bool | None:
    """Tries whether bf16 pays on this CPU. Returns None on other devices, and for a run too short to repay a trial."""
    work = steps * args.train_batch_size * windows.length * model.num_parameters(exclude_embeddings=True)
    if not precision.is_worth_a_trial(args, work):
        return None
    return precision.gains_from_bf16(model, first_batch(model, args, windows))


def lm_trainer(
    model: PreTrainedModel,
    options: Mapping[str, Any],
    args: TrainingArguments,
    windows: Windows,
    validation: Any = None,
    **others: Any,
) -> Trainer:
    """`options` is the recipe's `training` section, from which `args` were made. Whoever runs it sets the optimizer."""
    callbacks: list[Any] = [OnEpochBegin(windows.cut_for_epoch)]
    table = getattr(model.base_model, "embed_ngrams", None)
    is_plain = args.use_cpu and args.world_size == 1 and not (args.max_grad_norm or args.torch_compile or args.fp16)
    if options.get("optim") == optimizer.NAME and table is not None and is_plain:
        callbacks.append(SparseRows(table))
    with reported_as("training"):
        return Trainer(model, args, collate(model), cast(Any, windows), validation, callbacks=callbacks, **others)
