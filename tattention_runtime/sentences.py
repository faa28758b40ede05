"""Cuts a line into sentences, and joins their translations."""

import re
from typing import Any

MAX_CHARACTERS_PER_TOKEN = 32  # far above any real text's mean, so a longer line need not be tokenized to be refused
_CLOSERS = "\"'”’»)\\]」』）"
# German closes a quotation with marks that open one elsewhere. Scripts without spaces have marks of their own.
_END = re.compile(rf"[.!?…؟۔।॥։።။។][{_CLOSERS}“‘«]*(?: ?»|(?:\[\d+\])+)?\s+|[。！？]+[{_CLOSERS}]*\s*")
_ABBREVIATION = re.compile(
    r"(?:\.[^\W\d]|\b(?:[A-HJ-Zz]|(?i:mrs?|ms|mme|mlle|sra?|dr|prof|jr|st|mt|vs|nr|approx|bzw|vgl|inc|ltd)"
    r"|No|Co|Fig|Sen|Gen))\.$"
)
_WINDOW = 12  # characters, enough for any abbreviation


class TooLongError(ValueError):
    """Its message says how long the text is, and how long it may be."""


def output_limit(source_tokens: int) -> int:
    """More tokens than any real translation of the source has; only a model that is stuck in a loop gets there."""
    return 3 * source_tokens + 16


def encode_line(tokenizer: Any, line: str, limit: int, by_sentence: bool) -> list[list[int]]:
    """The ids of each text to translate, at most `limit` of them; none for an empty line.

    A model that has learned from single sentences stops after the first, hence `by_sentence`.
    """
    if len(line := line.strip()) > limit * MAX_CHARACTERS_PER_TOKEN:
        raise TooLongError(f"{len(line):,} characters, but the model takes {limit} tokens")
    texts = split_sentences(line) if by_sentence else [line]
    encoded = [tokenizer.encode(text, split_special_tokens=True, verbose=False) for text in texts if text]
    if (longest := max(map(len, encoded), default=0)) > limit:
        raise TooLongError(f"{'a sentence of ' * (len(texts) > 1)}{longest} tokens, but the model takes {limit}")
    return encoded


def split_sentences(line: str) -> list[str]:
    """Not after an initial or a usual abbreviation, nor before a small letter if the line begins with a capital."""
    line = line.strip()
    is_capitalised = next(filter(str.isalpha, line), "").isupper()
    sentences, start = [], 0
    for end in _END.finditer(line):
        sentence, following = line[start : end.end()].strip(), line[end.end() : end.end() + 1]
        goes_on = _ABBREVIATION.search(sentence[-_WINDOW:]) or (is_capitalised and following.islower())
        if not goes_on and any(map(str.isalpha, sentence)) and re.match(r"\W*\w", line[end.end() :][:_WINDOW]):
            sentences.append(sentence)
            start = end.end()
    return [*sentences, line[start:]]


def join_sentences(sentences: list[str]) -> str:
    return "".join(
        text if re.search(f"[。！？][{_CLOSERS}]*$", text) else f"{text} " for text in sentences if text
    ).strip()
