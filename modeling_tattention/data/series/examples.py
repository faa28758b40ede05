"""What every source of series or labelled text is read into, and what a reader needs to be told."""

import hashlib
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modeling_tattention.data.tables.table import fold_name, list_names
from modeling_tattention.errors import InputError

logger = logging.getLogger(__name__)

NO_COLUMN = "none"


@dataclass(frozen=True)
class Layout:
    """What the user says of a table. The rest is guessed."""

    column: str | None = None  # of text, or of lists
    label_column: str | None = None
    id_column: str | None = None
    time_column: str | None = None
    ignored_columns: list[str] = field(default_factory=list)
    channels_first: bool | None = None  # of nested lists and arrays


@dataclass(frozen=True)
class Expected:
    """What a trained model says of its data."""

    is_text: bool | None = None
    channels: int | None = None
    channel_names: Sequence[str] | None = None
    labels: Sequence[str] = ()
    is_regression: bool = False
    layout: Layout = Layout()  # of the training data; it applies where this table has the same columns
    needs_labels: bool = True


@dataclass
class Examples:
    name: str
    places: list[str]  # for messages: "line 7"
    inputs: list[Any]  # texts, or float64 arrays [time, channels] with NaN for what is missing
    labels: list[Any] | None  # as the file has them
    channel_names: list[str] | None = None
    ids: list[str] | None = None
    has_numeric_targets: bool = False  # the file says that it is for regression
    channels_first: bool | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def is_text(self) -> bool:
        return isinstance(self.inputs[0], str)

    def where(self, index: int) -> str:
        return f"{self.name}, {self.places[index]}"

    def select(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        def chosen(values: Any) -> Any:
            return values and [values[index] for index in indices]

        return replace(self, **{name: chosen(getattr(self, name)) for name in ("places", "inputs", "labels", "ids")})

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
    order = _channel_order(examples, expected)
    channels = expected.channels or Counter(series.shape[1] for series in examples.inputs).most_common(1)[0][0]
    for index, series in enumerate(examples.inputs):
        present = np.flatnonzero(~np.isnan(series).all(1))
        if not len(present):
            raise InputError(f"{examples.where(index)}: the series has no values")
        if series.shape[1] != channels:
            others = "the model takes" if expected.channels else "most other series have"
            raise InputError(f"{examples.where(index)}: {series.shape[1]} channel(s), but {others} {channels}")
        examples.inputs[index] = series[: present[-1] + 1, order]
    return examples


def _channel_order(examples: Examples, expected: Expected) -> list[int] | slice:
    if not examples.channel_names or not expected.channel_names:
        return slice(None)
    found, wanted = ([fold_name(name) for name in names] for names in (examples.channel_names, expected.channel_names))
    if sorted(found) == sorted(wanted):
        return [found.index(name) for name in wanted]
    names = (
        f"{list_names(examples.channel_names)}, but the model takes {len(wanted)}, {list_names(expected.channel_names)}"
    )
    if len(found) != len(wanted) or set(found) & set(wanted):
        raise InputError(f"{examples.where(0)}: {len(found)} channel(s), {names}")
    logger.warning("%s: the channels are %s; they are matched in order", examples.name, names)
    return slice(None)


def time_first(examples: Examples, layout: Layout, expected: Expected) -> Examples:
    """Settles which axis of nested lists or arrays is time: both orders are in common use."""
    channels_first = layout.channels_first
    shapes = [series.shape for series in examples.inputs if series.ndim == 2]
    if channels_first is None and shapes:
        (rows, row_count), (columns, column_count) = (
            Counter(axis).most_common(1)[0] for axis in zip(*shapes, strict=True)
        )
        if rows != columns and expected.channels in (rows, columns):
            channels_first = rows == expected.channels
        elif (row_count > len(shapes) / 2) != (column_count > len(shapes) / 2):
            channels_first = row_count > column_count  # lengths vary, and the number of channels does not
        elif expected.layout.channels_first is not None:
            channels_first = expected.layout.channels_first
        else:
            channels_first = rows < columns
            if min(rows, columns) > 1:
                logger.warning(
                    "%s: a series is read as %d steps of %d channels; if it is the reverse, pass --channels-%s",
                    *(examples.name, max(rows, columns), min(rows, columns), "last" if channels_first else "first"),
                )
    examples.channels_first = channels_first
    examples.inputs = [one[:, None] if one.ndim == 1 else one.T if channels_first else one for one in examples.inputs]
    return examples
