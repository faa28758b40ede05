"""Turns what the user names into examples to classify: series or texts, with or without their labels."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tattention_runtime.data.files import TextFile, find_local, format_suffix, user_path
from tattention_runtime.data.sources import open_source, refuse_hub_options, refuse_unread
from tattention_runtime.data.tables.table import Table, fold_name
from tattention_runtime.data.text.column import TEXT_COLUMNS
from tattention_runtime.errors import InputError

from .apply import apply
from .examples import Examples, checked_series
from .folder import path_fields, recordings_in
from .frame import frame_of
from .infer import infer
from .loading import settle_decimal, table_in, with_file_flags, with_names
from .npz import read_npz
from .schema import NO_COLUMN, Expected, Layout, Schema, flag_of
from .ts import read_ts

_LIKELY = ("label", "labels", "class", "target", "category", "id", "series_id", "time", "timestamp", "date", "subject")
_FOR_ARRAYS = ("channels_first", "sampling_rate", "window", "stride", "max_gap")
_FOR_NPZ = ("column", "label_column", "group_column")


def read_examples(
    source: str, layout: Layout, expected: Expected, config_name: str | None = None, split: str | None = None
) -> Examples:
    """Applies the `expected` schema, or infers one if there is none. A long table's rows are still in its order."""
    schema = with_file_flags(expected.schema or Schema(), layout)
    path = find_local(source)
    if path and path.is_file() and format_suffix(path) in (".npz", ".ts"):
        refuse_hub_options(source, config_name, split)
        usable = (*_FOR_ARRAYS, *_FOR_NPZ) if format_suffix(path) == ".npz" else _FOR_ARRAYS
        for name in (name for name, value in vars(layout).items() if value and name not in usable):
            raise InputError(f"{path}: is not a table, so leave out {flag_of(name)}")
        examples = read_npz(path, schema, layout, expected) if format_suffix(path) == ".npz" else read_ts(path, schema)
    else:
        examples = _read_tables(source, schema, layout, expected, config_name, split)
    if not len(examples):
        raise InputError(f"{examples.name}: holds no examples")
    if expected.is_text not in (None, examples.is_text):
        found, wanted = ("text", "series") if examples.is_text else ("series", "text")
        raise InputError(f"{examples.name}: holds {found}, but the model reads {wanted}")
    if expected.needs_labels and examples.labels is None:
        raise InputError(f"{examples.name}: found no labels; in a table, --label-column says where they are")
    return examples if examples.is_text or examples.recordings else checked_series(examples, expected, layout)


def _read_tables(
    source: str, schema: Schema, layout: Layout, expected: Expected, config_name: str | None, split: str | None
) -> Examples:
    given = [layout.column, layout.label_column, layout.id_column, layout.time_column, schema.column, schema.label]
    given += [*schema.channels, *schema.renamed, *schema.recording, *schema.time, *schema.column_names]
    names = {fold_name(name) for name in (*given, *_LIKELY, *TEXT_COLUMNS) if name and not name.isdecimal()}
    names -= {NO_COLUMN, "last"}

    def table(opened: Table | TextFile | Path, is_in_folder: bool = False) -> Table:
        if isinstance(opened, Path):
            raise InputError(f"{opened}: a folder within the folder; name it alone")
        found = opened if isinstance(opened, Table) else table_in(opened, names, layout, expected, is_in_folder)
        return with_names(found, schema, layout)

    def parts(folder: Path) -> Iterator[tuple[Table, dict[str, str]]]:
        for path, fields in recordings_in(folder, split, schema.path_pattern, layout.path_pattern is None):
            refuse_unread(path, ".ts", ".npz")
            yield table(open_source(str(path), names, None, None), is_in_folder=True), fields

    refuse_unread(user_path(source))
    if isinstance(opened := open_source(source, names, config_name, split), Path):
        frame = frame_of(str(opened), parts(opened))
    else:
        depth = (schema.path_pattern or "").count("/") + 1
        fields = path_fields(schema.path_pattern or "", "/".join(Path(source).absolute().parts[-depth:]))
        if layout.path_pattern and fields is None:
            raise InputError(f"{source}: does not fit --path-pattern {layout.path_pattern!r}")
        only = table(opened)
        frame = frame_of(only.name, [(only, fields or {})])
    if not len(frame):
        return Examples(frame.name, [], [])
    for old in (one.rpartition("=") for one in layout.renamed_columns):
        frame.find(old[2].strip() if frame.match(old[2].strip()) else old[0].strip())
    decimal = settle_decimal(frame, schema, layout)
    if expected.schema is None:
        is_bag = format_suffix(Path(source)) == ".arff" and len(frame.own) < 3  # the UEA archive nests each channel
        base = replace(schema, decimal=decimal, width=None if frame.has_header else len(frame.own))
        schema = infer(frame, layout, expected, replace(base, channels_first=is_bag or None))
        schema = replace(schema, label="last") if schema.width and schema.label == frame.own[-1] else schema
    examples = apply(frame, schema, layout, expected)
    if expected.schema is None:
        found = examples.schema
        return replace(examples, schema=replace(schema, channels_first=found.channels_first, sensors=found.sensors))
    return examples
