"""Turns what the user names (a file, a folder or a Hub id) into text files and tables."""

import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from modeling_tattention.data.files import BinaryFileError, TextFile, detect_text, find_local, format_suffix
from modeling_tattention.data.tables.delimited import read_csv
from modeling_tattention.data.tables.hub import SPLIT_FLAGS, is_saved_dataset, read_hub_dataset, read_saved_dataset
from modeling_tattention.data.tables.parquet import is_parquet, read_parquet
from modeling_tattention.data.tables.records import read_json
from modeling_tattention.data.tables.table import Table, list_names
from modeling_tattention.errors import InputError

logger = logging.getLogger(__name__)

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_DATA_SUFFIXES = (".txt", *CSV_SUFFIXES, *_JSON_SUFFIXES, *_PARQUET_SUFFIXES)
_SYSTEM_FILES = ("desktop.ini", "thumbs.db")  # Windows hides these by an attribute, not by a leading dot


def open_source(
    source: str, *, config_name: str | None = None, split: str | None = None, expected_columns: Collection[str] = ()
) -> Iterator[TextFile | Table]:
    path = find_local(source)
    if path is None:
        yield read_hub_dataset(source, config_name, split)
    elif is_saved_dataset(path):
        refuse_hub_options(source, config_name, None)
        yield read_saved_dataset(path, split)
    else:
        refuse_hub_options(source, config_name, split)
        yield from _open_folder(path, expected_columns) if path.is_dir() else [open_file(path, expected_columns)]


def open_file(path: Path, expected_columns: Collection[str] = ()) -> TextFile | Table:
    """The extension names the format, and anything unknown is taken for text."""
    suffix = format_suffix(path)
    if suffix in _PARQUET_SUFFIXES or is_parquet(path):
        return read_parquet(path)
    if suffix in CSV_SUFFIXES:
        return read_csv(path, expected_columns)
    if suffix in _JSON_SUFFIXES:
        return read_json(path, expected_columns)
    return detect_text(path)


def has_table_suffix(path: Path) -> bool:
    return format_suffix(path) in (*CSV_SUFFIXES, *_JSON_SUFFIXES, *_PARQUET_SUFFIXES)


def refuse_hub_options(name: str, config_name: str | None, split: str | None) -> None:
    if config_name is not None:
        raise InputError(f"{name}: only a Hub data set has configs; leave out --dataset-config {config_name!r}")
    if split is not None:
        raise InputError(f"{name}: only a Hub or saved data set has splits; leave out {split!r} ({SPLIT_FLAGS})")


def _open_folder(folder: Path, expected_columns: Collection[str]) -> Iterator[TextFile | Table]:
    paths = list(_walk(folder, set()))
    words = {word for path in paths for word in re.findall("[a-z]+", str(path.relative_to(folder)).lower())}
    if "train" in words and words & {"test", "valid", "validation", "val", "dev"}:
        logger.warning("%s seems to hold both training and test files; all of them are read", folder)

    skipped = []
    for path in paths:
        try:
            yield read_saved_dataset(path) if path.is_dir() else open_file(path, expected_columns)
        except BinaryFileError:
            # A picture among the texts is no mistake, but a binary file that claims to be data is.
            if format_suffix(path) in _DATA_SUFFIXES:
                raise
            skipped.append(str(path.relative_to(folder)))
    if skipped and len(skipped) == len(paths):
        raise InputError(f"{folder}: holds only binary files, not text: {list_names(skipped)}")
    if skipped:
        logger.warning("%s: skipped %d binary file(s): %s", folder, len(skipped), list_names(skipped))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Files and saved data sets in the order of their names. `visited` ends loops of symbolic links."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
                continue
            if entry.is_file() or is_saved_dataset(entry):
                yield entry
            elif entry.is_dir():
                yield from _walk(entry, visited)
            else:
                raise InputError(f"{entry}: a broken link, a pipe or a device; move it out of the folder")
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be read ({error.strerror})") from error
