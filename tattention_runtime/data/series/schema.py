"""How a model reads its data. Training infers a `Schema` once and saves it, and all later reading applies it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tattention_runtime.arrays import GAP_STEPS, SECONDS
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

NO_COLUMN, IGNORED = "none", "ignored"
TEXT, LONG, WIDE, LISTS = "text", "long", "wide", "lists"
READING = 4  # the releases with readings 1 to 3 stored only some of the roles


@dataclass(frozen=True)
class Layout:
    """What the user says of the data. Each field is a flag, and overrules both the conventions and a model's schema."""

    column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    time_column: str | None = None
    group_column: str | None = None
    sensor_column: str | None = None
    ignored_columns: list[str] = field(default_factory=list)
    kept_columns: list[str] = field(default_factory=list)
    renamed_columns: list[str] = field(default_factory=list)
    column_names: str | None = None
    channels_first: bool | None = None
    path_pattern: str | None = None
    decimal: str | None = None
    time_unit: str | None = None
    sampling_rate: float | None = None
    window: int | str | None = None
    stride: int | str | None = None
    max_gap: int | str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", (".", ",")), ("time_unit", SECONDS)):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{flag_of(name)} must be one of {list_names(choices)}")
        if self.sampling_rate is not None and not 0 < self.sampling_rate < 1e12:
            raise InputError(f"--sampling-rate must be a positive number of Hz, not {self.sampling_rate}")
        for name in ("window", "stride", "max_gap"):
            if (length := getattr(self, name)) is not None and not (seconds_of(length) or _is_count(length)):
                cause = f"must be a number of steps, or a time such as 2.5s or 500ms, not {length!r}"
                raise InputError(f"{flag_of(name)} {cause}")


def flag_of(field: str) -> str:
    lists = {"ignored_columns": "ignore_column", "kept_columns": "keep_column", "renamed_columns": "rename_column"}
    return f"--{lists.get(field, field).replace('_', '-')}"


def _is_count(length: int | str) -> bool:
    return bool(re.fullmatch(r"0*[1-9][0-9]{0,8}", str(length)))


def seconds_of(length: int | str | None) -> float | None:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(\D+)", str(length).lower())
    return float(match[1]) * SECONDS[match[2]] if match and match[2] in SECONDS else None


@dataclass(frozen=True)
class Schema:
    """The role of each column, by its name. A field of a file's path is the column "{label}", "{subject}" and so on."""

    form: str | None = None  # None if the model did not learn from a table
    label: str | None = None
    recording: list[str] = field(default_factory=list)  # together they name a series
    subject: str | None = None
    time: list[str] = field(default_factory=list)  # one column, or a date and a time of day
    sensor: str | None = None  # says whose values a row holds
    column: str | None = None  # the text, the nested lists, or the one value beside a sensor's name
    channels: list[str] = field(default_factory=list)
    sensors: list[list[int]] = field(default_factory=list)  # the channels that share their rows
    steps: list[list[str]] = field(default_factory=list)  # each channel's columns in a wide table
    left_out: dict[str, str] = field(default_factory=dict)  # with the reasons
    renamed: dict[str, str] = field(default_factory=dict)
    column_names: list[str] = field(default_factory=list)  # of a table without a header
    width: int | None = None  # of a table without a header
    channels_first: bool | None = None
    path_pattern: str | None = None
    decimal: str | None = None  # None if all numbers were whole
    day_first: bool | None = None
    time_unit: float | None = None  # in seconds; None if nothing told it
    is_dated: bool = False  # the times were dates, or counted from 1970
    period: float | None = None  # of one step: in seconds, or without a `time_unit`, in the times' own unit
    # The longest pause that is no gap, in steps: one for all channels, one for each, or none if any pause will do.
    gaps: list[float] = field(default_factory=lambda: [GAP_STEPS])
    window: int | None = None
    stride: int | None = None
    reading: int = READING

    def with_windows(self, layout: Layout) -> "Schema":
        """Returns the schema with the user's window, stride and longest gap, counted in the model's steps."""
        window, stride = self._steps(layout.window, "--window"), self._steps(layout.stride, "--stride")
        gap, stride = self._steps(layout.max_gap, "--max-gap"), stride or window or self.stride or self.window
        return replace(self, window=window or self.window, stride=stride, gaps=[gap] if gap else self.gaps)

    def _steps(self, length: int | str | None, flag: str) -> int | None:
        if (seconds := seconds_of(length)) is None:
            return None if length is None else int(length)
        if not (self.period and self.time_unit):
            advice = "count in steps, or train with --time-unit or --sampling-rate"
            raise InputError(f"{flag} {length}: the sampling rate is not known in seconds; {advice}")
        if not (steps := round(seconds / self.period)):
            raise InputError(f"{flag} {length} is shorter than one step, of {self.period:.4g} s; see --time-unit")
        return steps

    def describe(self) -> str:
        roles: dict[str, Sequence[str | None]] = {"label": [self.label], "subject": [self.subject]}
        roles |= {"id": self.recording, "time": self.time}
        roles |= {"sensor": [self.sensor], "text" if self.form == TEXT else "values": [self.column]}
        named = {role: [name for name in names if name and name != NO_COLUMN] for role, names in roles.items()}
        named["channels"] = self.channels
        parts = [f"{role} {list_names(names)}" for role, names in named.items() if names]
        parts += [f"steps {own[0]!r} to {own[-1]!r}" for own in self.steps[:20]]
        if self.period:
            parts.append(f"{1 / self.period:.4g} Hz" if self.time_unit else f"a step every {self.period:.4g}")
        parts += [f"{len(self.sensors)} sensors"] * (len(self.sensors) > 1) + ["decimal comma"] * (self.decimal == ",")
        for reason in dict.fromkeys(self.left_out.values()):
            columns = list_names(name for name, why in self.left_out.items() if why == reason)
            parts.append(f"left out {columns} ({reason})")
        return "; ".join(parts)


@dataclass(frozen=True)
class Expected:
    """What a model says of its data. Only a new model has no schema yet."""

    schema: Schema | None = None
    is_text: bool | None = None
    channels: int | None = None
    labels: Sequence[str] = ()
    is_regression: bool = False
    needs_labels: bool = True
