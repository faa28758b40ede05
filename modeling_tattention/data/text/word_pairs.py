"""Reads word-similarity ratings: two words and a score on each line."""

import csv
import logging
import re
from pathlib import Path
from typing import NamedTuple

from modeling_tattention.data.files import detect_text
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# As the well-known sets name their columns, in lower case and without punctuation.
_WORD_NAMES = ("word1", "word2")
_SCORE_NAMES = ("score", "similarity", "sim", "rating", "mean", "humanmean", "simlex999")

Row = tuple[int, list[str]]


class RatedPair(NamedTuple):
    first: str
    second: str
    score: float


def read_word_pairs(path: Path) -> list[RatedPair]:
    """Tabs, semicolons, commas or spaces separate. Comments (#), a title and a header may come with the pairs."""
    with detect_text(path).open() as text:
        lines = [(number, line.strip("\n")) for number, line in enumerate(text, 1) if line.strip(' \t\n,;"')]
    readings = [[(number, _cells(line, delimiter)) for number, line in lines] for delimiter in "\t;, "]
    rows = max(readings, key=lambda rows: sum(_is_pair(cells) for _, cells in rows))
    rows = [(number, cells) for number, cells in rows if any(cells) and not (cells[0] + " ").startswith("# ")]
    start = next((index for index, (_, cells) in enumerate(rows) if _is_pair(cells)), None)
    if start is None:
        raise InputError(f"{path}: holds no line with two words and a score")
    # All that follows a header is data, a faulty first row too.
    start = next((index + 1 for index in reversed(range(start)) if _is_header(rows[index][1])), start)
    header = _names(_trimmed(rows[start - 1][1])) if start else []
    rows = [(number, _trimmed(cells, len(header) if _is_header(header) else 0)) for number, cells in rows]
    if start and not {*_WORD_NAMES, *_SCORE_NAMES} & set(header):
        logger.warning("%s: the pairs start on line %d; what stands above is left out", path, rows[start][0])
    first, second, score = _columns(path, header, rows[start:])

    pairs: list[RatedPair] = []
    first_number, first_cells = rows[start]
    for number, cells in rows[start:]:
        if len(cells) != len(first_cells) or not (cells[first] and cells[second] and _NUMBER.fullmatch(cells[score])):
            shown = one_line(" | ".join(cells), 80)
            model = f", as on line {first_number}" if pairs else ""
            raise InputError(f"{path}, line {number}: {shown!r} is not two words and a score{model}")
        pairs.append(RatedPair(cells[first], cells[second], float(cells[score].replace(",", "."))))
    return pairs


def _cells(line: str, delimiter: str) -> list[str]:
    """One line at a time, so that a lone quotation mark cannot join rows."""
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _trimmed(cells: list[str], width: int = 0) -> list[str]:
    """Without the empty cells at the end, except among the first `width`."""
    return cells[: max([width, *(number for number, cell in enumerate(cells, 1) if cell)])]


def _is_header(cells: list[str]) -> bool:
    return set(_WORD_NAMES) <= set(_names(cells))


def _is_pair(cells: list[str]) -> bool:
    cells = _trimmed(cells)
    names_columns = _is_header(cells) or cells == ["0", "1", "2"]  # pandas' names for columns that have none
    return len(cells) > 2 and any(map(_NUMBER.fullmatch, cells)) and not names_columns


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"\W|_", "", cell.casefold()) for cell in cells]


def _columns(path: Path, header: list[str], rows: list[Row]) -> tuple[int, int, int]:
    """By name, or else the two columns before the only column of numbers."""
    number, first_row = rows[0]
    width = len(first_row)
    names = header if len(header) == width else []
    scores = [names.index(name) for name in _SCORE_NAMES if name in names][:1]
    scores = scores or [index for index in range(2, width) if _NUMBER.fullmatch(first_row[index])]
    words = [names.index(name) for name in _WORD_NAMES if name in names]
    if scores and len(words) != 2:
        is_numbered = scores[0] == 3 and all(cells[0].isdecimal() for _, cells in rows)  # as pandas writes it
        words = list(range(is_numbered, scores[0]))
    if len(scores) != 1 or len(words) != 2:
        raise InputError(
            f"{path}, line {number}: cannot tell which of the {width} columns to use; "
            "name them word1, word2 and score in a header row"
        )
    return words[0], words[1], scores[0]
