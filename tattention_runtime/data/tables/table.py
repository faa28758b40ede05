"""What every table format is read into, and how its columns are found by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from tattention_runtime.errors import InputError, did_you_mean, one_line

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
    records: Callable[[Sequence[str]], Iterable[Record]] = lambda wanted: ()  # takes the columns that are wanted
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for the columns that the file calls classes
    shuffled: "Callable[[int], Table] | None" = None  # from a seed; only a streamed data set has one
    separator: str = ""  # of a CSV file or a sheet, whose cells are all text
    has_header: bool = True
    cells: Callable[[], Iterable[tuple[str, list[Any]]]] | None = None  # whole rows, faster than `records`

    def rows(self, columns: Sequence[str], may_lack: bool = False) -> Iterator[Row]:
        """In JSON, each record spells its own names. With `may_lack`, a field that it does not have is null."""
        wanted = set(columns)
        for place, record in self.records(columns):
            if not record.keys() >= wanted:
                matches = name_matcher(record)
                record = record | {name: record[keys[0]] for name in columns if len(keys := matches(name)) == 1}
                if not may_lack and (lacking := [name for name in columns if name not in record]):
                    cause = f"no field {lacking[0]!r}; this record has {list_names(record)}"
                    raise InputError(f"{self.name}, {place}: {cause}")
            yield Row(place, list(map(record.get, columns)))

    def in_order(self, seed: int | None) -> "Table":
        return self.shuffled(seed) if self.shuffled and seed is not None else self

    @cached_property
    def sample(self) -> dict[str, list[Any]]:
        records = [record for _, record in islice(self.records(self.columns), SAMPLE_ROWS)]
        return {name: [record.get(name) for record in records] for name in self.columns}

    @cached_property
    def matches(self) -> Callable[[str], list[str]]:
        return name_matcher(self.columns)

    def find_column(self, wanted: str) -> str:
        if len(matches := self.matches(wanted)) > 1:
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


def table_of(name: str, columns: list[str], rows: Iterable[Row]) -> Table:
    """For rows that are kept in memory."""
    records = []
    for place, cells in rows:
        if len(cells) != len(columns):
            raise InputError(f"{name}, {place}: {len(cells)} field(s), but the table has {len(columns)} columns")
        records.append((place, dict(zip(columns, cells, strict=True))))
    return Table(name, columns, lambda wanted: records)


def numbered(count: int) -> list[str]:
    """The names of columns that have none."""
    return [str(number + 1) for number in range(count)]


def fold_name(name: str) -> str:
    """A column name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def name_matcher(names: Iterable[str], key: Callable[[str], str] = fold_name) -> Callable[[str], list[str]]:
    """Finds the names equal to a wanted one, or failing that, those with the same `key`."""
    alike = defaultdict(list)
    for name in names:
        alike[key(name)].append(name)
    return lambda wanted: [name for name in alike[key(wanted)] if name == wanted] or alike[key(wanted)]


def matching_names(wanted: str, names: Iterable[str]) -> list[str]:
    return name_matcher(names)(wanted)


def shown(cell: object) -> str:
    return one_line(repr(cell), 60)


def list_names(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - _LISTED_NAMES} more" if len(listed) > _LISTED_NAMES else ""
    return ", ".join(map(shown, listed[:_LISTED_NAMES])) + more
