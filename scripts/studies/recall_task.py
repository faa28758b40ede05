"""Multi-query associative recall: a task that attention solves and a short kernel cannot."""

import numpy as np
from datasets import Dataset

from tattention_runtime.data.text.windows import IGNORED

FILLER = 0


def associative_recall(
    num_examples: int, num_pairs: int = 8, vocab_size: int = 64, gap: int = 4, seed: int = 0
) -> Dataset:
    """Rows of `k1 v1 … kn vn`, `gap` fillers, and the same pairs in another order, whose values are labelled.

    Keys are distinct and come from the lower half of the vocabulary. Values are drawn independently from the upper
    half, so a model that cannot look a key up scores 2 / vocab_size. The gap keeps the last pairs out of reach of short
    kernels. `labels` line up with `input_ids`.
    """
    first_value = vocab_size // 2
    if not 1 <= num_pairs < first_value:
        raise ValueError(f"num_pairs ({num_pairs}) must be at least 1 and below half of vocab_size ({vocab_size})")
    random = np.random.default_rng(seed)
    keys = 1 + random.random((num_examples, first_value - 1)).argsort(axis=1)[:, :num_pairs]
    pairs = np.stack((keys, random.integers(first_value, vocab_size, keys.shape)), axis=-1)  # [examples, pairs, 2]
    queries = np.take_along_axis(pairs, random.random(keys.shape).argsort(axis=1)[..., None], axis=1)

    parts = pairs, np.full((num_examples, gap), FILLER), queries
    input_ids = np.concatenate([part.reshape(num_examples, -1) for part in parts], axis=1)
    labels = np.full_like(input_ids, IGNORED)
    labels[:, 2 * num_pairs + gap + 1 :: 2] = queries[..., 1]
    return Dataset.from_dict({"input_ids": input_ids, "labels": labels})


def recall_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    """The share of labelled values that are predicted from the position before them."""
    predicted, expected = logits[:, :-1].argmax(-1), labels[:, 1:]
    return float((predicted == expected)[expected != IGNORED].mean())
