"""The language model that needs no network: interpolated modified Kneser-Ney (Chen and Goodman, 1998)."""

import time

import numpy as np

from modeling_tattention.tasks.lm.trial import HeldOut

ORDER = 6
MOST_COUNTED = 32_000_000  # tokens, which take about 3 GB to count
PLAIN_DISCOUNTS = np.array([0, 0.5, 1, 1.5])  # for a text too small or too regular to estimate them from


def score_counts(train: np.ndarray, held_out: HeldOut, vocab_size: int) -> dict[str, float]:
    """Returns the bits per byte of the counts, and the seconds that they took on one core."""
    started = time.process_time()
    probabilities = kneser_ney(train[:MOST_COUNTED], held_out.tokens, vocab_size)
    score = held_out.bits_per_byte(float(-np.log(probabilities[held_out.documents().is_target]).mean()))
    return {"bits_per_byte": round(score, 4), "seconds": round(time.process_time() - started, 3)}


def kneser_ney(train: np.ndarray, held_out: np.ndarray, vocab_size: int, order: int = ORDER) -> np.ndarray:
    """Returns the probability of each token of `held_out`, given the tokens before it and the counts of `train`."""
    tokens, size = np.concatenate((train, held_out)).astype(np.int64), len(train)
    probabilities = np.full(len(held_out), 1 / vocab_size)
    grams, contexts = _extended(np.zeros_like(tokens), tokens, vocab_size)
    for length in range(1, order + 1):
        if length < order:  # a lower order counts the different tokens that stand before an n-gram
            longer, longer_contexts = _extended(grams, tokens, vocab_size)
            suffixes = np.full(len(longer_contexts), -1)
            suffixes[longer[:size]] = grams[:size]
            counts = np.bincount(suffixes[suffixes >= 0], minlength=len(contexts))
        else:
            counts = np.bincount(grams[:size], minlength=len(contexts))
        discounts, wanted = _discounts(counts)[counts.clip(max=3)], grams[size:]
        total, freed = (np.bincount(contexts, weights)[contexts[wanted]] for weights in (counts, discounts))
        interpolated = (counts[wanted] - discounts[wanted] + freed * probabilities) / total.clip(min=1)
        probabilities = np.where(total > 0, interpolated, probabilities)
        if length < order:
            grams, contexts = longer, longer_contexts
    return probabilities


def _extended(grams: np.ndarray, tokens: np.ndarray, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the n-grams that are a token longer. Returns the one that ends at each place, and each one's context."""
    keys, longer = np.unique(np.append(0, grams[:-1]) * vocab_size + tokens, return_inverse=True)
    return longer, keys // vocab_size


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Returns what is taken from a count of 0, 1, 2, and 3 or more."""
    frequencies, sizes = np.bincount(counts.clip(max=5), minlength=6)[1:5], np.arange(1, 4)
    if not frequencies.all():
        return PLAIN_DISCOUNTS
    share = frequencies[0] / (frequencies[0] + 2 * frequencies[1])
    discounts = sizes - (sizes + 1) * share * frequencies[1:] / frequencies[:3]
    return np.append(0, discounts) if (discounts > 0).all() else PLAIN_DISCOUNTS
