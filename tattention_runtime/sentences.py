"""Translates texts sentence by sentence, around any search. The commands, the pipeline and exported models share it.

A model that has learned from single sentences stops after the first, so a text is cut wherever a sentence surely ends.
At a doubtful place, such as "St." or a semicolon, the two sides are translated both together and apart. They stay
together unless that translation leaves one of them out.
"""

import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from tattention_runtime.errors import InputError
from tattention_runtime.unknown import decode_with_source

logger = logging.getLogger(__name__)

MAX_CHARACTERS_PER_TOKEN = 32  # far above any real text's mean, so a longer line need not be tokenized to be refused
SHORT = 0.7  # a translation with under this share of its source's length may have left something out
T5_PREFIX = "translate English to French: "

_CLOSERS = "\"'”’»)\\]」』）"
# German closes a quotation with marks that open one elsewhere. Scripts without spaces have marks of their own.
_STOP = rf"[.!?…؟۔।॥։።။។][{_CLOSERS}“‘«]*(?: ?»|(?:\[\d+\])+)?\s+|[。！？]+[{_CLOSERS}]*\s*"
_END = re.compile(rf"{_STOP}|\n[^\S\n]*\n\s*")
_ABBREVIATION = re.compile(
    r"(?:\.[^\W\d]|\b(?:[A-HJ-Zz]|(?i:mrs?|ms|mme|mlle|sra?|dr|prof|jr|st|mt|vs|nr|approx|bzw|vgl|inc|ltd)"
    r"|No|Co|Fig|Sen|Gen))\.$"
)
_DOUBTFUL = re.compile(
    rf"(?!(?<=\.\w)\.\s+[a-z])(?:{_STOP})"  # but not "i.e. more"
    rf"|[;:][{_CLOSERS}]*\s+|[；：؛•|\t\n\v\f\r\x85\u2028\u2029]\s*"
    rf"|(?<=\w\w)[{_CLOSERS}]?(?:[!?…;:]+|\.+(?![a-z]))[{_CLOSERS}]?(?=[^\W\d])"  # a mark without its space
)
_CLAUSE_END = re.compile(r"[.,)]\s+|[，、،—]\s*|\s[-–/]+\s+|\s(?=\()|(?<=\w\w)\.(?=[a-z])")
_SPACE = re.compile(r"\s+")
_WINDOW = 12  # characters, enough for any abbreviation

# Takes the ids of sources, and yields each one's index with the ids of its translation, from the start token on.
Search = Callable[[list[list[int]]], Iterable[tuple[int, list[int]]]]
# Yields the texts whose translations it needs next, so that all sentences are searched in common batches. Returns the
# pieces into which it has cut its text.
Plan = Generator[list[str], None, list[str]]


def output_limit(source_tokens: int) -> int:
    """Returns more tokens than a real translation of the source has. Only a model in a loop gets there."""
    return 3 * source_tokens + 16


def prefix_needed(model: object, example: str = T5_PREFIX) -> InputError:
    return InputError(
        f"{model} must be told what to translate into: pass --prefix (in Python, prefix=), such as "
        f'"{example}", or "" if it was trained without one'
    )


def with_prefix(prefix: str, text: str) -> str:
    return prefix + " " * bool(prefix[-1:].strip()) + without_prefix(prefix, text)


def without_prefix(prefix: str, text: str) -> str:
    """Users of T5 are used to writing the prefix themselves. One that ends in a word could be the text's own start."""
    prefix = prefix.strip()
    is_written = prefix and not prefix[-1].isalnum() and text[: len(prefix)].lower() == prefix.lower()
    return text[len(prefix) :].lstrip() if is_written else text


def translate_lines(
    search: Search,
    tokenizer: Any,
    lines: Sequence[str],
    limit: int,
    stops: Collection[int],
    *,
    prefix: str = "",
    whole_lines: bool = False,
    positions: int = sys.maxsize,
    refuse: bool = True,
) -> list[str]:
    """Returns a translation for each line, or raises InputError for a line that cannot be translated in full.

    The encoder takes `limit` tokens and the decoder `positions`; one of `stops` ends a translation. Without `refuse`,
    an over-long sentence is cut to fit, and an incomplete translation is returned as it is.
    """
    translator = _Translator(search, tokenizer, limit, stops, prefix, positions)
    sentences: list[tuple[int, str]] = []
    for number, line in enumerate((without_prefix(prefix, line.strip()) for line in lines), 1):
        if refuse and len(line) > limit * MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(number, f"{len(line):,} characters", limit)
        for text in filter(None, [line] if whole_lines else split_sentences(line)):
            parts = [text] if whole_lines or len(translator.encode(text)) <= limit else _split(text, _DOUBTFUL)
            if refuse and (longest := max(len(translator.encode(part)) for part in parts)) > limit:
                raise _too_long(number, f"{'a sentence of ' * (text != line)}{longest} tokens", limit)
            sentences.append((number, text))

    plan = translator.whole if whole_lines else translator.sentence
    translations, stopped, lacking = [""] * len(lines), [], []
    for (number, _), pieces in zip(sentences, translator.run([plan(text) for _, text in sentences]), strict=True):
        for piece in pieces:
            found = translator.found[piece]
            if refuse and found.fault:
                advice = "leave out --whole-lines" if whole_lines else "split it into shorter lines"
                raise InputError(f"the translation of line {number} {found.fault}: {advice}")
            stopped += [number] * (not found.has_ended)
            lacking += [number] * found.lacks_characters
            translations[number - 1] += found.text and found.text + _gap(piece, found.text)
    if stopped:
        message = "%d translation(s) ran on without an end and were stopped, the first on line %d"
        logger.warning(message, len(stopped), stopped[0])
    if lacking:
        message = "%d translation(s) may miss a character that the model's vocabulary lacks, the first on line %d"
        logger.warning(message, len(set(lacking)), lacking[0])
    return [translation.strip() for translation in translations]


def split_sentences(line: str) -> list[str]:
    """Cuts where a sentence surely ends. Each keeps the space after it.

    No end is sure after an initial or a usual abbreviation, nor before a small letter in a capitalised line.
    """
    is_capitalised = next(filter(str.isalpha, line), "").isupper()
    sentences, start = [], 0
    for end in _END.finditer(line):
        sentence, following = line[start : end.end()], line[end.end() : end.end() + _WINDOW]
        goes_on = _ABBREVIATION.search(sentence.strip()[-_WINDOW:]) or (is_capitalised and following[:1].islower())
        if (not goes_on or end[0].count("\n") > 1) and any(map(str.isalpha, sentence)) and _words(following):
            sentences.append(sentence)
            start = end.end()
    return [*sentences, line[start:]]


class _Translation(NamedTuple):
    text: str
    has_ended: bool
    is_short: bool
    fault: str  # why it cannot hold all of its source, or ""
    lacks_characters: bool = False


@dataclass
class _Translator:
    search: Search
    tokenizer: Any
    limit: int
    stops: Collection[int]
    prefix: str
    positions: int
    found: dict[str, _Translation] = field(default_factory=dict)

    def encode(self, text: str) -> list[int]:
        text = with_prefix(self.prefix, re.sub(r"\s*\n\s*", " ", text.strip()))
        return self.tokenizer.encode(text, split_special_tokens=True, verbose=False)

    def run(self, plans: list[Plan]) -> list[list[str]]:
        """Advances all plans together, and returns the pieces of each."""
        pieces: dict[int, list[str]] = {}
        waiting = dict(enumerate(plans))
        while waiting:
            wanted: list[str] = []
            for index, plan in list(waiting.items()):
                try:
                    wanted += next(plan)
                except StopIteration as end:
                    pieces[index] = end.value
                    del waiting[index]
            self._translate([text for text in dict.fromkeys(wanted) if text not in self.found])
        return [pieces[index] for index in range(len(plans))]

    def whole(self, text: str) -> Plan:
        yield [text]
        return [text]

    def sentence(self, text: str) -> Plan:
        pieces = []
        for piece in (yield from self._joined(_split(text, _DOUBTFUL))):
            # Commas and dashes seldom end a sentence, so they are tried only once a translation looks wrong.
            is_suspect = self.found[piece].is_short or not self.found[piece].has_ended
            for clause in (yield from self._joined(_split(piece, _CLAUSE_END))) if is_suspect else [piece]:
                pieces += yield from self._halved(clause)
        return pieces

    def _joined(self, parts: list[str]) -> Plan:
        """Joins each part to the text before it, if the translation of the two together covers both."""
        pieces = parts[:1]
        yield parts
        for part in parts[1:]:
            yield [both := pieces[-1] + part]
            pieces[-1:] = [both] if self._covers(pieces[-1], part) else [pieces[-1], part]
        return pieces

    def _halved(self, text: str) -> Plan:
        """Cuts a text in the middle until the translation of each piece can be complete."""
        yield [text]
        if not self.found[text].fault or len(words := _split(text, _SPACE)) < 2:
            return [text]
        first = yield from self._halved("".join(words[: len(words) // 2]))
        return first + (yield from self._halved("".join(words[len(words) // 2 :])))

    def _covers(self, left: str, right: str) -> bool:
        """Whether the translation of both sides together leaves neither out.

        It covers both if it has the names or most words of each. Otherwise it must be longer than the longer side's
        translation by half of what the shorter side should add. A model fills up a fragment with inventions, so that
        addition is no more than the side's own length suggests, and nothing for a single word.
        """
        shorter, longer = sorted((left, right), key=len)
        both, of_shorter, of_longer = (self.found[text] for text in (left + right, shorter, longer))
        if both.fault or of_longer.fault:
            return False
        if not (both.has_ended and of_shorter.has_ended and of_longer.has_ended):  # a loop says nothing of coverage
            return both.has_ended or not (of_shorter.has_ended and of_longer.has_ended)
        words, apart = _words(both.text), [_words(self.found[side].text) for side in (left, right)]
        names = _names(left), _names(right)
        copied = (names[0] & apart[0]) + (names[1] & apart[1])
        if copied <= words and all(own & words for own in _differences(*names)):
            return True
        if words in apart or len(both.text) < SHORT * len(of_longer.text):
            return False
        if all((own & words).total() > SHORT * own.total() for own in _differences(*apart)):
            return True
        is_one_word = _words(shorter).total() < 2 and len(shorter) < _WINDOW
        addition = min(len(of_shorter.text), len(shorter) * len(of_longer.text) / len(longer))
        return is_one_word or len(both.text) >= len(of_longer.text) + addition / 2

    def _translate(self, texts: list[str]) -> None:
        self.found |= dict.fromkeys(texts, _Translation("", False, True, "needs more tokens than the model reads"))
        fitting = [(text, ids) for text in texts if len(ids := self.encode(text)) <= self.limit]
        prefix_tokens = len(self.encode("")) - len(self.tokenizer.encode(""))
        for index, ids in self.search([ids for _, ids in fitting]) if fitting else ():
            source, source_tokens = fitting[index][0], len(fitting[index][1]) - prefix_tokens
            end = next((place for place, token in enumerate(ids) if place and token in self.stops), None)
            ids, has_ended, fault = ids[: end and end + 1], end is not None, ""  # a batch pads its shorter rows
            text, lacks = decode_with_source(self.tokenizer, ids, *fitting[index])
            text = " ".join(text.splitlines()).strip()
            if has_ended and output_limit(len(ids)) < source_tokens:
                fault = "leaves most of it out"
            elif not has_ended and len(ids) >= self.positions:
                fault = f"does not end within the model's {self.positions} positions"
            self.found[source] = _Translation(text, has_ended, len(ids) - 1 < SHORT * source_tokens, fault, lacks)


def _split(text: str, places: re.Pattern) -> list[str]:
    """Cuts after each match, but leaves no part without a word, and no title such as "Dr." by itself."""
    cuts = [0]
    for place in places.finditer(text):
        part, following = text[cuts[-1] : place.end()].strip(), text[place.end() : place.end() + _WINDOW]
        is_title = " " not in part and part != "No." and _ABBREVIATION.search(part)
        if any(map(str.isalpha, part)) and _words(following) and not is_title:
            cuts.append(place.end())
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text))


def _names(text: str) -> Counter[str]:
    """Counts the capitalised words and the numbers, which a translation often copies."""
    return Counter(word for word in _words(text).elements() if word[0].isupper() or word[0].isdigit())


def _differences(first: Counter[str], second: Counter[str]) -> tuple[Counter[str], Counter[str]]:
    return first - second, second - first


def _gap(source: str, translation: str) -> str:
    """Returns what follows a piece's translation: the source's line breaks, or a space if the script has spaces."""
    breaks = "\n" * source[len(source.rstrip()) :].count("\n")
    return breaks or ("" if re.search(f"[。！？，、；：][{_CLOSERS}]*$", translation) else " ")


def _too_long(number: int, length: str, limit: int) -> InputError:
    return InputError(f"line {number} has {length}, but the model takes {limit} tokens: split it into shorter lines")
