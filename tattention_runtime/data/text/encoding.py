"""Turns a corpus into token ids. A `tokenizer` is one of transformers, or whatever stands in for it without torch."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.data.files import refuse_if
from tattention_runtime.errors import InputError

from .chat import ChatTemplate, new_template
from .conversations import is_learned
from .corpus import Conversations, Corpus, Passage, spill_to_disk

logger = logging.getLogger(__name__)

MAX_UNKNOWN_SHARE = 0.2  # a vocabulary of whole words leaves about a tenth unknown
_BATCH_CHARACTERS = 1 << 18
_BATCH_PASSAGES = 2048
_CONTEXT_CHARACTERS = 64


class EncodedDocuments(NamedTuple):
    tokens: np.ndarray  # one document or conversation after another
    is_target: np.ndarray  # for each token
    ends: list[int]  # of each of them
    num_bytes: int  # of the text that the targets spell: in conversations, the assistant's words


def split_documents(tokens: np.ndarray, num_bytes: int, separator: int, opener: int | None) -> EncodedDocuments:
    """Splits what `encode_corpus` returns, so that each document starts with the token that stands before it."""
    starts = np.flatnonzero(tokens[:-1] == (separator if opener is None else opener))
    is_target = (tokens != separator) & (tokens != opener)
    return EncodedDocuments(tokens, is_target, [*starts[1:].tolist(), len(tokens)], num_bytes)


def encode_conversations(conversations: Conversations, template: ChatTemplate, separator: int) -> EncodedDocuments:
    """Encodes the conversations. If the template has no token that ends a reply, `separator` ends the last one."""
    ends, num_bytes = [0], 0

    def chunks() -> Iterator[bytes]:
        nonlocal num_bytes
        for number, messages in enumerate(conversations, 1):
            try:
                ids, is_target = template.example(messages)
            except InputError as error:
                raise InputError(f"{conversations.name}, conversation {number}: {error}") from error
            if is_learned(messages[-1]) and template.stops.isdisjoint(np.compress(is_target, ids)[-1:]):
                ids, is_target = [*ids, separator], [*is_target, True]
            ends.append(ends[-1] + len(ids))
            num_bytes += sum(len(message["content"].encode()) for message in messages if is_learned(message))
            yield np.array([ids, is_target], np.uint32).T.tobytes()

    tokens, is_target = spill_to_disk(chunks(), np.uint32, conversations.name).reshape(-1, 2).T
    return EncodedDocuments(tokens, is_target, ends[1:], num_bytes)


def separator_id(tokenizer: Any) -> int:
    """Returns the token that stands between documents."""
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.bos_token_id):
        if token_id is not None:
            return int(token_id)
    raise InputError(
        f"{tokenizer.name_or_path or 'the tokenizer'}: has no eos, sep or bos token to put between documents; "
        "name an eos_token in its tokenizer_config.json"
    )


def opening_id(tokenizer: Any) -> int | None:
    """Returns the token, such as BOS, that the tokenizer puts before every text."""
    first = tokenizer.encode("a")[:1]
    return first[0] if first != tokenizer.encode("a", add_special_tokens=False)[:1] else None


def ensure_chat_template(tokenizer: Any, opener: int | None) -> None:
    """Gives a chat template to a tokenizer that has none. Its separator ends each turn, so no token is added."""
    if not tokenizer.chat_template:
        ids = [separator_id(tokenizer), *([] if opener is None else [opener])]
        tokenizer.chat_template = new_template(*tokenizer.convert_ids_to_tokens(ids))


def encode_corpus(corpus: Corpus, tokenizer: Any, opener: int | None = None) -> np.ndarray:
    """Returns the ids of the documents, with a separator on both sides of each, as uint16 or else uint32.

    An `opener` stands before each document, and in place of the first separator.
    """
    separator = separator_id(tokenizer)
    dtype = np.uint16 if max(tokenizer.get_vocab().values()) <= np.iinfo(np.uint16).max else np.uint32
    unknown_id = tokenizer.unk_token_id
    num_tokens = num_unknown = 0

    def chunks() -> Iterator[bytes]:
        nonlocal num_tokens, num_unknown
        before = [separator if opener is None else opener]
        for ids, ends_document in _encode_passages(corpus, tokenizer):
            num_tokens += len(ids)
            num_unknown += 0 if unknown_id is None else ids.count(unknown_id)
            yield np.array([*before, *ids, *[separator] * ends_document], dtype).tobytes()
            before = [opener] if ends_document and opener is not None and opener != separator else []

    tokens = spill_to_disk(chunks(), dtype, corpus.name)
    if num_unknown:
        cause = f"{corpus.name}: {num_unknown:,} of {num_tokens:,} tokens are unknown to the tokenizer"
        if num_unknown > MAX_UNKNOWN_SHARE * num_tokens:  # they are easy to predict, so the loss would look good
            refuse_if(corpus.strict, f"{cause}; this text needs another one, such as --tokenizer bpe")
        logger.warning("%s, and their text is lost", cause)
    return tokens


def _encode_passages(corpus: Corpus, tokenizer: Any) -> Iterator[tuple[list[int], bool]]:
    # A Unigram model finds "</s>" in its vocabulary even when special tokens are split, so such a find is spelled out.
    spellings: dict[int, Any] = {
        token_id: tokenizer.convert_tokens_to_ids(list(token))
        for token, token_id in zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        if token_id != tokenizer.unk_token_id
    }
    context = ""
    for batch in _batches(corpus):
        # A passage that continues a document is encoded behind the end of the one before, whose tokens are then
        # dropped. Otherwise a tokenizer that adds a space at the start of a text would add one at every cut.
        contexts = []
        for passage in batch:
            contexts.append(context)
            context = "" if passage.ends_document else passage.text[-_CONTEXT_CHARACTERS:]
        encoded = _encode(tokenizer, [before + passage.text for before, passage in zip(contexts, batch, strict=True)])
        for before, passage, ids in zip(contexts, batch, encoded, strict=True):
            if before:
                (prefix,) = _encode(tokenizer, [before])
                # If a token spans the cut after all, the passage is encoded alone, which loses no text.
                ids = ids[len(prefix) :] if ids[: len(prefix)] == prefix else _encode(tokenizer, [passage.text])[0]
            if not spellings.keys().isdisjoint(ids):
                ids = [part for token_id in ids for part in spellings.get(token_id, [token_id]) if part is not None]
            yield ids, passage.ends_document


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(
        texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
    )["input_ids"]


def _batches(corpus: Corpus) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in corpus.passages():
        batch.append(passage)
        size += len(passage.text)
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
