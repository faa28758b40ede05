"""Reads word-similarity ratings: two words and a score on each line."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from tattention_runtime.data.files import detect_text, format_suffix
from tattention_runtime.data.tables.delimited import EXCEL_SUFFIXES, split_lines, trimmed
from tattention_runtime.data.tables.number_cells import find_notes, is_value, parse_value
from tattention_runtime.data.tables.table import Row, shown
from tattention_runtime.data.tables.workbook import excel_as_csv
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

# As the well-known sets name their columns, in lower case and without punctuation.
_WORD_NAMES = ("word1", "word2")
_SCORE_NAMES = ("score", "similarity", "sim", "rating", "mean", "humanmean", "simlex999")


class RatedPair(NamedTuple):
    first: str
    second: str
    score: float


def read_word_pairs(path: Path) -> list[RatedPair]:
    """Reads pairs whose fields are separated by tabs, semicolons, commas or spaces, past comments and a header."""
    file = excel_as_csv(path) if format_suffix(path) in EXCEL_SUFFIXES else detect_text(path)
    readings = [
        [Row(at, trimmed(list(map(str.strip, cells)))) for at, cells in split_lines(file, mark)] for mark in "\t;, "
    ]
    rows = max(readings, key=lambda rows: sum(map(_is_pair, rows)))
    rows = [row for row in rows if "".join(row.values).strip(',;"') and not f"{row.values[0]} ".startswith("# ")]
    start = next((index for index, row in enumerate(rows) if _is_pair(row)), None)
    if start is None:
        raise InputError(f"{path}: holds no line with two words and a score")
    # All that follows a header is data, a faulty first row too.
    start = next((index + 1 for index in reversed(range(start)) if _is_header(rows[index])), start)
    names = _names(rows[start - 1]) if start else []
    if start and not {*_WORD_NAMES, *_SCORE_NAMES} & set(names):
        logger.warning("%s: the pairs start on %s; what stands above is left out", path, rows[start].place)
    named_width = len(names) if start and _is_header(rows[start - 1]) else 0
    rows = [Row(place, cells + [""] * (named_width - len(cells))) for place, cells in rows[start:]]
    notes = find_notes(str(path), rows)
    rows = [row for row in rows if row.place not in notes]
    first, second, score = _columns(path, names, rows)
    for place, cells in rows:
        if len(cells) != len(rows[0].values) or not (cells[first] and cells[second] and is_value(cells[score])):
            model = f", as on {rows[0].place}" if place != rows[0].place else ""
            raise InputError(f"{path}, {place}: {shown(' | '.join(cells))} is not two words and a score{model}")
    return [RatedPair(cells[first], cells[second], parse_value(cells[score]) or 0.0) for _, cells in rows]


def _names(row: Row) -> list[str]:
    return [re.sub(r"\W|_", "", cell.casefold()) for cell in row.values]


def _is_header(row: Row) -> bool:
    return set(_WORD_NAMES) <= set(_names(row))


def _is_pair(row: Row) -> bool:
    names_columns = _is_header(row) or row.values == ["0", "1", "2"]  # pandas' names for columns that have none
    return len(row.values) > 2 and any(map(is_value, row.values)) and not names_columns


def _columns(path: Path, names: list[str], rows: list[Row]) -> tuple[int, int, int]:
    """Finds the columns of the words and the score by name, or else as the only numbers and the two before them."""
    place, cells = rows[0]
    names = names if len(names) == len(cells) else []
    scores = [names.index(name) for name in _SCORE_NAMES if name in names][:1]
    scores = scores or [index for index in range(2, len(cells)) if is_value(cells[index])]
    words = [names.index(name) for name in _WORD_NAMES if name in names]
    if scores and len(words) != 2:
        is_numbered = scores[0] == 3 and all(row.values[0].isdecimal() for row in rows)  # as pandas writes it
        words = list(range(is_numbered, scores[0]))
    if len(scores) != 1 or len(words) != 2:
        advice = "name them word1, word2 and score in a header row"
        raise InputError(f"{path}, {place}: cannot tell which of the {len(cells)} columns to use; {advice}")
    return words[0], words[1], scores[0]
