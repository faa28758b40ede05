"""Reads parallel text: sentence pairs from two line-aligned files or from a table, and the lines to translate."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tattention_runtime.data.files import TextFile, user_path
from tattention_runtime.data.sources import is_delimited, open_source, refuse_hub_options, refuse_unread
from tattention_runtime.data.tables.delimited import looks_like_data, read_csv
from tattention_runtime.data.tables.table import SAMPLE_ROWS, Table, shown
from tattention_runtime.errors import InputError

from .columns import COLUMN_FLAGS, TRANSLATION_COLUMN, find_sides, is_header
from .lines import count_aligned_lines, iterate_lines, open_line_file, open_standard_input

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
    shuffled: Callable[[int | None], Iterator[Pair]]  # from a seed; all but a streamed Hub data set keep their order

    def __iter__(self) -> Iterator[Pair]:
        return self.shuffled(None)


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
        refuse_unread(user_path(source))
        opened = open_source(source, [TRANSLATION_COLUMN, *wanted], config_name, split, streaming)
        if isinstance(opened, Path):
            raise InputError(f"{opened}: a folder, but not a saved data set; name a file in it")
        table = opened if isinstance(opened, Table) else _read_delimited(opened, wanted)
        text = ParallelText(table.name, partial(_table_pairs, *find_sides(table, source_column, target_column)))
    else:
        advice = f"a table or data set holds both sides, so it takes no target file ({_TARGET_FLAGS})"
        first, second = open_line_file(source, advice), open_line_file(target, advice)
        refuse_hub_options(source, config_name, split)
        if wanted:
            raise InputError(f"{source}: line-aligned files have no columns; leave out {COLUMN_FLAGS}")
        if first.path.samefile(second.path):
            logger.warning("%s is both the source and the target file", first.path)
        pairs = partial(_line_pairs, first, second, count_aligned_lines(first, second))
        text = ParallelText(f"{first.path} and {second.path}", pairs)
    if not any(pair.source and pair.target for pair in text):
        raise InputError(f"{text.name}: holds no sentence pairs with text on both sides")
    return text


def read_lines(path: str | None) -> list[str]:
    """Returns every line of a text file, or of standard input for None or "-", without its end."""
    advice = "save the sentences as plain text, one on each line"
    file = open_standard_input() if path in (None, "-") else open_line_file(path, advice)
    return list(iterate_lines(file, warn=True))


def _line_pairs(source: TextFile, target: TextFile, count: int, seed: int | None) -> Iterator[Pair]:
    lines = zip(iterate_lines(source), iterate_lines(target), strict=False)
    return (Pair(first.strip(), second.strip()) for first, second in islice(lines, count))


def _table_pairs(table: Table, columns: list[str], seed: int | None) -> Iterator[Pair]:
    table = table.in_order(seed)
    for place, cells in table.rows(columns):
        sides = [table.text(place, *side).lstrip("\ufeff").strip() for side in zip(columns, cells, strict=True)]
        if any(sides):
            yield Pair(*sides)


def _read_delimited(file: TextFile, wanted: list[str]) -> Table:
    lines = [] if is_delimited(file) else list(islice(filter(str.strip, iterate_lines(file)), SAMPLE_ROWS))
    # Where most lines have a tab, the table's reader can name the line that lacks one.
    if sum("\t" in line.strip() for line in lines) <= len(lines) / 2 and not all("\t" in line for line in lines):
        cause = "plain text, without a tab between source and target"
        raise InputError(f"{file.path}: {cause}; pass the target file with {_TARGET_FLAGS}")
    table = read_csv(file, [name for name in wanted if not name.isdigit()], lambda cells, _: is_header(cells, wanted))
    if len(table.columns) == 1:
        advice = "if commas or semicolons separate the two sides, end the file's name in .csv"
        raise InputError(f"{file.path}: only one column is filled, and two are needed; {advice}")
    if table.columns[:2] != ["1", "2"] or (wanted and all(map(str.isdigit, wanted))):
        return table
    # There is no header, and the user has not confirmed that by giving column numbers.
    rows = list(islice(table.rows(table.columns), _MAX_METADATA_ROWS + 1))
    for index, (place, cells) in enumerate(rows):
        if index and len(cells) == 2 and is_header(cells, wanted):
            advice = "remove the rows above it, or if it is a pair, pass --source-column 1"
            raise InputError(f"{file.path}, {place}: {shown(' | '.join(cells))} looks like a header; {advice}")
        if all(" " in cell and looks_like_data(cell) for cell in cells):
            break
    if wanted:
        names = " or ".join(map(repr, wanted))
        raise InputError(f"{file.path}: no header with {names}; without one, {COLUMN_FLAGS} take numbers, from 1")
    if rows and not any(map(looks_like_data, rows[0].values)):
        message = "%s, %s is read as a pair; if it is a header, give its names to %s"
        logger.warning(message, file.path, rows[0].place, COLUMN_FLAGS)
    return table
