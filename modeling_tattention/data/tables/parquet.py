"""Reads Parquet files a batch at a time."""

import gzip
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from modeling_tattention.data.files import open_bytes
from modeling_tattention.data.tables.table import Row, Table
from modeling_tattention.errors import InputError, one_line

BATCH_ROWS = 1024


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as stream:
        return stream.read(5) == b"PAR1\x15"  # the signature, and the first byte of a page header


def read_parquet(path: Path) -> Table:
    def rows(columns: Sequence[str]) -> Iterator[Row]:
        with _open_parquet(path) as file:
            yield from arrow_rows(file.iter_batches(BATCH_ROWS, columns=list(columns)), columns)

    with _open_parquet(path) as file:
        return Table(str(path), file.schema_arrow.names, rows)


def arrow_rows(batches: Iterable[pa.RecordBatch | pa.Table], columns: Sequence[str]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for values in zip(*(batch.column(column).to_pylist() for column in columns), strict=True):
            number += 1
            yield Row(f"row {number}", list(values))


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with open_bytes(path) as stream, tempfile.TemporaryFile() as unpacked:
        source = stream
        if isinstance(stream, gzip.GzipFile):
            # Parquet is read by seeking, and every backward seek in a gzip stream would unpack it again.
            shutil.copyfileobj(stream, unpacked)
            source = unpacked
        try:
            yield pq.ParquetFile(source, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: not a Parquet file, or a damaged one ({one_line(error)})") from error
