"""Reads Arrow data a batch at a time: Parquet files, Hub data sets, `save_to_disk` folders and `datasets` objects.

The libraries are imported on use, because that takes seconds and text files do not need them.
"""

import gzip
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tattention_runtime.data.files import library_errors, open_bytes
from tattention_runtime.errors import InputError, one_line

from .table import Record, Table, list_names

BATCH_ROWS = 1024
DEFAULT_SPLIT = "train"
SPLIT_FLAGS = "--train-split, --eval-split or --split"
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
SHUFFLE_BUFFER_ROWS = 10_000


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as stream:
        return stream.read(5) == b"PAR1\x15"  # the signature, and the first byte of a page header


def read_parquet(path: Path) -> Table:
    def records(columns: Sequence[str]) -> Iterator[Record]:
        with _open_parquet(path) as file:
            yield from _records(file.iter_batches(BATCH_ROWS, columns=list(columns) or None))

    with _open_parquet(path) as file:
        return Table(str(path), file.schema_arrow.names, records, _class_names(file.schema_arrow))


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with open_bytes(path) as stream, tempfile.TemporaryFile() as unpacked:
        if is_packed := isinstance(stream, gzip.GzipFile):
            shutil.copyfileobj(stream, unpacked)  # every backward seek in a gzip stream would unpack it again
        with library_errors(f"{path}: not a Parquet file, or a damaged one"):
            yield pyarrow.parquet.ParquetFile(unpacked if is_packed else stream, pre_buffer=False)


def _records(batches: Iterable[Any]) -> Iterator[Record]:
    records = (record for batch in batches for record in _rows(batch))
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _rows(batch: Any) -> list[dict[str, Any]]:
    """Returns Python values. `datasets` stores unlike values, such as messages with other keys, as JSON text."""
    rows = batch.to_pylist()
    for column in batch.schema:
        if "arrow.json" in str(column.type):
            from datasets import Features

            features = Features.from_arrow_schema(batch.select([column.name]).schema.remove_metadata())
            rows = [row | features.decode_example(row) for row in rows]
    return rows


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column or list of them, as `datasets` notes it in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {name: kind.get("feature", kind) for name, kind in features.items() if isinstance(kind, dict)}
    return {name: one["names"] for name, one in kinds.items() if "names" in one and one.get("_type") == "ClassLabel"}


def is_saved_dataset(path: Path) -> bool:
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def read_saved_dataset(path: Path, split: str | None = None) -> Table:
    import datasets

    with library_errors(f"{path}: cannot load the saved data set"):
        dataset = datasets.load_from_disk(str(path.resolve()))
    return read_dataset(str(path), dataset, split)


def read_dataset(name: str, dataset: Any, split: str | None = None) -> Table:
    """Reads a `Dataset`, an `IterableDataset`, or a split of a dictionary of them."""
    import datasets

    if isinstance(dataset, dict):
        if (split := split or DEFAULT_SPLIT) not in dataset:
            raise InputError(f"{name}: no split {split!r}; choose from {list_names(dataset)} with {SPLIT_FLAGS}")
        name, dataset = f"{name} ({split})", dataset[split]
    elif split is not None:
        raise InputError(f"{name}: the data set has no splits, so {split!r} cannot be chosen ({SPLIT_FLAGS})")
    if isinstance(dataset, datasets.IterableDataset):
        with library_errors(f"{name}: cannot read the stream"):  # it may not know its columns before it has been read
            stream = dataset.with_format(None)
            return _as_stream(name, stream, list(stream.column_names or next(iter(stream), ())))
    if dataset.format["type"] == "custom":
        raise InputError(f"{name}: its rows are read as they are stored; apply its transform with .map() instead")
    return _as_table(name, dataset)


def read_hub_dataset(dataset_id: str, config_name: str | None, split: str | None, streaming: bool) -> Table:
    import datasets

    split = split or DEFAULT_SPLIT
    try:
        dataset = datasets.load_dataset(dataset_id, config_name, split=split, streaming=streaming)
    except datasets.exceptions.DatasetNotFoundError as error:
        gated = "a gated data set; ask for access on its Hub page, then run `hf auth login`"
        unknown = "no such file or folder, and no such data set on the Hub (a private one needs `hf auth login`)"
        raise InputError(f"{dataset_id}: {gated if 'gated' in str(error) else unknown}") from error
    except Exception as error:  # the library lets through the errors of its HTTP client and of every file parser
        raise InputError(f"{dataset_id}: {_explain(error)}") from error
    return read_dataset(f"{dataset_id} ({split})", dataset)


def _explain(error: Exception) -> str:
    message = one_line(error)
    if isinstance(error, ConnectionError):
        return f"no such file or folder, and the Hub is offline or cannot be reached ({message})"
    if "Config name is missing" in message or "BuilderConfig" in message:
        return f"choose a config with --dataset-config ({message.partition(' Example of usage')[0]})"
    if "Unknown split" in message or "Bad split" in message:
        return f"choose a split with {SPLIT_FLAGS} ({message})"
    return f"cannot load the data set ({one_line(error.__cause__ or error)})"


def _as_table(name: str, dataset: Any) -> Table:
    def records(columns: Sequence[str]) -> Iterator[Record]:
        return _records(dataset.with_format("arrow", columns=list(columns) or None).iter(BATCH_ROWS))

    return Table(name, dataset.column_names, records, _class_names(dataset.features.arrow_schema))


def _as_stream(name: str, dataset: Any, columns: list[str], seed: int | None = None) -> Table:
    def records(wanted: Sequence[str]) -> Iterator[Record]:
        with library_errors(f"{name}: cannot read the stream"):  # its files are fetched and parsed only now
            yield from ((f"row {number}", record) for number, record in enumerate(dataset, 1))

    if seed is not None:
        name, dataset = f"{name}, shuffled", dataset.shuffle(seed=seed, buffer_size=SHUFFLE_BUFFER_ROWS)
    classes = _class_names(dataset.features.arrow_schema) if dataset.features else {}
    return Table(name, columns, records, classes, partial(_as_stream, name, dataset, columns))
