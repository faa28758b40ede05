"""Reads data sets through the `datasets` library: from the Hub, or from a `save_to_disk` folder.

The library is imported on use, because that takes seconds and local files do not need it.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modeling_tattention.data.tables.parquet import BATCH_ROWS, arrow_rows
from modeling_tattention.data.tables.table import Row, Table, list_names
from modeling_tattention.errors import InputError, one_line

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

DEFAULT_SPLIT = "train"
SPLIT_FLAGS = "--train-split, --eval-split or --split"
SHUFFLE_BUFFER_ROWS = 10_000


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def read_saved_dataset(path: Path, split: str | None = None) -> Table:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(path.resolve()))
    except Exception as error:  # a damaged folder surfaces as almost any type of error
        raise InputError(f"{path}: cannot load the saved data set ({one_line(error)})") from error
    if not isinstance(dataset, datasets.DatasetDict):
        if split is not None:
            raise InputError(f"{path}: the saved data set has no splits, so {split!r} cannot be chosen ({SPLIT_FLAGS})")
        return _as_table(str(path), dataset)
    split = split or DEFAULT_SPLIT
    if split not in dataset:
        raise InputError(f"{path}: no split {split!r}; choose from {list_names(dataset)} with {SPLIT_FLAGS}")
    return _as_table(f"{path} ({split})", dataset[split])


def read_hub_dataset(
    dataset_id: str, config_name: str | None = None, split: str | None = None, streaming: bool = False
) -> Table:
    import datasets

    split = split or DEFAULT_SPLIT
    try:
        dataset = datasets.load_dataset(dataset_id, config_name, split=split, streaming=streaming)
        if streaming:
            # A stream of JSON or CSV files does not know its columns before it has been read.
            return _as_stream(f"{dataset_id} ({split})", dataset, list(dataset.column_names or next(iter(dataset), ())))
    except Exception as error:  # the library lets through the errors of its HTTP client and of every file parser
        raise InputError(f"{dataset_id}: {_explain(error)}") from error
    return _as_table(f"{dataset_id} ({split})", dataset)


def _explain(error: Exception) -> str:
    from datasets.exceptions import DatasetNotFoundError

    message = one_line(error)
    if isinstance(error, DatasetNotFoundError):
        if "gated" in message:
            return "a gated data set; ask for access on its Hub page, then run `hf auth login`"
        return "no such file or folder, and no such data set on the Hub (a private one needs `hf auth login`)"
    if isinstance(error, ConnectionError):
        return f"no such file or folder, and the Hub is offline or cannot be reached ({message})"
    if "Config name is missing" in message or "BuilderConfig" in message:
        return f"choose a config with --dataset-config ({message.partition(' Example of usage')[0]})"
    if "Unknown split" in message or "Bad split" in message:
        return f"choose a split with {SPLIT_FLAGS} ({message})"
    return f"cannot load the data set ({one_line(error.__cause__ or error)})"


def _as_table(name: str, dataset: "Dataset") -> Table:
    def rows(columns: Sequence[str]) -> Iterator[Row]:
        return arrow_rows(dataset.with_format("arrow", columns=list(columns)).iter(BATCH_ROWS), columns)

    kinds = {column: getattr(kind, "feature", kind) for column, kind in dataset.features.items()}  # inside a list
    class_names = {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}
    return Table(name, dataset.column_names, rows, class_names=class_names)


def _as_stream(name: str, dataset: "IterableDataset", names: list[str]) -> Table:
    def rows(columns: Sequence[str]) -> Iterator[Row]:
        number = 0
        try:
            for number, record in enumerate(dataset, 1):
                yield Row(f"row {number}", [record[column] for column in columns])
        except Exception as error:  # as in loading, but files are fetched and parsed only now
            cause = f"no column {error}" if isinstance(error, KeyError) else one_line(error)
            raise InputError(f"{name}: cannot read the stream after row {number} ({cause})") from error

    def shuffled(seed: int) -> Table:
        return _as_stream(f"{name}, shuffled", dataset.shuffle(seed=seed, buffer_size=SHUFFLE_BUFFER_ROWS), names)

    return Table(name, names, rows, shuffled)
