"""Reads a table's examples by a schema. Names decide which column is which, and what is missing is an error."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import read_numbers
from tattention_runtime.data.tables.table import Table, fold_name, list_names, shown
from tattention_runtime.errors import InputError

from .channels import counts_rows
from .examples import Examples, label_key, time_first
from .frame import LISTED, WORDS, Frame
from .infer import text_column
from .long import channel_sources, examples_of, read_long
from .roles import ALARMS, SUBFOLDER, TASKS, find_roles, form_of, free_columns, named, refuse_unknown_roles
from .schema import LISTS, LONG, READING, TEXT, Expected, Layout, Schema
from .stored import completed
from .wide import wide_steps

logger = logging.getLogger(__name__)


def apply(frame: Frame, schema: Schema, layout: Layout, expected: Expected) -> Examples:
    """The examples' own `schema` has the names that this table uses."""
    roles = find_roles(frame, layout, schema)
    if layout.label_column is None:
        roles = replace(roles, label=_label(frame, roles, schema, expected))
    if expected.needs_labels and roles.label is None:
        raise InputError(f"{frame.name}: found no labels; pass --label-column with one of {list_names(frame.own)}")
    roles = completed(frame, roles, layout, expected) if schema.reading < READING else roles
    form, rows = form_of(frame, roles, layout), np.arange(len(frame))
    has_channels = frame.has_header and _has_all(frame, [roles.channels])
    if schema.form == TEXT or expected.is_text:
        examples = examples_of(frame, roles, _texts(frame, roles, layout), rows)
    elif form == LISTS:
        examples = _read_lists(frame, roles, layout, expected)
    elif (form == LONG or has_channels) and not _has_all(frame, roles.steps):
        examples = read_long(frame, roles, expected.channels, bool(layout.window or schema.window))
        refuse_unknown_roles(frame, examples.schema, schema, layout)
    else:
        steps = _steps(frame, roles)
        values = np.stack([np.stack([frame.numbers(name) for name in own], 1) for own in steps], 2)
        examples = examples_of(frame, roles, list(values), rows)
    classes = frame.class_names.get(roles.label or "")
    return _with_class_names(examples, classes, expected) if classes else examples


def _has_all(frame: Frame, groups: list[list[str]]) -> bool:
    return any(groups) and all(frame.match(name) is not None for names in groups for name in names)


def _label(frame: Frame, roles: Schema, schema: Schema, expected: Expected) -> str | None:
    """A column that is known only by its position holds labels if it has the model's classes."""
    if roles.label and (frame.has_header or roles.label not in frame.own) and schema.label != "last":
        return roles.label
    inputs = {*map(frame.match, [*schema.channels, schema.column or "{}"])} if frame.has_header else set()
    free = [name for name in free_columns(frame, replace(roles, label=None)) if name not in inputs]
    is_ucr, spare = frame.separator in ("\t", " "), len(frame.own) - (schema.width or 0)
    spare -= bool(schema.width) and schema.label is None  # a detector's table may have had no column for labels
    spelling: Any = label_key if is_ucr or expected.needs_labels else str.strip
    known = set(map(spelling, expected.labels))
    subfolder = [name for name in frame.columns if name == SUBFOLDER]
    tasks = [name for name in named(frame, free, TASKS) if frame[name].plain != "y" or frame.match("x") not in free]
    tasks += named(frame, free, ALARMS) if schema.label is None and expected.needs_labels else []
    if frame.has_header and (found := [name for name in tasks if frame[name].kind != LISTED] or subfolder):
        return found[0]
    ends = [] if frame.has_header or (spare == -1 and not (is_ucr or expected.needs_labels)) else free[:1] + free[-1:]
    for name in (*filter(None, [roles.label]), *ends, *(name for name in free if frame[name].kind == WORDS)):
        is_known = [spelling(str(cell)) in known for cell in frame[name].sample]
        if 2 * sum(is_known) > len(is_known) and (spare != -1 or ends or frame[name].kind == WORDS):
            return name
    if expected.needs_labels or (spare == 0 and not frame.has_header):
        return roles.label or next(iter(subfolder + ends[:is_ucr]), None)
    return next((name for name in ends if frame[name].kind == WORDS and not expected.is_text), None)


def _texts(frame: Frame, roles: Schema, layout: Layout) -> list[str]:
    name = frame.match(roles.column) if roles.column and not layout.column else None
    if name is None or name == roles.label:
        name = text_column(frame, roles, layout, Expected(is_text=True))
    if name is None:
        raise InputError(f"{frame.name}: holds series, but the model reads text")
    table = Table(frame.name, [name])
    texts = [table.text(frame.place(row), name, cell).strip() for row, cell in enumerate(frame[name].cells.tolist())]
    if "" in texts:
        raise InputError(f"{frame.where(texts.index(''))}: column {name!r} holds '', not a text")
    return texts


def _steps(frame: Frame, roles: Schema) -> list[list[str]]:
    """Returns each channel's columns. Numbered steps may be more or fewer than in training."""
    free = free_columns(frame, roles)
    free = free[not (frame.has_header or roles.label) and bool(free) and counts_rows(frame, free[0]) :]
    numbered = wide_steps(free) if frame.has_header and roles.reading == READING else {}
    if _has_all(frame, roles.steps):
        own = [list(map(frame.find, names)) for names in roles.steps]
        if not {*np.ravel(own)} < {name for names in numbered.values() for name in names}:
            return own
    if not numbered and frame.has_header and (roles.steps or roles.channels):
        name = next(name for name in (*np.ravel(roles.steps).tolist(), *roles.channels) if frame.match(name) is None)
        raise InputError(
            f"{frame.name}: no column {name!r}; if it has another name here, pass --rename-column 'OTHER={name}'"
        )
    if roles.channels and len(numbered) > 1 and {*map(fold_name, roles.channels)} != {*numbered}:
        cause = f"has the channels {list_names(numbered)}, but the model takes {list_names(roles.channels)}"
        raise InputError(f"{frame.name}: {cause}; rename the columns")
    steps = [numbered[fold_name(name)] for name in roles.channels] if len(numbered) > 1 else []
    steps = steps or list(numbered.values()) or [free]
    if len(set(map(len, steps))) > 1 or not free:
        cause = "the channels have different numbers of columns" if free else "no column is left for the values"
        raise InputError(f"{frame.name}: {cause}")
    return steps


def _read_lists(frame: Frame, roles: Schema, layout: Layout, expected: Expected) -> Examples:
    """Reads one column of flat or nested lists, or a column of flat lists for each channel."""
    names = [name for name in free_columns(frame, roles) if frame[name].kind == LISTED]
    if layout.column or (roles.column and frame.match(roles.column) in names):
        names = [frame.find(layout.column or roles.column or "")]
    elif roles.channels and len(names) > 1:
        names = [source.column for source in channel_sources(frame, roles, None)[1]]

    def series(row: int) -> np.ndarray:
        where = frame.where(row)
        lists = [_as_list(frame[name].cells[row], f"{where}, column {shown(name)}") for name in names]
        items = lists if len(names) > 1 else lists[0]
        sizes = {len(item) if isinstance(item, list) else None for item in items} or {None}
        if len(sizes) > 1:
            span = f"from {min(size or 1 for size in sizes)} to {max(size or 1 for size in sizes)} values"
            advice = "every step needs every channel; write null for a missing value"
            raise InputError(f"{where}: its lists hold {span}, but {advice}")
        cells = items if None in sizes else [cell for item in items for cell in item]
        return read_numbers(cells, lambda at: f"{where}, value {at + 1}").reshape(len(items), *sizes - {None})

    inputs = [series(row).T if len(names) > 1 else series(row) for row in range(len(frame))]
    examples = examples_of(frame, roles, inputs, np.arange(len(frame)))
    return examples if len(names) > 1 else time_first(examples, layout.channels_first, expected)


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
    for track in (track for tracks in examples.recordings or () for track in tracks):
        track.labels = np.array(name(track.labels.tolist()), object)
    if expected.needs_labels and 0 < len(known) < len(labels):
        logger.warning("%s: left out %d example(s) without a label (-1)", examples.name, len(labels) - len(known))
        return examples.select(known)
    return examples
