"""Reads rows of numbers without column names, such as the UCR archive's: a series on each, with a label at one end."""

import logging
import math
import re
from collections.abc import Collection
from itertools import islice

import numpy as np

from tattention_runtime.data.files import TextFile
from tattention_runtime.data.tables.delimited import split_lines, trimmed
from tattention_runtime.data.tables.number_cells import find_notes, parse_number, parse_value, read_numbers
from tattention_runtime.data.tables.table import Row, fold_name
from tattention_runtime.errors import InputError

from .evidence import as_numbers
from .examples import NO_COLUMN, Examples, Expected, Layout

logger = logging.getLogger(__name__)

_DELIMITERS = ("\t", ";", "|", ",", None)  # the comma comes late, since it may be the decimal mark
_SAMPLE_LINES = 22  # a header, the titles that may stand above it, and two rows


def number_rows(file: TextFile, header_names: Collection[str]) -> list[Row] | None:
    """The file's rows, or None if it has a header or does not consist of numbers."""
    for delimiter in _DELIMITERS:
        sample = list(islice(split_lines(file, delimiter), _SAMPLE_LINES))
        numeric = [index for index, row in enumerate(sample) if _is_numeric(row.values)]
        if len(numeric) > (len(sample) / 2 if delimiter is None else 0):  # a line of text may happen to be numbers
            break
    else:
        return None
    cells, start = [row.values for row in sample], numeric[0]
    if any(
        (len(cells[index]) < 6 and sum(map(str.isalpha, cell.split())) > 4) or (delimiter is None and '"[' in cell)
        for index in numeric
        for cell in cells[index]
    ):
        return None  # a sentence beside its id and its label, or an array in a cell
    labels = {row[0] for row in cells[start:]}
    while start and (above := cells[start - 1])[0] in labels and above[1:] and None not in map(parse_value, above[1:]):
        start -= 1  # too short to look numeric, but no title
    if _has_header(file, sample, start, header_names):
        return None
    if start:
        logger.warning("%s: the numbers start on %s; what is above is left out", file.path, sample[start].place)
    rows = list(islice(split_lines(file, delimiter), start, None))
    notes = find_notes(str(file.path), lambda: rows)
    spare = min(len(row.values) - len(trimmed(row.values)) for row in rows)  # a delimiter that ends every line
    return [Row(place, cells[: len(cells) - spare]) for place, cells in rows if place not in notes]


def _has_header(file: TextFile, sample: list[Row], start: int, header_names: Collection[str]) -> bool:
    """`start` is the first row of numbers, which may itself be a header such as label, 0, 1, 2."""
    rows = [list(filter(str.strip, row.values)) for row in sample]
    first, later = rows[start], rows[start + 1 :]
    if any(len(row) > max(1, len(first) / 2) for row in rows[:start]):  # titles are narrower
        return True
    words = {cell for row in rows[: start + 1] for cell in row if parse_value(cell) is None and len(row) > 1}
    if any(words.intersection(row) for row in later):  # a label recurs, and a column's name does not
        return False
    words.update(
        name for row in rows[:start] if len(row) == 1 and " " not in row[0] for name in re.split("[,;]", row[0])[1:]
    )
    if any(fold_name(word) in header_names for word in words):
        return True
    signs = (_counts_steps, _rises) if words.intersection(first) and len(later) > 1 else (_counts_steps,)
    is_header = any(sign(first) and not any(map(sign, later)) for sign in signs)
    if is_header and not (first[-1] == str(len(_steps(first))) and _steps(first)[0] == 1):  # as pandas names columns
        logger.warning("%s: %s is read as a header of times, and not as a series", file.path, sample[start].place)
    return is_header


def _is_numeric(cells: list[str]) -> bool:
    """Two numbers or more, and little text besides a label."""
    values = list(map(parse_value, trimmed(cells)))
    numbers, words = sum(value is not None and not math.isnan(value) for value in values), values.count(None)
    return numbers > max(1, words) and words <= max(2, len(values) // 10)


def _steps(cells: list[str]) -> np.ndarray:
    values = as_numbers(cells)
    return np.diff(values[np.isfinite(values)])


def _rises(cells: list[str]) -> bool:
    return len(steps := _steps(cells)) > 2 and bool((steps > 0).all())


def _counts_steps(cells: list[str]) -> bool:
    """A header such as 0, 1, 2, ... or 400, 402, 404, ..."""
    return len(steps := _steps(cells)) > 1 and steps[0] > 0 and bool(np.allclose(steps, steps[0], rtol=1e-2, atol=0))


def read_number_rows(name: str, rows: list[Row], layout: Layout, expected: Expected, is_ucr: bool) -> Examples:
    """`is_ucr`: the file's type has the label first by convention."""
    for flag, column in (("id", layout.id_column), ("time", layout.time_column)):
        if column not in (None, NO_COLUMN):
            cause = "without one each row is a series, and --ignore-column leaves a column out"
            raise InputError(f"{name}: --{flag}-column needs a header that names the columns; {cause}")
    label = _label_position(name, rows, layout, expected, is_ucr)
    remembered = [] if label is None else filter(_is_position, expected.layout.ignored_columns)
    dropped = {_position(name, column) for column in (*layout.ignored_columns, *remembered)}
    firsts = [row.values[0] for row in rows]
    is_index = label is None and firsts in ([str(row + start) for row in range(len(rows))] for start in (0, 1))
    is_kept = "1" in layout.kept_columns + expected.layout.kept_columns
    if len(rows) > 3 and not is_kept and (is_index or (label == -1 and _counts_steps(firsts))):
        logger.warning("%s: column 1 counts the rows, so it is left out", name)
        dropped.add(0)

    def values(row: Row) -> Row:
        if label is not None and label >= len(row.values):
            cause = f"{len(row.values)} field(s), so there is no label in column {label + 1}"
            raise InputError(f"{name}, {row.place}: {cause}")
        skipped = {len(row.values) - 1 if position == -1 else position for position in (label, *dropped)}
        return Row(row.place, [cell for index, cell in enumerate(row.values) if index not in skipped])

    inputs = [series[:, None] for series in read_numbers(name, map(values, rows))]
    labels = None if label is None else [row.values[label] for row in rows]
    roles = f"a series on each row; label in {'the last column' if label == -1 else f'column {(label or 0) + 1}'}"
    return Examples(name, [row.place for row in rows], inputs, labels, layout=layout, roles=roles)


def _is_position(column: str) -> bool:
    return column == "last" or (column.isdecimal() and int(column) > 0)


def _position(name: str, column: str) -> int:
    if not _is_position(column):
        raise InputError(f"{name}: has no column names, so give a column's number from 1, or last, not {column!r}")
    return -1 if column == "last" else int(column) - 1


def _label_position(name: str, rows: list[Row], layout: Layout, expected: Expected, is_ucr: bool) -> int | None:
    if layout.label_column is not None:
        return None if layout.label_column == NO_COLUMN else _position(name, layout.label_column)
    known, hint = set(expected.labels), expected.layout.label_column or ""

    def is_familiar(position: int) -> bool:
        return sum(str(cell).strip() in known for row in rows for cell in row.values[position:][:1]) > len(rows) / 2

    if _is_position(hint) and (
        is_familiar(_position(name, hint)) or (expected.needs_labels and expected.is_regression)
    ):
        return _position(name, hint)
    ends = {end: [str(row.values[end]).strip() for row in rows] for end in (0, -1)}
    if expected.is_regression:
        possible = [0] if is_ucr and expected.needs_labels else [0, -1]
    else:
        possible = [end for end, cells in ends.items() if _could_be_labels(cells)]
        # In data to classify, a first value that is always whole need not be a label.
        firsts = set(map(parse_number, ends[0]))
        are_classes = len(firsts) > 1 and firsts <= set(map(parse_number, known))  # 1.0000000e+00 for 1
        must_have_one = expected.needs_labels or (is_ucr and (are_classes or any(map(str.isdecimal, ends[0]))))
        words = [end for end in possible if None in map(parse_value, ends[end])]
        possible = list(filter(is_familiar, possible)) or words or (possible if must_have_one else [])
        if len(possible) == 2 and len(rows) > 3 and _counts_steps(ends[0]):
            possible = [-1]
    if len(possible) == 2 and (expected.is_regression or not is_ucr):
        cause = "has no column names, and either end of a row could be the label"
        raise InputError(f"{name}: {cause}; pass --label-column 1, last or {NO_COLUMN}")
    if possible and not (is_ucr and possible[0] == 0 and (expected.needs_labels or ends[0][0] in known)):
        logger.warning("%s: the %s column is read as the label", name, "last" if possible[0] else "first")
    return possible[0] if possible else None


def _could_be_labels(cells: list[str]) -> bool:
    """Words or whole numbers, and not mostly missing, as the end of a padded row is."""
    values = [value for value in map(parse_value, cells) if value is None or not math.isnan(value)]
    return len(values) > len(cells) / 2 and all(value is None or value.is_integer() for value in values)
