"""Reads a file's numbers, with its missing values and its decimal mark."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from modeling_tattention.errors import InputError, one_line
from modeling_tattention.models.reservoir.feature_extractor import LARGEST_VALUE

MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"))
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_number(cell: Any) -> float | None:
    """NaN for a missing value, and None for what is not a number. A comma counts as a decimal mark."""
    if cell is None or isinstance(cell, int | float | Decimal):
        with suppress(OverflowError):
            return math.nan if cell is None else float(cell)
        return math.inf
    if isinstance(cell, str) and "_" not in cell:  # Python would read 1_0 as ten
        with suppress(ValueError):
            text = cell.strip().lower()
            return math.nan if text in MISSING else float(text.replace(",", ".").replace("−", "-"))
    return None


class NumberReader:
    """One for each file, since only the whole file can show what the comma in 1,234 means."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._has_point = self._has_decimal_comma = False
        self._first_comma: tuple[str, str] | None = None

    def read(self, cells: Sequence[Any], place: str, names: Sequence[str] | None = None) -> np.ndarray:
        values = self._read_plain(cells)
        if values is None:
            values = np.array([self._read_cell(cells, index, place, names) for index in range(len(cells))], np.float64)
        if (is_huge := abs(values) > LARGEST_VALUE).any():
            index = int(is_huge.argmax())
            cause = "is infinite" if math.isinf(values[index]) else f"is beyond ±{LARGEST_VALUE:g}"
            raise self._error(cells, index, place, names, f"{cause}; leave it empty if it is missing")
        return values

    def finish(self) -> None:
        if self._first_comma and (self._has_point or not self._has_decimal_comma):
            place, cell = self._first_comma
            raise InputError(
                f"{self.name}, {place}: cannot tell whether the comma in {cell!r} marks decimals or thousands; "
                "save the numbers with a decimal point and no thousands separator"
            )

    def _read_plain(self, cells: Sequence[Any]) -> np.ndarray | None:
        """All cells at once, if they are numbers or text that Python reads as it is."""
        kinds = set(map(type, cells))
        text = "".join(cells) if kinds == {str} else ""
        if kinds <= {int, float} or (text and "_" not in text):
            with suppress(ValueError, OverflowError):
                values = np.array(cells, np.float64)
                self._has_point |= "." in text
                return values
        return None

    def _read_cell(self, cells: Sequence[Any], index: int, place: str, names: Sequence[str] | None) -> float:
        cell = cells[index]
        value = parse_number(cell)
        if value is None:
            hint = "; if the column is not part of the series, pass --ignore-column" if names else ""
            raise self._error(cells, index, place, names, f"is not a number{hint}")
        if isinstance(cell, str):
            self._has_point |= "." in cell
            if "," in cell:
                self._first_comma = self._first_comma or (place, cell)
                self._has_decimal_comma |= not _THOUSANDS.fullmatch(cell.strip())
        return value

    def _error(
        self, cells: Sequence[Any], index: int, place: str, names: Sequence[str] | None, cause: str
    ) -> InputError:
        position = f"column {one_line(names[index], 60)!r}" if names else f"value {index + 1}"
        return InputError(f"{self.name}, {place}, {position}: {one_line(repr(cells[index]), 40)} {cause}")
