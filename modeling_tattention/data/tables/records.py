"""Reads JSON Lines and JSON arrays of records. The content decides which it is, since both are saved as .json."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from modeling_tattention.data.files import TextFile, detect_text
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Row, Table, list_names, matching_names
from modeling_tattention.errors import InputError, one_line

_BLANKS = re.compile(r"[\s\ufeff]*")  # files that were joined end to end have byte-order marks in the middle
_REPEATED = object()  # stands for the value of a key that a record has twice


def read_json(path: Path, expected_columns: Collection[str] = ()) -> Table:
    """A bare string counts as a record with the one field "text".

    A file that is one object around one list of records, such as {"data": [...]}, is read as those records,
    unless the object itself has one of the `expected_columns`.
    """
    file = detect_text(path)
    whole = None if _is_json_lines(file) else _read_whole(file, expected_columns)

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        for place, value in _read_lines(file) if whole is None else whole:
            if isinstance(value, str):
                yield place, {"text": value}
            elif not isinstance(value, dict | None):
                raise InputError(f'{path}, {place}: expected a record like {{"text": ...}}, not {one_line(value, 40)}')
            elif value:
                yield place, value

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        for place, record in records():
            yield Row(place, [_field(record, column, f"{path}, {place}") for column in columns])

    names: list[str] = []
    first_records = [record for _, record in islice(records(), SAMPLE_ROWS)]
    for record in first_records:
        names += [key for key in record if key not in names and not matching_names(key, names)]
    return Table(str(path), names, rows, first_records=first_records)


def _field(record: dict[str, Any], column: str, where: str) -> Any:
    keys = [column] if column in record else matching_names(column, record)
    if not keys:
        raise InputError(f"{where}: no field {column!r}; this record has {list_names(record)}")
    if len(keys) > 1 or record[keys[0]] is _REPEATED:
        raise InputError(f"{where}: the field {column!r} is given more than once")
    return record[keys[0]]


def _mark_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        record.update((key, _REPEATED) for key, count in Counter(key for key, _ in pairs).items() if count > 1)
    return record


# Not strict, so that a raw tab in a string is accepted. Python and pandas write a missing value as NaN.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_mark_repeated_keys,
    strict=False,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)


def _parse_values(path: Path, text: str, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values in `text`, which starts on `line`, each with the line on which it starts."""
    first_line, counted, end = line, 0, 0
    while (blanks := _BLANKS.match(text, end)) and (start := blanks.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InputError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({cause})") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: unreadable JSON ({one_line(error, 80)})") from error
        yield line, value


def _is_json_lines(file: TextFile) -> bool:
    with file.open() as text:
        lines = list(islice(filter(str.strip, text), 2))
    if len(lines) < 2 or lines[0].lstrip().startswith("["):
        return False
    # A record that is indented over several lines breaks off after an opening bracket or a comma.
    return not lines[0].rstrip().endswith(("{", "[", ","))


def _read_lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    with file.open() as text:
        for number, line in enumerate(text, 1):
            for _, value in _parse_values(file.path, line.rstrip("\n"), number):
                yield f"line {number}", value


def _read_whole(file: TextFile, expected_columns: Collection[str]) -> list[tuple[str, Any]]:
    with file.open() as text:
        values = list(_parse_values(file.path, text.read().rstrip(), 1))
    if len(values) == 1:
        content = values[0][1]
        if isinstance(content, dict) and not any(matching_names(name, content) for name in expected_columns):
            lists = [item for item in content.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            content = lists[0] if len(lists) == 1 else content
        if isinstance(content, list):
            return [(f"record {number}", value) for number, value in enumerate(content, 1)]
    return [(f"line {line}", value) for line, value in values]
