"""Reads parallel text: sentence pairs from two line-aligned files or from a table, and the lines to translate."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modeling_tattention.data.files import TextFile, find_local, format_suffix
from modeling_tattention.data.parallel.columns import COLUMN_FLAGS, TRANSLATION_COLUMN, find_sides, is_header
from modeling_tattention.data.parallel.lines import (
    count_aligned_lines,
    iterate_lines,
    open_line_file,
    open_standard_input,
)
from modeling_tattention.data.sources import CSV_SUFFIXES, open_file, refuse_hub_options
from modeling_tattention.data.tables.delimited import looks_like_data, read_csv
from modeling_tattention.data.tables.hub import is_saved_dataset, read_hub_dataset, read_saved_dataset
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Table
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

_TARGET_FLAGS = "--train-target, --eval-target or --data-target"
_MAX_METADATA_ROWS = 5


class Pair(NamedTuple):
    source: str
    target: str


@dataclass(frozen=True)
class ParallelText:
    """Sentence pairs, streamed from the start by each iteration. A side may be empty."""

    name: str
    _read: Callable[[int | None], Iterator[Pair]]  # takes the seed of a shuffle

    def __iter__(self) -> Iterator[Pair]:
        return self._read(None)

    def shuffled(self, seed: int) -> Iterator[Pair]:
        """A streamed Hub data set is shuffled by shard and in a buffer. Anything else keeps its order."""
        return self._read(seed)


def read_parallel(
    source: str,
    target: str | None = None,
    *,
    source_column: str | None = None,
    target_column: str | None = None,
    config_name: str | None = None,
    split: str | None = None,
    streaming: bool = False,
) -> ParallelText:
    """Reads the line-aligned files `source` and `target`, or without `target`, a table or a Hub data set."""
    wanted = [name for name in (source_column, target_column) if name is not None]
    if target is None:
        table = _open_table(source, wanted, config_name, split, streaming)
        text = _from_table(*find_sides(table, source_column, target_column))
    else:
        advice = f"a table or data set holds both sides, so it takes no target file ({_TARGET_FLAGS})"
        files = open_line_file(source, advice), open_line_file(target, advice)
        refuse_hub_options(source, config_name, split)
        if wanted:
            raise InputError(f"{source}: line-aligned files have no columns; leave out {COLUMN_FLAGS}")
        text = _from_files(*files)
    if not any(pair.source and pair.target for pair in text):
        raise InputError(f"{text.name}: holds no sentence pairs with text on both sides")
    return text


def read_lines(path: str | None) -> list[str]:
    """Every line of a text file, or of standard input for None or "-", without its end."""
    if path is None or path == "-":
        file = open_standard_input()
    else:
        file = open_line_file(path, "save the sentences as plain text, one on each line")
    return list(iterate_lines(file, warn=True))


def _from_files(source: TextFile, target: TextFile) -> ParallelText:
    num_lines = count_aligned_lines(source, target)
    if source.path.samefile(target.path):
        logger.warning("%s is both the source and the target file", source.path)

    def read(seed: int | None) -> Iterator[Pair]:
        for source_line, target_line in islice(
            zip(iterate_lines(source), iterate_lines(target), strict=False), num_lines
        ):
            yield Pair(source_line.strip(), target_line.strip())

    return ParallelText(f"{source.path} and {target.path}", read)


def _open_table(source: str, wanted: list[str], config_name: str | None, split: str | None, streaming: bool) -> Table:
    path = find_local(source)
    if path is None:
        return read_hub_dataset(source, config_name, split, streaming)
    if is_saved_dataset(path):
        refuse_hub_options(source, config_name, None)
        return read_saved_dataset(path, split)
    if path.is_dir():
        raise InputError(f"{path}: a folder, but not a saved data set; name a file in it")
    refuse_hub_options(source, config_name, split)
    if format_suffix(path) not in CSV_SUFFIXES:
        opened = open_file(path, [TRANSLATION_COLUMN, *wanted])
        if isinstance(opened, Table):
            return opened
        _require_tabs(opened)
    return _open_delimited(path, wanted)


def _require_tabs(file: TextFile) -> None:
    lines = list(islice(filter(str.strip, iterate_lines(file)), SAMPLE_ROWS))
    if not lines:
        raise InputError(f"{file.path}: holds no sentence pairs")
    # Where most lines have a tab, the table's reader can name the line that lacks one.
    if sum("\t" in line.strip() for line in lines) <= len(lines) / 2 and not all("\t" in line for line in lines):
        raise InputError(
            f"{file.path}: plain text, without a tab between source and target; "
            f"pass the target file with {_TARGET_FLAGS}"
        )


def _open_delimited(path: Path, wanted: list[str]) -> Table:
    table = read_csv(path, [name for name in wanted if not name.isdigit()], lambda cells: is_header(cells, wanted))
    if table.columns[:2] == ["1", "2"] and not (wanted and all(map(str.isdigit, wanted))):
        _check_missing_header(table, wanted)
    return table


def _check_missing_header(table: Table, wanted: list[str]) -> None:
    """For a table without a header, unless the user has confirmed that by giving column numbers."""
    rows = list(islice(table.rows(table.columns), _MAX_METADATA_ROWS + 1))
    for index, (place, cells) in enumerate(rows):
        where = f"{table.name}, {place}: {one_line(' | '.join(cells), 60)!r}"
        if index and len(cells) == 2 and is_header(cells, wanted):
            raise InputError(
                f"{where} looks like a header; remove the rows above it, or if it is a pair, pass --source-column 1"
            )
        if all(" " in cell and looks_like_data(cell) for cell in cells):
            break
    for place, cells in rows[:1]:
        where = f"{table.name}, {place}"
        if wanted:
            names = " or ".join(map(repr, wanted))
            raise InputError(f"{where}: no header with {names}; without one, {COLUMN_FLAGS} take numbers, from 1")
        if not any(map(looks_like_data, cells)):
            logger.warning("%s is read as a pair; if it is a header, give its names to %s", where, COLUMN_FLAGS)


def _from_table(table: Table, columns: list[str]) -> ParallelText:
    def read(seed: int | None) -> Iterator[Pair]:
        ordered = table if seed is None or table.shuffled is None else table.shuffled(seed)
        for place, (source, target) in ordered.rows(columns):
            where = f"{ordered.name}, {place}"
            pair = Pair(_as_text(source, columns[0], where), _as_text(target, columns[1], where))
            if pair.source or pair.target:
                yield pair

    return ParallelText(table.name, read)


def _as_text(value: Any, column: str, where: str) -> str:
    if value is None:
        return ""
    if type(value) is object:  # the JSON reader's mark
        raise InputError(f"{where}: {column!r} is given more than once")
    if not isinstance(value, str):
        raise InputError(f"{where}: {column!r} holds {one_line(repr(value), 40)} ({type(value).__name__}), not text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: {column!r} holds {value[error.start]!r}, half of a Unicode surrogate pair"
        ) from error
    return value.lstrip("\ufeff").strip()
