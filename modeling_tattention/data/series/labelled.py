"""Turns what the user names into examples to classify: series or texts, with or without their labels."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from modeling_tattention.data.files import TextFile, detect_text, find_local, format_suffix
from modeling_tattention.data.series.columns import (
    ID_NAMES,
    LABEL_NAMES,
    TIME_NAMES,
    Columns,
    find_columns,
    holds_lists,
)
from modeling_tattention.data.series.examples import NO_COLUMN, Examples, Expected, Layout, checked_series
from modeling_tattention.data.series.npz import read_npz
from modeling_tattention.data.series.rows import number_rows, read_number_rows
from modeling_tattention.data.series.table import read_series_table
from modeling_tattention.data.series.ts import read_ts
from modeling_tattention.data.sources import CSV_SUFFIXES, has_table_suffix, open_source, refuse_hub_options
from modeling_tattention.data.tables.delimited import looks_like_data, read_csv
from modeling_tattention.data.tables.hub import is_saved_dataset
from modeling_tattention.data.tables.number_cells import parse_number
from modeling_tattention.data.tables.parquet import is_parquet
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Row, Table, fold_name, list_names
from modeling_tattention.data.text.column import TEXT_COLUMNS, guess_text_column
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

_FASTTEXT_LABELS = re.compile(r"(?:\s*__label__\S+)+", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[-+($€£ ]*+\d[\d.,\s]*+[-)%$€£ ]*")  # (4.2), 1,234.5 or 12%
_TABLE_OPTIONS = ("column", "label_column", "id_column", "time_column", "ignored_columns")


def read_examples(
    source: str,
    layout: Layout,
    expected: Expected,
    config_name: str | None = None,
    split: str | None = None,
) -> Examples:
    path = find_local(source)
    if path is not None and path.is_dir() and not is_saved_dataset(path):
        raise InputError(f"{source}: a folder; give the one file in it that holds the examples")
    if path is None or path.is_dir():
        (table,) = open_source(source, config_name=config_name, split=split)
        assert isinstance(table, Table)
        examples = _read_table(table, layout, expected)
    else:
        refuse_hub_options(source, config_name, split)
        examples = _read_file(path, layout, expected)

    if not len(examples):
        raise InputError(f"{examples.name}: holds no examples")
    if expected.is_text not in (None, examples.is_text):
        found, wanted = ("text", "series") if examples.is_text else ("series", "text")
        raise InputError(f"{examples.name}: holds {found}, but the model reads {wanted}")
    if expected.needs_labels and examples.labels is None:
        raise InputError(f"{examples.name}: found no labels; in a table, --label-column says where they are")
    return examples if examples.is_text else checked_series(examples, expected)


def _read_file(path: Path, layout: Layout, expected: Expected) -> Examples:
    suffix = format_suffix(path)
    if suffix == ".ts":
        _refuse_options(path, layout, _TABLE_OPTIONS)
        return read_ts(path)
    if suffix == ".npz":
        _refuse_options(path, layout, _TABLE_OPTIONS[2:])
        return read_npz(path, layout, expected)
    named = [getattr(source, role) for source in (layout, expected.layout) for role in _TABLE_OPTIONS[:4]]
    given = {fold_name(name) for name in named if name and name not in (NO_COLUMN, "last") and not name.isdecimal()}
    names = {*LABEL_NAMES, *ID_NAMES, *TIME_NAMES, *TEXT_COLUMNS, *given, *map(fold_name, expected.channel_names or ())}
    if (has_table_suffix(path) and suffix not in CSV_SUFFIXES) or is_parquet(path):
        (table,) = open_source(str(path), expected_columns=names)
        assert isinstance(table, Table)
        return _read_table(table, layout, expected)

    file = detect_text(path)
    if not expected.is_text and (rows := number_rows(file, names)):
        return read_number_rows(str(path), rows, layout, expected, is_ucr=suffix != ".csv")
    if suffix not in CSV_SUFFIXES and (lines := _read_lines(file, expected)) is not None:
        _refuse_options(path, layout, _TABLE_OPTIONS)
        return lines

    table = read_csv(path, names, may_look_like_data=True)
    if len(table.columns) > 1 and _first_row_is_data(table, names):
        table = read_csv(path, is_header=lambda cells: False)
    elif len(table.columns) == 1 and expected.is_text and fold_name(table.columns[0]) not in names:
        table = _with_first_text(table)
    return _read_table(table, layout, expected)


def _with_first_text(table: Table) -> Table:
    """One column of texts need not have a header."""
    (first,) = table.columns
    is_text = looks_like_data(first) or len(first.split()) > 2
    role = "a text" if is_text else "a header"
    logger.warning("%s: %r is read as %s; a first line 'text' settles it", table.name, one_line(first, 40), role)
    if not is_text:
        return table

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        return chain([Row("first row", [first] * len(columns))], table.rows([first] * len(columns)))

    return Table(table.name, ["text"], rows)


def _first_row_is_data(table: Table, header_names: set[str]) -> bool:
    """As in labelled text without a header: that row has a sentence, or a label that recurs below it."""
    if any(fold_name(name) in header_names for name in table.columns):
        return False
    words = [name for name in table.columns if name and parse_number(name) is None]
    if any(map(looks_like_data, words if len(table.columns) > 2 else table.columns)):
        return True
    rows = islice(table.rows(words), SAMPLE_ROWS)
    return any(cell.strip() == name for row in rows for name, cell in zip(words, row.values, strict=True))


def _refuse_options(path: Path, layout: Layout, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(layout, name):
            flag = "ignore-column" if name == "ignored_columns" else name.replace("_", "-")
            raise InputError(f"{path}: is not a table, so leave out --{flag}")


def _read_lines(file: TextFile, expected: Expected) -> Examples | None:
    """A text on each line: behind fastText's `__label__NAME`, or alone if it is only to be classified."""
    with file.open() as text:
        lines = [(f"line {number}", line.strip()) for number, line in enumerate(text, 1) if line.strip()]
    places = [place for place, _ in lines]
    if not lines or not _FASTTEXT_LABELS.match(lines[0][1]):
        is_plain = not lines or (
            expected.is_text and not expected.needs_labels and not all("\t" in line for _, line in lines)
        )
        return Examples(str(file.path), places, [line for _, line in lines], None) if is_plain else None
    labels, texts = [], []
    for place, line in lines:
        if not (match := _FASTTEXT_LABELS.match(line)) or match.end() == len(line):
            raise InputError(f"{file.path}, {place}: expected __label__NAME and then a text")
        labels.append([word[len("__label__") :] for word in match[0].split()])
        texts.append(line[match.end() :].strip())
    is_single = all(len(names) == 1 for names in labels)
    return Examples(str(file.path), places, texts, [names[0] for names in labels] if is_single else labels)


def _read_table(table: Table, layout: Layout, expected: Expected) -> Examples:
    if not table.columns:
        return Examples(table.name, [], [], None)
    named = [name for name in table.columns if name]  # the index has no name
    if len(named) > 2 and named == [str(number) for number in range(len(named))]:
        # The names that pandas gives to the columns of an array say nothing of where the label is.
        layout, expected = _counted_from_one(layout), replace(expected, layout=_counted_from_one(expected.layout))
        return read_number_rows(table.name, list(table.rows(named)), layout, expected, is_ucr=False)
    columns = find_columns(table, layout, expected)
    if expected.needs_labels and columns.label is None:
        raise InputError(f"{table.name}: found no labels; pass --label-column with one of {list_names(table.columns)}")
    text_column = _text_column(table, columns, layout, expected)
    examples = (
        _read_texts(table, columns, text_column) if text_column else read_series_table(table, columns, layout, expected)
    )
    if examples.labels and (names := table.class_names.get(columns.label or "")):
        examples.labels = [_class_name(label, names) for label in examples.labels]
    return examples


def _counted_from_one(layout: Layout) -> Layout:
    def shifted(name: Any) -> Any:
        return str(int(name) + 1) if name and name.isdecimal() else name

    ignored = list(map(shifted, layout.ignored_columns))
    return replace(layout, label_column=shifted(layout.label_column), ignored_columns=ignored)


def _class_name(label: object, names: list[str]) -> object:
    """A Hub data set stores a class by its number, and -1 where it is not given."""
    if isinstance(label, list):
        return [_class_name(one, names) for one in label]
    return names[label] if isinstance(label, int) and 0 <= label < len(names) else None


def _text_column(table: Table, columns: Columns, layout: Layout, expected: Expected) -> str | None:
    def is_text(name: str) -> bool:
        filled = [value for value in columns.samples[name] if value not in (None, "")]
        words = [value for value in filled if isinstance(value, str) and parse_number(value) is None]
        return (
            sum(not holds_lists([word]) and not _FORMATTED_NUMBER.fullmatch(word) for word in words) > len(filled) / 2
        )

    named = layout.column or (expected.layout.column if expected.layout.column in table.columns else None)
    if named is not None:
        name = table.find_column(named)
        return name if name in columns.samples and (expected.is_text or is_text(name)) else None
    if expected.is_text is False and not any(fold_name(name) in TEXT_COLUMNS for name in columns.values):
        return None
    texts = [name for name in columns.values if is_text(name)]
    is_plainly_text = any(fold_name(name) in TEXT_COLUMNS for name in texts) or len(texts) == len(columns.values)
    has_prose = any(len(str(value).split()) > 4 for name in texts for value in columns.samples[name])
    has_series = len(columns.values) > 2 * len(texts) + 2 or any(
        holds_lists(columns.samples[name]) for name in columns.values if name not in texts
    )
    if texts and (is_plainly_text or expected.is_text or (has_prose and not has_series)):
        return guess_text_column(replace(table, columns=texts))
    return None


def _read_texts(table: Table, columns: Columns, column: str) -> Examples:
    others = [name for name in (columns.label, columns.id) if name is not None]
    rows = list(table.rows([column, *others]))
    for place, (text, *_) in rows:
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{table.name}, {place}: column {column!r} holds {one_line(repr(text), 40)}, not a text")
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{table.name}, {place}: column {column!r} holds half of a Unicode surrogate pair")
    examples = Examples(table.name, [row.place for row in rows], [row.values[0].strip() for row in rows], None)
    examples.labels = [row.values[1] for row in rows] if columns.label else None
    examples.ids = [str(row.values[-1]) for row in rows] if columns.id else None
    return examples
