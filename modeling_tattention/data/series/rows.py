"""Reads rows of numbers without column names, such as the UCR archive's: a series on each, with a label at one end."""

import csv
import logging
import math
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from modeling_tattention.data.files import TextFile
from modeling_tattention.data.series.examples import NO_COLUMN, Examples, Expected, Layout
from modeling_tattention.data.tables.number_cells import NumberReader, parse_number
from modeling_tattention.data.tables.table import Row, fold_name
from modeling_tattention.errors import InputError

logger = logging.getLogger(__name__)

_DELIMITERS = "\t;|, "  # the comma comes late, since it may be the decimal mark
_SAMPLE_LINES = 22  # a header, the titles that may stand above it, and two rows


def number_rows(file: TextFile, header_names: Collection[str]) -> list[Row] | None:
    """The file's rows, or None if it has a header or does not consist of numbers."""
    for delimiter in _DELIMITERS:
        sample = list(islice(_rows(file, delimiter), _SAMPLE_LINES))
        numeric = [_is_numeric(row.values) for row in sample]
        if sum(numeric) <= (len(sample) / 2 if delimiter == " " else 0):  # a line of text may happen to be numbers
            continue
        if any(_holds_prose(row.values) for row, is_numeric in zip(sample, numeric, strict=True) if is_numeric):
            return None
        start = numeric.index(True)
        while start and _is_short_series(sample[start - 1].values, [row.values[0] for row in sample[start:]]):
            start -= 1
        if _has_header(file, sample, start, header_names):
            return None
        if start:
            logger.warning("%s: the numbers start on %s; what is above is left out", file.path, sample[start].place)
        rows = list(islice(_rows(file, delimiter), start, None))
        # A delimiter at the end of every line opens no column.
        spare = min(len(row.values) - _last_filled(row.values) for row in rows)
        return [Row(place, cells[: len(cells) - spare]) for place, cells in rows]
    return None


def _has_header(file: TextFile, sample: list[Row], start: int, header_names: Collection[str]) -> bool:
    """`start` is the first row of numbers, which may itself be a header such as label, 0, 1, 2."""
    rows = [row.values for row in sample]
    first, later = rows[start], rows[start + 1 :]
    if any(_filled(row) > max(1, _filled(first) / 2) for row in rows[:start]):  # titles are narrower
        return True
    words = {cell for row in rows[: start + 1] for cell in row if parse_number(cell) is None and _filled(row) > 1}
    if any(words.intersection(row) for row in later):  # a label recurs, and a column's name does not
        return False
    if any(fold_name(word) in header_names for word in words):
        return True
    has_name = bool(words.intersection(first)) and len(later) > 1
    is_header = (_counts_steps(first) and not any(map(_counts_steps, later))) or (
        has_name and _rises(first) and not any(map(_rises, later))
    )
    if is_header and (times := _finite(first)) != list(range(len(times))):  # that is how pandas names columns
        logger.warning("%s: %s is read as a header of times, and not as a series", file.path, sample[start].place)
    return is_header


def _rows(file: TextFile, delimiter: str) -> Iterator[Row]:
    with file.open() as text:
        for number, line in enumerate(text, 1):
            try:
                cells = (
                    line.split()
                    if delimiter == " "
                    else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                )
            except csv.Error:
                cells = [line]
            if any(map(str.strip, cells)):
                yield Row(f"line {number}", cells)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _last_filled(cells: list[str]) -> int:
    return next(index + 1 for index in reversed(range(len(cells))) if cells[index].strip())


def _is_numeric(cells: list[str]) -> bool:
    """Two numbers or more, and little text besides a label."""
    values = [parse_number(cell) for cell in cells[: _last_filled(cells)]]
    numbers = sum(value is not None and not math.isnan(value) for value in values)
    words = values.count(None)
    return numbers > max(1, words) and words <= max(2, len(values) // 10)


def _holds_prose(cells: list[str]) -> bool:
    """A sentence beside a few numbers, such as its id and its label."""
    return len(cells) < 6 and any(sum(map(str.isalpha, cell.split())) > 4 for cell in cells)


def _is_short_series(cells: list[str], later_labels: list[str]) -> bool:
    """Too short to look numeric, but no title."""
    return len(cells) > 1 and cells[0] in later_labels and None not in map(parse_number, cells[1:])


def _finite(cells: list[str]) -> list[float]:
    return [value for value in map(parse_number, cells) if value is not None and math.isfinite(value)]


def _rises(cells: list[str]) -> bool:
    steps = np.diff(_finite(cells))
    return len(steps) > 2 and bool((steps > 0).all())


def _counts_steps(cells: list[str]) -> bool:
    """A header such as 0, 1, 2, ... or 400, 402, 404, ..."""
    steps = np.diff(_finite(cells))
    return len(steps) > 1 and steps[0] > 0 and bool(np.allclose(steps, steps[0], rtol=1e-2, atol=0))


def read_number_rows(name: str, rows: list[Row], layout: Layout, expected: Expected, is_ucr: bool) -> Examples:
    """`is_ucr`: the file's type has the label first by convention."""
    for flag, column in (("id", layout.id_column), ("time", layout.time_column)):
        if column not in (None, NO_COLUMN):
            raise InputError(
                f"{name}: --{flag}-column needs a header that names the columns; "
                "without one each row is a series, and --ignore-column leaves a column out"
            )
    dropped = {_position(name, column) for column in layout.ignored_columns}
    label = _label_position(name, rows, layout, expected, is_ucr)
    if label is not None:  # the columns are then those of the training data
        dropped |= {_position(name, column) for column in expected.layout.ignored_columns if _is_position(column)}
    firsts = [row.values[0] for row in rows]
    is_index = label is None and firsts in ([str(row + start) for row in range(len(rows))] for start in (0, 1))
    if len(rows) > 3 and (is_index or (label == -1 and _counts_steps(firsts))):
        logger.warning("%s: column 1 counts the rows, so it is left out", name)
        dropped.add(0)
    examples, numbers = Examples(name, [], [], None if label is None else []), NumberReader(name)
    for place, cells in rows:
        if examples.labels is not None and label is not None:
            if label >= len(cells):
                raise InputError(f"{name}, {place}: {len(cells)} field(s), so there is no label in column {label + 1}")
            examples.labels.append(cells[label])
        skipped = {
            position % len(cells) for position in (label, *dropped) if position is not None and position < len(cells)
        }
        examples.inputs.append(numbers.read([cell for i, cell in enumerate(cells) if i not in skipped], place)[:, None])
        examples.places.append(place)
    numbers.finish()
    return examples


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
    if _is_position(hint):
        cells = [row.values[_position(name, hint) :][:1] for row in rows]
        has_known = sum(bool(known.intersection(cell)) for cell in cells) > len(rows) / 2
        if has_known or (expected.needs_labels and expected.is_regression):
            return _position(name, hint)
    ends = {end: [str(row.values[end]).strip() for row in rows] for end in (0, -1)}
    if expected.is_regression:
        possible = [0] if is_ucr and expected.needs_labels else [0, -1]
    else:
        possible = [end for end, cells in ends.items() if _could_be_labels(cells)]
        words = [end for end in possible if any(parse_number(cell) is None for cell in ends[end])]
        familiar = [end for end in possible if sum(cell in known for cell in ends[end]) > len(rows) / 2]
        # In data to classify, a first value that is always whole need not be a label.
        firsts = set(map(parse_number, ends[0]))
        are_classes = len(firsts) > 1 and firsts <= set(map(parse_number, known))  # 1.0000000e+00 for 1
        must_have_one = expected.needs_labels or (is_ucr and (are_classes or any(map(str.isdecimal, ends[0]))))
        possible = familiar or words or (possible if must_have_one else [])
        if len(possible) == 2 and len(rows) > 3 and _counts_steps(ends[0]):
            possible = [-1]
    if len(possible) == 2 and not (is_ucr and not expected.is_regression):
        raise InputError(
            f"{name}: has no column names, and either end of a row could be the label; "
            f"pass --label-column 1, last or {NO_COLUMN}"
        )
    if possible and not (is_ucr and possible[0] == 0 and (expected.needs_labels or ends[0][0] in known)):
        logger.warning("%s: the %s column is read as the label", name, "last" if possible[0] else "first")
    return possible[0] if possible else None


def _could_be_labels(cells: list[str]) -> bool:
    """Words or whole numbers, and not mostly missing, as the end of a padded row is."""
    values = [value for value in map(parse_number, cells) if value is None or not math.isnan(value)]
    return len(values) > len(cells) / 2 and all(value is None or value.is_integer() for value in values)
