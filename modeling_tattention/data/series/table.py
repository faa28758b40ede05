"""Reads series from a table: a row for each series (wide, or with lists), or a row for each step (long)."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...errors import InputError
from ..tables.number_cells import read_numbers
from ..tables.table import Row, Table, fold_name, list_names, matching_names, shown
from .columns import SUBJECT_NAME, Columns, name_steps, repeat
from .evidence import as_numbers, counts_rows, holds_lists, plain_name
from .examples import NO_COLUMN, Examples, Expected, Layout, time_first
from .long import read_long
from .wide import wide_channels

logger = logging.getLogger(__name__)


def read_series_table(table: Table, columns: Columns, layout: Layout, expected: Expected) -> Examples:
    lists = [name for name in columns.values if holds_lists(table.sample[name])]
    if layout.column is not None or lists:
        chosen = layout.column or next(iter(matching_names(expected.layout.column or "", lists)), None)
        return _read_lists(table, columns, [table.find_column(chosen)] if chosen else lists, layout, expected)
    if not columns.values:
        raise InputError(f"{table.name}: no column is left for the values; it has {list_names(table.columns)}")
    is_long = expected.per_step or _is_long(table, columns, layout, expected)
    return (read_long if is_long else _read_wide)(table, columns, layout, expected)


def row_examples(table: Table, columns: Columns, inputs: list[Any], content: str, layout: Layout) -> Examples:
    """An example for each row."""
    rows = list(table.rows([*columns.ids, *([columns.label] if columns.label else [])]))
    labels = [cells[-1] for _, cells in rows] if columns.label else None
    ids = ["/".join(str(cell).strip() for cell in cells[: len(columns.ids)] if cell is not None) for _, cells in rows]
    examples = Examples(table.name, [row.place for row in rows], inputs, labels, ids=ids if columns.ids else None)
    return replace(examples, layout=layout, roles=columns.describe(content))


def _is_long(table: Table, columns: Columns, layout: Layout, expected: Expected) -> bool:
    if columns.time is None and name_steps(columns.values):
        return False  # an id that repeats there names a subject, not a series
    channels = set(map(fold_name, expected.channel_names or ()))
    has_channels = bool(channels) and channels <= set(map(fold_name, columns.values))
    if columns.ids and repeat(table, columns.ids):
        if columns.time is None and layout.time_column != NO_COLUMN:
            message = "%s: rows with the same %s are the steps of one series; if each is one, pass --id-column none"
            logger.warning(message, table.name, list_names(columns.ids))
        return True
    if columns.ids or (has_channels and columns.label is None):  # series of one step, or one recording
        return has_channels
    if columns.time is not None and NO_COLUMN not in (layout.id_column, expected.layout.id_column):
        raise InputError(
            f"{table.name}: has the times {columns.time!r}, but nothing that names each row's series; pass --id-column "
            f"with one of {list_names(columns.values)}, or --id-column {NO_COLUMN} if each row is a whole series"
        )
    return False


def _read_wide(table: Table, columns: Columns, layout: Layout, expected: Expected) -> Examples:
    channels = wide_channels(columns.values)
    if expected.is_first_release:  # it took quarters and months for channels or plain names, and sorted weeks and hours
        plain = wide_channels(columns.values, by_calendar=False) or {"": columns.values}
        channels = max(plain, channels, key=lambda one: (len(one) == expected.channels, sum(map(len, one.values()))))
    elif expected.channels:
        channels = max(channels, {"": columns.values}, key=lambda one: len(one) == expected.channels)
    elif not channels:
        idle = [name for name in columns.values if name not in columns.kept and _names_rows(table, name)]
        columns = columns.without(dict.fromkeys(idle[: len(columns.values) - 1], "names or counts the rows"))
        if len(columns.values) > 1:
            logger.warning(
                "%s: each row is read as one series, of the steps %s", table.name, list_names(columns.values)
            )
    channels = channels or {"": columns.values}
    if len(set(map(len, channels.values()))) > 1:
        found = list_names(f"{steps[0]} ({len(steps)})" for steps in channels.values())
        raise InputError(f"{table.name}: the channels have different numbers of columns: {found}; see --ignore-column")
    names = [name for steps in channels.values() for name in steps]
    others = set(columns.values) - set(names)
    if others.intersection(map(table.find_column, layout.kept_columns)):
        raise InputError(f"{table.name}: --keep-column cannot add a column to the numbered steps of a wide table")
    columns = columns.without({name: "not numbered as the steps are" for name in columns.values if name in others})
    inputs = [values.reshape(len(channels), -1).T for values in read_numbers(table.name, table.rows(names), names)]
    spans = ", ".join(f"{steps[0]!r} to {steps[-1]!r}" for steps in list(channels.values())[:20])
    # A model does not know the names of its steps, so it must remember what was left out.
    ignored = [name for name in columns.left_out if name and not name.isdecimal()]
    layout = replace(layout, ignored_columns=list(dict.fromkeys(layout.ignored_columns + ignored)))
    examples = row_examples(table, columns, inputs, f"steps {spans}", layout)
    return replace(examples, channel_names=list(channels) if len(channels) > 1 else None)


def _names_rows(table: Table, name: str) -> bool:
    return bool(SUBJECT_NAME.fullmatch(plain_name(name))) or counts_rows(as_numbers(table.sample[name]))


def _read_lists(table: Table, columns: Columns, names: list[str], layout: Layout, expected: Expected) -> Examples:
    """One column of flat or nested lists, or a column of flat lists for each channel."""
    shapes: list[tuple[Any, ...]] = []

    def flattened(row: Row) -> Row:
        lists = [
            _as_list(cell, f"{table.name}, {row.place}, column {shown(name)}")
            for name, cell in zip(names, row.values, strict=True)
        ]
        items = lists if len(names) > 1 else lists[0]
        sizes = {len(item) if isinstance(item, list) else None for item in items} or {None}
        if len(sizes) > 1:
            span = f"from {min(size or 1 for size in sizes)} to {max(size or 1 for size in sizes)} values"
            advice = "every step needs every channel; write null for a missing value"
            raise InputError(f"{table.name}, {row.place}: its lists hold {span}, but {advice}")
        shapes.append((len(items), *sizes - {None}))
        return Row(row.place, items if None in sizes else [cell for item in items for cell in item])

    inputs = [values.reshape(shapes[-1]) for values in read_numbers(table.name, map(flattened, table.rows(names)))]
    columns = columns.without({name: "not the series" for name in columns.values if name not in names})
    examples = row_examples(table, columns, inputs, f"series {list_names(names)}", layout)
    if len(names) == 1:
        return time_first(examples, expected)
    return replace(examples, inputs=[series.T for series in inputs], channel_names=names)


def _as_list(cell: Any, where: str) -> list[Any]:
    if isinstance(cell, str):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell)
        if "," not in text:  # as NumPy prints an array
            text = re.sub(r"(?<=[\w\]])\s+(?=[-\w\[])", ",", re.sub(r"(?<=\d)\.(?![\d.])", "", text))
        with suppress(ValueError, RecursionError):
            cell = json.loads(re.sub(r"\b(nan|None)\b", "null", text))
    if not isinstance(cell, list):
        raise InputError(f"{where}: {shown(cell)} is not a list of numbers")
    return cell
