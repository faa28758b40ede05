"""Reads series from NumPy's .npz files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tattention_runtime.arrays import LARGEST_VALUE
from tattention_runtime.data.files import read_arrays
from tattention_runtime.data.tables.table import fold_name, list_names, matching_names
from tattention_runtime.errors import InputError

from .examples import Examples, time_first
from .schema import NO_COLUMN, Expected, Layout, Schema

SERIES_NAMES = ("x", "series", "data", "values", "inputs", "input_values", "arr_0")
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
SUBJECT_NAMES = ("subjects", "subject", "groups")
_SPLITS = frozenset(("train", "test", "val", "valid", "validation", "dev", "eval"))


def read_npz(path: Path, schema: Schema, layout: Layout, expected: Expected) -> Examples:
    arrays = read_arrays(path)

    def choose(names: list[str], given: str | None, hint: str | None, usual: tuple[str, ...]) -> str | None:
        """The array that is named, or has a usual name, or is the only one with a name such as X_train."""
        if given is not None and not matching_names(given, arrays):
            raise InputError(f"{path}: no array {given!r}; it has {list_names(arrays)}")
        found = [match for name in (given, hint, *usual) for match in matching_names(name or "", names) if name][:1]
        found = found or [name for name in names if usual[0] in fold_name(name).split("_")]
        return found[0] if len(found) == 1 else None

    if (chosen := choose(list(arrays), layout.column, schema.column, SERIES_NAMES)) is None:
        cause = "cannot tell which array holds the series"
        raise InputError(f"{path}: {cause}; pass --column with one of {list_names(arrays)}")
    values = arrays[chosen]
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiub":
        raise InputError(f"{path}: the series must be numbers on 2 or 3 axes, not {values.dtype} {list(values.shape)}")
    values = values.astype(np.float64)
    if len(huge := np.argwhere(abs(values) > LARGEST_VALUE)):
        raise InputError(f"{path}, row {huge[0, 0] + 1}: the value at {huge[0].tolist()} is infinite or absurdly large")
    places = [f"row {row + 1}" for row in range(len(values))]
    schema = expected.schema or replace(schema, column=layout.column, label=layout.label_column)
    examples = time_first(Examples(str(path), places, list(values), schema=schema), layout.channels_first, expected)

    # In a file with the series of several splits, X_test must not get y_train.
    splits = {name: _SPLITS.intersection(fold_name(name).split("_")) for name in arrays}
    has_one = all(splits[name] == splits[chosen] for name in arrays if arrays[name].ndim == values.ndim)
    beside = [name for name in arrays if has_one or splits[name] == splits[chosen]]
    given, among = layout.label_column, list(arrays) if layout.label_column else beside
    if given != NO_COLUMN and (name := choose(among, given, schema.label, LABEL_NAMES)):
        labels = arrays[name]
        if labels.ndim not in (1, 2) or len(labels) != len(values):
            raise InputError(f"{path}: {len(values)} series, but labels of shape {list(labels.shape)}")
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "backslashreplace")
        if labels.dtype.kind == "f":  # through the shortest text, or float32's 0.1 would become 0.10000000149
            labels = labels.astype(str).astype(np.float64)
        examples.labels = (labels[:, 0] if labels.shape[1:] == (1,) else labels).tolist()
    if layout.group_column != NO_COLUMN and (name := choose(beside, layout.group_column, None, SUBJECT_NAMES)):
        if arrays[name].size != len(values):
            raise InputError(f"{path}: {len(values)} series, but {arrays[name].size} {name}; see --group-column")
        examples.subjects = arrays[name].ravel().astype(str).tolist()
    if name := choose(beside, None, None, ("lengths",)):
        lengths, most = arrays[name], max(map(len, examples.inputs), default=0)
        if lengths.shape != (len(values),) or lengths.dtype.kind not in "iu" or {*lengths} - {*range(1, most + 1)}:
            cause = f"{name} must hold a whole number from 1 to {most} for each of the {len(values)} series"
            raise InputError(f"{path}: {cause}")
        examples.inputs = [series[:length] for series, length in zip(examples.inputs, lengths, strict=True)]
    return examples
