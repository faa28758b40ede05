"""Reads numbers as spreadsheets show them: their missing values, marks and signs, and the units and totals nearby."""

import logging
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, takewhile
from typing import Any

import numpy as np

from tattention_runtime.arrays import LARGEST_VALUE
from tattention_runtime.errors import InputError

from .table import SAMPLE_ROWS, Row, fold_name, shown

logger = logging.getLogger(__name__)

MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"))
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
# Thousands separators that cannot be a decimal mark: 1,234.5 or 1.234,5 or 1 234,5.
_GROUPED = re.compile(r"\s*[-+−]?[1-9]\d{0,2}([,.'’ \xa0\u202f])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+\s*")
_WHOLE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(['’\xa0\u202f])\d{3}(?:\1\d{3})*|(?:,\d{3}){2,})")
_CURRENCY = re.compile(r"(?<![\d.,])[$€£¥]\s?(?=[-(]?\d)|(?<=[\d)])\s?[$€£¥](?![\d.,])")
_HUNDREDS_OR_AMOUNT = re.compile(r"^-?[1-9]\d\d$|€")
_NEGATIVE = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")
_ASCII_MARKS = str.maketrans("−－．", "--.")
# Among measurements only, since a label may be "-" or "true".
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    ("-", "--", "–", "—", ".", "..", "\\n", "n.a.", "-nan(ind)"), math.nan
)
_TOTAL = re.compile(r"(grand )?(total[se]?|sum|summe|gesamt|合[计計])\W*")


def parse_number(cell: Any) -> float | None:
    """NaN for a missing value, and None for what is not a number. A comma counts as a decimal mark."""
    try:
        if isinstance(cell, str) and "_" not in cell:  # Python would read 1_0 as ten
            text = _ungrouped(cell).replace(",", ".").replace("−", "-")
            return math.nan if cell.strip().lower() in MISSING else float(text)
        return math.nan if cell is None else float(cell) if isinstance(cell, int | float | Decimal) else None
    except ValueError:
        return None
    except OverflowError:
        return math.inf


def parse_value(cell: Any) -> float | None:
    """A measurement may also be written as $5, (1.2) or 1.2-, which in a label or a time would mean something else."""
    return parse_number(_unformatted(cell)) if (number := parse_number(cell)) is None else number


def is_value(cell: Any) -> bool:
    return (value := parse_value(cell)) is not None and math.isfinite(value)


def _ungrouped(text: str) -> str:
    return text.replace(match[1], "") if (match := _GROUPED.fullmatch(text)) else text


def _unformatted(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = _NEGATIVE.sub(r"-\1\2", _CURRENCY.sub("", cell.strip().translate(_ASCII_MARKS)))
    return re.sub(r"[^-\d]", "", text) if _WHOLE_GROUPED.fullmatch(text) else _ungrouped(text)


def read_numbers(
    name: str, rows: Iterable[Row], columns: Sequence[str] | None = None, at_once: int = 1
) -> Iterator[np.ndarray]:
    """Each row as floats. Only the whole file shows what the mark in 1,234 means, so that is checked at its end."""
    marks, remaining = _Marks(), iter(rows)
    gaps: set[str] = set()

    def one_by_one(row: Row) -> np.ndarray:
        numbers = list(map(parse_value, row.values))
        for index in (index for index, number in enumerate(numbers) if number is None):
            if (word := str(row.values[index]).strip().lower()) not in _WORDS:
                advice = "; if the column is not part of the series, pass --ignore-column" if columns else ""
                raise _fault(name, row, index, columns, f"is not a number{advice}")
            if word not in gaps and math.isnan(_WORDS[word]):  # in accounts, a dash is zero
                logger.warning("%s, %s: %r is read as a missing value", name, row.place, row.values[index])
                gaps.add(word)
            numbers[index] = _WORDS[word]
        if (is_huge := abs(values := np.array(numbers)) > LARGEST_VALUE).any():
            cause = f"is infinite or beyond ±{LARGEST_VALUE:g}; leave it empty if it is missing"
            raise _fault(name, row, int(is_huge.argmax()), columns, cause)
        texts = [cell for cell in row.values if isinstance(cell, str) and cell.strip().lower() not in _WORDS]
        marks.note(row.place, [_unformatted(text) if "," in text else text for text in texts])
        return values

    while batch := list(islice(remaining, at_once)):
        if (plain := plain_numbers([cell for row in batch for cell in row.values])) is None:
            yield from map(one_by_one, batch)
            continue
        for row in takewhile(lambda _: "." not in marks.decimal, batch):
            marks.note(row.place, [cell for cell in row.values if isinstance(cell, str)])
        yield from plain.reshape(len(batch), -1)
    marks.check(name)


def plain_numbers(cells: list[Any]) -> np.ndarray | None:
    """In one cast, if all are numbers of a usual size or empty."""
    if (kinds := set(map(type, cells))) == {str} and "_" not in "".join(cells):
        cells = [cell or "nan" for cell in cells] if "" in cells else cells
    elif not kinds <= {int, float, type(None)}:
        return None
    with suppress(ValueError, OverflowError):
        return None if (abs(values := np.array(cells, np.float64)) > LARGEST_VALUE).any() else values
    return None


class _Marks:
    """What the commas and points in a file's numbers show: whether they mark decimals, or may mark thousands."""

    def __init__(self) -> None:
        self.first: dict[str, tuple[str, str]] = {}  # for each mark, the place and the text
        self.decimal: set[str] = set()
        self.has_hundreds = False  # 980 beside 1.200, or euros, of which there are no thousandths

    def note(self, place: str, texts: list[str]) -> None:
        for mark in {",", "."} - self.decimal:
            if mark in "".join(texts):
                marked = [text for text in texts if mark in text]
                self.first.setdefault(mark, (place, marked[0]))
                if not all(_THOUSANDS.fullmatch(_CURRENCY.sub("", text.strip())) for text in marked):
                    self.decimal.add(mark)
        if "." not in self.decimal and not self.has_hundreds:
            self.has_hundreds = any(map(_HUNDREDS_OR_AMOUNT.search, texts))

    def check(self, name: str) -> None:
        advice = "save the numbers with a decimal point and no thousands separator"
        if "," in self.first and ("." in self.first or "," not in self.decimal):
            place, text = self.first[","]
            cause = f"cannot tell whether the comma in {shown(text)} marks decimals or thousands"
            raise InputError(f"{name}, {place}: {cause}; {advice}")
        if "." in self.first and "." not in self.decimal and self.has_hundreds:
            message = "%s, %s: the point in %r is read as a decimal mark; if it marks thousands, %s"
            logger.warning(message, name, *self.first["."], advice)


def _fault(name: str, row: Row, index: int, columns: Sequence[str] | None, cause: str) -> InputError:
    position = f"column {shown(columns[index])}" if columns else f"value {index + 1}"
    return InputError(f"{name}, {row.place}, {position}: {shown(row.values[index])} {cause}")


def find_notes(name: str, rows: Callable[[], Iterable[Row]], ending: str | None = None) -> set[str]:
    """The places of a first row that gives the units and of a last one that gives the totals, with a warning.

    The file's `ending` may show that there are no totals, which saves a pass over the rows.
    """
    sample, notes = list(islice(rows(), SAMPLE_ROWS)), {}
    if len(sample) < 2:
        return set()
    if _are_units(sample[0].values, [row.values for row in sample[1:]]):
        notes[sample[0].place] = "units"
    place, cells = deque(rows(), maxlen=1)[0] if ending is None or _TOTAL.search(fold_name(ending)) else Row("", [])
    filled = [cell for cell in cells if cell.strip()]
    words = [cell for cell in filled if parse_value(cell) is None and any(map(str.isalpha, cell))]
    is_total = len(cells) > 2 and len(words) == 1 and words[0] in (filled[0], filled[-1]) and any(map(is_value, cells))
    if is_total and _TOTAL.fullmatch(fold_name(words[0])) and sum(words[0] in row.values for row in rows()) == 1:
        notes[place] = "totals"  # a class of that name would recur
    for place, kind in notes.items():
        logger.warning("%s, %s: left out as a row of %s", name, place, kind)
    return set(notes)


def _are_units(cells: list[str], below: list[list[str]]) -> bool:
    """Words above numbers, and hardly anything above the other columns."""
    words = {index: cell for index, cell in enumerate(cells[: len(below[0])]) if parse_value(cell) is None}
    others = [cell for index, cell in words.items() if not is_value(below[0][index]) and cell.strip(" -")]
    has_units = any(is_value(below[0][index]) for index in words) and not any(map(is_value, cells))
    return has_units and 2 * len(others) < len(cells) and all(set(others).isdisjoint(row) for row in below)
