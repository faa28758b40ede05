"""Reads the formats of the UCR and UEA archives: .ts, as aeon and sktime write it, and Weka's ARFF."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import numpy as np

from tattention_runtime.data.files import TextFile, detect_text
from tattention_runtime.data.tables.delimited import trimmed
from tattention_runtime.data.tables.number_cells import MISSING, parse_value, read_numbers
from tattention_runtime.data.tables.table import Row, Table, fold_name, shown, table_of
from tattention_runtime.errors import InputError, one_line

from .examples import Examples
from .schema import Schema

_LABEL_KEYS = {"classlabel", "targetlabel"}
_STAMPED_VALUE = re.compile(r"\(([^()]*),([^(),]*+)\)")
_CHANNEL = re.compile(r"(?:^|:)((?:\([^()]*+\)|[^:])*+)")  # a time of day has colons too
_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)[ \t]*(.*)""", re.IGNORECASE)
# A quotation mark opens a text only at the start of a value. Outside texts, % starts a comment and {1} is a weight.
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|%.*|[,{}]|[^\s,%{}]+(?: +[^\s,%{}'"]+)*""")
_INNER_ATTRIBUTES = re.compile(r"(\srelational)\n(?:(?!.*relational$).*\n)*?@end.*", re.IGNORECASE | re.MULTILINE)


def _sections(file: TextFile, comments: str) -> tuple[list[tuple[str, str]], Iterator[tuple[str, str]]]:
    """The lines before @data and those after it, without comments."""
    lines = ((place, line.strip()) for place, line in file.lines() if line.strip()[:1] not in comments)
    header: list[tuple[str, str]] = []
    for place, line in lines:
        if not line.startswith("@"):
            raise InputError(f"{file.path}, {place}: expected a header line or @data, not {shown(line)}")
        if re.match(r"@\s*data\b", line, re.IGNORECASE):
            return header, lines
        header.append((place, line))
    raise InputError(f"{file.path}: has no @data line, so it holds no series")


def read_ts(path: Path, schema: Schema) -> Examples:
    head, lines = _sections(file := detect_text(path), "#%")
    header = {key: value for key, _, value in (fold_name(line[1:]).partition(" ") for _, line in head)}
    switches = {key: header[key].partition(" ")[0] for key in header.keys() & {*_LABEL_KEYS, "timestamps"}}
    if {*switches.values()} - {"true", "false"} or switches.keys().isdisjoint(_LABEL_KEYS):
        cause = "the header needs @classLabel, and true or false after that and after @timeStamps"
        raise InputError(f"{file.path}: {cause}")
    on = {key for key, value in header.items() if value.startswith("true")}
    classes = header["classlabel"].removeprefix("true") if "classlabel" in on else ""
    labels: list[str] | None = [] if on & _LABEL_KEYS else None
    examples = Examples(str(file.path), [], [], labels, has_numeric_targets="targetlabel" in on, schema=schema)
    for place, line in lines:
        where, fields = f"{file.path}, {place}", _CHANNEL.findall(line) if "timestamps" in on else line.split(":")
        if labels is not None:
            labels.append(_label(fields, classes, where))
        if labels is not None or not fields[-1]:  # aeon ends each channel with a colon
            del fields[-1]
        channels = _stamped_cells(fields, where) if "timestamps" in on else [part.split(",") for part in fields]
        _check_sizes(header, on, channels, where)
        examples.inputs.append(_values(channels, where))
        examples.places.append(place)
    return examples


def _values(channels: list[list[str]], where: str) -> np.ndarray:
    cells, length = [cell for channel in channels for cell in channel], len(channels[0])
    values = read_numbers(cells, lambda at: f"{where}, channel {at // length + 1}, value {at % length + 1}")
    return values.reshape(len(channels), length).T


def _label(fields: list[str], classes: str, where: str) -> str:
    if len(fields) == 1:
        raise InputError(f"{where}: no label; it follows the values, after a colon")
    if classes and f" {fold_name(fields[-1])} " not in f"{classes} ":
        label = shown(fields[-1].strip())
        raise InputError(f"{where}: unknown label {label}: @classLabel lists {one_line(classes, 80)}")
    return fields[-1].strip()


def _check_sizes(header: dict[str, str], on: set[str], channels: list[list[str]], where: str) -> None:
    declared = "1" if "univariate" in on else header.get("dimensions", header.get("dimension", ""))
    if declared.isdecimal() and len(channels) != float(declared):
        raise InputError(f"{where}: {len(channels)} channel(s), but the header says {one_line(declared, 20)}")
    shortest, longest = min(map(len, channels)), max(map(len, channels))
    if shortest < longest:
        raise InputError(f"{where}: its channels have from {shortest} to {longest} values; write ? for a missing one")
    declared = header.get("serieslength", "")
    if "equallength" in on and declared.isdecimal() and longest != float(declared):
        raise InputError(f"{where}: {longest} step(s), but the header says @seriesLength {one_line(declared, 20)}")


def _stamped_cells(fields: list[str], where: str) -> list[list[str]]:
    """The values of "(time,value),..." in the order of their times. A channel that lacks a time is missing there."""
    channels = []
    for field in fields:
        pairs = _STAMPED_VALUE.findall(field)
        channels.append({time.strip(): value for time, value in pairs if time.strip().lower() not in MISSING})
        if _STAMPED_VALUE.sub("", field).strip(", \t") or len(channels[-1]) < len(pairs):
            cause = "with @timeStamps true, a channel is a list of (time,value), each time only once"
            raise InputError(f"{where}: {cause}")
    # The format's dates are ISO, which sorts as text.
    times = sorted({time for channel in channels for time in channel}, key=lambda time: (parse_value(time) or 0, time))
    return [[channel.get(time, "?") for time in times] for channel in channels]


def read_arff(file: TextFile) -> Table:
    """SciPy's reader takes no string attribute and no weight, and liac-arff no relational attribute."""
    head, lines = _sections(file, "%")
    uncommented = (re.sub(r"""('[^']*'|"[^"]*")|\s*%.*""", r"\1", line) for _, line in head)
    outer = _INNER_ATTRIBUTES.sub(r"\1", "\n".join(uncommented))
    attributes = [(_unquoted(name), kind) for name, kind in _ATTRIBUTE.findall(outer)]
    defaults = [_unquoted([*_TOKEN.findall(kind), ""][1]) if kind[:1] == "{" else "0" for _, kind in attributes]
    nested = [at for at, (_, kind) in enumerate(attributes) if kind.lower().startswith("relational")]

    def row(place: str, line: str) -> Row:
        tokens = [token for token in _TOKEN.findall(line) if token[0] != "%"]
        tokens = tokens[:-3] if len(tokens) > 3 and tokens[-3::2] == ["{", "}"] else tokens
        befores = ["", *tokens]  # a comma stays only where it stands for an empty value
        tokens = [token for at, token in enumerate(tokens) if token != "," or befores[at] in ("", ",")]
        cells: list = ["" if token == "," else _unquoted(token) for token in tokens]
        if tokens[:1] == ["{"]:
            cells = _sparse_cells(tokens, defaults, f"{file.path}, {place}")
        elif "," not in line and len(cells) < len(attributes):
            cells = [part for token in tokens for part in ([_unquoted(token)] if token[0] in "'\"" else token.split())]
        cells = cells[: max(len(attributes), len(trimmed(cells)))]
        for at in (at for at in nested if at < len(cells)):
            cells[at] = [part.split(",") for part in cells[at].split("\n")]
        return Row(place, cells)

    table = table_of(str(file.path), [name for name, _ in attributes], starmap(row, lines))
    return replace(table, class_names={name: [] for name, kind in attributes if kind.startswith("{")})


def _unquoted(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda escape: {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1]), token[1:-1])


def _sparse_cells(tokens: list[str], defaults: list[str], where: str) -> list[str]:
    """Reads {2 0.5, 7 up}: what is not listed is 0, or the first of an attribute's classes."""
    cells = list(defaults)
    parts = [part for token in tokens[1:-1] for part in ([token] if token[0] in "'\"" else token.split(" ", 1))]
    for index, value in zip(parts[::2], [*parts[1::2], ""], strict=False):
        if not (re.fullmatch("[0-9]{1,9}", index) and int(index) < len(cells) and value and tokens[-1] == "}"):
            raise InputError(f"{where}: {shown(f'{index} {value}')} is not an attribute's number and a value")
        cells[int(index)] = _unquoted(value.strip())
    return cells
