"""What every source of series or labelled text is read into."""

import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tattention_runtime.errors import InputError

from .schema import Expected, Layout, Schema
from .times import Times

logger = logging.getLogger(__name__)

_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})([.,](0*|\d+e\+?0\d))?", re.IGNORECASE)


@dataclass
class Track:
    """The rows of one sensor in one recording: arrays from a file, or lists that grow with a stream."""

    times: Any = field(default_factory=list)
    values: Any = field(default_factory=list)  # [rows, channels]; those of other sensors do not count
    stamps: Any = field(default_factory=list)  # the times as they were written, or None
    labels: Any = None


@dataclass
class Examples:
    name: str
    places: list[str]  # for messages: "line 7"
    inputs: list[Any]  # texts, or float64 arrays [time, channels] with NaN for what is missing
    labels: list[Any] | None = None  # as the file has them; for a recording, a list with None for each blank row
    ids: list[str] | None = None
    subjects: list[str] | None = None
    recordings: list[list[Track]] | None = None  # of a long table, with a track for each sensor
    clock: Times | None = None  # what a long table's times are
    has_numeric_targets: bool = False  # the file says that it is for regression
    schema: Schema = field(default_factory=Schema)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def is_text(self) -> bool:
        return isinstance(self.inputs[0], str)

    def where(self, index: int) -> str:
        return f"{self.name}, {self.places[index]}"

    def select(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        def chosen(name: str) -> Any:
            return getattr(self, name) and [getattr(self, name)[index] for index in indices]

        parts = "places", "inputs", "labels", "ids", "subjects", "recordings"
        return replace(self, **{name: chosen(name) for name in parts})

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.labels, list(map(len, self.inputs))], default=str).encode())
        for one in self.inputs:
            digest.update(one.encode() if isinstance(one, str) else one.tobytes())
        return digest.hexdigest()


def label_key(label: object) -> str:
    """Returns one key for 1, +1 and 1.0, and for walk, WALK and "Walk.". A and a stay apart, as do AA and Aa."""
    text = re.sub(r"(?<=[^\W\d]{2})\.$", "", unicodedata.normalize("NFKC", str(label).strip()))
    if _WHOLE_NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text.casefold() if len(set(text.casefold())) > 1 else text


def checked_series(examples: Examples, expected: Expected, layout: Layout) -> Examples:
    """Checks the number of channels, and drops the missing steps that pad the end of a whole series."""
    channels = expected.channels or Counter(series.shape[1] for series in examples.inputs).most_common(1)[0][0]
    inputs = []
    for index, series in enumerate(examples.inputs):
        if not len(present := np.flatnonzero(~np.isnan(series).all(1))):
            raise InputError(f"{examples.where(index)}: the series has no values")
        if series.shape[1] != channels:
            others = "the model takes" if expected.channels else "most other series have"
            raise InputError(f"{examples.where(index)}: {series.shape[1]} channel(s), but {others} {channels}")
        inputs.append(series if layout.window or examples.schema.window else series[: present[-1] + 1])
    return replace(examples, inputs=inputs)


def time_first(examples: Examples, given: bool | None, expected: Expected) -> Examples:
    """Settles which axis of nested lists or arrays is time: both orders are in common use."""
    channels_first, shapes = given, [series.shape for series in examples.inputs if series.ndim == 2]
    if channels_first is None and shapes:
        sizes, counts = zip(*(Counter(axis).most_common(1)[0] for axis in zip(*shapes, strict=True)), strict=True)
        if sizes[0] != sizes[1] and expected.channels in sizes:
            channels_first = sizes[0] == expected.channels
        elif min(counts) <= len(shapes) / 2 < max(counts):
            channels_first = counts[0] > counts[1]  # lengths vary, and the number of channels does not
        elif (channels_first := examples.schema.channels_first) is None:
            channels_first = sizes[0] < sizes[1]
            if min(sizes) > 1:
                message = "%s: a series is read as %d steps of %d channels; if it is the reverse, pass --channels-%s"
                logger.warning(message, examples.name, max(sizes), min(sizes), "last" if channels_first else "first")
    inputs = [one[:, None] if one.ndim == 1 else one.T if channels_first else one for one in examples.inputs]
    return replace(examples, inputs=inputs, schema=replace(examples.schema, channels_first=channels_first))
