"""From lines to their translations, around any search. Exported models use it too, so it needs no torch."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any

from tqdm import tqdm

from tattention_runtime.errors import InputError
from tattention_runtime.sentences import TooLongError, encode_line, join_sentences, output_limit

logger = logging.getLogger(__name__)


def translate_lines(
    search: Callable[[list[list[int]]], Iterable[tuple[int, list[int]]]],
    tokenizer: Any,
    lines: Sequence[str],
    limit: int,
    stops: Collection[int],
    skip_long: bool,
    by_sentence: bool,
) -> list[str]:
    """`search` takes the sources' ids, and gives each one's index with its translation's ids, from the start token."""
    numbers, sources = _encode(tokenizer, lines, limit, skip_long, by_sentence)
    if several := len({number for number, following in pairwise(numbers) if number == following}):
        logger.info("%d line(s) hold several sentences, which are translated one by one; see --whole-lines", several)

    translations, unfinished, brief = [""] * len(sources), [], []
    found = tqdm(search(sources), "translating", len(sources), unit="sentence", leave=False, delay=2, mininterval=1)
    for index, ids in found:
        translations[index] = " ".join(tokenizer.decode(ids, skip_special_tokens=True).splitlines()).strip()
        if set(stops).isdisjoint(ids[1:]):
            unfinished.append(numbers[index])
        elif output_limit(len(ids)) < len(sources[index]):
            brief.append(numbers[index])
    if unfinished:
        message = "%d translation(s) ran on without an end and were stopped, the first on line %d"
        logger.warning(message, len(unfinished), min(unfinished))
    if brief:  # as of a paragraph that was not cut into sentences
        message = "%d translation(s) are far shorter than their source and may leave text out, the first on line %d"
        logger.warning(message, len(brief), min(brief))
    by_line: list[list[str]] = [[] for _ in lines]
    for number, translation in zip(numbers, translations, strict=True):
        by_line[number - 1].append(translation)
    return list(map(join_sentences, by_line))


def _encode(
    tokenizer: Any, lines: Sequence[str], limit: int, skip_long: bool, by_sentence: bool
) -> tuple[list[int], list[list[int]]]:
    """For each text to translate: the number of its line, and its ids."""
    numbers: list[int] = []
    sources: list[list[int]] = []
    for number, line in enumerate(lines, 1):
        try:
            sources += encode_line(tokenizer, line, limit, by_sentence)
        except TooLongError as length:
            if not skip_long:
                raise InputError(f"line {number} has {length}: split it into shorter lines") from None
            logger.warning("line %d has %s, so it counts as untranslated", number, length)
        numbers += [number] * (len(sources) - len(numbers))
    return numbers, sources
