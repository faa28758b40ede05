"""Reads JSON Lines and JSON. The content decides which it is, since both are saved as .json."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from tattention_runtime.data.files import TextFile
from tattention_runtime.errors import InputError, one_line

from .table import SAMPLE_ROWS, Record, Table, fold_name, matching_names, shown

_BLANKS = re.compile(r"[\s\ufeff]*")  # files that were joined end to end have byte-order marks in the middle


def read_json(file: TextFile, names: Collection[str]) -> Table:
    """`names` are columns that the table may have. A bare string counts as a record with the one field "text"."""
    first = [line.strip() for line in islice((line for _, line in file.lines() if line.strip()), 2)]
    # A record that is indented over several lines breaks off after an opening bracket or a comma.
    is_lines = len(first) == 2 and not first[0].startswith("[") and not first[0].endswith(("{", "[", ","))
    whole = None if is_lines else list(_parse(file, file.read().rstrip(), 1))
    if whole and len(whole) == 1 and isinstance(content := _unwrapped(whole[0][1], names), list):
        whole = [(f"record {number}", value) for number, value in enumerate(content, 1)]
    records = partial(_records, file, whole)
    columns: dict[str, None] = {}
    for _, record in islice(records(()), SAMPLE_ROWS):
        if record.keys() - columns.keys():
            known = set(map(fold_name, columns))
            columns |= {key: None for key in record if fold_name(key) not in known}
    return Table(str(file.path), list(columns), records)


def _records(file: TextFile, whole: Iterable[tuple[str, Any]] | None, columns: Sequence[str]) -> Iterator[Record]:
    if whole is None:
        whole = (item for start, (_, line) in enumerate(file.lines(), 1) for item in _parse(file, line.rstrip(), start))
    for place, value in whole:
        if not isinstance(value, str | dict | None):
            raise InputError(f'{file.path}, {place}: expected a record like {{"text": ...}}, not {shown(value)}')
        if value not in (None, {}):
            yield place, value if isinstance(value, dict) else {"text": value}


def _unwrapped(content: Any, names: Collection[str]) -> Any:
    """The records in a file that is one object: as pandas writes a frame, or as in {"data": [...]}."""
    if not isinstance(content, dict) or not content:
        return content
    parts = list(content.values())
    is_named = any(matching_names(name, content) for name in names)
    are_objects = all(isinstance(part, dict) for part in parts)
    index = {key: None for part in parts for key in part} if are_objects else {}
    has_inner_index = all(map(str.isdecimal, index))
    if are_objects and (has_inner_index or all(part.keys() == index.keys() for part in parts)):
        is_by_row = any(matching_names(name, parts[0]) for name in names) or all(map(str.isdecimal, content))
        is_by_column = len(parts[0]) > 1 and "translation" not in content and (is_named or not is_by_row)
        if has_inner_index or is_by_column:  # orient="columns"
            return [{name: part.get(key) for name, part in content.items()} for key in index]
        if is_by_row and not is_named:  # orient="index"
            return parts
    if all(isinstance(part, list) and len(part) == len(parts[0]) > 1 for part in parts):  # orient="list"
        has_texts = any(isinstance(part[0], str) for part in parts)
        nested = {name for name, part in content.items() if isinstance(part[0], list)}
        is_labelled = nested and any(fold_name(name) in ("label", "labels", "y") for name in content.keys() - nested)
        if is_labelled or (is_named and (has_texts or matching_names("id", content))):  # or else they are channels
            return [dict(zip(content, row, strict=True)) for row in zip(*parts, strict=True)]
    columns, rows = content.get("columns", 0), content.get("data", 0)
    is_split = isinstance(columns, list) and isinstance(rows, list)  # orient="split"
    if is_split and all(isinstance(row, list) and len(row) == len(columns) for row in rows):
        return [_record(list(zip(map(str, columns), row, strict=True))) for row in rows]
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    is_one_chat = "role" in names and "messages" in content and lists and {"role", "content"} <= lists[0][0].keys()
    return lists[0] if len(lists) == 1 and not is_named and not is_one_chat else content


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice gets a value that no reader takes, and that shows why in the reader's message."""
    record = dict(pairs)
    if len(record) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        record |= {key: {key: "is given more than once"} for key in record if counts[key] > 1}
    return record


# Not strict, so that a raw tab in a string is accepted. Python and pandas write a missing value as NaN.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_record, strict=False, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def _parse(file: TextFile, text: str, first_line: int) -> Iterator[tuple[str, Any]]:
    """The JSON values in `text`, each after the place where it starts."""
    line, counted, end = first_line, 0, 0
    while (blanks := _BLANKS.match(text, end)) and (start := blanks.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise InputError(f"{file.path}, line {first_line + error.lineno - 1}: not valid JSON ({cause})") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file.path}, line {line}: unreadable JSON ({one_line(error, 80)})") from error
        yield f"line {line}", value
