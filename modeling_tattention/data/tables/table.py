"""What every table format is read into, and how its columns are found by name."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from modeling_tattention.errors import InputError, did_you_mean, one_line

SAMPLE_ROWS = 200  # how many rows are looked at to guess a layout or a column
_LISTED_NAMES = 20


class Row(NamedTuple):
    place: str  # for messages: "line 7" or "row 7", counted from 1
    values: list[Any]


@dataclass(frozen=True)
class Table:
    """Named columns. Each call of `rows(columns)` streams those columns' values from the start."""

    name: str
    columns: list[str]
    rows: Callable[[Sequence[str]], Iterator[Row]]
    shuffled: "Callable[[int], Table] | None" = None  # from a seed; only a streamed data set has one
    first_records: list[dict[str, Any]] | None = None  # only for JSON, whose records need not have every column
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns that store a class by its number

    def find_column(self, wanted: str) -> str:
        matches = matching_names(wanted, self.columns)
        if len(matches) > 1:
            raise InputError(f"{self.name}: {len(matches)} columns are named {wanted!r}; rename all but one")
        if not matches:
            hint = did_you_mean(wanted, self.columns)
            raise InputError(f"{self.name}: no column {wanted!r}; the columns are {list_names(self.columns)}{hint}")
        return matches[0]


def fold_name(name: str) -> str:
    """A column name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def matching_names(wanted: str, names: Collection[str]) -> list[str]:
    """The names equal to `wanted`, or failing that, those that differ from it only in letter case and spacing."""
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if fold_name(name) == fold_name(wanted)]


def list_names(names: Iterable[str]) -> str:
    shown = [repr(one_line(name, 60)) if name.strip() else "''" for name in names]
    more = f" and {len(shown) - _LISTED_NAMES} more" if len(shown) > _LISTED_NAMES else ""
    return ", ".join(shown[:_LISTED_NAMES]) + more
