"""Divides a corpus into training and validation text."""

import hashlib
import heapq
import logging
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice, pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np

from tattention_runtime.errors import InputError

from .corpus import END, Conversations, Corpus, spill_to_disk

logger = logging.getLogger(__name__)

STRATA = 32  # each of so many stretches of the corpus gives its share of the validation text
FEW_COPIES = 4  # more copies than this are no accident: the text is common, and the model has to learn it
CANDIDATE_BYTES = 32_000_000  # a larger corpus is sampled by hash first, so that memory stays flat
EDGE_BYTES = 64
EXCERPTS, EXCERPT_BYTES = 16, 256  # so many of the longest validation documents are looked for inside longer ones

_DOCUMENT = re.compile(rb"[^\xff]+")
_LINE = re.compile(rb"[^\n]*\n+|[^\n]+")
_WORD = re.compile(rb" *[^ ]{1,32}[\x80-\xbf]*| +")  # it ends with a whole UTF-8 character


class _Piece(NamedTuple):
    start: int
    end: int
    is_whole: bool  # whether it is a whole document

    @property
    def size(self) -> int:
        return self.end - self.start


def hold_out_pieces(corpus: Corpus, fraction: float) -> tuple[Corpus, Corpus]:
    """Returns the training text, and about `fraction` of the corpus, drawn from all over it, to validate on.

    A piece is a document, or a part of a long one. The copies of a held-out piece leave the training text with it.
    Each cut ends a document, so no text is joined to text that did not follow it.
    """
    content, budget = corpus.content.data, fraction * corpus.num_bytes
    size = math.inf if isinstance(corpus, Conversations) else max(budget / STRATA, min(10 * budget**0.5, budget / 2))

    def by_text(piece: _Piece) -> int:
        return _hash(content[piece.start : piece.end])

    def by_place(piece: _Piece) -> int:
        return _hash(b"%d" % piece.start)

    sampled = min(1, max(16 * fraction, CANDIDATE_BYTES / corpus.num_bytes))
    # A corpus that only repeats a few texts has no unseen text to offer, and new text would repeat them too.
    for key in (by_text, by_place):
        if chosen := _choose(content, _pieces(content, size), key, fraction, sampled):
            held_out = {key(piece) for piece in chosen}
            train = _joined(corpus, corpus.name, (one for one in _pieces(content, size) if key(one) not in held_out))
            return train, _joined(corpus, f"{corpus.name} (held-out part)", iter(sorted(chosen)))
    raise _too_short(corpus, fraction)


def hold_out_end(corpus: Corpus, fraction: float) -> tuple[Corpus, Corpus]:
    """Returns the start of the corpus, and its last `fraction` by bytes. No character or conversation is cut in two."""
    content, kept = corpus.content, min(int(corpus.num_bytes * (1 - fraction)), corpus.num_bytes - 1)
    for document in _DOCUMENT.finditer(content.data):
        if kept < document.end() - document.start():
            break
        kept -= document.end() - document.start()
    cut = document.start() + (0 if isinstance(corpus, Conversations) else kept)
    while content[cut] & 0xC0 == 0x80:  # a continuation byte
        cut -= 1
    if cut == 0:
        raise _too_short(corpus, fraction)
    kind, end = type(corpus), cut - (cut == document.start())
    return kind(corpus.name, content[:end]), kind(f"{corpus.name} (held-out part)", content[cut:])


def without_copies(train: Corpus, validation: Corpus) -> Corpus:
    """Returns the training text without the documents of the validation text, except for common ones.
    A long one is also cut out of the document that it is an excerpt of."""

    def documents(corpus: Corpus) -> Iterator[tuple[int, _Piece]]:
        content = corpus.content.data
        return ((_hash(content[piece.start : piece.end]), piece) for piece in _pieces(content, math.inf))

    held_out = {key for key, _ in documents(validation)}
    shared = {
        key: n for key, n in Counter(key for key, _ in documents(train) if key in held_out).items() if n <= FEW_COPIES
    }
    longest = heapq.nlargest(EXCERPTS, _pieces(validation.content.data, math.inf), key=lambda piece: piece.size)
    cuts = sorted(cut for piece in longest for cut in _copies_of(validation.content[piece.start : piece.end], train))
    if not shared and not cuts:
        return train
    kept = (part for key, piece in documents(train) if key not in shared for part in _outside(piece, cuts))
    rest = _joined(train, train.name, kept)
    if not len(rest.content):
        raise InputError(f"{train.name}: all of it is also in {validation.name}; leave out --eval to hold out a part")
    logger.info("%s: left out %d bytes that the validation text has too", train.name, train.num_bytes - rest.num_bytes)
    return rest


def _copies_of(text: np.ndarray, corpus: Corpus) -> list[tuple[int, int]]:
    """Returns the start and end of each copy of a long text in the corpus, or none if the text is short or common."""
    whole = text.tobytes().strip()
    if len(whole) < EXCERPT_BYTES:
        return []
    starts = (found.start() for found in re.finditer(re.escape(whole[:EXCERPT_BYTES]), corpus.content.data))
    copies = (start for start in starts if corpus.content.data[start : start + len(whole)] == whole)
    cuts = [(start, start + len(whole)) for start in islice(copies, FEW_COPIES + 1)]
    is_periodic = any(start < end for (_, end), (start, _) in pairwise(cuts))
    return [] if is_periodic or len(cuts) > FEW_COPIES else cuts


def _outside(piece: _Piece, cuts: list[tuple[int, int]]) -> Iterator[_Piece]:
    """Yields the parts of a piece that lie in none of the sorted `cuts`."""
    start = piece.start
    for first, last in [*(cut for cut in cuts if piece.start <= cut[0] < piece.end), (piece.end, piece.end)]:
        if start < first:
            yield _Piece(start, first, is_whole=False)
        start = max(start, last)


def _pieces(content: memoryview, size: float) -> Iterator[_Piece]:
    """Yields each document, a long one in parts of `size` bytes on average.

    Whether a line's end is a cut depends on the bytes just before it, so that copies of a text are cut alike.
    """
    for document in _DOCUMENT.finditer(content):
        first, last = start, _ = document.span()
        if last - first > 2 * size:
            for before, place in _lines_or_words(content, first, last, size):
                chance = zlib.crc32(content[max(first, place - EDGE_BYTES) : place]) / 2**32
                if place < last and (chance < (place - before) / size or place - start > 3 * size):
                    yield _Piece(start, place, is_whole=False)
                    start = place
        yield _Piece(start, last, is_whole=start == first)


def _lines_or_words(content: memoryview, start: int, end: int, longest: float) -> Iterator[tuple[int, int]]:
    for line in _LINE.finditer(content, start, end):
        is_short = line.end() - line.start() <= longest
        yield from (one.span() for one in ([line] if is_short else _WORD.finditer(content, *line.span())))


def _choose(
    content: memoryview, pieces: Iterator[_Piece], key: Callable[[_Piece], int], fraction: float, sampled: float
) -> list[_Piece]:
    """Returns one copy of each piece to hold out, or none if too little of the corpus is fit for that.

    Pieces with the same `key` are copies. Only the `sampled` share of the keys is considered.
    """
    firsts: dict[int, _Piece] = {}
    copies: Counter[int] = Counter()
    for piece in pieces:
        if (found := key(piece)) < sampled * 2**64 and re.search(rb"\S", content[piece.start : piece.end]):
            firsts.setdefault(found, piece)
            copies[found] += 1
    if len(firsts) < 2:
        return []
    sizes = {found: piece.size * copies[found] for found, piece in firsts.items()}
    total, usual = sum(sizes.values()), median_low(copies.values())
    budget = total * fraction / sampled
    common = {found for found, n in copies.items() if n > FEW_COPIES * (1 if sizes[found] > budget else usual)}
    # Where a copy begins or ends within a document, a piece shares only its start or its end with another.
    edges = {found: _edges(piece, key) for found, piece in firsts.items() if not piece.is_whole}
    uses = Counter(edge for both in edges.values() for edge in both)
    fit = [found for found in firsts if found not in common and all(uses[edge] == 1 for edge in edges.get(found, ()))]
    ends = np.cumsum([0, *(sizes[found] for found in fit)])
    if ends[-1] < total / 4:
        return []

    chosen, owed = [], -ends[-1] / len(fit) / 2
    for _, members in groupby(zip(fit, ends * STRATA // ends[-1], strict=False), key=lambda member: member[1]):
        stratum = sorted(found for found, _ in members)  # by hash, since rows may follow a regular pattern
        owed += sum(sizes[found] for found in stratum) * budget / ends[-1]
        for found in stratum:
            if owed > 0:
                chosen.append(found)
                owed -= sizes[found]
    return [firsts[found] for found in chosen[: len(firsts) - 1] or [min(fit)]]


def _edges(piece: _Piece, key: Callable[[_Piece], int]) -> set[int]:
    length = min(EDGE_BYTES, piece.size)
    return {key(piece._replace(end=piece.start + length)), key(piece._replace(start=piece.end - length))}


def _joined(corpus: Corpus, name: str, pieces: Iterator[_Piece]) -> Corpus:
    """Returns a corpus of the pieces, in which neighbours within a document stay one document."""

    def chunks() -> Iterator[bytes | memoryview]:
        end = None
        for piece in pieces:
            yield END if end not in (None, piece.start) else b""
            yield corpus.content.data[piece.start : piece.end]
            end = piece.end

    return type(corpus)(name, spill_to_disk(chunks(), np.uint8, name))


def _hash(text: bytes | memoryview) -> int:
    """Returns 64 bits that ignore white space at the ends, in which copies often differ."""
    start, end = 0, len(text)
    while start < end and text[start] in b" \t\r\n":
        start += 1
    while start < end and text[end - 1] in b" \t\r\n":
        end -= 1
    return int.from_bytes(hashlib.blake2b(text[start:end], digest_size=8).digest())  # no copy: it may be a whole file


def _too_short(corpus: Corpus, fraction: float) -> InputError:
    return InputError(f"{corpus.name}: too short to hold out {fraction:g} of its {corpus.num_bytes} byte(s)")
