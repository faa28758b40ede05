"""Opens files of series or labelled text as tables, with or without a header, and settles their number format."""

import logging
import re
from dataclasses import replace
from functools import partial
from itertools import dropwhile

import numpy as np

from tattention_runtime.data.files import TextFile, format_suffix
from tattention_runtime.data.sources import is_delimited
from tattention_runtime.data.tables.delimited import find_dialect, looks_like_data, trimmed
from tattention_runtime.data.tables.number_cells import TWO_READINGS, decimal_marks, is_value, parse_value
from tattention_runtime.data.tables.table import Row, Table, fold_name, list_names, numbered, shown, table_of
from tattention_runtime.errors import InputError

from .frame import NUMBERS, Frame
from .schema import Expected, Layout, Schema
from .ts import read_arff

logger = logging.getLogger(__name__)

_FASTTEXT_LINE = re.compile(r"((?:\s*__label__\S++)++)(.*)", re.IGNORECASE)


def table_in(file: TextFile, names: set[str], layout: Layout, expected: Expected, is_in_folder: bool) -> Table:
    """`names` are likely columns. A plain file of text has a text on each line, or in a folder is one text."""
    name = str(file.path)
    if format_suffix(file.path) == ".arff":
        return read_arff(file)
    head = "" if is_delimited(file) else next(file.blocks(), "")
    if _FASTTEXT_LINE.match(head):
        return _read_fasttext(file)
    is_tsv = all("\t" in line for line in head.splitlines()[:-1] or [head] if line.strip())
    if not is_tsv and is_in_folder and head.strip() and 2 * sum(map(str.isalpha, head[-2000:])) > len(head[-2000:]):
        return table_of(name, ["text"], [Row("line 1", [file.read()])])
    if not is_tsv and head and expected.is_text and not expected.needs_labels:
        return table_of(name, ["text"], (Row(place, [line]) for place, line in file.lines() if line.strip()))
    if (dialect := find_dialect(file, names, partial(_is_header, file, names, expected))) is None:
        return Table(name, [])
    sample = [cell for _, cells in dialect.sample[-20:] for cell in trimmed(cells)]
    if not dialect.numbered_columns or expected.is_text or 2 * sum(map(is_value, sample)) <= len(sample):
        return dialect.table()
    lines = dropwhile(lambda row: not any(map(is_value, row[1])), dialect.rows())
    if is_in_folder or layout.window or layout.column_names or (expected.schema and expected.schema.window):
        return replace(dialect, first_line=next(lines)[0]).table()
    # Each row is a series of any length, with its label first or last.
    rows = [Row(f"line {line}", cells) for line, cells in lines]
    width = max(len(trimmed(row.values)) for row in rows)
    is_last = layout.label_column == "last" or all(parse_value(trimmed(row.values)[-1]) is None for row in rows[:20])
    for cells in (row.values for row in rows):
        end = len(trimmed(cells))
        cells[:] = cells[: end - is_last] + [""] * (width - end) + cells[end - is_last : end]
    return replace(table_of(name, numbered(width), rows), has_header=False, separator=dialect.delimiter)


def _read_fasttext(file: TextFile) -> Table:
    rows = []
    for place, line in ((place, line.strip()) for place, line in file.lines() if line.strip()):
        if not (match := _FASTTEXT_LINE.match(line)) or not match[2]:
            raise InputError(f"{file.path}, {place}: expected __label__NAME and then a text")
        rows.append(Row(place, [match[2], [word[len("__label__") :] for word in match[1].split()]]))
    if all(len(row.values[1]) == 1 for row in rows):
        rows = [Row(place, [text, labels[0]]) for place, (text, labels) in rows]
    return table_of(str(file.path), ["text", "label"], rows)


def _is_header(file: TextFile, names: set[str], expected: Expected, cells: list[str], below: list[list[str]]) -> bool:
    """A first row is data if it has a sentence, a label that recurs below it, or numbers that number no steps."""
    cells = [*cells[:-1], cells[-1].rstrip(";")] if cells else cells
    words = {index: cell for index, cell in enumerate(cells) if parse_value(cell) is None}
    others = [row for row in below[1:] or below if row[:2] != cells[:2]]  # joined files repeat their header
    recurs = any(cell.strip() == words.get(at) for row in others for at, cell in enumerate(row))
    if len(cells) == 1 and expected.is_text and fold_name(cells[0]) not in names:
        is_text = looks_like_data(cells[0]) or len(cells[0].split()) > 2
        role = "a text" if is_text else "a header"
        logger.warning("%s: %s is read as %s; a first line 'text' settles it", file.path, shown(cells[0]), role)
        return not is_text
    if any(fold_name(word) in names for word in words.values()) and not (recurs and len(words) < len(cells)):
        return True
    if not (count := sum(map(is_value, cells))):
        is_data = any(map(looks_like_data, words.values())) and not (below and any(map(is_value, below[-1][1:-1])))
        return bool(words) and (len(cells) == 1 or not (recurs or is_data))
    above_numbers = [at for at in words if below and at < len(below[-1]) and is_value(below[-1][at])]
    signs = (_counts_steps, _rises) if words and count > 3 else (_counts_steps,)
    names_steps = any(sign(cells) and not any(map(sign, below)) for sign in signs)
    return not recurs and (len(above_numbers) >= count or names_steps)


def _rises(cells: list[str], tolerance: float = np.inf) -> bool:
    steps = np.diff([parse_value(cell) or 0 for cell in cells if is_value(cell)])
    return len(steps) > 1 and bool((steps > 0).all() and (abs(steps - steps[0]) < tolerance * steps[0]).all())


_counts_steps = partial(_rises, tolerance=0.01)


def with_names(table: Table, schema: Schema, layout: Layout) -> Table:
    """Gives the columns the names of --column-names and --rename-column, now or in training. It has `cells`."""
    names, width = [name.rstrip(";") for name in table.columns], len(table.columns)
    unlabelled = [name for name in schema.column_names if name != schema.label]
    fitting = [one for one in (schema.column_names, unlabelled) if len(one) == width]
    if layout.column_names and table.columns and not fitting:
        raise InputError(f"{table.name}: has {width} columns, but --column-names gives {len(schema.column_names)}")
    # The names that pandas gives to the columns of an array say nothing of them.
    filled = [name for name in names if name]
    has_header = table.has_header and not (len(filled) > 2 and filled == ["0", *numbered(len(filled) - 1)])
    if fitting and (layout.column_names or not table.has_header):
        names, has_header = fitting[0], True
    renamed = {fold_name(old): new for old, new in schema.renamed.items()}
    names = [renamed.get(fold_name(name), name) for name in names]
    spelled = dict(zip(table.columns, names, strict=True))
    classes = {spelled[name]: own for name, own in table.class_names.items()}
    cells = table.cells or partial(table.rows, table.columns, may_lack=True)
    return replace(table, columns=names, class_names=classes, has_header=has_header, cells=cells)


def with_file_flags(schema: Schema, layout: Layout) -> Schema:
    """Returns the schema with the flags that are needed to open a file."""
    if wrong := [pair for pair in layout.renamed_columns if not re.fullmatch(".+=.+", pair)]:
        raise InputError(f"--rename-column takes OLD=NEW, not {list_names(wrong)}")
    pairs = (pair.rsplit("=", 1) for pair in layout.renamed_columns)
    renamed = schema.renamed | {old.strip(): new.strip() for old, new in pairs}
    names = [name.strip() for name in layout.column_names.split(",")] if layout.column_names else schema.column_names
    return replace(schema, renamed=renamed, column_names=names, path_pattern=layout.path_pattern or schema.path_pattern)


def usual_decimal(marks: set[str], separator: str, schema: Schema) -> str | None:
    """Returns the mark that the cells prove, else the one that goes with the separator, or None if it is open."""
    if marks:
        return min(marks) if len(marks) == 1 else None
    return {";": schema.decimal or ",", ",": ".", " ": ".", "": "."}.get(separator, schema.decimal)


def settle_decimal(frame: Frame, schema: Schema, layout: Layout) -> str | None:
    """Sets the frame's decimal mark, and returns it if any number has one."""
    columns = [frame[name] for name in frame.own if frame[name].kind == NUMBERS]
    sample = [str(cell).strip() for column in columns[:: 1 + len(columns) // 50] for cell in column.bare]
    every = (text.removesuffix(column.unit) for column in columns for text in set(column.texts))
    marks = {layout.decimal} if layout.decimal else decimal_marks(sample) or decimal_marks(every)
    frame.decimal = usual_decimal(marks, frame.separator, schema)
    doubtful = None if len(marks) == 1 or not frame.separator else next(filter(TWO_READINGS.fullmatch, sample), None)
    is_unsure = frame.decimal is None or (schema.form and schema.decimal is None)  # a model may know only whole numbers
    if doubtful and is_unsure and (frame.decimal or ".") in doubtful:
        raise InputError(f"{frame.name}: cannot tell if {doubtful!r} has decimals or thousands; pass --decimal")
    if doubtful and frame.decimal and frame.decimal not in doubtful:
        logger.warning(
            "%s: %r is read as %g; --decimal overrules", frame.name, doubtful, parse_value(doubtful, frame.decimal)
        )
    mark = frame.decimal or "."
    return mark if marks or not frame.separator or mark in (doubtful or "") else None
