"""Reads series from NumPy's .npz files, without pickle."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from modeling_tattention.data.files import open_bytes
from modeling_tattention.data.series.examples import NO_COLUMN, Examples, Expected, Layout, time_first
from modeling_tattention.data.tables.table import fold_name, list_names, matching_names
from modeling_tattention.errors import InputError, one_line
from modeling_tattention.models.reservoir.feature_extractor import LARGEST_VALUE

SERIES_NAMES = ("x", "series", "data", "values", "inputs", "input_values", "arr_0")
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
_SPLITS = frozenset(("train", "test", "val", "valid", "validation", "dev", "eval"))


def read_npz(path: Path, layout: Layout, expected: Expected) -> Examples:
    arrays = _load(path)
    values = _choose(path, arrays, layout.column, expected.layout.column, SERIES_NAMES, "x")
    if values is None:
        raise InputError(
            f"{path}: cannot tell which array holds the series; pass --column with one of {list_names(arrays)}"
        )
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiub":
        raise InputError(f"{path}: the series must be numbers on 2 or 3 axes, not {values.dtype} {list(values.shape)}")
    beside = _of_same_split(arrays, values)
    values = values.astype(np.float64)
    if len(huge := np.argwhere(abs(values) > LARGEST_VALUE)):
        raise InputError(f"{path}, row {huge[0, 0] + 1}: the value at {huge[0].tolist()} is infinite or absurdly large")
    examples = Examples(str(path), [f"row {row + 1}" for row in range(len(values))], list(values), None)

    labels = None
    if layout.label_column != NO_COLUMN:
        choices = arrays if layout.label_column else beside
        labels = _choose(path, choices, layout.label_column, expected.layout.label_column, LABEL_NAMES, "y")
    if labels is not None:
        if labels.ndim not in (1, 2) or len(labels) != len(values):
            raise InputError(f"{path}: {len(values)} series, but labels of shape {list(labels.shape)}")
        examples.labels = _label_list(labels)

    time_first(examples, layout, expected)
    if (lengths := _choose(path, beside, None, None, ("lengths",), "lengths")) is not None:
        if lengths.shape != (len(values),) or lengths.dtype.kind not in "iu":
            raise InputError(f"{path}: lengths must be {len(values)} whole numbers, one for each series")
        for index, (series, length) in enumerate(zip(examples.inputs, lengths, strict=True)):
            if not 0 < length <= len(series):
                raise InputError(f"{examples.where(index)}: its length is {length}, not from 1 to {len(series)}")
            examples.inputs[index] = series[:length]
    return examples


def _load(path: Path) -> dict[str, np.ndarray]:
    with open_bytes(path) as stream:
        if stream.read(2) != b"PK":
            raise InputError(f"{path}: not an .npz file; write it with numpy.savez(file, X=series, y=labels)")
        stream.seek(0)
        try:
            with np.load(stream, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
        except (ValueError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            cause = f"the file is damaged ({one_line(error)})"
            if "allow_pickle" in str(error):
                cause = (
                    "holds Python objects, which could run code; pad the series with NaN, and use labels.astype(str)"
                )
            raise InputError(f"{path}: {cause}") from error


def _choose(
    path: Path, arrays: dict[str, np.ndarray], named: str | None, hint: str | None, usual: tuple[str, ...], stem: str
) -> np.ndarray | None:
    """The array that is named, or has a usual name, or is the only one with a name such as X_train."""
    if named is not None and not matching_names(named, arrays):
        raise InputError(f"{path}: no array {named!r}; it has {list_names(arrays)}")
    found = [match for name in (named, hint, *usual) if name for match in matching_names(name, arrays)][:1]
    found = found or [name for name in arrays if stem in fold_name(name).split("_")]
    return arrays[found[0]] if len(found) == 1 else None


def _of_same_split(arrays: dict[str, np.ndarray], values: np.ndarray) -> dict[str, np.ndarray]:
    """In a file with the series of several splits, X_test must not get y_train."""
    splits = {name: _SPLITS.intersection(fold_name(name).split("_")) for name in arrays}
    own = next(splits[name] for name, array in arrays.items() if array is values)
    if all(splits[name] == own for name, array in arrays.items() if array.ndim == values.ndim):
        return arrays
    return {name: array for name, array in arrays.items() if splits[name] == own}


def _label_list(labels: np.ndarray) -> list:
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "f":  # through the shortest text, or float32's 0.1 would become 0.10000000149
        labels = labels.astype(str).astype(np.float64)
    return (labels[:, 0] if labels.shape[1:] == (1,) else labels).tolist()
