"""Reads the formats of the UCR and UEA archives: .ts, as aeon and sktime write it, and Weka's ARFF."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap

import numpy as np

from tattention_runtime.data.files import TextFile
from tattention_runtime.data.tables.delimited import split_line, trimmed
from tattention_runtime.data.tables.number_cells import MISSING, parse_number, read_numbers
from tattention_runtime.data.tables.table import Row, Table, fold_name, shown, table_of
from tattention_runtime.errors import InputError, one_line

from .examples import Examples

_LABEL_KEYS = {"classlabel", "targetlabel"}
_STAMPED_VALUE = re.compile(r"\(([^()]*),([^(),]*+)\)")
_CHANNEL = re.compile(r"(?:^|:)((?:\([^()]*+\)|[^:])*+)")  # a time of day has colons too
_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)[ \t]*(.*)""", re.IGNORECASE)
_COMMENT = re.compile(r"""[ \t]%[ \t]*+\w[^'",%]*+$""")
_ESCAPE = re.compile(r"""\\([nrt'"%\\])""")
_SPARSE_ENTRY = re.compile(r"""([0-9]{1,9})\s+('.*'|".*"|\S+)""")
_INNER_ATTRIBUTES = re.compile(r"(\srelational)\n(?:(?!.*relational$).*\n)*?@end.*", re.IGNORECASE | re.MULTILINE)


def _sections(file: TextFile) -> tuple[list[tuple[str, str]], Iterator[tuple[str, str]]]:
    """The lines before @data and those after it, without comments."""
    lines = ((place, line.strip()) for place, line in file.lines() if line.strip()[:1] not in "#%")
    header: list[tuple[str, str]] = []
    for place, line in lines:
        if not line.startswith("@"):
            raise InputError(f"{file.path}, {place}: expected a header line or @data, not {shown(line)}")
        if fold_name(line[1:]).partition(" ")[0] == "data":
            return header, lines
        header.append((place, line))
    raise InputError(f"{file.path}: has no @data line, so it holds no series")


def read_ts(file: TextFile) -> Examples:
    head, lines = _sections(file)
    header = {key: value for key, _, value in (fold_name(line[1:]).partition(" ") for _, line in head)}
    switches = {key: header[key].partition(" ")[0] for key in header.keys() & {*_LABEL_KEYS, "timestamps"}}
    if {*switches.values()} - {"true", "false"} or switches.keys().isdisjoint(_LABEL_KEYS):
        cause = "the header needs @classLabel, and true or false after that and after @timeStamps"
        raise InputError(f"{file.path}: {cause}")
    on = {key for key, value in header.items() if value.startswith("true")}
    classes = header["classlabel"].removeprefix("true") if "classlabel" in on else ""
    labels: list[str] | None = [] if on & _LABEL_KEYS else None
    examples = Examples(str(file.path), [], [], labels, has_numeric_targets="targetlabel" in on)
    for place, line in lines:
        where, fields = f"{file.path}, {place}", _CHANNEL.findall(line) if "timestamps" in on else line.split(":")
        if labels is not None:
            labels.append(_label(fields, classes, where))
        if labels is not None or not fields[-1]:  # aeon ends each channel with a colon
            del fields[-1]
        channels = _stamped_cells(fields, where) if "timestamps" in on else [part.split(",") for part in fields]
        _check_sizes(header, on, channels, where)
        rows = (Row(f"{place}, channel {number}", cells) for number, cells in enumerate(channels, 1))
        examples.inputs.append(np.stack(list(read_numbers(examples.name, rows)), axis=1))
        examples.places.append(place)
    return examples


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
    times = sorted({time for channel in channels for time in channel}, key=lambda time: (parse_number(time) or 0, time))
    return [[channel.get(time, "?") for time in times] for channel in channels]


def read_arff(file: TextFile) -> Table:
    """SciPy's reader takes no string attribute and no class beyond ASCII, and drops surplus fields without a word."""
    head, lines = _sections(file)
    outer = _INNER_ATTRIBUTES.sub(r"\1", "\n".join(line for _, line in head))
    attributes = [(name.strip("'\""), kind) for name, kind in _ATTRIBUTE.findall(outer)]

    def row(place: str, line: str) -> Row:
        if (line := _COMMENT.sub("", line)).startswith("{"):
            return Row(place, _sparse_cells(line, defaults, f"{file.path}, {place}"))
        quote = next((mark for mark in line if mark in "'\""), '"') if "'" in line else '"'
        if quote in line:
            meanings = {"n": "\n", "r": "\r", "t": "\t", quote: 2 * quote}  # doubled, as in a CSV file
            line = _ESCAPE.sub(lambda escape: meanings.get(escape[1], escape[1]), line)
        cells = split_line(line, "," if "," in line else None, quote)
        cells = cells[: max(len(attributes), len(trimmed(cells)))]
        return Row(place, [_relation(cell) if is_nested and "," in cell else cell for cell in cells])

    is_nested = any(kind.lower().startswith("relational") for _, kind in attributes)
    defaults = [re.split("[,}]", kind[1:])[0].strip(" '\"") if kind[:1] == "{" else "0" for _, kind in attributes]
    table = table_of(str(file.path), [name for name, _ in attributes], starmap(row, lines))
    return replace(table, class_names={name: [] for name, kind in attributes if kind.startswith("{")})


def _sparse_cells(line: str, defaults: list[str], where: str) -> list[str]:
    """{2 0.5, 7 up}: what is not listed is 0, or the first of an attribute's classes."""
    cells = list(defaults)
    for entry in filter(str.strip, line[1:].removesuffix("}").split(",")):
        match = _SPARSE_ENTRY.fullmatch(entry.strip())
        if not match or int(match[1]) >= len(cells) or not line.endswith("}"):
            raise InputError(f"{where}: {shown(entry)} is not an attribute's number and a value, in a sparse row")
        cells[int(match[1])] = match[2].strip("'\"")
    return cells


def _relation(cell: str) -> list[list[str]]:
    return [channel.split(",") for channel in cell.split("\n")]
