"""Infers the rest of a long table's schema, in training only: its sensors, its clock and its channels."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tattention_runtime.arrays import unix_unit
from tattention_runtime.data.tables.number_cells import SWITCHES
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

from .frame import EMPTY, NUMBERS, WORDS, Frame
from .long import times_of
from .roles import SENSORS, free_columns, named
from .schema import Layout, Schema
from .times import NUMBER

_CLOCK_NAME = re.compile(
    r"(.*_)?((up|date)?time(stamp)?|stamp|clock|epoch|elapsed|millis|ts)(_.*)?"
    r"|[mnu]?s(ec(ond)?s?)?|year|month|day|hour|minute"
    r"|(row|sample|seq(uence)?|ticks?|frame|packet)(_?(index|id|no|nr|num|number|count(er)?))?|step|index|idx|id|level_0"
)
_NUMBER_AND_MORE = re.compile(r"[-+]?[\d.,]*\d( ?[^\d\s:/-]\S{0,7})?")
_FEW_STEPS = 4  # too few to judge a column by


def infer_channels(frame: Frame, roles: Schema, layout: Layout) -> Schema:
    kept = set(map(frame.find, layout.kept_columns))
    roles = roles if roles.sensor or layout.sensor_column else _with_sensor(frame, roles, layout, kept)
    groups = frame.codes(*roles.recording, roles.subject, roles.sensor)
    if layout.time_column is None and roles.time in ([], ["T"]):  # T is as often a temperature
        roles = replace(roles, time=_unnamed_time(frame, replace(roles, time=[]), groups, kept))
    free, order = free_columns(frame, roles), times_of(frame, roles).values.argsort(kind="stable")
    reasons = {name: why for name in free if name not in kept and (why := _left_out(frame, name, roles, groups, order))}
    if len(reasons) == len(free):
        reasons = {name: why for name, why in reasons.items() if frame[name].kind != NUMBERS}
    if not (values := [name for name in free if name not in reasons]):
        raise InputError(f"{frame.name}: no column is left for the values; it has {list_names(frame.own)}")
    roles = replace(roles, channels=values, left_out=roles.left_out | reasons)
    if roles.sensor:
        codes, kinds = frame[roles.sensor].codes, frame[roles.sensor].distinct.tolist()
        pairs = sorted((code, at) for at, name in enumerate(values) for code in np.unique(codes[frame[name].filled]))
        if len(values) == 1 < len(kinds):
            return replace(roles, channels=kinds, column=values[0])
        if len(pairs) > len(values):
            return replace(roles, channels=[f"{kinds[code]} {values[at]}" for code, at in pairs])
        roles = replace(roles, sensor=None, left_out=roles.left_out | {roles.sensor: "each sensor has its own columns"})
    return replace(roles, sensors=_sensors(frame, values) if roles.time else [])


def _with_sensor(frame: Frame, roles: Schema, layout: Layout, kept: set[str]) -> Schema:
    """Where rows of a recording share their times, a column tells them apart as sensors or as recordings."""
    key, free = [*roles.recording, roles.subject], [name for name in free_columns(frame, roles) if name not in kept]
    count, moments = frame.variety(*key), frame.variety(*key, *roles.time)
    varied = [name for name in free if frame[name].can_name and count < frame.variety(*key, name) <= len(frame) / 2]
    parting = [
        name for name in varied if roles.time and frame.variety(*key, *roles.time, name) == len(frame) > 1.2 * moments
    ]
    for name in named(frame, varied, SENSORS):
        if name in parting or frame[name].kind == WORDS or (not roles.time and len(free) == 2):
            is_decisive = frame.variety(*key, name, roles.label) == frame.variety(*key, name)
            if roles.label and frame.changes(roles.label, *key) > (0 if is_decisive else 0.25):  # they have own labels
                return replace(roles, recording=[*roles.recording, name])
            return replace(roles, sensor=name)
    parting = [
        name for name in parting if frame[name].kind == WORDS or frame.variety(name) * moments < 1.1 * len(frame)
    ] or [name for name in parting if frame.changes(name) < 0.25 and not roles.recording]
    if parting and not layout.id_column:
        advice = f"pass --id-column or --sensor-column with one of {list_names(parting)}"
        raise InputError(f"{frame.name}: several rows of one recording have the same time; {advice}")
    return roles


def _steps_within(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(~np.isnan(values))
    rows = rows[groups[rows].argsort(kind="stable")]
    return np.diff(values[rows])[np.diff(groups[rows]) == 0]


def _unnamed_time(frame: Frame, roles: Schema, groups: np.ndarray, kept: set[str]) -> list[str]:
    """The time is the first column of dates, or of numbers that rise under a clock's name or as Unix times."""
    doubtful = []
    for name in (name for name in free_columns(frame, roles) if name not in kept):
        with suppress(InputError):
            times = times_of(frame, replace(roles, time=[name]))
            steps, order = _steps_within(times.values, groups), times.values.argsort(kind="stable")
            even = _steps_within(times.values[order], groups[order])
            is_even = len(even) > _FEW_STEPS and even.min() > 0 and np.isclose(even, np.median(even), 0.01).mean() > 0.9
            rises = len(steps) > _FEW_STEPS and (steps > 0).mean() > 0.98
            is_clock = _CLOCK_NAME.fullmatch(frame[name].plain) or unix_unit(times.values)
            if steps.any() and (times.kind != NUMBER or (rises and is_clock)):
                return [name]
            is_shared = even.all() and frame.variety(name) == np.bincount(groups).max() < len(frame)
            may_be = is_even or ((rises or is_shared) and len(steps) > 4 * _FEW_STEPS)
            doubtful += [name] * bool(may_be and not (rises and counts_rows(frame, name)))
    if doubtful:
        advice = f"pass --time-column with one of {list_names(doubtful)}, or none if they are measurements"
        raise InputError(f"{frame.name}: no column is named like a time, but some look like one; {advice}")
    return []


def counts_rows(frame: Frame, name: str) -> bool:
    """Whether the column numbers the rows, even if they were shuffled later."""
    is_whole = len(frame) > _FEW_STEPS and frame[name].kind == NUMBERS and frame[name].can_name
    return is_whole and bool((np.diff(np.sort(frame.numbers(name))) == 1).all())


def _left_out(frame: Frame, name: str, roles: Schema, groups: np.ndarray, order: np.ndarray) -> str | None:
    """Returns why the column is no measurement, if it is none. `order` sorts the rows by time."""
    cells = [str(cell).strip().lower() for cell in frame[name].sample]
    if frame[name].kind == EMPTY:
        return "empty"
    if frame[name].kind != NUMBERS and not SWITCHES.keys() >= set(cells):
        if re.search("time|date", frame[name].plain) and roles.time:
            return "repeats the clock"
        may_measure = len(set(cells)) < min(17, len(cells) / 4) or any(map(_NUMBER_AND_MORE.fullmatch, cells))
        if may_measure and frame.changes(name, *roles.recording, roles.subject, roles.label) > 0.05:
            advice = "write it as numbers, or name it in --ignore-column, --id-column or --sensor-column"
            raise InputError(f"{frame.name}: column {name!r} changes from step to step, but is no number; {advice}")
        return "holds no numbers"
    values = frame.numbers(name)
    steps, in_time = _steps_within(values, groups), _steps_within(values[order], groups[order])
    if len(frame) - groups.max() <= _FEW_STEPS + 1:
        return None
    if not steps.any():
        return "constant within each recording"
    if frame[name].can_name and frame.variety(name) == frame.variety(roles.label) == frame.variety(name, roles.label):
        return "repeats the label"
    rises = any(2 * (one < 0).sum() < (one > 0).sum() for one in (steps, in_time))
    is_clock = rises and (_CLOCK_NAME.fullmatch(frame[name].plain) or unix_unit(values))
    return "repeats the clock" if is_clock or counts_rows(frame, name) else None


def _sensors(frame: Frame, channels: list[str]) -> list[list[int]]:
    """Groups the channels that are filled in the same rows. One group is none."""
    sensors: list[list[int]] = []
    is_filled = [~np.isnan(frame.numbers(name)) for name in channels]
    for channel, own in enumerate(is_filled):
        alike = [one for one in sensors if (own & is_filled[one[0]]).sum() >= 0.4 * (own | is_filled[one[0]]).sum()]
        if alike:
            alike[0].append(channel)
        else:
            sensors.append([channel])
    return sensors if len(sensors) > 1 else []
