"""What every table format is read into, and how its columns are found by name."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from ...errors import InputError, did_you_mean, one_line

SAMPLE_ROWS = 200  # how many rows are looked at to guess a layout or a column
_LISTED_NAMES = 20
_SURROGATE = re.compile("[\ud800-\udfff]")

Record = tuple[str, dict[str, Any]]  # its place, and its fields


class Row(NamedTuple):
    place: str  # for messages: "line 7" or "row 7", counted from 1
    values: list[Any]


@dataclass(frozen=True)
class Table:
    """Named columns, streamed from the start at each use."""

    name: str
    columns: list[str]
    # Takes the columns that are wanted. For a table of pairs it must be fit to pickle, to reach a DataLoader's workers.
    records: Callable[[Sequence[str]], Iterable[Record]]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for the columns that the file calls classes
    shuffled: "Callable[[int], Table] | None" = None  # from a seed; only a streamed data set has one

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for place, record in self.records(columns):
            yield Row(place, [record[name] if name in record else self._field(place, record, name) for name in columns])

    def cells(self, column: str) -> list[Any]:
        return [record.get(column) for _, record in self.records([column])]

    @cached_property
    def sample(self) -> dict[str, list[Any]]:
        records = [record for _, record in islice(self.records(self.columns), SAMPLE_ROWS)]
        return {name: [record.get(name) for record in records] for name in self.columns}

    def find_column(self, wanted: str) -> str:
        matches = matching_names(wanted, self.columns)
        if len(matches) > 1:
            raise InputError(f"{self.name}: {len(matches)} columns are named {wanted!r}; rename all but one")
        if not matches:
            hint = did_you_mean(wanted, self.columns)
            raise InputError(f"{self.name}: no column {wanted!r}; the columns are {list_names(self.columns)}{hint}")
        return matches[0]

    def text(self, place: str, column: str, cell: Any, advice: str = "") -> str:
        """A cell that must be text, or null."""
        where = f"{self.name}, {place}: column {column!r}"
        if not isinstance(cell, str | None):
            raise InputError(f"{where} holds {shown(cell)} ({type(cell).__name__}), not text{advice}")
        if cell and not cell.isascii() and (half := _SURROGATE.search(cell)):
            raise InputError(f"{where} holds {half[0]!r}, half of a Unicode surrogate pair")
        return cell or ""

    def _field(self, place: str, record: dict[str, Any], name: str) -> Any:
        """In JSON, each record spells its own names."""
        if len(keys := matching_names(name, record)) != 1:
            raise InputError(f"{self.name}, {place}: no field {name!r}; this record has {list_names(record)}")
        return record[keys[0]]


def table_of(name: str, columns: list[str], rows: Iterable[Row]) -> Table:
    """For rows that are kept in memory."""
    records = []
    for place, cells in rows:
        if len(cells) != len(columns):
            raise InputError(f"{name}, {place}: {len(cells)} field(s), but the table has {len(columns)} columns")
        records.append((place, dict(zip(columns, cells, strict=True))))
    return Table(name, columns, lambda wanted: records)


def fold_name(name: str) -> str:
    """A column name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def matching_names(wanted: str, names: Collection[str]) -> list[str]:
    """The names equal to `wanted`, or failing that, those that differ from it only in letter case and spacing."""
    return [name for name in names if name == wanted] or [
        name for name in names if fold_name(name) == fold_name(wanted)
    ]


def shown(cell: object) -> str:
    return one_line(repr(cell), 60)


def list_names(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - _LISTED_NAMES} more" if len(listed) > _LISTED_NAMES else ""
    return ", ".join(map(shown, listed[:_LISTED_NAMES])) + more
