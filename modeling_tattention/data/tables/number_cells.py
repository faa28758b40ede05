"""Reads a file's numbers, with its missing values and its decimal mark."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from ...errors import InputError
from .table import Row, shown

LARGEST_VALUE = 1e100  # that the reservoir's feature extractor takes
MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"))
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
# Thousands separators that cannot be a decimal mark: 1,234.5 or 1.234,5 or 1 234,5.
_GROUPED = re.compile(r"\s*[-+−]?[1-9]\d{0,2}([,.'’ \xa0\u202f])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+\s*")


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


def _ungrouped(text: str) -> str:
    return text.replace(match[1], "") if (match := _GROUPED.fullmatch(text)) else text


def read_numbers(name: str, rows: Iterable[Row], columns: Sequence[str] | None = None) -> Iterator[np.ndarray]:
    """Each row as floats. Only the whole file shows what the comma in 1,234 means, so that is checked at its end."""
    has_point, has_decimal_comma, first_comma = False, False, None
    for place, cells in rows:
        texts = [cell for cell in cells if isinstance(cell, str)]
        text, values = "".join(texts), None
        if "_" not in text and (len(texts) == len(cells) or set(map(type, cells)) <= {int, float}):
            with suppress(ValueError, OverflowError):
                values = np.array(cells, np.float64)
        if values is None:
            numbers = list(map(parse_number, cells))
            if None in numbers:
                advice = "; if the column is not part of the series, pass --ignore-column" if columns else ""
                raise _fault(name, Row(place, cells), numbers.index(None), columns, f"is not a number{advice}")
            values, texts = np.array(numbers, np.float64), list(map(_ungrouped, texts))
            text = "".join(texts)
        if (is_huge := abs(values) > LARGEST_VALUE).any():
            cause = f"is infinite or beyond ±{LARGEST_VALUE:g}; leave it empty if it is missing"
            raise _fault(name, Row(place, cells), int(is_huge.argmax()), columns, cause)
        has_point |= "." in text
        if "," in text:
            commas = [cell for cell in texts if "," in cell]
            first_comma = first_comma or f"{place}: cannot tell whether the comma in {shown(commas[0])}"
            has_decimal_comma = has_decimal_comma or not all(map(_THOUSANDS.fullmatch, commas))
        yield values
    if first_comma and (has_point or not has_decimal_comma):
        advice = "save the numbers with a decimal point and no thousands separator"
        raise InputError(f"{name}, {first_comma} marks decimals or thousands; {advice}")


def _fault(name: str, row: Row, index: int, columns: Sequence[str] | None, cause: str) -> InputError:
    position = f"column {shown(columns[index])}" if columns else f"value {index + 1}"
    return InputError(f"{name}, {row.place}, {position}: {shown(row.values[index])} {cause}")
