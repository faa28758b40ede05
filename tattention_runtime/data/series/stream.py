"""Reads the steps of a recording from a live stream, each as soon as its line has come, in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, tee
from typing import NamedTuple

import numpy as np

from tattention_runtime.data.tables.delimited import split_line, trimmed
from tattention_runtime.data.tables.number_cells import parse_value, read_numbers
from tattention_runtime.data.tables.table import Row, Table, list_names, name_matcher, numbered
from tattention_runtime.errors import InputError

from .columns import find_roles
from .evidence import names_of
from .examples import Expected, Layout


class Step(NamedTuple):
    values: np.ndarray  # float64 [channels] in the model's order, with NaN for what is missing
    time: str | None  # as the stream has it
    id: str | None  # a new one starts another recording


def read_steps(name: str, lines: Iterable[str], layout: Layout, expected: Expected) -> Iterator[Step]:
    """A first line without a number is a header. With no values to go by yet, its names and the model's decide."""
    unmarked = ((f"line {number}", line.lstrip("\ufeff")) for number, line in enumerate(lines, 1))
    filled = ((place, line) for place, line in unmarked if line.strip())
    if (first := next(filled, None)) is None:
        return
    delimiter = next((mark for mark in "\t;|," if mark in first[1]), None)
    rows = (Row(place, split_line(line, delimiter)) for place, line in chain([first], filled))
    top = next(rows)
    is_header = all(parse_value(cell) is None for cell in top.values if cell.strip())
    cells = trimmed(top.values) if len(trimmed(top.values)) >= (expected.channels or 1) else top.values
    table = Table(name, list(map(str.strip, cells)) if is_header else numbered(len(cells)))
    roles = find_roles(table, layout, replace(expected, per_step=True, needs_labels=False))
    channels, wanted = names_of(roles.values), expected.channel_names or ()
    known = [found[0] for found in map(name_matcher(channels), wanted) if found]
    if wanted and len(known) == len(wanted):
        channels = known
    elif len(channels) != expected.channels or (known and is_header):
        takes = f"{expected.channels} channel(s) {list_names(wanted)}".strip()
        advice = "start with a header that names them, or pass --time-column or --ignore-column"
        raise InputError(f"{name}: has the columns {list_names(channels)}, but the model takes {takes}; {advice}")

    def record(row: Row) -> tuple[str, dict[str, str]]:
        if not len(trimmed(row.values)) <= len(cells) <= len(row.values):
            raise InputError(f"{name}, {row.place}: {len(row.values)} field(s), but {top.place} has {len(cells)}")
        return row.place, dict(zip(table.columns, map(str.strip, row.values), strict=False))

    # A logger that restarts prints its header again.
    data = (row for row in rows if row.values != top.values) if is_header else chain([top], rows)
    records, copies = tee(map(record, data))
    numbers = read_numbers(name, (Row(place, [one[key] for key in channels]) for place, one in copies), channels)
    for values, (_, one) in zip(numbers, records, strict=True):
        yield Step(values, one[roles.time.name] if roles.time else None, one[roles.ids[0].name] if roles.ids else None)
