"""Prepares a text for scoring and computes the scores, for checkpoints and exported models alike."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tattention_runtime.data.text.chat import ChatTemplate
from tattention_runtime.data.text.corpus import Conversations, Corpus
from tattention_runtime.data.text.encoding import (
    encode_conversations,
    encode_corpus,
    ensure_chat_template,
    separator_id,
)
from tattention_runtime.data.text.windows import ConversationWindows, EvaluationWindows
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)


def held_out_windows(
    corpus: Corpus, tokenizer: Any, opener: int | None, length_for: Callable[[int], int]
) -> tuple[EvaluationWindows | ConversationWindows, int]:
    """Returns the validation windows and the number of bytes that they cover.

    `length_for` chooses the length of a window, given the most tokens that one could use.
    """
    separator = separator_id(tokenizer)
    if not isinstance(corpus, Conversations):
        tokens = encode_enough(corpus, tokenizer, opener, at_least=1)
        return EvaluationWindows(tokens, length_for(len(tokens) - 2), separator, opener=opener), corpus.num_bytes
    if not tokenizer.chat_template:
        message = "%s has no chat template, so it is scored with the one that training would give it"
        logger.warning(message, tokenizer.name_or_path)
    ensure_chat_template(tokenizer, opener)
    encoded = encode_conversations(corpus, ChatTemplate.of(tokenizer), separator)
    length = length_for(int(np.diff(encoded.ends, prepend=0).max()))
    return ConversationWindows(encoded, length, opener), encoded.num_bytes


def encode_enough(text: Corpus, tokenizer: Any, opener: int | None, at_least: int) -> np.ndarray:
    tokens = encode_corpus(text, tokenizer, opener)
    if (count := len(tokens) - 2) < at_least:
        advice = "add text or lower data.context_length" if count else "the tokenizer leaves nothing of it"
        raise InputError(f"{text.name}: too short: {count} tokens, and one window needs {at_least}; {advice}")
    return tokens


def lm_scores(nats: float, count: int, num_bytes: int) -> dict[str, float]:
    if count == 0 or not nats / count < math.log(np.finfo(float).max):
        cause = "the text has no tokens" if count == 0 else f"the model's loss is {nats / count:g}"
        raise InputError(f"no perplexity can be given: {cause}")
    return {
        "loss": nats / count,
        "perplexity": math.exp(nats / count),
        "bits_per_byte": nats / math.log(2) / num_bytes,
        "tokens": count,
        "bytes": num_bytes,
    }
