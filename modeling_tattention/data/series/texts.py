"""Reads texts to classify, and tells a table of them from one of series."""

import logging
import re

from ...errors import InputError
from ..files import TextFile
from ..tables.delimited import looks_like_data
from ..tables.number_cells import parse_number
from ..tables.table import Table, fold_name, shown
from ..text.column import TEXT_COLUMNS, guess_text_column
from .evidence import holds_lists
from .examples import Examples, Expected, Layout

logger = logging.getLogger(__name__)

_FASTTEXT_LINE = re.compile(r"((?:\s*__label__\S++)++)(.*)", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[-+($€£ ]*+\d[\d.,\s]*+[-)%$€£ ]*")  # (4.2), 1,234.5 or 12%


def read_text_lines(file: TextFile, expected: Expected) -> Examples | None:
    """A text on each line: behind fastText's `__label__NAME`, or alone if it is only to be classified."""
    lines = {place: line.strip() for place, line in file.lines() if line.strip()}
    if not _FASTTEXT_LINE.match(next(iter(lines.values()), "")):
        is_plain = expected.is_text and not expected.needs_labels and not all("\t" in line for line in lines.values())
        return Examples(str(file.path), list(lines), list(lines.values())) if is_plain else None
    labels, texts = [], []
    for place, line in lines.items():
        if not (match := _FASTTEXT_LINE.match(line)) or not match[2]:
            raise InputError(f"{file.path}, {place}: expected __label__NAME and then a text")
        labels.append([word[len("__label__") :] for word in match[1].split()])
        texts.append(match[2].strip())
    is_single = all(len(names) == 1 for names in labels)
    return Examples(str(file.path), list(lines), texts, [names[0] for names in labels] if is_single else labels)


def is_header(file: TextFile, names: set[str], expected: Expected, cells: list[str], below: list[list[str]]) -> bool:
    """Labelled text needs none. Its first row then has a sentence, or a label that recurs below it."""
    if any(fold_name(cell) in names for cell in cells) or (len(cells) == 1 and not expected.is_text):
        return True
    if len(cells) == 1:
        is_text = looks_like_data(cells[0]) or len(cells[0].split()) > 2
        role = "a text" if is_text else "a header"
        logger.warning("%s: %s is read as %s; a first line 'text' settles it", file.path, shown(cells[0]), role)
        return not is_text
    words = {index: cell for index, cell in enumerate(cells) if cell and parse_number(cell) is None}
    recurs = any(cell.strip() == words.get(index) for row in below for index, cell in enumerate(row))
    return not recurs and not any(map(looks_like_data, words.values() if len(cells) > 2 else cells))


def text_column(table: Table, names: list[str], layout: Layout, expected: Expected) -> str | None:
    """Of `names`, the columns that have no other role. None if the table holds series."""
    named = layout.column or (expected.layout.column if expected.layout.column in table.columns else None)
    if named is not None:
        column = table.find_column(named)
        return column if expected.is_text or _holds_text(table, column) else None
    if expected.is_text is False and not any(fold_name(name) in TEXT_COLUMNS for name in names):
        return None
    texts = [name for name in names if _holds_text(table, name)]
    is_plainly_text = any(fold_name(name) in TEXT_COLUMNS for name in texts) or len(texts) == len(names)
    has_prose = any(len(str(cell).split()) > 4 for name in texts for cell in table.sample[name])
    has_series = len(names) > 2 * len(texts) + 2 or any(holds_lists(table.sample[name]) for name in {*names} - {*texts})
    is_text = is_plainly_text or expected.is_text or (has_prose and not has_series)
    return guess_text_column(table, texts) if texts and is_text else None


def read_text_column(table: Table, column: str) -> list[str]:
    texts = []
    for place, (cell,) in table.rows([column]):
        texts.append(table.text(place, column, cell).strip())
        if not texts[-1]:
            raise InputError(f"{table.name}, {place}: column {column!r} holds {shown(cell)}, not a text")
    return texts


def _holds_text(table: Table, name: str) -> bool:
    filled = [cell for cell in table.sample[name] if cell not in (None, "")]
    words = [cell for cell in filled if isinstance(cell, str) and parse_number(cell) is None]
    return sum(not holds_lists([word]) and not _FORMATTED_NUMBER.fullmatch(word) for word in words) > len(filled) / 2
