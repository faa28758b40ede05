"""Turns what the user names into examples to classify: series or texts, with or without their labels."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tattention_runtime.data.files import TextFile, find_local, format_suffix
from tattention_runtime.data.sources import is_delimited, open_source, refuse_hub_options
from tattention_runtime.data.tables.delimited import EXCEL_SUFFIXES, read_csv
from tattention_runtime.data.tables.number_cells import find_notes
from tattention_runtime.data.tables.table import Table, fold_name, numbered, table_of
from tattention_runtime.data.text.column import TEXT_COLUMNS
from tattention_runtime.errors import InputError

from .columns import ID_NAMES, LABEL_NAMES, TIME_NAMES
from .examples import NO_COLUMN, Examples, Expected, Layout, checked_series
from .npz import read_npz
from .rows import number_rows, read_number_rows
from .table import read_table
from .texts import is_header, read_text_lines
from .ts import read_arff, read_ts

_ROLES = ("column", "label_column", "id_column", "time_column")
_FLAGS = {"ignored_columns": "ignore-column", "kept_columns": "keep-column"}


def read_examples(
    source: str, layout: Layout, expected: Expected, config_name: str | None = None, split: str | None = None
) -> Examples:
    examples = _read(source, layout, expected, config_name, split)
    if not len(examples):
        raise InputError(f"{examples.name}: holds no examples")
    if expected.is_text not in (None, examples.is_text):
        found, wanted = ("text", "series") if examples.is_text else ("series", "text")
        raise InputError(f"{examples.name}: holds {found}, but the model reads {wanted}")
    if expected.needs_labels and examples.labels is None:
        raise InputError(f"{examples.name}: found no labels; in a table, --label-column says where they are")
    if expected.per_step and examples.labels and not isinstance(examples.labels[0], list):  # as in a .ts file
        examples.labels = [[label] * len(one) for label, one in zip(examples.labels, examples.inputs, strict=True)]
    return examples if examples.is_text else checked_series(examples, expected)


def _read(source: str, layout: Layout, expected: Expected, config_name: str | None, split: str | None) -> Examples:
    if (path := find_local(source)) and path.is_file() and format_suffix(path) == ".npz":
        refuse_hub_options(source, config_name, split)
        _refuse_options(path, replace(layout, column=None, label_column=None))
        return read_npz(path, layout, expected)
    given = {getattr(one, role) for one in (layout, expected.layout) for role in _ROLES} - {None, NO_COLUMN, "last"}
    names = {fold_name(name) for name in [*given, *(expected.channel_names or ())] if not name.isdecimal()}
    names.update(LABEL_NAMES, ID_NAMES, TIME_NAMES, TEXT_COLUMNS)
    opened = open_source(source, names, config_name, split)
    if isinstance(opened, Path):
        raise InputError(f"{source}: a folder; give the one file in it that holds the examples")
    if isinstance(opened, Table):
        return _read_table(opened, layout, expected)
    return _read_file(opened, names, layout, expected)


def _read_file(file: TextFile, names: set[str], layout: Layout, expected: Expected) -> Examples:
    suffix, name = format_suffix(file.path), str(file.path)
    if suffix == ".ts":
        _refuse_options(file.path, layout)
        return read_ts(file)
    if suffix == ".arff":
        table = read_arff(file)  # the UEA archive nests a row for each channel; Weka's bags, beside an id, do not
        hint = replace(expected.layout, channels_first=True) if len(table.columns) < 3 else expected.layout
        return _read_table(table, layout, replace(expected, layout=hint))
    if not expected.is_text and (rows := number_rows(file, names)):
        if expected.per_step:
            return _read_table(table_of(name, numbered(len(rows[0].values)), rows), layout, expected)
        return read_number_rows(name, rows, layout, expected, is_ucr=suffix not in (".csv", *EXCEL_SUFFIXES))
    if not is_delimited(file) and (lines := read_text_lines(file, expected)) is not None:
        _refuse_options(file.path, layout)
        return lines
    table = read_csv(file, names, partial(is_header, file, names, expected))
    notes = find_notes(name, lambda: table.rows(table.columns), file.ending())
    data = Table(name, table.columns, lambda wanted: (one for one in table.records(wanted) if one[0] not in notes))
    return _read_table(data if notes else table, layout, expected)


def _refuse_options(path: Path, layout: Layout) -> None:
    for name in (*_ROLES, *_FLAGS):
        if getattr(layout, name):
            raise InputError(f"{path}: is not a table, so leave out --{_FLAGS.get(name, name.replace('_', '-'))}")


def _read_table(table: Table, layout: Layout, expected: Expected) -> Examples:
    if not any(table.sample.values()):
        return Examples(table.name, [], [])
    named = [name for name in table.columns if name]  # the index has no name
    if len(named) > 2 and named == [str(number) for number in range(len(named))] and not expected.per_step:
        # The names that pandas gives to the columns of an array say nothing of where the label is.
        shifted = _counted_from_one(layout), replace(expected, layout=_counted_from_one(expected.layout))
        return replace(read_number_rows(table.name, list(table.rows(named)), *shifted, is_ucr=False), layout=layout)
    return read_table(table, layout, expected)


def _counted_from_one(layout: Layout) -> Layout:
    def shifted(name: Any) -> Any:
        return str(int(name) + 1) if name and name.isdecimal() else name

    ignored = list(map(shifted, layout.ignored_columns))
    return replace(layout, label_column=shifted(layout.label_column), ignored_columns=ignored)
