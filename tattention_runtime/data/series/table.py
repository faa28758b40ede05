"""Reads examples from a table: a row for each text or series (wide, or with lists), or a row for each step (long)."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tattention_runtime.data.tables.number_cells import read_numbers
from tattention_runtime.data.tables.table import Row, Table, fold_name, list_names, matching_names, shown
from tattention_runtime.errors import InputError

from .columns import ID_NAMES, Roles, find_roles, name_steps, unnamed_id
from .evidence import is_list, joined, names_of, read_values, repeat
from .examples import NO_COLUMN, Examples, Expected, Layout, time_first
from .long import read_long
from .texts import read_text_column, text_column
from .wide import wide_channels

logger = logging.getLogger(__name__)


def read_table(table: Table, layout: Layout, expected: Expected) -> Examples:
    roles = find_roles(table, layout, expected)
    if expected.needs_labels and roles.label is None:
        raise InputError(f"{table.name}: found no labels; pass --label-column with one of {list_names(table.columns)}")
    if layout.label_column is None and roles.label and roles.label.name and not roles.label.name.isdecimal():
        layout = replace(layout, label_column=roles.label.name)
    if len(roles.ids) == 1 and roles.time and roles.ids[0].plain not in ID_NAMES:
        layout = replace(layout, id_column=roles.ids[0].name)  # a file of one series would not show it
    lists = _list_columns(roles, expected)
    if text := text_column(roles, layout, expected):
        texts = read_text_column(table, text)
        examples = _row_examples(roles.only([text], "not the text"), texts, f"text {text!r}", layout)
    elif layout.column is not None or lists:
        chosen = layout.column or next(iter(matching_names(expected.layout.column or "", lists)), None)
        examples = _read_lists(roles, [table.find_column(chosen)] if chosen else lists, layout, expected)
    else:
        roles.require_values()
        if _is_long(roles, layout, expected):
            examples = read_long(roles, layout, expected)
        elif name := _overlooked_id(roles, layout, expected):
            return read_table(table, replace(layout, id_column=name), expected)
        else:
            examples = _read_wide(roles, layout, expected)
    classes = roles.label and table.class_names.get(roles.label.name)
    return _with_class_names(examples, classes, expected) if classes else examples


def _list_columns(roles: Roles, expected: Expected) -> list[str]:
    """Beside the steps of a long or wide table, numbers without brackets are a note, such as a calibration."""
    lists = [column for column in roles.values if column.has_lists]
    others = names_of(column for column in roles.values if not column.has_lists)
    if lists and others and ((roles.time and repeat(*roles.ids)) or wide_channels(others, expected)):
        lists = [column for column in lists if any(isinstance(one, list) or "[" in str(one) for one in column.sample)]
    return names_of(lists)


def _row_examples(roles: Roles, inputs: list[Any], content: str, layout: Layout) -> Examples:
    labels, ids = roles.label.cells if roles.label else None, joined(roles.ids, "/") or None
    table, described = roles.table, roles.describe(content)
    return Examples(table.name, table.places, inputs, labels, ids=ids, layout=layout, roles=described)


def _is_long(roles: Roles, layout: Layout, expected: Expected) -> bool:
    if expected.per_step or (roles.time is None and name_steps(roles.values)):
        return expected.per_step  # an id that repeats beside t1, t2, ... names a subject, not a series
    name, channels = roles.table.name, set(map(fold_name, expected.channel_names or ()))
    has_channels = bool(channels) and channels <= set(map(fold_name, names_of(roles.values)))
    if repeat(*roles.ids):
        if roles.time is None and layout.time_column != NO_COLUMN:
            message = "%s: rows with the same %s are the steps of one series; if each is one, pass --id-column none"
            logger.warning(message, name, list_names(names_of(roles.ids)))
        return True
    if roles.ids or (has_channels and roles.label is None):  # series of one step, or one recording
        return has_channels
    if roles.time and NO_COLUMN not in (layout.id_column, expected.layout.id_column):
        raise InputError(
            f"{name}: has the times {roles.time.name!r}, but nothing that names each row's series; pass --id-column "
            f"with one of {list_names(names_of(roles.values))}, or --id-column none if each row is a whole series"
        )
    return False


def _overlooked_id(roles: Roles, layout: Layout, expected: Expected) -> str | None:
    """The id of a table that only its values show to be long. Beside numbered steps, it is merely named."""
    name = unnamed_id(roles) if layout.id_column is None and not expected.channels else None
    if name and wide_channels(names_of(roles.values), expected):
        message = "%s: each row is read as a series; if each %r is one, with a step on each row, pass --id-column"
        logger.warning(message, roles.table.name, name)
        return None
    return name


def _read_wide(roles: Roles, layout: Layout, expected: Expected) -> Examples:
    table, names = roles.table, names_of(roles.values)
    if not (channels := wide_channels(names, expected)) and not expected.channels:
        free = [column for column in roles.values if not column.is_kept]
        idle = [column.name for column in free if column.is_bookkeeping]
        roles = roles.without(dict.fromkeys(idle[: len(names) - 1], "names or counts the rows"))
        if len(names := names_of(roles.values)) > 1:
            logger.warning("%s: each row is read as one series, of the steps %s", table.name, list_names(names))
    channels = channels or {"": names}
    if len(set(map(len, channels.values()))) > 1:
        found = list_names(f"{steps[0]} ({len(steps)})" for steps in channels.values())
        raise InputError(f"{table.name}: the channels have different numbers of columns: {found}; see --ignore-column")
    steps = [name for own in channels.values() for name in own]
    if (set(names) - set(steps)).intersection(map(table.find_column, layout.kept_columns)):
        raise InputError(f"{table.name}: --keep-column cannot add a column to the numbered steps of a wide table")
    roles = roles.only(steps, "not numbered as the steps are")
    columns = {column.name: column for column in roles.values}
    inputs = [row.reshape(len(channels), -1).T for row in read_values(table, [columns[name] for name in steps])]
    spans = ", ".join(f"{own[0]!r} to {own[-1]!r}" for own in list(channels.values())[:20])
    examples = _row_examples(roles, inputs, f"steps {spans}", layout.ignoring(roles.left_out))
    return replace(examples, channel_names=list(channels) if len(channels) > 1 else None)


def _read_lists(roles: Roles, names: list[str], layout: Layout, expected: Expected) -> Examples:
    """One column of flat or nested lists, or a column of flat lists for each channel."""
    table = roles.table
    shapes: list[tuple[Any, ...]] = []

    def flattened(row: Row) -> Row:
        where = f"{table.name}, {row.place}"
        lists = [_as_list(cell, f"{where}, column {shown(name)}") for name, cell in zip(names, row.values, strict=True)]
        items = lists if len(names) > 1 else lists[0]
        sizes = {len(item) if isinstance(item, list) else None for item in items} or {None}
        if len(sizes) > 1:
            span = f"from {min(size or 1 for size in sizes)} to {max(size or 1 for size in sizes)} values"
            advice = "every step needs every channel; write null for a missing value"
            raise InputError(f"{where}: its lists hold {span}, but {advice}")
        shapes.append((len(items), *sizes - {None}))
        return Row(row.place, items if None in sizes else [cell for item in items for cell in item])

    inputs = [values.reshape(shapes[-1]) for values in read_numbers(table.name, map(flattened, table.rows(names)))]
    examples = _row_examples(roles.only(names, "not the series"), inputs, f"series {list_names(names)}", layout)
    if len(names) == 1:
        return time_first(examples, expected)
    return replace(examples, inputs=[series.T for series in inputs], channel_names=names)


def _as_list(cell: Any, where: str) -> list[Any]:
    if isinstance(cell, str) and ("[" in cell or is_list(cell)):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell)
        if "[" not in text:
            text = f"[{text.strip(' (){}').replace(';', ',')}]"
        if "," not in text:  # as NumPy prints an array
            text = re.sub(r"(?<=[\w\]])\s+(?=[-\w\[])", ",", re.sub(r"(?<=\d)\.(?![\d.])", "", text))
        with suppress(ValueError, RecursionError):
            cell = json.loads(re.sub(r"\b(nan|None)\b", "null", text))
    if not isinstance(cell, list):
        raise InputError(f"{where}: {shown(cell)} is not a list of numbers")
    return cell


def _with_class_names(examples: Examples, classes: list[str], expected: Expected) -> Examples:
    """`datasets` stores a class by its number, and -1 where there is none. A model may know only the numbers."""
    knows_numbers = expected.labels and not set(classes) & set(expected.labels)

    def name(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(name, label))
        return None if label not in range(len(classes)) else label if knows_numbers else classes[int(label)]

    labels = examples.labels or []
    known = [index for index, label in enumerate(labels) if label != -1]
    examples = replace(examples, labels=list(map(name, labels)) if known else None)
    if expected.needs_labels and 0 < len(known) < len(labels):
        logger.warning("%s: left out %d example(s) without a label (-1)", examples.name, len(labels) - len(known))
        return examples.select(known)
    return examples
