"""Infers a table's schema, in training only. A role that flags and names leave open goes to the only candidate."""

import logging
import re
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tattention_runtime.arrays import unix_unit
from tattention_runtime.data.tables.table import SAMPLE_ROWS, Row, fold_name, list_names, table_of
from tattention_runtime.data.text.column import TEXT_COLUMNS, guess_text_column, is_prose
from tattention_runtime.errors import InputError

from .channels import counts_rows, infer_channels
from .frame import FILE, LISTED, NUMBERS, WORDS, Frame
from .roles import ALARMS, SUBFOLDER, TASKS, find_roles, form_of, free_columns, named
from .schema import LISTS, LONG, NO_COLUMN, TEXT, WIDE, Expected, Layout, Schema
from .wide import wide_steps

logger = logging.getLogger(__name__)

_PLACES = ("(site|location|place|city|country|region|plant|station|lab|hospital|machine|operator)(_name|_id)?",)
_BARE_LIST = re.compile(r"\s*[({]?(-?[\d.]++(e[-+]?\d+)?([,;] ?| +)){4}[-\d.]")


def infer(frame: Frame, layout: Layout, expected: Expected, base: Schema) -> Schema:
    """`base` holds what was settled while the files were opened."""
    roles = find_roles(frame, layout, base)
    text = text_column(frame, roles, layout, expected)
    roles = replace(roles, form=TEXT if text else form_of(frame, roles, layout), column=text)
    if roles.form == LONG and not (roles.recording or layout.window):
        cause = f"has the times {roles.time[-1]!r}, but nothing that names each row's series"
        others = [name for name in free_columns(frame, roles) if frame[name].can_name]
        _ask(frame, cause, "--id-column", others, ", or none if each row is a whole series; or cut it with --window")
    if roles.label is None and layout.label_column is None:
        roles = replace(roles, label=_label(frame, roles, layout, expected))
    values = free_columns(frame, roles)
    if roles.form == LONG:
        roles = infer_channels(frame, roles, layout)
    elif roles.form == WIDE:
        roles = _with_steps(frame, roles, layout, values)
    elif roles.form == LISTS:
        lists = [frame.find(layout.column)] if layout.column else [one for one in values if frame[one].kind == LISTED]
        roles = replace(roles, column=lists[0]) if len(lists) == 1 else replace(roles, channels=lists)
    if roles.form in (TEXT, LISTS):
        unused = [name for name in values if name not in (roles.column, *roles.channels)]
        roles = replace(roles, left_out=roles.left_out | dict.fromkeys(unused, "not the input"))
    # What the user has switched off must not come back by its name.
    flags = {"subject": layout.group_column, "recording": layout.id_column, "time": layout.time_column}
    off: dict[str, Any] = {"subject": NO_COLUMN, "recording": [NO_COLUMN], "time": [NO_COLUMN]}
    return replace(roles, **{role: off[role] for role in flags if flags[role] == NO_COLUMN})


def _ask(frame: Frame, cause: str, flag: str, candidates: list[str], more: str = "") -> NoReturn:
    raise InputError(f"{frame.name}: {cause}; pass {flag} with one of {list_names(candidates or frame.own)}{more}")


def text_column(frame: Frame, roles: Schema, layout: Layout, expected: Expected) -> str | None:
    """Returns None if the table holds series."""
    free = free_columns(frame, roles)
    words, numbers = ([name for name in free if frame[name].kind == kind] for kind in (WORDS, NUMBERS))
    for name in words if len(numbers) < 2 and not roles.time else ():
        if all(_BARE_LIST.match(str(cell)) for cell in frame[name].sample):
            raise InputError(f"{frame.name}: column {name!r} holds lists without brackets; write them as [0.5, 1.2]")
    if layout.column:
        return name if frame[name := frame.find(layout.column)].kind == WORDS or expected.is_text else None
    texts = [name for name in words if fold_name(name) in TEXT_COLUMNS]
    prose = [name for name in words if is_prose(frame[name].sample) and not frame[name].can_name]
    has_series = len(numbers) > 2 + len(words) or form_of(frame, roles, layout) == LISTS or layout.window
    has_steps = numbers and (roles.time or FILE in frame.columns) and roles.recording
    has_only_labels = len(numbers) + bool(roles.label or roles.time) < 2 and all(frame[one].can_name for one in numbers)
    if not words or not (texts or expected.is_text or (not (has_series or has_steps) and (prose or has_only_labels))):
        return None
    candidates = list(dict.fromkeys(texts + prose)) or [max(words, key=frame.variety)]
    rows = (Row("", [frame[name].cells[row] for name in candidates]) for row in range(len(frame))[:SAMPLE_ROWS])
    return guess_text_column(table_of(frame.name, candidates, rows), candidates)


def _label(frame: Frame, roles: Schema, layout: Layout, expected: Expected) -> str | None:
    """Where no labels are needed, a column of numbers holds them only if its name or its place says so."""
    kept = {roles.column, *map(frame.find, filter(None, [*layout.kept_columns, layout.column]))}
    free, is_long = [name for name in free_columns(frame, roles) if name not in kept], roles.form == LONG

    def lasts(name: str, may_change: object) -> bool:
        return not is_long or frame.changes(name, *roles.recording, roles.sensor) <= (0.2 if may_change else 0)

    def is_confirmed(name: str) -> bool:
        if frame[name].plain == "y" and (frame[name].kind == LISTED or (is_long and frame.match("x"))):
            return False
        is_per_step = expected.is_regression and layout.window
        return bool(frame[name].kind == WORDS or is_per_step or lasts(name, frame[name].can_name))

    def holds_classes(name: str) -> bool:
        most = max(2, 0.75 * len(frame)) if is_long or frame[name].kind == WORDS else min(20, max(2, len(frame) / 2))
        return frame[name].can_name and 1 < frame.variety(name) <= most and lasts(name, layout.window)

    declared = [name for name in free if name in frame.class_names][-1:] or [SUBFOLDER] * (SUBFOLDER in frame.columns)
    found = list(filter(is_confirmed, named(frame, free, TASKS))) or declared
    if not found and not expected.needs_labels:
        alarms = [name for name in named(frame, free, ALARMS) if frame[name].can_name]
        words = [name for name in free if frame[name].kind == WORDS and holds_classes(name)]
        if not (found := alarms or words or (_label_ends(frame, free) if roles.form == WIDE else [])):
            return None
    elif not found and roles.form == WIDE and not frame.has_header:
        ends = [name for name in dict.fromkeys(free[:1] + free[-1:]) if len(frame[name].filled) > len(frame) / 2]
        numbers = [name for name in ends if expected.is_regression or frame[name].can_name]
        found = [name for name in ends if frame[name].kind == WORDS] or numbers
        if frame.separator in "\t " and found[:1] == free[:1]:  # as in the UCR archive
            return found[0]
        found = [name for name in found if len(found) == 1 or not counts_rows(frame, name)]
    elif not found:
        steps = {name for own in wide_steps(free).values() for name in own} if roles.form == WIDE else set()
        found = [name for name in free if name not in steps and holds_classes(name)]
        lasting = [name for name in free if is_long and frame[name].kind == NUMBERS and lasts(name, False)]
        is_doubtful = found == named(frame, found, _PLACES) or any(not frame[name].can_name for name in lasting)
        if len(found) == 1 and frame.has_header and (expected.is_regression or is_doubtful):
            _ask(frame, "no column is named like a label", "--label-column", free)
    if len(found) != 1:
        cause = "cannot tell which column holds the labels" if found else "found no labels"
        more = ", or name a {label} in --path-pattern" * (FILE in frame.columns)
        more += ", or none" * (not expected.needs_labels)
        _ask(frame, cause, "--label-column", found, more + ", or give --column-names" * (not frame.has_header))
    return found[0]


def _label_ends(frame: Frame, free: list[str]) -> list[str]:
    """Returns the first and last columns of a table without a header, if they hold far fewer values than a step."""
    if frame.has_header or len(free) < 3:
        return []
    most = frame.variety(free[len(free) // 2]) / 2
    ends = [name for name in (free[0], free[-1]) if len(frame[name].filled) > len(frame) / 2]
    ends = [name for name in ends if frame[name].can_name and frame.variety(name) <= most]
    return ends[:1] if frame.separator in "\t " else ends  # as in the UCR archive


def _with_steps(frame: Frame, roles: Schema, layout: Layout, values: list[str]) -> Schema:
    kept, reason = set(map(frame.find, layout.kept_columns)), "not numbered as the steps are"
    if not (channels := wide_steps(values) if frame.has_header else {}):
        free = [name for name in values[: None if frame.has_header else 1] if name not in kept]
        idle = [name for name in free if _names_rows(frame, name)]
        channels, reason = {"": [name for name in values if name not in idle]}, "names or counts the rows"
        runs = [name for name in free if frame[name].can_name and frame.changes(name) < 0.25 and not layout.id_column]
        if runs := [name for name in runs if frame.variety(name, roles.label) == frame.variety(name) > 2]:
            _ask(frame, "cannot tell whether each row is a step or a whole series", "--id-column", runs, ", or none")
        if frame.has_header and len(channels[""]) > 1:
            message = "%s: each row is read as one series, of the steps %s; if each is a step, pass --window"
            logger.warning(message, frame.name, list_names(channels[""]))
    if len(set(map(len, channels.values()))) > 1:
        found = list_names(f"{steps[0]} ({len(steps)})" for steps in channels.values())
        raise InputError(f"{frame.name}: the channels have different numbers of columns: {found}; see --ignore-column")
    steps = set(np.ravel(list(channels.values())))
    if kept - steps:
        raise InputError(f"{frame.name}: --keep-column cannot add a column to the numbered steps of a wide table")
    left_out = roles.left_out | {name: reason for name in values if name not in steps}
    recorded = list(channels.values()) if frame.has_header and steps else []
    return replace(roles, steps=recorded, channels=list(channels) if len(channels) > 1 else [], left_out=left_out)


def _names_rows(frame: Frame, name: str) -> bool:
    column = frame[name]
    is_stamp = column.kind == NUMBERS and unix_unit(column.values) and (np.diff(column.values) > 0).all()
    return bool(column.kind == WORDS or column.plain.endswith("_id") or is_stamp or counts_rows(frame, name))
