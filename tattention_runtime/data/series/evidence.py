"""A column of a table, and what its values show it to be. `groups` always gives each row the number of its series."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import is_value, parse_number, plain_numbers, read_numbers
from tattention_runtime.data.tables.table import Row, Table, fold_name

CLOCK_WORD = re.compile(r"time|stamp|clock|epoch|elapsed|millis|(^|_)(ts|[mnu]s|sec(ond)?s?|ticks?|frame|seq)(_|$)")
MIN_STEPS = 4  # from one row to the next, before a column is judged by them
_CAST_CELLS = 4096
_SUBJECT_NAME = re.compile(r"(subj(ect)?|participant|patient|person|user|session)(_?(id|no|nr|num|number))?")
_LIST_START = re.compile(r"\s*\[([-\[\s\d.]|np\.)")
_ITEM = r"(?:-?\d++(?:\.\d++)?(?:e[-+]?\d++)?|nan)"
_BARE_LIST = re.compile(rf"\s*+[({{]?(?=[^.]*\.){_ITEM}([,;] ?| +){_ITEM}(?:(?:\1| +){_ITEM}){{3,}}+[,;)}}]?\s*")
_FORMATTED_NUMBER = re.compile(r"[-+($€£¥ ]*+\d[\d.,．\s]*+[-)%$€£¥ ]*")  # (4.2), 1,234.5 or 12%
_UNIT = re.compile(r"\s*[-+−]?[\d.,]*\d(\s?(?:%|°[CF]?)|\s[^\W\d][\w/]{0,4})\s*")


class Column:
    """What it holds is judged by the first rows. Only `cells`, and what builds on them, reads it all."""

    def __init__(self, table: Table, name: str, is_kept: bool) -> None:
        self.table, self.name, self.sample = table, name, table.sample[name]
        self.is_kept = is_kept  # the user or the model says that it is a measurement
        # One form for Series ID, seriesId and series_id, and for Time (s) and time.
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", name))
        self.plain = "_".join(re.findall(r"[^\W_]+", fold_name(spaced)))
        self.is_subject = bool(_SUBJECT_NAME.fullmatch(self.plain))
        self._is_numeric = plain_numbers(self.sample) is not None
        self.has_lists = not self._is_numeric and any(map(is_list, self.sample))
        self.filled = [cell for cell in self.sample if cell not in (None, "")]

    @cached_property
    def words(self) -> list[Any]:
        return [] if self._is_numeric else [cell for cell in self.filled if parse_number(cell) is None]

    @property
    def has_only_words(self) -> bool:
        return bool(self.words) and bool(np.isnan(as_numbers(self.filled)).all())

    @cached_property
    def unit(self) -> str:
        """What follows every number, as in 12% or 5 kg."""
        units = {match[1] if (match := _UNIT.fullmatch(str(word))) else "" for word in self.words}
        return units.pop() if len(units) == 1 and self.has_only_words else ""

    @property
    def has_text(self) -> bool:
        texts = [word for word in self.words if isinstance(word, str) and not is_list(word)]
        return sum(not _FORMATTED_NUMBER.fullmatch(text) for text in texts) > len(self.filled) / 2 and not self.unit

    @property
    def has_amounts(self) -> bool:
        """Such as $5, 5 kg or (1.2). On their own, (1) and (1,2) are more likely a mark and a pair."""
        return bool(self.unit) or any(is_value(word) and re.search("[.．$€£¥]", word) for word in self.words)

    @property
    def is_short(self) -> bool:
        return all(len(str(cell).split()) <= 3 for cell in self.sample)

    @property
    def may_name(self) -> bool:
        return len(self.filled) == len(self.sample) and not (as_numbers(self.sample) % 1 > 0).any()

    @property
    def is_bookkeeping(self) -> bool:
        """Beside a row that is a whole series: it names the row, counts it, or says when it was recorded."""
        values = as_numbers(self.sample)
        is_stamp = are_unix_times(values) and bool((np.diff(values) > 0).all()) and len(values) > MIN_STEPS
        return self.is_subject or (self.plain.endswith("_id") and self.may_name) or counts_rows(values) or is_stamp

    @property
    def classes(self) -> set[str]:
        return {str(cell).strip() for cell in self.sample}

    @property
    def cells(self) -> list[Any]:
        self.table.load([self.name])
        return self.table.cells[self.name]

    @cached_property
    def texts(self) -> list[str]:
        return ["" if cell is None else str(cell).strip() for cell in self.cells]

    @cached_property
    def numbers(self) -> np.ndarray:
        return as_numbers(self.cells)


def is_list(cell: Any) -> bool:
    """As it is, as the text that pandas writes for it, or as five or more numbers, among them a fraction."""
    if not isinstance(cell, str):
        return isinstance(cell, list)
    return bool(_LIST_START.match(cell) or (_BARE_LIST.fullmatch(cell) and parse_number(cell) is None))


def read_values(table: Table, columns: list[Column]) -> Iterator[np.ndarray]:
    """The numbers of each row. A cell with another unit than its column's is refused."""
    rows, units = table.rows(names_of(columns)), [column.unit for column in columns]

    def bare(cell: Any, unit: str) -> Any:
        return cell.strip().removesuffix(unit) if isinstance(cell, str) else cell

    without_units = (Row(place, list(map(bare, cells, units))) for place, cells in rows)
    return read_numbers(
        table.name, without_units if any(units) else rows, names_of(columns), 1 + _CAST_CELLS // len(columns)
    )


def names_of(columns: Iterable[Column | None]) -> list[str]:
    return [column.name for column in columns if column]


def joined(columns: list[Column], separator: str) -> list[str]:
    return list(map(separator.join, zip(*(column.texts for column in columns), strict=True)))


def codes_of(*columns: Column) -> np.ndarray:
    """For each row, the number of its cells among the different ones, in the order in which they first come."""
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in joined(list(columns), "\0")], int)


def variety(*columns: Column) -> int:
    return len(set(joined(list(columns), "\0")))


def repeat(*columns: Column) -> bool:
    return bool(columns) and variety(*columns) < len(columns[0].cells)


def as_numbers(cells: list[Any]) -> np.ndarray:
    """With NaN for whatever is not a finite number."""
    if (values := plain_numbers(cells)) is None:
        values = np.array(list(map(parse_number, cells)), np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def steps_within(values: np.ndarray, groups: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
    """The changes from each value to the next of its series, in the order of the times or else of the rows."""
    order = np.lexsort([groups] if times is None else [times, groups])
    order = order[~np.isnan(values[order])]
    return np.diff(values[order])[np.diff(groups[order]) == 0]


def counts_rows(values: np.ndarray) -> bool:
    """Even if the rows were shuffled later."""
    return len(values) > MIN_STEPS and bool((np.diff(np.sort(values)) == 1).all())


def are_unix_times(values: np.ndarray) -> bool:
    return any(((unit < values) & (values < 2 * unit)).all() for unit in (1e9, 1e12))  # seconds or milliseconds


def is_shared(values: np.ndarray, groups: np.ndarray) -> bool:
    """Whether several series go through the same values, each of them once."""
    is_common = len(np.unique(values)) == np.bincount(groups).max() < len(values) / 2
    return bool(is_common and not np.isnan(values).any() and steps_within(values, groups, values).all())


def is_steady(steps: np.ndarray) -> bool:
    """One way only, and at one rate but for a few gaps."""
    is_one_way = (steps > 0).all() or (steps < 0).all()
    return bool(is_one_way and np.isclose(steps, np.median(steps), rtol=0.1, atol=0).mean() >= 0.9)


def idle_channels(channels: dict[str, np.ndarray]) -> dict[str, str]:
    """Those that add nothing, with the reason."""
    reasons: dict[str, str] = {}
    originals: dict[bytes, str] = {}
    for name, values in channels.items():
        original = originals.setdefault(hashlib.sha256(values.tobytes()).digest(), name)
        if np.isnan(values).all():
            reasons[name] = "empty"
        elif np.nanmin(values) == np.nanmax(values):
            reasons[name] = "constant"
        elif original != name:
            reasons[name] = f"a copy of {original!r}"
    return {name: reason for name, reason in reasons.items() if len(channels[name]) > MIN_STEPS}
