"""Migrates what the releases with readings 1 to 3 stored of a table. They left the time and the steps to the header."""

import re
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from tattention_runtime.errors import InputError

from .frame import NUMBERS, WORDS, Frame
from .long import times_of
from .roles import SENSORS, form_of, free_columns, named
from .schema import IGNORED, READING, WIDE, Expected, Layout, Schema
from .stored_steps import stored_steps

_RARE_TIME = re.compile(r"'\[|[A-Z]{2,3}T\b|\d_\d\d-|'\d{4}:")  # spellings that the third reading was the first to know


def stored_schema(layout: dict[str, Any] | None, channels: list[str] | None, **windows: int | None) -> Schema:
    """Returns the schema of a config's `data_layout`. `channels` are the feature extractor's names."""
    known: dict[str, Any] = {"channels": channels or [], **windows}
    reading = READING if layout is None else layout.get("format_version", 1)
    if layout is None or reading == READING:
        names = {field.name for field in fields(Schema)}
        return Schema(**{name: value for name, value in (layout or {}).items() if name in names} | known)
    if reading > READING:
        raise InputError(f"the model reads tables in format {reading}, which this release does not: upgrade tattention")
    known |= {"recording": [layout["id_column"]]} if "id_column" in layout else {}
    known |= {"time": [layout["time_column"]]} if "time_column" in layout else {}
    known |= {"label": layout.get("label_column"), "column": layout.get("column"), "decimal": ".", "gaps": []}
    left_out = dict.fromkeys(layout.get("ignored_columns", ()), IGNORED)
    return Schema(left_out=left_out, channels_first=layout.get("channels_first"), reading=reading, **known)


def as_stored(schema: Schema) -> dict[str, Any]:
    """Returns a config's `data_layout`. The window and the stride have fields of their own there."""
    own = {key: value for key, value in vars(schema).items() if key not in ("window", "stride")}
    return {"format_version": READING} | own


def completed(frame: Frame, roles: Schema, layout: Layout, expected: Expected) -> Schema:
    """Adds what such a model took from the table at hand."""
    free = [name for name in free_columns(frame, roles) if name not in map(frame.match, roles.channels)]
    if form_of(frame, roles, layout) == WIDE and frame.has_header and len(free) > 1:
        channels = stored_steps(free, roles.reading, expected.channels) or {"": free}
        is_named = {*roles.channels} == {*channels}
        return replace(roles, steps=[channels[name] for name in (roles.channels if is_named else channels)])
    if None in map(frame.match, roles.channels):  # a column names them, and neither it nor their values are times
        free = [name for name in free if name not in named(frame, free, SENSORS)]
        values = [name for name in free if any(channel.endswith(f" {name}") for channel in roles.channels)]
        values = values or [name for name in free if frame[name].kind == NUMBERS][-1:]
        free = [name for name in free if name not in values]
    # All other columns of numbers were recorded as channels or as left out.
    for name in free if roles.channels and not (roles.time or layout.time_column) else ():
        with suppress(InputError):
            is_unread = roles.reading == 1 or (roles.reading == 2 and _RARE_TIME.search(str(frame[name].sample[:1])))
            if len(frame) and not (is_unread and frame[name].kind == WORDS):
                times_of(frame, replace(roles, time=[name]))
                return replace(roles, time=[name])
    return roles
