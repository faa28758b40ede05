"""Reads texts to classify, and tells a table of them from one of series."""

import logging
import re

from tattention_runtime.data.files import TextFile
from tattention_runtime.data.tables.delimited import looks_like_data
from tattention_runtime.data.tables.number_cells import parse_number
from tattention_runtime.data.tables.table import Table, fold_name, shown
from tattention_runtime.data.text.column import TEXT_COLUMNS, guess_text_column
from tattention_runtime.errors import InputError

from .columns import Roles
from .evidence import Column, names_of
from .examples import Examples, Expected, Layout

logger = logging.getLogger(__name__)

_FASTTEXT_LINE = re.compile(r"((?:\s*__label__\S++)++)(.*)", re.IGNORECASE)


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


def text_column(roles: Roles, layout: Layout, expected: Expected) -> str | None:
    """None if the table holds series."""
    table, values = roles.table, roles.values
    named = layout.column or (expected.layout.column if expected.layout.column in table.columns else None)
    if named is not None:
        column = Column(table, table.find_column(named), is_kept=True)
        return column.name if expected.is_text or column.has_text else None
    if expected.is_text is False and not any(fold_name(column.name) in TEXT_COLUMNS for column in values):
        return None
    texts = [column for column in values if column.has_text]
    is_plainly_text = any(fold_name(column.name) in TEXT_COLUMNS for column in texts) or len(texts) == len(values)
    has_prose = any(len(str(cell).split()) > 4 for column in texts for cell in column.sample)
    has_series = len(values) > 2 * len(texts) + 2 or any(one.has_lists and not one.has_text for one in values)
    is_text = is_plainly_text or expected.is_text or (has_prose and not has_series)
    return guess_text_column(table, names_of(texts)) if texts and is_text else None


def read_text_column(table: Table, column: str) -> list[str]:
    texts = []
    for place, (cell,) in table.rows([column]):
        texts.append(table.text(place, column, cell).strip())
        if not texts[-1]:
            raise InputError(f"{table.name}, {place}: column {column!r} holds {shown(cell)}, not a text")
    return texts
