"""Reads the .ts format of aeon, sktime and the UCR and UEA archives."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modeling_tattention.data.files import detect_text
from modeling_tattention.data.series.examples import Examples
from modeling_tattention.data.tables.number_cells import NumberReader
from modeling_tattention.data.tables.table import fold_name
from modeling_tattention.errors import InputError, one_line

_STAMPED_VALUE = re.compile(r"\(([^()]*),([^(),]*)\)")
_CHANNEL_END = re.compile(r":(?![^(]*\))")  # a time of day has colons too


def read_ts(path: Path) -> Examples:
    with detect_text(path).open() as text:
        stripped = ((f"line {number}", line.strip()) for number, line in enumerate(text, 1))
        lines = ((place, line) for place, line in stripped if line and line[0] not in "#%")
        header = _read_header(path, lines)
        is_stamped, has_classes, has_targets = (
            _is_on(header, key) for key in ("timestamps", "classlabel", "targetlabel")
        )
        examples = Examples(
            str(path), [], [], [] if has_classes or has_targets else None, has_numeric_targets=has_targets
        )
        numbers = NumberReader(str(path))
        for place, line in lines:
            fields = _CHANNEL_END.split(line) if is_stamped else line.split(":")
            if examples.labels is not None:
                examples.labels.append(fields.pop().strip())
                _check_label(header, examples.labels[-1] if fields else None, f"{path}, {place}")
            channels = (
                _stamped_cells(fields, f"{path}, {place}") if is_stamped else [part.split(",") for part in fields]
            )
            _check_sizes(header, channels, f"{path}, {place}")
            values = [numbers.read(cells, f"{place}, channel {index}") for index, cells in enumerate(channels, 1)]
            examples.inputs.append(np.stack(values, axis=1))
            examples.places.append(place)
    return examples


def _read_header(path: Path, lines: Iterator[tuple[str, str]]) -> dict[str, str]:
    header: dict[str, str] = {}
    for place, line in lines:
        if not line.startswith("@"):
            raise InputError(f"{path}, {place}: expected a header line or @data, not {one_line(line, 40)!r}")
        key, _, value = fold_name(line[1:]).partition(" ")
        if key == "data":
            if not header.keys() & {"classlabel", "targetlabel"}:
                raise InputError(f"{path}, {place}: the header must say @classLabel true or false before @data")
            return header
        if key in ("classlabel", "targetlabel", "timestamps") and value.partition(" ")[0] not in ("true", "false"):
            raise InputError(f"{path}, {place}: {line.split()[0]} must be followed by true or false")
        header[key] = value
    raise InputError(f"{path}: has no @data line, so it holds no series")


def _is_on(header: dict[str, str], key: str) -> bool:
    return header.get(key, "").startswith("true")


def _check_label(header: dict[str, str], label: str | None, where: str) -> None:
    if label is None:
        raise InputError(f"{where}: no label; it follows the values, after a colon")
    declared = header["classlabel"].removeprefix("true") if _is_on(header, "classlabel") else ""
    if declared and f" {fold_name(label)} " not in f"{declared} ":
        raise InputError(
            f"{where}: unknown label {one_line(repr(label), 40)}: @classLabel lists {one_line(declared, 80)}"
        )


def _check_sizes(header: dict[str, str], channels: list[list[str]], where: str) -> None:
    declared = "1" if _is_on(header, "univariate") else header.get("dimensions", header.get("dimension", ""))
    if declared.isdecimal() and len(channels) != int(declared):
        raise InputError(f"{where}: {len(channels)} channel(s), but the header says {declared}")
    lengths = sorted(set(map(len, channels)))
    if len(lengths) > 1:
        raise InputError(
            f"{where}: its channels have from {lengths[0]} to {lengths[-1]} values; write ? for a missing one"
        )
    declared = header.get("serieslength", "")
    if _is_on(header, "equallength") and declared.isdecimal() and lengths[0] != int(declared):
        raise InputError(
            f"{where}: {lengths[0]} step(s), but the header says @equalLength true and @seriesLength {declared}"
        )


def _stamped_cells(fields: list[str], where: str) -> list[list[str]]:
    """The values of "(time,value),..." in the order of their times. A channel that lacks a time is missing there."""
    channels = []
    for field in fields:
        pairs = _STAMPED_VALUE.findall(field)
        channels.append({time.strip(): value for time, value in pairs})
        if _STAMPED_VALUE.sub("", field).strip(", \t") or len(channels[-1]) < len(pairs):
            raise InputError(
                f"{where}: with @timeStamps true, a channel is a list of (time,value), each time only once"
            )
    times = sorted({time for channel in channels for time in channel}, key=_time_order)
    return [[channel.get(time, "?") for time in times] for channel in channels]


def _time_order(time: str) -> tuple[float, str]:
    try:
        return float(time), ""
    except ValueError:
        return 0.0, time  # the format's dates are ISO, which sorts as text
