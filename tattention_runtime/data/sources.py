"""Turns what the user names (a file, a folder, a Hub id or a data set in memory) into text files and tables."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from tattention_runtime.data.tables.delimited import CSV_SUFFIXES, EXCEL_SUFFIXES, read_csv
from tattention_runtime.data.tables.records import read_json
from tattention_runtime.data.tables.table import Table, list_names
from tattention_runtime.data.tables.workbook import excel_as_csv
from tattention_runtime.errors import InputError

from .files import BinaryFileError, InMemory, TextFile, detect_text, find_local, format_suffix, refuse_if
from .tables import arrow

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *_JSON_SUFFIXES, *_PARQUET_SUFFIXES)
# These files mark the output folder of a run, which is never data.
RUN_RECIPE, RUN_LIST = "training_recipe.yaml", ".tattention-files"
_CONFIG_FLAGS = "--dataset-config or --eval-config"
_SYSTEM_FILES = ("desktop.ini", "thumbs.db")  # Windows hides these by an attribute, not by a leading dot
_UNREAD = {".tmx .tbx": "a TMX or TBX file", ".xlf .xliff .sdlxliff": "XLIFF", ".po .pot .mo": "a gettext catalogue"}
_UNREAD |= {".xml .html .htm": "XML or HTML", ".srt .vtt": "subtitles", ".mat": "a MATLAB file", ".h5 .hdf5": "HDF5"}
_UNREAD |= {".npy": "a single NumPy array", ".pkl .pickle": "a pickle", ".wav .edf .bdf": "a binary recording"}


def refuse_unread(path: Path, *more: str) -> None:
    """Refuses by its name a kind of file that holds pairs or series in a form that no reader takes."""
    for suffixes, kind in (_UNREAD | {" ".join(more): "a whole data set"}).items():
        if format_suffix(path) in suffixes.split() and path.is_file():
            raise InputError(f"{path}: is {kind}, which is not read here; convert it to CSV or JSON Lines")


def as_source(data: object, role: str) -> str:
    """Returns what the readers take for a path, a Hub id or a data set of `datasets`. `role` is "train" or the like."""
    if isinstance(data, str):
        return data
    if isinstance(data, os.PathLike):
        return os.fspath(data)
    import datasets

    kinds = datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, datasets.IterableDatasetDict
    if not isinstance(data, kinds):
        raise InputError(f"{role} must be a path, a Hub id or a datasets.Dataset, not a {type(data).__name__}")
    source = InMemory(f"<{role} data>")
    source.dataset = data
    return source


def open_source(
    source: str, names: Collection[str], config_name: str | None, split: str | None, streaming: bool = False
) -> Table | TextFile | Path:
    """Returns a table, a text file, or a folder of files. `names` are likely columns, which help to find a header."""
    if isinstance(source, InMemory):
        refuse_hub_options(source, config_name, None)
        return arrow.read_dataset(source, source.dataset, split)
    path = find_local(source)
    if path is None:
        return arrow.read_hub_dataset(source, config_name, split, streaming)
    if arrow.is_saved_dataset(path):
        refuse_hub_options(source, config_name, None)
        return arrow.read_saved_dataset(path, split)
    is_workbook = format_suffix(path) in EXCEL_SUFFIXES
    refuse_hub_options(source, config_name, None if path.is_dir() or is_workbook else split)
    if path.is_dir():
        return path
    return excel_as_csv(path, split) if is_workbook else _open_file(path, names)


def open_parts(
    source: str, names: Collection[str], config_name: str | None, split: str | None, strict: bool = True
) -> Iterator[Table | TextFile]:
    """Yields the source, or each file of a folder, as a table with a header or as plain text."""
    opened = open_source(source, names, config_name, split)
    for part in _open_folder(opened, names, split, strict) if isinstance(opened, Path) else [opened]:
        yield read_csv(part, names) if isinstance(part, TextFile) and is_delimited(part) else part


def is_delimited(file: TextFile) -> bool:
    return format_suffix(file.path) in (*CSV_SUFFIXES, *EXCEL_SUFFIXES)


def holds_output(folder: Path) -> bool:
    """Whether one of the commands, or `save_pretrained`, has written there."""
    marks = (RUN_RECIPE, RUN_LIST, "model.safetensors", "model.safetensors.index.json", "curves.safetensors")
    with suppress(OSError), (folder / "comparison.json").open("rb") as file:  # the name alone may be that of data
        if re.match(rb'{"format_version": \d+, "conditions"', file.read(64)):
            return True
    return any((folder / name).is_file() for name in marks) or holds_export(folder)


def holds_export(folder: Path) -> bool:
    """Whether `export` has written there. A file named export.json may be data, so a graph must be there too."""
    return (folder / "export.json").is_file() and any(folder.glob("*.onnx"))


def refuse_hub_options(name: str, config_name: str | None, split: str | None) -> None:
    if config_name is not None:
        raise InputError(f"{name}: only a Hub data set has configs; leave out {config_name!r} ({_CONFIG_FLAGS})")
    if split is not None:
        raise InputError(f"{name}: only a data set or a folder has splits; leave out {split!r} ({arrow.SPLIT_FLAGS})")


def _open_file(path: Path, names: Collection[str]) -> Table | TextFile:
    if format_suffix(path) in _PARQUET_SUFFIXES or arrow.is_parquet(path):
        return arrow.read_parquet(path)
    file = detect_text(path)
    if format_suffix(path) in TABLE_SUFFIXES and next(file.blocks(), "").lstrip().startswith("```"):
        raise InputError(f"{path}: is in a Markdown fence; delete the two lines with ```")
    return read_json(file, names) if format_suffix(path) in _JSON_SUFFIXES else file


def _open_folder(folder: Path, names: Collection[str], split: str | None, strict: bool) -> Iterator[Table | TextFile]:
    paths, skipped = files_of_split(folder, split, strict), []
    for path in paths:
        try:
            yield arrow.read_saved_dataset(path) if path.is_dir() else _open_file(path, names)
        except BinaryFileError:
            # A picture among the texts is no mistake, but a binary file that claims to be data is.
            if format_suffix(path) in (".txt", *TABLE_SUFFIXES):
                raise
            skipped.append(str(path.relative_to(folder)))
    if skipped and len(skipped) == len(paths):
        raise InputError(f"{folder}: holds only binary files, not text: {list_names(skipped)}")
    if skipped:
        logger.warning("%s: skipped %d binary file(s): %s", folder, len(skipped), list_names(skipped))


def files_of_split(folder: Path, split: str | None, strict: bool) -> list[Path]:
    """Returns the folder's files. Data named like train.txt and test.txt, side by side, are splits."""
    paths, splits_of, files = list(_walk(folder, set())), defaultdict(set), defaultdict(list)
    for path in paths:
        name = path.relative_to(folder).as_posix().lower()
        is_data = path.is_dir() or format_suffix(path) in ("", ".txt", ".raw", ".tokens", *TABLE_SUFFIXES)
        if is_data and (match := arrow.SPLIT_NAME.search(name)):
            splits_of[name[: match.start()]].add(match[0])
            files[match[0]].append(path)
    if split is None and any("train" in splits and len(splits) > 1 for splits in splits_of.values()):
        choices = f"choose one, or 'all', with {arrow.SPLIT_FLAGS}"
        refuse_if(strict, f"{folder}: holds the splits {list_names(files)}; {choices}")
    if split not in (None, "all", *files):
        raise InputError(f"{folder}: no data file has {split!r} as the split in its name ({arrow.SPLIT_FLAGS})")
    return files.get(split or "all", paths)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yields files and saved data sets in the order of their names. `visited` ends loops of symbolic links."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    try:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
                continue
            if entry.is_file() or arrow.is_saved_dataset(entry):
                yield entry
            elif holds_output(entry):
                logger.warning("%s is the output of a run, and is not read as data", entry)
            elif entry.is_dir():
                yield from _walk(entry, visited)
            else:
                raise InputError(f"{entry}: a broken link, a pipe or a device; move it out of the folder")
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be read ({error.strerror})") from error
