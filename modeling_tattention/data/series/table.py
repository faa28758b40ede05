"""Reads series from a table: a row for each series (wide, or with lists), or a row for each step (long)."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple

import numpy as np

from modeling_tattention.data.series.columns import CHANNEL_NAMES, Columns, holds_lists, plain_name
from modeling_tattention.data.series.examples import NO_COLUMN, Examples, Expected, Layout, label_key, time_first
from modeling_tattention.data.tables.number_cells import NumberReader, parse_number
from modeling_tattention.data.tables.table import Table, fold_name, list_names, matching_names
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

_STEP_WORD = re.compile(r"(^|[\W_])(t|time|step)[\W_]?$")
_STEP_NAME = re.compile(r"((t|time|step)[\W_]?)\d+", re.IGNORECASE)
_IN_FILE_ORDER = f"--time-column {NO_COLUMN} with --ignore-column takes the rows in the file's order"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sept?|oct|nov|dec"
    "|(?:septem|octo|novem|decem)ber)"
)
_CLOCK = r"\d\d?:\d\d(?::\d\d)?(?:\.\d+)?(?: ?[ap]m|z|[+-]\d\d:\d\d)?"
_DAY = (
    r"\d+[/.-]\d+[/.-]\d+|\d{4}[/-]\d\d?\b|\d\d?/\d+"
    rf"|\d+\W{_MONTH}\b(?:\W\d+)?|(?<![a-z]){_MONTH}\W\d+(?:,? \d{{4}})?"
)
# A date or a time of day counts as one number, or its parts would be taken for channels.
_NUMBER_IN_NAME = re.compile(rf"((?:{_DAY})(?:[ t]{_CLOCK})?|{_CLOCK}|\d+(?:[.,]\d+)?)")


class _Record(NamedTuple):
    place: str
    label: Any
    id: str | None
    time: Any
    cells: list[Any]


class _StepColumn(NamedTuple):
    name: str
    step: str  # the number, date or time of day in the name
    has_dash: bool  # just before that


def read_series_table(table: Table, columns: Columns, layout: Layout, expected: Expected) -> Examples:
    examples = Examples(table.name, [], [], [] if columns.label else None, ids=[] if columns.id else None)
    numbers = NumberReader(table.name)
    lists = [name for name in columns.values if holds_lists(columns.samples[name])]
    if layout.column is not None or lists:
        chosen = layout.column or next(iter(matching_names(expected.layout.column or "", lists)), None)
        _read_lists(table, columns, [table.find_column(chosen)] if chosen else lists, examples, numbers)
        if examples.channel_names is None:
            time_first(examples, layout, expected)
    elif not columns.values:
        raise InputError(f"{table.name}: no column is left for the values; it has {list_names(table.columns)}")
    elif _is_long(table, columns, layout, expected):
        is_time_guessed = layout.time_column is None and expected.layout.time_column is None
        _read_long(table, columns, examples, numbers, is_time_guessed)
    else:
        steps = _wide_steps(table, columns.values)
        names = [name for channel in steps.values() for name in channel]
        examples.channel_names = list(steps) if len(steps) > 1 else None
        for record in _records(table, columns, names):
            _append(examples, record, numbers.read(record.cells, record.place, names).reshape(len(steps), -1).T)
    numbers.finish()
    return examples


def _records(table: Table, columns: Columns, names: list[str], with_time: bool = False) -> Iterator[_Record]:
    roles = columns.label, columns.id, columns.time if with_time else None
    wanted = [name for name in roles if name is not None]
    for place, cells in table.rows([*wanted, *names]):
        found = dict(zip(wanted, cells, strict=False))
        label, series_id, moment = (None if name is None else found[name] for name in roles)
        yield _Record(place, label, None if series_id is None else str(series_id).strip(), moment, cells[len(wanted) :])


def _append(examples: Examples, record: _Record, series: np.ndarray) -> None:
    examples.inputs.append(series)
    examples.places.append(record.place)
    if examples.labels is not None:
        examples.labels.append(record.label)
    if examples.ids is not None:
        examples.ids.append(record.id or "")


def _read_lists(table: Table, columns: Columns, names: list[str], examples: Examples, numbers: NumberReader) -> None:
    """One column of flat or nested lists, or a column of flat lists for each channel."""
    examples.channel_names = names if len(names) > 1 else None
    for record in _records(table, columns, names):
        where = f"{table.name}, {record.place}"
        cells = [_as_list(cell, f"{where}, column {name!r}") for name, cell in zip(names, record.cells, strict=True)]
        rows = cells if len(names) > 1 else cells[0]
        if not any(isinstance(row, list) for row in rows):
            _append(examples, record, numbers.read(rows, record.place))
            continue
        sizes = {len(row) if isinstance(row, list) else 1 for row in rows}
        if len(sizes) > 1 or not all(isinstance(row, list) for row in rows):
            raise InputError(
                f"{where}: its lists hold from {min(sizes)} to {max(sizes)} values, "
                "but every step needs every channel; write null for a missing value"
            )
        values = numbers.read([cell for row in rows for cell in row], record.place).reshape(len(rows), max(sizes))
        _append(examples, record, values.T if len(names) > 1 else values)


def _as_list(cell: Any, where: str) -> list[Any]:
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(re.sub(r"\b(nan|None)\b", "null", cell))
    if not isinstance(cell, list):
        raise InputError(f"{where}: {one_line(repr(cell), 40)} is not a list of numbers")
    return cell


def _is_long(table: Table, columns: Columns, layout: Layout, expected: Expected) -> bool:
    if columns.time is None and len(columns.values) > 1 and all(map(_STEP_NAME.fullmatch, columns.values)):
        return False  # an id that repeats there names a subject, not a series
    if columns.id is not None:
        ids = [str(row.values[0]).strip() for row in table.rows([columns.id])]
        repeats = len(set(ids)) < len(ids)
        if repeats and columns.time is None and layout.time_column != NO_COLUMN:
            logger.warning(
                "%s: rows with the same %r are the steps of one series; if each is a series, pass --id-column %s",
                *(table.name, columns.id, NO_COLUMN),
            )
        return repeats or _has_channels(columns, expected)
    if _has_channels(columns, expected) and columns.label is None:
        return True  # one recording
    if columns.time is not None and layout.id_column != NO_COLUMN:
        raise InputError(
            f"{table.name}: has the times {columns.time!r}, but nothing that names each row's series; pass --id-column "
            f"with one of {list_names(columns.values)}, or --id-column {NO_COLUMN} if each row is a whole series"
        )
    return False


def _has_channels(columns: Columns, expected: Expected) -> bool:
    return set(map(fold_name, columns.values)) == set(map(fold_name, expected.channel_names or ()))


@dataclass
class _Steps:
    first: _Record
    places: dict[tuple[float, str | None], str] = field(default_factory=dict)  # by time and channel
    values: list[np.ndarray] = field(default_factory=list)


def _read_long(
    table: Table, columns: Columns, examples: Examples, numbers: NumberReader, is_time_guessed: bool
) -> None:
    """A column for each channel, or one column that names the channel and one with its value."""
    words = [name for name in columns.values if _holds_words(columns.samples[name])]
    names = [name for name in columns.values if name not in words] or columns.values
    naming = [name for name in columns.values if plain_name(name) in CHANNEL_NAMES][:1]
    naming = naming if len({*names} - {*naming}) == 1 else []
    names = [name for name in names if name not in naming]
    days = [name for name in words if name not in names and _dates_the_times(columns, name)][:1]
    if unused := [name for name in columns.values if name not in (*names, *naming, *days)]:
        logger.warning("%s: left out %s, which holds no numbers", table.name, list_names(unused))
    series: dict[str | None, _Steps] = {}
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for record in _records(table, columns, names + naming + days, with_time=True):
        where = f"{table.name}, {record.place}"
        if columns.id is not None and not record.id:
            raise InputError(f"{where}: column {columns.id!r} is empty, so the row belongs to no series")
        steps = series.setdefault(record.id, _Steps(record))
        if steps.first.label in (None, ""):  # the label may stand on only one of the rows
            steps.first = steps.first._replace(label=record.label)
        if record.label not in (None, "") and label_key(record.label) != label_key(steps.first.label):
            raise InputError(
                f"{where}: series {record.id!r} has the label {one_line(repr(record.label), 40)} here, but "
                f"{one_line(repr(steps.first.label), 40)} before; --id-column chooses what names a series"
            )
        day = _moment(record.cells.pop(), where) if days else 0
        if isinstance(record.time, str) and "," in record.time and parse_number(record.time) is not None:
            numbers.read([record.time], record.place)  # 1,000 must not come before 2
        channel = str(record.cells.pop()).strip() if naming else None
        counts[record.id, channel] += 1
        key = (counts[record.id, channel] if columns.time is None else day + _moment(record.time, where), channel)
        if key in steps.places:
            raise InputError(
                f"{where}: series {record.id!r} already has the time {record.time!r}, on {steps.places[key]}; "
                f"{_IN_FILE_ORDER}"
            )
        steps.places[key] = record.place
        steps.values.append(numbers.read(record.cells, record.place, names))

    channels = list(dict.fromkeys(channel for _, channel in counts))
    examples.channel_names = [str(channel) for channel in channels] if naming else names
    is_reordered = False
    for steps in series.values():
        _, rows = np.unique([moment for moment, _ in steps.places], return_inverse=True)
        is_reordered |= not naming and bool((np.diff(rows) < 0).any())
        values = np.full((rows.max() + 1, len(channels), len(names)), np.nan)
        values[rows, [channels.index(channel) for _, channel in steps.places]] = steps.values
        _append(examples, steps.first, values.reshape(len(values), -1))
    if is_reordered and is_time_guessed:
        logger.warning(
            "%s: the rows are put in the order of column %r; if that is not the time, pass --time-column",
            *(table.name, columns.time),
        )


def _dates_the_times(columns: Columns, name: str) -> bool:
    """Whether the column holds the days of the times of day in the time column."""
    if columns.time is None or plain_name(name) not in ("date", "day"):
        return False
    try:
        for cell in columns.samples[name]:
            _moment(cell, name)
    except InputError:
        return False
    return all(re.match(_CLOCK, str(cell).strip()) for cell in columns.samples[columns.time])


def _holds_words(cells: list[Any]) -> bool:
    values = list(map(parse_number, cells))
    return None in values and all(value is None or math.isnan(value) for value in values)


def _moment(cell: Any, where: str) -> float:
    """A number that orders a series' steps."""
    if isinstance(cell, int) or (isinstance(cell, str) and cell.strip().isdecimal()):
        return int(cell)  # nanoseconds since 1970 do not fit a float
    if (number := parse_number(cell)) is not None and math.isfinite(number):
        return number
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    text = cell.isoformat() if isinstance(cell, date | time) else str(cell).strip()
    text = re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text)
    text = re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1", text)  # with points, the day always comes first
    if re.match(r"\d\d?:", text):  # a time of day
        text = f"2000-01-01T{'0' * (text[1] == ':')}{text}"
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InputError(
        f"{where}: the time {one_line(repr(cell), 40)} is neither a number nor like 2024-12-31 23:59:59; "
        f"{_IN_FILE_ORDER}"
    )


def _wide_steps(table: Table, names: list[str]) -> dict[str, list[str]]:
    """For each channel, its columns in the order of time: t1, t2, ..., or x_1, y_1, x_2, ..., or ch1_t1, ch1_t2, ..."""
    parts = {name: _NUMBER_IN_NAME.split(fold_name(name)) for name in names}  # text and numbers by turns
    size, count = Counter(map(len, parts.values())).most_common(1)[0]
    if None not in map(parse_number, names):
        return {"": sorted(names, key=lambda name: parse_number(name) or 0)}
    if size == 1 or count < 2:
        if size == 1 and len(names) > 1:
            logger.warning("%s: each row is read as one series, whose steps are %s", table.name, list_names(names))
        return {"": names}
    numbered = {name: pieces for name, pieces in parts.items() if len(pieces) == size}

    def likeness_to_time(index: int) -> tuple[bool, int, int]:
        is_called_so = all(_STEP_WORD.search(pieces[index - 1]) for pieces in numbered.values())
        return is_called_so, len({pieces[index] for pieces in numbered.values()}), index

    step = max(range(1, size, 2), key=likeness_to_time)
    channels: dict[str, list[_StepColumn]] = defaultdict(list)
    for name, pieces in numbered.items():
        channel = _STEP_WORD.sub("", "".join(pieces[:step])) + "".join(pieces[step + 1 :])
        has_dash = pieces[step - 1].endswith(("-", "−"))
        channels[channel.strip(" _-−+.")].append(_StepColumn(name, pieces[step], has_dash))
    steps = {channel: _in_order(entries) for channel, entries in channels.items()}
    if len(steps) == len(numbered) == len({pieces[step] for pieces in numbered.values()}):
        steps = {"": list(numbered)}  # spans such as 0-10, 10-20
    if len({len(columns) for columns in steps.values()}) > 1:
        found = list_names(f"{columns[0]} ({len(columns)})" for columns in steps.values())
        raise InputError(f"{table.name}: the channels have different numbers of columns: {found}; see --ignore-column")
    if others := [name for name in names if name not in numbered]:
        logger.warning("%s: left out %s, which is not numbered as the steps are", table.name, list_names(others))
    return steps


def _in_order(columns: list[_StepColumn]) -> list[str]:
    sizes = [size for column in columns if (size := parse_number(column.step)) is not None]
    keys: list[Any]
    if len(sizes) == len(columns):
        # The dash is a hyphen in t-1, t-2, and a minus in t-2, t-1 and in t-1, t0.
        is_minus = not all(column.has_dash for column in columns) or sizes == sorted(sizes, reverse=True)
        keys = [-size if is_minus and column.has_dash else size for size, column in zip(sizes, columns, strict=True)]
    elif all(re.fullmatch(r"\d{4}-\d\d(-\d\d([ t]\d\d:[\d:.]+z?)?)?", column.step) for column in columns):
        keys = [column.step for column in columns]
    else:  # 1/2/24 may be in either month, and 01:00 on the next day
        keys = list(range(len(columns)))
    return [name for _, name in sorted(zip(keys, (column.name for column in columns), strict=True))]
