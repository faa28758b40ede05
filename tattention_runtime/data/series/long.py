"""Reads a table with a row for each step into recordings, each with the rows of its sensors in the file's order."""

import re
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.data.tables.table import fold_name, list_names, shown
from tattention_runtime.errors import InputError

from .examples import Examples, Track, label_key
from .frame import EMPTY, FILE, NUMBERS, Frame, renumbered
from .roles import RECORDING, SENSORS, free_columns, named
from .schema import Schema
from .times import NUMBER, Times, read_times


class Source(NamedTuple):
    column: str
    sensor: str | None = None  # the channel has only the rows of this sensor, by its folded name


def channel_sources(frame: Frame, roles: Schema, count: int | None) -> tuple[Schema, list[Source]]:
    """Finds each of the model's `count` channels: by its name, or where one side has no names, by its position."""
    free, found = free_columns(frame, roles), list(map(frame.match, roles.channels))
    are_named = bool(roles.channels) and frame.has_header != all(map(str.isdecimal, roles.channels))
    if are_named and None not in found and (frame.has_header or roles.width in (None, len(frame.own))):
        return replace(roles, sensor=None), [Source(name) for name in found if name]
    sensor = roles.sensor or next(iter(named(frame, free, SENSORS)), None)
    values = [name for name in free if name != sensor and frame[name].kind in (NUMBERS, EMPTY)]
    values = [name for name in values if frame[name].kind == NUMBERS or len(values) == count] or values
    if sensor and not roles.channels:
        sources = [Source(name, kind) for kind in map(fold_name, frame[sensor].distinct) for name in values]
    elif sensor:
        only = frame.match(roles.column) if roles.column else values[0] if len(values) == 1 else None
        sources = [_source(channel, values, only) for channel in roles.channels]
        kinds = {*map(fold_name, frame[sensor].distinct)}
        found = [one.column if one.column and (one.sensor in kinds or not kinds) else None for one in sources]
    else:
        sources = list(map(Source, values))
    wanted = list_names(roles.channels)
    if roles.channels and (sensor or (are_named and frame.has_header)) and None in found:
        name = roles.channels[found.index(None)]
        cause = f"no channel {name!r}: the model takes {wanted}, and this has {list_names(frame.own)}"
        raise InputError(f"{frame.name}: {cause}; if it has another name here, pass --rename-column 'OTHER={name}'")
    if count not in (None, len(sources)) or not sources:
        cause = f"has the columns {list_names(values)}, but the model takes {count} channel(s) {wanted}".strip()
        raise InputError(f"{frame.name}: {cause}; name them in a header, or see --time-column and --ignore-column")
    return replace(roles, sensor=sensor), sources


def _source(channel: str, values: list[str], only: str | None) -> Source:
    """Splits the name "gyro x" into its sensor and its column."""
    for name in sorted(values, key=len, reverse=True):
        if fold_name(channel).endswith(ending := f" {fold_name(name)}"):
            return Source(name, fold_name(channel).removesuffix(ending))
    return Source(only or "", fold_name(channel))


def sensors_of(roles: Schema, sources: list[Source]) -> list[list[int]]:
    """Returns the channels of each sensor."""
    kinds = dict.fromkeys(source.sensor for source in sources)
    by_kind = [[at for at, source in enumerate(sources) if source.sensor == kind] for kind in kinds]
    return by_kind if roles.sensor else roles.sensors or by_kind


def joined_time(*parts: str) -> str:
    return re.sub(r"[ T]00:00:00 (?=\d)", " ", " ".join(parts))  # Excel gives each date a time of its own


def _stamps(frame: Frame, roles: Schema) -> list[str]:
    first, *others = (frame[name].texts for name in roles.time)
    return list(map(joined_time, first, *others)) if others else first


def times_of(frame: Frame, roles: Schema) -> Times:
    """Without a time column, the times are the rows' numbers."""
    if not roles.time:
        return Times(np.arange(len(frame), dtype=float), NUMBER, None)
    return read_times(_stamps(frame, roles), frame.where, frame.decimal, roles.day_first, frame.codes(*roles.recording))


def read_long(frame: Frame, roles: Schema, count: int | None, is_windowed: bool) -> Examples:
    roles, sources = channel_sources(frame, roles, count)
    sensors, numbers = sensors_of(roles, sources), cache(frame.numbers)
    values = np.stack([numbers(source.column) for source in sources], 1)
    if roles.sensor:
        kinds = np.array(list(map(fold_name, frame[roles.sensor].distinct)))[frame[roles.sensor].codes]
        has_row = [kinds == sources[own[0]].sensor for own in sensors]
        for own, is_own in zip(sensors, has_row, strict=True):
            values[np.ix_(~is_own, own)] = np.nan
    else:
        has_row = [~np.isnan(values[:, own]).all(1) | (len(sensors) == 1) for own in sensors]
    for name in roles.recording:
        for row in np.flatnonzero(frame[name].cells == "").tolist():
            raise InputError(f"{frame.where(row)}: column {name!r} is empty, so the row belongs to no series")
    times, codes = times_of(frame, roles), frame.codes(*roles.recording, roles.subject)
    if RECORDING in roles.recording and len(sensors) > 1 and RECORDING not in (roles.path_pattern or ""):
        codes = _paired_files(frame, codes, times.values, np.array(has_row))
    stamps = np.array(_stamps(frame, roles), "T") if roles.time else None
    labels = frame[roles.label].cells.astype(object) if roles.label else np.full(len(frame), None)
    labels[labels == ""] = None

    def track(rows: np.ndarray) -> Track:
        if stamps is None:
            return Track(np.arange(len(rows), dtype=float), values[rows], None, labels[rows])
        return Track(times.values[rows], values[rows], stamps[rows], labels[rows])

    groups = _rows_of_each(codes)
    examples = examples_of(frame, roles, [values[rows] for rows in groups], [rows[0] for rows in groups])
    examples.recordings = [[track(rows[is_own[rows]]) for is_own in has_row] for rows in groups]
    examples.clock, examples.schema = times, replace(roles, sensors=sensors)
    if roles.label:
        examples.labels = [list(labels[own]) if is_windowed else _only_label(frame, labels, own) for own in groups]
    return examples


def _rows_of_each(codes: np.ndarray) -> list[np.ndarray]:
    return np.split(codes.argsort(kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def examples_of(frame: Frame, roles: Schema, inputs: list[Any], rows: Any) -> Examples:
    """Returns the `inputs` with the places, ids, subjects and labels of their first `rows`."""

    def texts(*names: str | None) -> list[str] | None:
        columns = [frame[name].distinct[frame[name].codes[rows]] for name in names if name]
        return list(map("/".join, zip(*columns, strict=True))) or None

    labels = frame[roles.label].cells[rows].tolist() if roles.label else None
    places = list(map(frame.place, rows))
    return Examples(frame.name, places, inputs, labels, texts(*roles.recording), texts(roles.subject), schema=roles)


def _only_label(frame: Frame, labels: np.ndarray, rows: np.ndarray) -> Any:
    """Returns a whole series' label, which may stand on only one of its rows."""
    firsts = dict(zip(map(str, labels[rows[::-1]]), rows[::-1].tolist(), strict=True))  # of each spelling
    filled = sorted(row for text, row in firsts.items() if labels[row] is not None and label_key(text)) or [rows[0]]
    first, others = filled[0], [row for row in filled if label_key(labels[row]) != label_key(labels[filled[0]])]
    if others:
        cause = f"the series has the label {shown(labels[others[0]])} here, but {shown(labels[first])} before"
        raise InputError(
            f"{frame.where(others[0])}: {cause}; cut it with --window, or see --id-column and --label-column"
        )
    return labels[first]


def _paired_files(frame: Frame, codes: np.ndarray, times: np.ndarray, has_row: np.ndarray) -> np.ndarray:
    """Joins the files of different sensors that have the same subject and label, and overlap in time."""
    groups = _rows_of_each(codes)
    fields = frame.codes(*(name for name in ("{subject}", "{label}", "{folder}") if name in frame.columns))
    joined, open_ones = np.arange(len(groups)), dict[int, tuple[float, int, Any]]()
    for code in sorted(range(len(groups)), key=lambda code: times[groups[code]].min()):
        rows, has_sensor = groups[code], has_row[:, groups[code]].any(1)
        end, first, seen = open_ones.get(fields[rows[0]], (-np.inf, code, has_sensor))
        if has_sensor.all():
            continue
        if times[rows].min() > end:
            end, first, seen = -np.inf, code, np.zeros_like(seen)
        if (seen & has_sensor).any():
            cause = f"cannot tell which files belong with {frame[FILE].cells[rows[0]]}"
            raise InputError(f"{frame.name}: {cause}; name the {{recording}} in --path-pattern")
        joined[code], open_ones[fields[rows[0]]] = first, (max(end, times[rows].max()), first, seen | has_sensor)
    return renumbered(joined[codes])
