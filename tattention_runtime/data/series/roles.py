"""Finds the columns for a schema's roles: by the user's flags, else by the schema's names, else by convention."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tattention_runtime.arrays import SECONDS
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

from .frame import FILE, LISTED, NUMBERS, WORDS, Frame
from .schema import IGNORED, LISTS, LONG, NO_COLUMN, WIDE, Layout, Schema
from .times import CLOCK_TIME

# Each role's names as `Column.plain` spells them, the likeliest first.
_ID, _COUNTERS = "(_?(id|no|nr|num|number|name|code))?", "sequence|seq|sample|example"
LABELS = "labels?", "class(_?(label|val|name))?"
_TASKS = "sentiment|polarity|emotion|stance|intent|activity|gesture|exercise|diagnosis|outcome"
TASKS = (f"target|category|y|(.*_)?({_TASKS})(_label|_name)?",)
ALARMS = ("(is_?)?(anomaly|anomalous|outlier|fault|faulty|attack)(_(label|flag))?",)  # a detector's labels
SUBJECTS = f"(subj(ect)?|participant|patient|person|user|volunteer|athlete|speaker){_ID}", f"session{_ID}"
_THINGS = "series|case|instance|recording|segment|trial|window|take|run|file|device|mac(_address)?"
IDS = f"({_THINGS}){_ID}", f"(({_COUNTERS}|unique|item)_)?id", _COUNTERS
_CLOCKS = "time(_?(stamp|point))?s?|ts|date_?time|epoch|elapsed(_time)?|seconds(_elapsed)?|millis"
TIMES = f"({_CLOCKS})(_?({'|'.join(SECONDS)}))?", "t(_m?s)?|date|ds", "(time_?)?step|frame|time_(index|idx)|reading_id"
SENSORS = (f"(sensor|channel|dim(ension)?|variable|kind){_ID}|sensor_type",)
RECORDING, SUBFOLDER = "{recording}", "{folder}"
_FRAME_INDEX = re.compile(r"|unnamed(_\d+)+|index_level_\d")  # as pandas names it
_STEP_NAME = re.compile(r"(t|time|step)[\W_]?\d+", re.IGNORECASE)


def named(frame: Frame, names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    names = list(names)
    return [name for pattern in patterns for name in names if re.fullmatch(pattern, frame[name].plain)]


def free_columns(frame: Frame, roles: Schema) -> list[str]:
    """Returns the table's own columns that have no role yet. pandas' index gets none."""

    def is_index(name: str) -> bool:
        may_be = frame[name].plain in ("index", "level_0") and name not in roles.channels and frame[name].can_name
        return bool(_FRAME_INDEX.fullmatch(frame[name].plain)) or (may_be and frame.variety(name) == len(frame))

    taken = {roles.label, roles.subject, roles.sensor, *roles.recording, *roles.time, *roles.left_out}
    return [name for name in frame.own if name not in taken and not is_index(name)]


def find_roles(frame: Frame, layout: Layout, schema: Schema) -> Schema:
    """Returns the schema with this frame's names for the label, subject, recording, time and sensor."""

    def recorded(*names: str | None) -> list[str]:
        """A number is a position in a file without a header, and not the name of a step."""
        found = (frame.match(name) for name in names if name and not (frame.has_header and name.isdecimal()))
        return [name for name in found if name is not None]

    flags = layout.label_column, layout.time_column, layout.sensor_column, layout.column, *layout.kept_columns
    taken = {frame.find(name) for name in flags if name and name != NO_COLUMN}
    left_out = {found: why for name, why in schema.left_out.items() for found in recorded(name) if found not in taken}
    left_out |= dict.fromkeys(map(frame.find, layout.ignored_columns), IGNORED)
    taken.update(recorded(*schema.channels, schema.column), (name for name in left_out if left_out[name] == IGNORED))

    def given(flag: str | None, field: str, *names: str | None) -> list[str] | None:
        if flag or NO_COLUMN in names:
            return [frame.find(flag)] if flag and flag != NO_COLUMN else []
        return [name for name in recorded(*names) or recorded(field) if name not in taken] or None

    def usual(patterns: tuple[str, ...], had_one: object) -> list[str]:
        """What training left out may still stand in for a column that this table lacks."""
        names = (name for name in frame.own if name not in taken and (had_one or name not in left_out))
        return named(frame, names, patterns)

    labels = given(layout.label_column, "{label}", schema.label)
    label = next(iter(usual(LABELS, schema.label) if labels is None else labels), None)
    taken.add(label or "")
    people = [name for name in usual(SUBJECTS, schema.subject) if frame[name].can_name]
    subjects = given(layout.group_column, "{subject}", schema.subject)
    if (time := given(layout.time_column, "", *schema.time)) is None:
        time = usual(TIMES, schema.time)[:1]
    if len(time) == 1 and all(":" in str(cell) and CLOCK_TIME.fullmatch(str(cell)) for cell in frame[time[0]].sample):
        days = [name for name in usual(("date|day",), True) if frame[name].kind == WORDS and name not in time]
        time = days[:1] + time
    files, candidates = recorded(RECORDING), usual(IDS, schema.recording)
    if schema.channels and len(schema.sensors) == 1:  # to a model of one sensor, several are several recordings
        candidates += [one for one in usual(SENSORS, False) if frame[one].kind != NUMBERS or "_" in frame[one].plain]
    if (ids := given(layout.id_column, "", *(name for name in schema.recording if name != RECORDING))) is None:
        is_long = bool(files or layout.window or schema.window)
        ids = _ids(frame, candidates, people, files, is_long or bool(time))
        ids = ids if ids or is_long else _ids(frame, named(frame, candidates, IDS[:2]), [], [], False)
    subject = next(iter(people if subjects is None else subjects), None)
    sensor = next(iter(given(layout.sensor_column, "{sensor}", schema.sensor) or ()), None)
    left_out = {name: why for name, why in left_out.items() if name not in (label, subject, *time, *ids)}
    roles = replace(schema, label=label, subject=subject, time=time, recording=files + ids, sensor=sensor)
    return replace(roles, left_out=left_out)


def refuse_unknown_roles(frame: Frame, roles: Schema, schema: Schema, layout: Layout) -> None:
    """A column that the model does not know may be the time or the id, if the table has none by a known name."""
    known = {*map(frame.match, [*schema.channels, schema.column or "{}"])}
    others = [name for name in free_columns(frame, roles) if name not in known and frame.has_header]
    ids = [name for name in others if frame[name].can_name and 1 < frame.variety(name) <= len(frame) / 2]
    if schema.period and schema.time not in ([], [NO_COLUMN]) and not (roles.time or layout.time_column):
        flag, names = "--time-column", others
    elif roles.recording or {*schema.recording, layout.id_column} & {RECORDING, NO_COLUMN}:
        return
    else:  # devices take turns, and recordings repeat each other's times
        in_turn = [name for name in ids if frame[name].kind == WORDS and frame.changes(name) > 0.25]
        flag, names = "--id-column", ids if schema.recording and frame.variety(*roles.time) < len(frame) else in_turn
    if names and schema.form == LONG:
        raise InputError(f"{frame.name}: the model does not know {list_names(names)}; pass {flag} with one, or none")


def _ids(frame: Frame, candidates: list[str], people: list[str], files: list[str], has_steps: bool) -> list[str]:
    """Returns the columns that each tell more recordings apart, as a subject does whose trials are numbered anew."""
    ids: list[str] = []
    for name in candidates + (people if has_steps or candidates else []):
        count, is_first = frame.variety(*files, *ids, name), not (ids or files)
        if has_steps:  # here a column may only count the rows
            has_rows = count * (1 if is_first else 2) < len(frame) or not len(frame)
            fits = has_rows and not (re.fullmatch(_COUNTERS, frame[name].plain) and frame.changes(name) > 0.5)
        else:
            fits = is_first or name in people
        if fits and frame[name].can_name and (is_first or count > frame.variety(*files, *ids)):
            ids.insert(0, name)
    return ids


def form_of(frame: Frame, roles: Schema, layout: Layout) -> str:
    """A table of series is long if it is cut into windows, if its ids repeat, or if it has times and no ids."""
    free, is_folder = free_columns(frame, roles), FILE in frame.columns
    if layout.column or any(frame[name].kind == LISTED for name in free):
        return LISTS
    if layout.window or roles.window:
        return LONG
    has_steps = len(list(filter(_STEP_NAME.fullmatch, free))) > max(8 if roles.time or is_folder else 1, len(free) / 2)
    if has_steps or (layout.id_column == NO_COLUMN and not is_folder):
        return WIDE
    if roles.recording:
        return LONG if frame.variety(*roles.recording) < len(frame) else WIDE
    return LONG if roles.time else WIDE
