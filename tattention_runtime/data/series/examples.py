"""What every source of series or labelled text is read into, and what a reader needs to be told."""

import hashlib
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tattention_runtime.data.tables.table import fold_name, list_names
from tattention_runtime.errors import InputError

from .evidence import idle_channels

logger = logging.getLogger(__name__)

NO_COLUMN = "none"
# Goes up when a table that was read before comes to be read in another order. A model keeps the one of its training.
READING = 3


@dataclass(frozen=True)
class Layout:
    """What the user says of a table. The rest is guessed."""

    column: str | None = None  # of text, or of lists
    label_column: str | None = None
    id_column: str | None = None
    time_column: str | None = None
    ignored_columns: list[str] = field(default_factory=list)
    channels_first: bool | None = None  # of nested lists and arrays
    kept_columns: list[str] = field(default_factory=list)  # are measurements, whatever they look like

    def ignoring(self, names: Iterable[str]) -> "Layout":
        """For a model to remember, since a later file may be too short to show why these were left out."""
        named = [name for name in names if name and not name.isdecimal()]
        return replace(self, ignored_columns=list(dict.fromkeys(self.ignored_columns + named)))


@dataclass(frozen=True)
class Expected:
    """What a model says of its data."""

    is_text: bool | None = None
    channels: int | None = None
    channel_names: Sequence[str] | None = None
    labels: Sequence[str] = ()
    is_regression: bool = False
    layout: Layout = Layout()  # of the training data; it applies where this table has the same columns
    needs_labels: bool = True
    reading: int = READING
    per_step: bool = False  # recordings: each row of a table is a step with its own label, and the id is optional


@dataclass
class Examples:
    name: str
    places: list[str]  # for messages: "line 7"
    inputs: list[Any]  # texts, or float64 arrays [time, channels] with NaN for what is missing
    labels: list[Any] | None = None  # as the file has them; per step, a list for each recording, with None if blank
    channel_names: list[str] | None = None
    ids: list[str] | None = None
    times: list[list[str]] | None = None  # only per step, as the file has them
    has_numeric_targets: bool = False  # the file says that it is for regression
    layout: Layout = Layout()  # what the user said and what was guessed, for a model to remember
    roles: str = ""  # what each column of a table became, for the user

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

        return replace(self, **{name: chosen(name) for name in ("places", "inputs", "labels", "ids", "times")})

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.labels, list(map(len, self.inputs))], default=str).encode())
        for one in self.inputs:
            digest.update(one.encode() if isinstance(one, str) else one.tobytes())
        return digest.hexdigest()


def label_key(label: object) -> str:
    """The same for two labels that look the same: an accent may be one character or two."""
    return unicodedata.normalize("NFC", str(label).strip())


def checked_series(examples: Examples, expected: Expected) -> Examples:
    """With the model's channels in the model's order, and without the missing steps that pad the end of a series."""
    order, inputs = _channel_order(examples, expected), []
    channels = expected.channels or Counter(series.shape[1] for series in examples.inputs).most_common(1)[0][0]
    for index, series in enumerate(examples.inputs):
        present = np.flatnonzero(~np.isnan(series).all(1))
        if not len(present):
            raise InputError(f"{examples.where(index)}: the series has no values")
        if series.shape[1] != channels:
            others = "the model takes" if expected.channels else "most other series have"
            raise InputError(f"{examples.where(index)}: {series.shape[1]} channel(s), but {others} {channels}")
        inputs.append(series[: None if expected.per_step else present[-1] + 1, order])
    if expected.channels is None and channels > 1:
        names = examples.channel_names or list(map(str, range(1, channels + 1)))
        for name, fault in idle_channels(dict(zip(names, np.concatenate(inputs).T, strict=True))).items():
            logger.warning("%s: channel %r is %s", examples.name, name, fault)
    return replace(examples, inputs=inputs)


def _channel_order(examples: Examples, expected: Expected) -> list[int] | slice:
    found, wanted = examples.channel_names, expected.channel_names
    if not found or not wanted or list(found) == list(wanted):
        return slice(None)
    places = {fold_name(name): index for index, name in enumerate(found)}
    order = [places[name] for name in map(fold_name, wanted) if name in places]
    if len(set(order)) == len(found) == len(wanted):
        return order
    names = f"{list_names(found)}, but the model takes {len(wanted)}, {list_names(wanted)}"
    if order or len(found) != len(wanted):
        raise InputError(f"{examples.where(0)}: {len(found)} channel(s), {names}")
    logger.warning("%s: the channels are %s; they are matched in order", examples.name, names)
    return slice(None)


def time_first(examples: Examples, expected: Expected) -> Examples:
    """Settles which axis of nested lists or arrays is time: both orders are in common use."""
    channels_first = examples.layout.channels_first
    shapes = [series.shape for series in examples.inputs if series.ndim == 2]
    if channels_first is None and shapes:
        sizes, counts = zip(*(Counter(axis).most_common(1)[0] for axis in zip(*shapes, strict=True)), strict=True)
        if sizes[0] != sizes[1] and expected.channels in sizes:
            channels_first = sizes[0] == expected.channels
        elif min(counts) <= len(shapes) / 2 < max(counts):
            channels_first = counts[0] > counts[1]  # lengths vary, and the number of channels does not
        elif (channels_first := expected.layout.channels_first) is None:
            channels_first = sizes[0] < sizes[1]
            if min(sizes) > 1:
                message = "%s: a series is read as %d steps of %d channels; if it is the reverse, pass --channels-%s"
                logger.warning(message, examples.name, max(sizes), min(sizes), "last" if channels_first else "first")
    inputs = [one[:, None] if one.ndim == 1 else one.T if channels_first else one for one in examples.inputs]
    return replace(examples, inputs=inputs, layout=replace(examples.layout, channels_first=channels_first))
