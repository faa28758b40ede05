"""Reads the steps of a recording from a live stream, each as soon as its line has come, in constant memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, tee
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ..tables.delimited import split_line, trimmed
from ..tables.number_cells import parse_number, read_numbers
from ..tables.table import Row, Table, list_names, matching_names
from .columns import ID_NAMES, LABEL_NAMES, SUBJECT_NAME, TIME_NAMES
from .evidence import plain_name
from .examples import NO_COLUMN, Expected, Layout


class Step(NamedTuple):
    values: np.ndarray  # float64 [channels] in the model's order, with NaN for what is missing
    time: str | None  # as the stream has it
    id: str | None  # a new one starts another recording


def read_steps(name: str, lines: Iterable[str], layout: Layout, expected: Expected) -> Iterator[Step]:
    """A first line without a number is a header. Without one, the columns are "1", "2", ..."""
    numbered = ((f"line {number}", line.lstrip("\ufeff")) for number, line in enumerate(lines, 1))
    filled = ((place, line) for place, line in numbered if line.strip())
    if (first := next(filled, None)) is None:
        return
    delimiter = next((mark for mark in "\t;|," if mark in first[1]), None)
    rows = (Row(place, split_line(line, delimiter)) for place, line in chain([first], filled))
    top = next(rows)
    is_header = all(parse_number(cell) is None for cell in top.values if cell.strip())
    cells = trimmed(top.values) if len(trimmed(top.values)) >= (expected.channels or 0) else top.values
    table = Table(name, [cell.strip() if is_header else str(at) for at, cell in enumerate(cells, 1)], lambda _: ())
    time, series, channels = _roles(table, layout, expected)

    def record(row: Row) -> tuple[str, dict[str, str]]:
        if not len(trimmed(row.values)) <= len(cells) <= len(row.values):
            raise InputError(f"{name}, {row.place}: {len(row.values)} field(s), but {top.place} has {len(cells)}")
        return row.place, dict(zip(table.columns, map(str.strip, row.values), strict=False))

    # A logger that restarts prints its header again.
    data = (row for row in rows if row.values != top.values) if is_header else chain([top], rows)
    records, copies = tee(map(record, data))
    numbers = read_numbers(name, (Row(place, [one[key] for key in channels]) for place, one in copies), channels)
    for values, (_, one) in zip(numbers, records, strict=True):
        yield Step(values, one[time] if time else None, one[series] if series else None)


def _roles(table: Table, layout: Layout, expected: Expected) -> tuple[str | None, str | None, list[str]]:
    """The time, the id and the channels. There are no values to go by yet, so the model's names decide."""
    wanted = expected.channel_names or ()
    known = [match for name in wanted for match in matching_names(name, table.columns)[:1]]

    def role(given: str | None, hint: str | None, usual: tuple[str, ...]) -> str | None:
        if given is not None:
            return None if given == NO_COLUMN else table.columns[-1] if given == "last" else table.find_column(given)
        found = [name for name in table.columns if name == hint or plain_name(name) in usual]
        return next((name for name in found if name not in known), None)

    time = role(layout.time_column, expected.layout.time_column, TIME_NAMES)
    subjects = tuple(filter(SUBJECT_NAME.fullmatch, map(plain_name, table.columns)))
    series = role(layout.id_column, expected.layout.id_column, ID_NAMES) or role(layout.id_column, None, subjects)
    label = role(layout.label_column, expected.layout.label_column, LABEL_NAMES)
    taken = {"", time, series, label, *map(table.find_column, layout.ignored_columns)}
    free = [name for name in table.columns if name not in taken]
    if wanted and len(known) == len(wanted) and not taken.intersection(known):
        return time, series, list(map(table.find_column, known))
    if len(free) != expected.channels or (known and table.columns[0] != "1"):
        takes = f"{expected.channels} channel(s) {list_names(wanted)}".strip()
        advice = "start with a header that names them, or pass --time-column or --ignore-column"
        raise InputError(f"{table.name}: has the columns {list_names(free)}, but the model takes {takes}; {advice}")
    return time, series, list(map(table.find_column, free))
