"""Reads the rows of a live stream by a model's schema, each as soon as its line has come, in constant memory."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tattention_runtime.data.tables.delimited import split_line, trimmed
from tattention_runtime.data.tables.number_cells import decimal_marks, is_value, read_numbers
from tattention_runtime.data.tables.table import Table, fold_name, numbered
from tattention_runtime.errors import InputError

from .frame import frame_of
from .loading import usual_decimal, with_file_flags, with_names
from .long import channel_sources, joined_time, sensors_of
from .roles import find_roles, refuse_unknown_roles
from .schema import Expected, Layout, Schema
from .times import CLOCK, NUMBER, Times, past_midnight, read_times

logger = logging.getLogger(__name__)

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_JUDGED_ROWS = 16  # these show whether a column that the model does not know names devices
_OPENING_LINES = 50  # a device may greet, or be caught in mid-line


class Step(NamedTuple):
    id: str | None
    subject: str | None
    sensors: list[int]  # those that the row has values of
    values: np.ndarray  # float64 [channels] in the model's order, with NaN for what is missing
    time: float | None
    stamp: str | None  # the time as the stream has it


class Stream:
    """Its first line that fits the model is a header if it has no number. A garbled row is counted and skipped."""

    def __init__(self, name: str, lines: Iterable[str], layout: Layout, expected: Expected) -> None:
        self.name, self.layout, self.skipped = name, layout, 0
        self.clock: Times | None = None  # of the last row
        self._letters: list[str] | None = None  # beside the number of a time, as in 10 ms
        self._marks = {layout.decimal} if layout.decimal else set()
        self._lines: Iterator[tuple[int, str]] = (one for one in enumerate(lines, 1) if one[1].strip("\ufeff \t\r\n"))
        faults: dict[int, InputError] = {}
        for number, line in islice(self._lines, _OPENING_LINES):
            self._separator = next((mark for mark in "\t;|," if mark in line.strip().rstrip(";,")), None)
            cells = self._cells(line)
            if len(trimmed(cells)) in faults and any(map(is_value, cells)):
                raise faults[len(trimmed(cells))]
            try:
                self._open(cells, expected)
            except InputError as error:
                faults[len(trimmed(cells))], self.skipped = error, self.skipped + 1
            else:
                self._lines = chain([(number, line)], self._lines)
                return
        if faults:
            raise faults[max(faults)]

    def _cells(self, line: str) -> list[str]:
        line = line.lstrip("\ufeff").rstrip("\r\n ")
        return [cell.strip() for cell in split_line(line.rstrip(";" * (self._separator != ";")), self._separator)]

    def _open(self, cells: list[str], expected: Expected) -> None:
        has_header = not any(map(is_value, cells))
        self._header = cells if has_header else None
        width = max(len(trimmed(cells)), min(len(cells), expected.channels or 1))
        table = Table(self.name, cells[:width] if has_header else numbered(width), has_header=has_header)
        schema = with_file_flags(expected.schema or Schema(), self.layout)
        self._table, self._schema = with_names(table, schema, self.layout), schema
        frame = frame_of(self.name, [(self._table, {})])
        if has_header and width < 2 and not re.fullmatch(r"[\w ()/%°-]{1,30}", cells[0]):
            raise InputError(f"{self.name}: starts with neither a header nor numbers")
        if not frame.has_header and schema.width != width:  # the positions of the training data do not hold
            schema = replace(schema, label=None, time=[], recording=[], subject=None, left_out={})
        roles = find_roles(frame, self.layout, schema)
        self.roles, self._sources = channel_sources(frame, roles, expected.channels)
        self.roles, self._columns = replace(self.roles, sensors=sensors_of(self.roles, self._sources)), frame.own

    def __iter__(self) -> Iterator[Step]:
        first_rows: list[tuple[str, list[str]]] = []
        for number, line in self._lines:
            try:
                if (cells := self._cells(line)) == self._header:  # a logger that restarts prints its header again
                    continue
                step = self._step(f"{self.name}, line {number}", cells)
            except InputError as error:
                self.skipped += 1
                if self.skipped <= 3:
                    logger.warning("%s; the row is skipped", error)
                continue
            if len(first_rows) < _JUDGED_ROWS:
                first_rows.append((f"line {number}", cells[: len(self._columns)]))
                frame = frame_of(self.name, [(replace(self._table, cells=first_rows.copy), {})])
                refuse_unknown_roles(frame, self.roles, self._schema, self.layout)
            yield step

    def _step(self, where: str, cells: list[str]) -> Step:
        if not len(trimmed(cells)) <= len(self._columns) <= len(cells) or _NOT_TEXT.search("".join(cells)):
            raise InputError(f"{where}: not {len(self._columns)} fields of UTF-8 text")
        row, roles = dict(zip(self._columns, cells, strict=False)), self.roles
        kind, texts = fold_name(row[roles.sensor]) if roles.sensor else None, [row[one.column] for one in self._sources]
        self._marks = self._marks or decimal_marks([*texts, *(row[name] for name in roles.time)])
        decimal = usual_decimal(self._marks, self._separator or "", roles)
        texts = [text if source.sensor == kind else "" for text, source in zip(texts, self._sources, strict=True)]
        values, stamp = read_numbers(texts, lambda _: where, decimal), None
        if roles.time:
            stamp, last = joined_time(*(row[name] for name in roles.time)), self.clock
            is_number = stamp.isdecimal() and not roles.is_dated  # one row cannot tell 20240314 from a date
            form = last.kind if last else NUMBER if is_number else None
            clock = read_times([stamp], lambda _: where, decimal, roles.day_first, kind=form)
            letters = re.findall(r"[^\W\de]", stamp.lower()) if clock.kind == NUMBER else []
            if self._letters not in (None, letters):
                raise InputError(f"{where}: the time {stamp!r} is unlike those before it")
            self.clock, self._letters = clock, letters
            if last and last.kind == CLOCK:
                self.clock.values[:] = past_midnight(np.append(last.values, self.clock.values))[1]
        if roles.sensor:
            sensors = [at for at, own in enumerate(roles.sensors) if self._sources[own[0]].sensor == kind]
        else:
            sensors = [
                at for at, own in enumerate(roles.sensors) if len(roles.sensors) == 1 or not np.isnan(values[own]).all()
            ]
        name, subject = "/".join(row[name] for name in roles.recording), row[roles.subject] if roles.subject else None
        time = self.clock.values[0] if self.clock else None
        return Step(name if roles.recording else None, subject, sensors, values, time, stamp)
