"""Prepares a text for scoring and computes the scores, for checkpoints and exported models alike."""

import logging
import math
from typing import Any

import numpy as np

from tattention_runtime.data.text.chat import ChatTemplate
from tattention_runtime.data.text.corpus import Conversations, Corpus
from tattention_runtime.data.text.encoding import (
    EncodedDocuments,
    encode_conversations,
    encode_corpus,
    ensure_chat_template,
    separator_id,
    split_documents,
)
from tattention_runtime.data.text.windows import DocumentWindows
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

SHORT_CONTEXT = 512


def held_out_documents(corpus: Corpus, tokenizer: Any, opener: int | None) -> EncodedDocuments:
    separator = separator_id(tokenizer)
    if not isinstance(corpus, Conversations):
        tokens = encode_enough(corpus, tokenizer, opener, at_least=1)
        return split_documents(tokens, corpus.num_bytes, separator, opener)
    if not tokenizer.chat_template:
        message = "%s has no chat template, so it is scored with the one that training would give it"
        logger.warning(message, tokenizer.name_or_path)
    ensure_chat_template(tokenizer, opener)
    return encode_conversations(corpus, ChatTemplate.of(tokenizer), separator)


def scoring_windows(
    documents: EncodedDocuments, context: int | None, opener: int | None, memory: int = 0
) -> DocumentWindows:
    """Returns windows that give each token the context that a model can use. None stands for a context of any length.

    Each document is read alone. Under a limited context, the windows overlap by three quarters, or by half if they are
    so long that more would add only time. Each comes with up to `memory` earlier ids.
    """
    length = max(2, context or len(documents.tokens))
    overlap = length * 3 // 4 if length <= SHORT_CONTEXT else None
    return DocumentWindows(documents, length, opener, overlap=overlap, memory=memory)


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
