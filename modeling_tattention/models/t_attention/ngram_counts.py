"""Chooses the n-grams that get a row in a language model's table, by counting them in its training examples."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.operations import IGNORED
from ..common.temporal import ngram_keys

COUNTED_TOKENS = 4_000_000
# On a later pass over the text, the row of a rare n-gram gives away the token that follows it, and the model learns the
# text by heart. So an n-gram must be the more frequent, the more passes there are.
LEAST_COUNT, LEAST_COUNT_PER_PASS = 3, 4.5
PHRASE = 16  # tokens; ordinary text seldom repeats so many, so their repeats show how far the examples overlap
MASKS = "attention_mask", "completion_mask", "assistant_masks"  # the last two are TRL's


def count_ngrams(self: Any, examples: Any, epochs: Any, overlap: float | None = None) -> None:
    """Gives the frequent n-grams of the training text their rows in the table. A new model needs this to train.

    It does nothing for a model without a table, or with one that has been counted already.

    Args:
        examples: The tokenized training data, such as a `Dataset`. Each is a row of ids, or has `input_ids`. Tokens
            whose `labels` are -100 are left out, since the table spells out the n-grams that it holds.
        epochs: The `TrainingArguments`, or the number of passes over `examples`. More passes leave out more of the
            rare n-grams, by which a model would learn its text by heart.
        overlap: In how many of the examples each token stands, if they are overlapping windows. None: estimated.
    """
    table = getattr(self.base_model, "embed_ngrams", None)
    if table is None or table.is_counted():
        return
    is_list = hasattr(examples, "__len__") and hasattr(examples, "__getitem__") and not isinstance(examples, Mapping)
    if not (is_list and len(examples)):
        raise ValueError("count_ngrams needs a list of examples or a Dataset: of a stream, list(stream.take(30_000))")
    keys = _frequent_ngrams(examples, table.length, _epochs(epochs, len(examples)), overlap)
    table.reserve(keys, self.config.ngram_rows)
    self.config.ngram_rows = table.num_embeddings


def _epochs(training: Any, num_examples: int) -> float:
    """Returns the passes over the examples, given their number or the `TrainingArguments`."""
    if not hasattr(training, "max_steps"):
        return float(training)
    if training.max_steps <= 0:
        return training.num_train_epochs
    per_step = training.train_batch_size * training.world_size * training.gradient_accumulation_steps
    return training.max_steps * per_step / num_examples


def _frequent_ngrams(examples: Any, length: int, epochs: float, overlap: float | None) -> Tensor:
    """Returns the keys of the n-grams of up to `length` tokens that deserve a row, the most frequent first.

    A key spells out its tokens to anyone who has the weights, so only n-grams of learned tokens are counted.
    """
    rows = [_learned_tokens(examples[index]) for index in _sample(examples)]
    tokens = torch.from_numpy(np.concatenate(rows))[None, :, None]
    reach = torch.from_numpy(np.concatenate([np.arange(len(row)) for row in rows]))[None]
    # How many learned tokens end at each place, without a break. Before an example's start there is nothing to hide.
    places, is_hidden = torch.arange(tokens.shape[1]), tokens.flatten() == 0
    run = places - torch.where(is_hidden, places, -1).cummax(0).values
    is_counted = (run[:, None] >= torch.arange(2, length + 1)) | (run > reach[0])[:, None]
    keys, counts = np.unique(ngram_keys(tokens, length, None, None, reach)[0][is_counted].int(), return_counts=True)
    if overlap is None:
        overlap = _overlap(tokens.flatten().numpy(), (torch.minimum(run, reach[0] + 1) >= PHRASE).numpy())
    is_frequent = counts >= overlap * max(LEAST_COUNT, LEAST_COUNT_PER_PASS * epochs * overlap)
    return torch.tensor(keys[is_frequent][np.argsort(-counts[is_frequent], kind="stable")]).long()


def _sample(examples: Any) -> list[int]:
    """Returns the indices of all examples or, if they are too many to count, of evenly spaced ones."""

    def spaced(count: int) -> list[int]:
        return np.linspace(0, len(examples) - 1, min(len(examples), count)).round().astype(int).tolist()

    mean_length = fmean(len(_learned_tokens(examples[index])) for index in spaced(64))
    return spaced(max(1, COUNTED_TOKENS >> math.ceil(math.log2(max(1, mean_length)))))


def _learned_tokens(example: Any) -> np.ndarray:
    """Returns an example's ids plus one, with 0 for each token that is not learned."""
    fields = example if isinstance(example, Mapping) else {"input_ids": example}
    ids = np.asarray(fields.get("input_ids", ()))
    if "input_ids" not in fields or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError("count_ngrams takes tokenized examples: each is a row of ids, or has one as `input_ids`")
    tokens, labels = ids.astype(np.int64) + 1, np.asarray(fields.get("labels"))
    if labels.shape == ids.shape:  # a classifier's labels say nothing about single tokens
        tokens *= labels != IGNORED
    for name in MASKS:
        tokens *= np.asarray(fields.get(name, 1), bool)
    return tokens


def _overlap(tokens: np.ndarray, ends_phrase: np.ndarray) -> float:
    """Estimates in how many examples a place of the text stands, as the median number of copies of a phrase."""
    if not ends_phrase.any():
        return 1
    phrases = np.zeros_like(tokens)
    for lag in range(PHRASE):
        phrases = phrases * 1_000_003 + np.roll(tokens, lag)  # this hash wraps around
    counts = np.unique(phrases[ends_phrase], return_counts=True)[1]
    copies = float(np.median(counts.repeat(counts)))
    return 1 if copies == 1 else copies * np.count_nonzero(tokens) / counts.sum()  # an example's start ends no phrase
