"""A table in memory, column by column. The files of a folder make one frame."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from tattention_runtime.arrays import name_key
from tattention_runtime.data.tables.number_cells import find_notes, parse_measurement, plain_numbers, read_numbers
from tattention_runtime.data.tables.table import SAMPLE_ROWS, Row, Table, fold_name, list_names, name_matcher, shown
from tattention_runtime.errors import InputError, did_you_mean

from .examples import label_key

NUMBERS, WORDS, LISTED, EMPTY = "numbers", "words", "lists", "empty"
FILE = "{file}"
_CHUNK_CELLS = 1 << 16
_LIST_START = re.compile(r"\s*\[([-\[\s\d.]|np\.)")
_UNIT = re.compile(r"\s*[-+−]?[\d.,]*\d(\s?(?:%|°[CF]?)|\s[^\W\d][\w/]{0,4})\s*")


class Column:
    """Its `sample`, which is spread over the filled cells, tells what it holds."""

    def __init__(self, name: str, cells: np.ndarray) -> None:
        # One form serves for Series ID, seriesId and series_id, and for Time (s) and time.
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(?<=\w)\s*[(\[（].*[)\]）]\s*$", "", name))
        self.plain, self.cells = "_".join(re.findall(r"[^\W_]+", fold_name(spaced))), cells
        self.filled = np.flatnonzero(cells != "")
        self.sample = cells[self.filled[:: 1 + len(self.filled) // SAMPLE_ROWS]].tolist()
        first = _UNIT.fullmatch(self.sample[0]) if self.sample and isinstance(self.sample[0], str) else None
        has_unit = first and 2 * sum(str(cell).strip().endswith(first[1]) for cell in self.sample) > len(self.sample)
        self.unit = first[1] if first and has_unit else ""  # as in 12% or 5 kg
        self.bare = [str(cell).strip().removesuffix(self.unit) for cell in self.sample] if self.unit else self.sample
        if (values := plain_numbers(self.bare)) is None:
            values = np.array([value for value in map(parse_measurement, self.bare) if value is not None])
        self.values = values[np.isfinite(values)]
        words = len(self.sample) - len(values)
        self.kind = WORDS if words > len(self.values) else NUMBERS if len(self.values) else EMPTY
        if any(isinstance(cell, list) or _LIST_START.match(str(cell)) for cell in self.sample[:: 1 + len(values)]):
            self.kind = LISTED

    @property
    def can_name(self) -> bool:
        """Whether it holds short words or whole numbers, as ids and classes do."""
        if self.kind == WORDS:
            return all(len(str(cell).split()) <= 4 for cell in self.sample)
        return self.kind != LISTED and not (self.values % 1).any()

    @property
    def texts(self) -> list[str]:
        return list(map(str.strip, map(str, self.cells.tolist())))

    @cached_property
    def codes(self) -> np.ndarray:
        """Numbers the different cells in the order in which they first come. Two spellings of a name are one."""
        texts, codes = dict.fromkeys(cells := self.texts), dict[str, int]()
        key = label_key if 2 * len(texts) <= len(self.cells) else str  # only names recur
        numbers = {text: codes.setdefault(key(text), len(codes)) for text in texts}
        return np.array(list(map(numbers.get, cells)), int)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The first spelling of each code."""
        return np.array([str(cell).strip() for cell in self.cells[np.unique(self.codes, return_index=True)[1]]], object)


def renumbered(codes: np.ndarray) -> np.ndarray:
    """Numbers the different codes in the order in which they first come."""
    _, firsts, members = np.unique(codes, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[members]


@dataclass
class Frame:
    name: str
    columns: dict[str, Column]
    places: Any = ()  # of each row in its file
    has_header: bool = True
    separator: str = ""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    decimal: str | None = "."

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def place(self, row: int) -> str:
        return f"{self[FILE].cells[row]}, {self.places[row]}" if FILE in self.columns else self.places[row]

    def where(self, row: int) -> str:
        return f"{self.name}, {self.place(row)}"

    @cached_property
    def own(self) -> list[str]:
        """The columns that do not come from the files' paths."""
        return [name for name in self.columns if not re.fullmatch(r"\{\w+\}", name)]

    @cached_property
    def _matchers(self) -> tuple[Callable[[str], list[str]], ...]:
        return name_matcher(self.columns), name_matcher(self.own, name_key)

    def match(self, name: str) -> str | None:
        """Returns the column of that name, whatever its letter case, spaces and punctuation."""
        found = self._matchers[0](name) or (self._matchers[1](name) if name[:1] != "{" else [])
        return found[0] if len(found) == 1 else self.own[-1] if name == "last" else None

    def find(self, name: str) -> str:
        if (found := self.match(name)) is None:
            hint = did_you_mean(name, self.own) if self.has_header else "; --column-names gives them names"
            raise InputError(f"{self.name}: no column {name!r}; the columns are {list_names(self.own)}{hint}")
        return found

    def codes(self, *names: str | None) -> np.ndarray:
        """Numbers the rows by their cells in these columns."""
        codes = np.zeros(len(self), int)
        for own in (self[name].codes for name in names if name):
            codes = renumbered(codes * len(self) + own) if codes.any() else own
        return codes

    def variety(self, *names: str | None) -> int:
        return self.codes(*names).max(initial=-1) + 1

    def changes(self, name: str, *within: str | None) -> float:
        """Returns the share of rows at which a column changes, among rows that agree in the columns `within`."""
        rows, groups = self[name].filled, self.codes(*within)
        rows = rows[groups[rows].argsort(kind="stable")]
        return np.sum((np.diff(self[name].codes[rows]) != 0) & (np.diff(groups[rows]) == 0)) / max(1, len(rows) - 1)

    def numbers(self, name: str) -> np.ndarray:
        column = self[name]
        cells = [text.removesuffix(column.unit) for text in column.texts] if column.unit else column.cells.tolist()
        return read_numbers(cells, lambda row: f"{self.where(row)}, column {shown(name)}", self.decimal)


def frame_of(name: str, parts: Iterable[tuple[Table, dict[str, str]]]) -> Frame:
    """Joins tables, each with the fields of its path. A column that a table lacks is empty in its rows."""
    pieces: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
    frame, places, count = Frame(name, {}), [], 0
    for table, fields in parts:
        own_places, *arrays = _arrays_of(table)
        earlier = name_matcher(set(pieces) - {*table.columns})
        columns = {(earlier(name) or [name])[0]: cells for name, cells in zip(table.columns, arrays, strict=True)}
        columns |= {key: np.array([value], object).repeat(len(own_places)) for key, value in fields.items()}
        for key, cells in columns.items():
            pieces[key].append((count, cells))
        places.append(own_places)
        if len(own_places) or not count:  # files with different separators have all of them
            frame.has_header, frame.class_names = table.has_header, table.class_names
            frame.separator += table.separator * (table.separator not in frame.separator)
        count += len(own_places)
    for key in list(pieces):
        cells = np.full(count, "", object if any(piece.dtype == object for _, piece in pieces[key]) else "T")
        for start, piece in pieces.pop(key):
            cells[start : start + len(piece)] = piece
        frame.columns[key] = Column(key, cells)
    frame.places = np.concatenate(places)
    return frame


def _arrays_of(table: Table) -> list[np.ndarray]:
    """Returns the places and then each column. NumPy's strings take a quarter of the memory of Python's."""

    def array(cells: tuple[Any, ...]) -> np.ndarray:
        filled = ("" if cell is None or cell != cell else cell for cell in cells)
        return np.array(cells, "T") if table.separator else np.fromiter(filled, object, len(cells))

    for name in (name for name, count in Counter(table.columns).items() if name and count > 1):
        table.find_column(name)  # refuses it
    rows, chunks = iter(table.cells() if table.cells else ()), [[array(())] * (1 + len(table.columns))]
    while chunk := [(place, *cells) for place, cells in islice(rows, 1 + _CHUNK_CELLS // len(chunks[0]))]:
        chunks.append(list(map(array, zip(*chunk, strict=True))))
    places, *arrays = map(np.concatenate, zip(*chunks, strict=True))
    if not (table.separator and len(places)):
        return [places, *arrays]
    ends = sorted({*range(len(places))[:10], *range(len(places))[-10:]})
    is_closed = 2 * sum(arrays[-1][row].endswith((";", ",")) for row in ends) > len(ends)
    if is_closed or (len(arrays) > 2 and all(len(arrays[-1][row].split()) < 2 for row in ends)):
        arrays[-1] = np.strings.rstrip(arrays[-1], ";, " if is_closed else ";")  # the mark that closes a row
    notes = find_notes(table.name, [Row(places[row], [cells[row] for cells in arrays]) for row in ends])
    noted = [row for row in ends if places[row] in notes]
    return [np.delete(cells, noted) if noted else cells for cells in (places, *arrays)]
