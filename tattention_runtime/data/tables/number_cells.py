"""Reads numbers as spreadsheets show them: their missing values, marks and signs, and the units and totals nearby."""

import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from tattention_runtime.arrays import LARGEST_VALUE
from tattention_runtime.errors import InputError

from .table import Row, fold_name, shown

logger = logging.getLogger(__name__)

MISSING = frozenset(("", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"))
# These count only among measurements, since a label may be "-" or "true".
_WORDS = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
_WORDS |= dict.fromkeys(("-", "--", "–", "—", ".", "..", "\\n", "n.a.", "-nan(ind)"), math.nan)
# These may as well be names, so they do not make a column one of numbers.
SWITCHES = dict.fromkeys(("y", "t", "open", "high", "wahr", "vrai"), 1.0)
SWITCHES |= dict.fromkeys(("n", "f", "closed", "low", "falsch", "faux"), 0.0)
TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.'’ ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_CURRENCY = re.compile(r"(?<![\d.,])[$€£¥]\s?(?=[-(]?\d)|(?<=[\d)])\s?[$€£¥](?![\d.,])")
_NEGATIVE = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")
_TOTAL = re.compile(r"(grand )?(total[se]?|sum|summe|gesamt|合[计計])\W*")


def _bare(cell: str) -> str:
    """Returns $5, (1.2) or 1.2- as 5 or -1.2."""
    return _NEGATIVE.sub(r"-\1\2", _CURRENCY.sub("", unicodedata.normalize("NFKC", cell).strip().replace("−", "-")))


def parse_value(cell: Any, decimal: str | None = None) -> float | None:
    """Returns NaN for a missing value, and None for what is no number. `decimal` settles 1,234 and 1.234."""
    if not isinstance(cell, str):
        return float(Decimal(cell)) if isinstance(cell, int | float | Decimal) else math.nan if cell is None else None
    if (text := _bare(cell)).lower() in MISSING:
        return math.nan
    grouped = _GROUPED.fullmatch(text)
    if grouped and (decimal not in (None, grouped[1]) or not TWO_READINGS.fullmatch(text)):
        text = text.replace(grouped[1], "")
    with suppress(ValueError):
        return None if "_" in text else float(text.replace(",", "."))  # Python would read 1_0 as ten
    return None


def parse_measurement(cell: Any, decimal: str | None = None) -> float | None:
    return _WORDS.get(str(cell).strip().lower()) if (value := parse_value(cell, decimal)) is None else value


def is_value(cell: Any) -> bool:
    return (value := parse_value(cell)) is not None and math.isfinite(value)


def decimal_marks(cells: Iterable[Any]) -> set[str]:
    """Returns the decimal marks that the cells prove, as 0,5 and 1.234,5 do, and 1,234 does not."""
    texts = (_bare(cell) for cell in cells if isinstance(cell, str) and ("," in cell or "." in cell))
    numbers = (text for text in texts if not TWO_READINGS.fullmatch(text) and is_value(text))
    lasts = ((text, max(".,", key=text.rfind)) for text in numbers)
    return {mark if text.count(mark) == 1 else ".,".replace(mark, "") for text, mark in lasts}


def plain_numbers(cells: list[Any]) -> np.ndarray | None:
    """Casts the cells at once, if all are empty or numbers as Python writes them."""
    kinds = set(map(type, cells))
    if kinds <= {int, float, type(None)} or (kinds == {str} and "_" not in "".join(cells)):
        with suppress(ValueError, OverflowError):
            return np.array([cell or "nan" for cell in cells] if kinds == {str} and "" in cells else cells, np.float64)
    return None


def read_numbers(cells: list[Any], where: Callable[[int], str], decimal: str | None = ".") -> np.ndarray:
    """Returns float64, with NaN for what is missing. Without a `decimal` mark, 1,234 is refused."""

    def read(index: int) -> float:
        cell = SWITCHES.get(str(cells[index]).strip().lower(), cells[index])
        if (value := parse_measurement(cell, decimal or ".")) is None:
            raise InputError(f"{where(index)}: {shown(cell)} is not a number")
        if decimal is None and abs(value - (parse_measurement(cell) or 0)) > 0:
            raise InputError(f"{where(index)}: cannot tell if {shown(cell)} has decimals or thousands; pass --decimal")
        return value

    has_commas = decimal == "," and set(map(type, cells)) == {str}
    values = plain_numbers([cell.replace(".", "_").replace(",", ".") for cell in cells] if has_commas else cells)
    values = np.array(list(map(read, range(len(cells))))) if values is None else values
    for index in np.flatnonzero(abs(values) > LARGEST_VALUE).tolist():
        cause = f"is infinite or beyond ±{LARGEST_VALUE:g}; leave it empty if it is missing"
        raise InputError(f"{where(index)}: {shown(cells[index])} {cause}")
    return values


def find_notes(name: str, rows: list[Row]) -> set[str]:
    """Returns the places of a first row that gives the units and of a last one that gives totals, with a warning."""
    if len(rows) < 2:
        return set()
    notes = {rows[0].place: "units"} if _are_units(rows[0].values, [row.values for row in rows[1:]]) else {}
    place, cells = rows[-1]
    words = [cell for cell in cells if any(map(str.isalpha, cell)) and parse_value(cell) is None]
    is_total = (
        len(cells) > 2 and len(words) == 1 and _TOTAL.fullmatch(fold_name(words[0])) and any(map(is_value, cells))
    )
    if is_total and sum(words[0] in row.values for row in rows) == 1:  # a class of that name would recur
        notes[place] = "totals"
    for place, kind in notes.items():
        logger.warning("%s, %s: left out as a row of %s", name, place, kind)
    return set(notes)


def _are_units(cells: list[str], below: list[list[str]]) -> bool:
    """Units are words above numbers, with hardly anything above the other columns."""
    if any(map(is_value, cells)):
        return False
    words = {index: cell for index, cell in enumerate(cells[: len(below[0])]) if parse_value(cell) is None}
    others = [cell for index, cell in words.items() if not is_value(below[0][index]) and cell.strip(" -")]
    has_units = any(is_value(below[0][index]) for index in words)
    return has_units and 2 * len(others) < len(cells) and all(set(others).isdisjoint(row) for row in below)
