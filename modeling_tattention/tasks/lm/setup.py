"""A new language model and its Trainer, as `train lm`, `compare` and the studies all make them."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments, set_seed

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.models.t_attention.ngrams import ngram_keys
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training import optimizer, precision
from modeling_tattention.training.callbacks import OnEpochBegin, SparseRows
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.starting_point import new_config
from tattention_runtime.data.text.windows import TrainingConversations, TrainingWindows, stacked

DEFAULT_CONTEXT_LENGTH, DEFAULT_CHAT_LENGTH = 128, 512
DEFAULT_VOCAB_SIZE = 1024
MAX_CHARACTERS = 16_384
COUNTED_TOKENS, MOST_NGRAM_ROWS = 4_000_000, 65_536
# On a later pass, the row of a rare n-gram gives away the token that follows it. So only frequent ones get a row.
LEAST_COUNT, LEAST_COUNT_PER_PASS = 3, 4.5

Windows = TrainingWindows | TrainingConversations


def lm_config(recipe: Recipe, data: TextData, **fields: Any) -> TAttentionConfig:
    defaults = {
        "max_position_embeddings": data.context_length or DEFAULT_CONTEXT_LENGTH,
        "vocab_size": MAX_CHARACTERS if data.tokenizer == "char" else DEFAULT_VOCAB_SIZE,
    }
    return new_config(TAttentionConfig, recipe, defaults, fields)


def new_model(
    recipe: Recipe,
    data: TextData,
    fields: Mapping[str, Any],
    args: TrainingArguments,
    windows: Windows,
    steps: int,
) -> PreTrainedModel:
    """Its table of n-grams, if it has one, is reserved for the text's frequent ones, and sized to them."""
    config = lm_config(recipe, data, **fields)
    if config.ngram_length > 1:
        passes = steps * args.train_batch_size * args.world_size * args.gradient_accumulation_steps / len(windows)
        keys = _frequent_ngrams(windows.tokens, config.ngram_length, max(LEAST_COUNT, LEAST_COUNT_PER_PASS * passes))
        config.ngram_rows = (
            config.ngram_rows if "ngram_rows" in recipe.model else min(MOST_NGRAM_ROWS, 1 + 3 * len(keys))
        )
    set_seed(args.seed)
    model = TAttentionForCausalLM(config)
    if config.ngram_length > 1:
        model.model.embed_ngrams.reserve(keys)
    return model


def _frequent_ngrams(tokens: np.ndarray, length: int, least_count: float) -> torch.Tensor:
    """Their keys, the most frequent first. Of a long text, evenly spaced pieces are counted."""
    pieces = np.array_split(tokens, math.ceil(len(tokens) / 65_536))
    chosen = np.linspace(0, len(pieces) - 1, min(len(pieces), COUNTED_TOKENS // 65_536)).round().astype(int)
    found = [ngram_keys(torch.tensor(pieces[i].astype(np.int64))[None, :, None] + 1, length).int() for i in chosen]
    keys, counts = np.unique(torch.cat(found, dim=1).numpy(), return_counts=True)
    keys, counts = keys[counts >= least_count], counts[counts >= least_count]
    return torch.tensor(keys[np.argsort(-counts, kind="stable")]).long()


def collate(model: PreTrainedModel) -> Any:
    return partial(_collate, {"skip_logits": True} if isinstance(model, TAttentionForCausalLM) else {})


def _collate(options: dict[str, Any], examples: list[Any]) -> dict[str, Any]:
    return {name: torch.from_numpy(ids) for name, ids in stacked(examples).items()} | options


def first_batch(model: PreTrainedModel, args: TrainingArguments, windows: Windows) -> dict[str, Any]:
    batch = collate(model)([windows[index] for index in range(args.train_batch_size)])
    return {name: value if isinstance(value, bool) else value.to(model.device) for name, value in batch.items()}


def takes_bf16(model: PreTrainedModel, args: TrainingArguments, windows: Windows, steps: int) -> bool | None:
    """On a CPU that has it, by trying. None where there is nothing to try."""
    work = steps * args.train_batch_size * windows.length * model.num_parameters(exclude_embeddings=True)
    if not (args.use_cpu and args.world_size == 1 and work >= precision.LEAST_WORK and precision.has_bf16()):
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
