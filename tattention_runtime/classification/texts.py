"""Reads all of a text for a classifier: at once if the model can, and else in overlapping pieces."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION
from tattention_runtime.errors import InputError

SHORTEST_PIECE, LONGEST_PIECE = 512, 8192  # in tokens; the second bounds the memory
OVERLAP = 1 / 8  # of two neighbouring pieces, so that a phrase on their border is read whole


def piece_length(context_length: int, is_hard_limit: bool) -> int:
    """Returns the most tokens that are read at once. Only a table of positions makes the context a hard limit."""
    return min(context_length if is_hard_limit else max(context_length, SHORTEST_PIECE), LONGEST_PIECE)


def encode_texts(tokenizer: Any, examples: Examples) -> list[np.ndarray]:
    """Returns all tokens of each text. The name of a special token in a text stays text."""
    options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
    encoded = tokenizer(examples.inputs, **options)["input_ids"]
    if [] in encoded:
        raise InputError(f"{examples.where(encoded.index([]))}: the tokenizer leaves nothing of the text")
    return [np.array(ids, np.int64) for ids in encoded]


def encode_pieces(tokenizer: Any, examples: Examples, length: int) -> list[np.ndarray]:
    """Returns [pieces, tokens] for each text. Each piece has the tokens that open and close a text, such as [CLS]."""
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    opening = next(start for start in range(len(framed) + 1) if framed[start : start + len(bare)] == bare)
    closing = len(framed) - len(bare) - opening

    def pieces(ids: np.ndarray) -> np.ndarray:
        if len(ids) <= length:
            return ids[None]
        steps = math.ceil((len(ids) - length) / ((1 - OVERLAP) * max(1, length - opening - closing)))
        starts = np.linspace(0, len(ids) - length, steps + 1).round().astype(int)
        rows = ids[starts[:, None] + np.arange(length)]
        rows[:, :opening], rows[:, length - closing :] = ids[:opening], ids[len(ids) - closing :]
        return rows

    return list(map(pieces, encode_texts(tokenizer, examples)))


def joined_logits(logits: np.ndarray, problem_type: str) -> np.ndarray:
    """Joins the logits [pieces, outputs] of one text.

    A class or a label scores as in the piece that speaks for it most, so that no amount of other text dilutes the
    evidence. Numbers are averaged.
    """
    if problem_type == REGRESSION or len(logits) == 1:
        return logits.mean(0)
    return (logits if problem_type == MULTI_LABEL else logits - logits.mean(1, keepdims=True)).max(0)


def text_logits(
    run: Callable[[list[np.ndarray]], np.ndarray], tokenizer: Any, examples: Examples, length: int, problem_type: str
) -> np.ndarray:
    """Returns [texts, outputs]. `run` gives a model's logits for rows of up to `length` tokens."""
    texts = encode_pieces(tokenizer, examples, length)
    logits, ends = run(list(chain.from_iterable(texts))), np.cumsum([len(pieces) for pieces in texts])
    return np.stack([joined_logits(rows, problem_type) for rows in np.split(logits, ends[:-1])])
