"""Finds which columns of a table hold the labels, the series' names and the times."""

import logging
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

from modeling_tattention.data.series.examples import NO_COLUMN, Expected, Layout
from modeling_tattention.data.tables.number_cells import parse_number
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Table, fold_name, list_names, matching_names

logger = logging.getLogger(__name__)

LABEL_NAMES = ("label", "labels", "class", "class_label", "class_val", "classlabel", "target", "category")
_THINGS = ("series", "sequence", "seq", "case", "instance", "sample", "example", "recording", "segment", "trial")
ID_NAMES = (*(f"{thing}_id" for thing in _THINGS), "unique_id", "item_id", "id", *_THINGS)
TIME_NAMES: tuple[str, ...] = (
    "time",
    "t",
    "step",
    "timestep",
    "time_step",
    "timestamp",
    "time_stamp",
    "timepoint",
    "time_point",
)
TIME_NAMES += (
    "time_index",
    "time_idx",
    "seconds",
    "frame",
    "reading_id",
    "datetime",
    "date",
    "ds",
    "times",
    "timestamps",
)
CHANNEL_NAMES = ("channel", "channel_id", "dim", "dim_id", "dimension", "variable", "sensor", "kind")
_ROW_NUMBERS = ("", "unnamed_0", "index", "idx", "index_level_0")


@dataclass(frozen=True)
class Columns:
    label: str | None
    id: str | None
    time: str | None
    values: list[str]  # all that are left
    samples: dict[str, list[Any]]  # of the first rows


def plain_name(name: str) -> str:
    """One form for Series ID, seriesId and series_id, and for Time (s) and time."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", name))
    return "_".join(re.findall(r"[^\W_]+", fold_name(spaced)))


def find_columns(table: Table, layout: Layout, expected: Expected) -> Columns:
    if len(set(table.columns)) < len(table.columns):
        table.find_column(next(name for name in table.columns if table.columns.count(name) > 1))
    ignored = {table.find_column(name) for name in layout.ignored_columns}
    ignored.update(*(matching_names(name, table.columns) for name in expected.layout.ignored_columns))
    left = [name for name in table.columns if name not in ignored]
    if table.first_records is None:
        rows = [row.values for row in islice(table.rows(left), SAMPLE_ROWS)]
        samples = {name: [row[index] for row in rows] for index, name in enumerate(left)}
    else:
        samples = {name: [record.get(name) for record in table.first_records] for name in left}

    roles: dict[str, str | None] = {}
    for role in ("label_column", "id_column", "time_column"):
        named, hint = getattr(layout, role), getattr(expected.layout, role)
        if hint is not None and hint.isdecimal() and table.columns[0] != "1":
            hint = None  # a position in a file without a header, and not the name of a step here
        if named == "last" and not matching_names(named, table.columns):
            roles[role] = table.columns[-1]
        elif named is not None:
            roles[role] = None if named == NO_COLUMN else table.find_column(named)
        elif hint == NO_COLUMN or (hint is not None and matching_names(hint, left)):
            roles[role] = None if hint == NO_COLUMN else table.find_column(hint)
    content = {*(expected.channel_names or ()), *matching_names(layout.column or "", left)}
    for role, usual in (("label_column", LABEL_NAMES), ("id_column", ID_NAMES), ("time_column", TIME_NAMES)):
        free = [name for name in left if name not in roles.values() and name not in content]
        if role != "label_column":
            free = [name for name in free if not holds_lists(samples[name]) or role == "time_column"]
        if role == "id_column":  # a column called "sequence" or "sample" may be the text itself
            free = [name for name in free if not any(isinstance(v, str) and len(v.split()) > 3 for v in samples[name])]
        roles.setdefault(role, _usual_column(table, free, usual, role))

    last = table.columns[-1]
    if roles["label_column"] is None and (layout.label_column, expected.layout.label_column) == (None, "last"):
        cells = [str(value).strip() for value in samples.get(last, ())]
        has_known = sum(cell in expected.labels for cell in cells) > len(cells) / 2
        if last not in content and (has_known or (expected.needs_labels and expected.is_regression)):
            roles["label_column"] = last

    left = [name for name in left if name not in roles.values() and plain_name(name) not in _ROW_NUMBERS]
    if roles["label_column"] is None and NO_COLUMN not in (layout.label_column, expected.layout.label_column):
        roles["label_column"] = _guess_label(
            table, [name for name in left if name not in content], left, samples, expected
        )
    values = [name for name in left if name != roles["label_column"]]
    return Columns(roles["label_column"], roles["id_column"], roles["time_column"], values, samples)


def holds_lists(values: list[Any]) -> bool:
    """As they are, or as the text that pandas writes for them."""
    return any(
        isinstance(value, list) or (isinstance(value, str) and re.match(r"\s*\[[-\[\s\d.]", value)) for value in values
    )


def _usual_column(table: Table, names: list[str], usual: tuple[str, ...], role: str) -> str | None:
    found = sorted(
        (name for name in names if plain_name(name) in usual), key=lambda name: usual.index(plain_name(name))
    )
    if len(found) > 1 and role == "label_column":
        logger.warning("%s: the label is %r, of %s; --label-column chooses", table.name, found[0], list_names(found))
    return found[0] if found else None


def _guess_label(
    table: Table, free: list[str], left: list[str], samples: dict[str, list[Any]], expected: Expected
) -> str | None:
    """The column y, unless it is an axis beside x; or the one column of short words; or the one beside the input."""
    flat = [name for name in free if not holds_lists(samples[name]) and plain_name(name) not in CHANNEL_NAMES]
    has_x_axis = any(plain_name(name) == "x" and not holds_lists(samples[name]) for name in left)
    if not has_x_axis and (ys := [name for name in flat if plain_name(name) == "y"]):
        return ys[0]
    if not expected.needs_labels and not expected.labels:
        return None

    def is_words(name: str) -> bool:
        return all(isinstance(value, str) and parse_number(value) is None for value in samples[name] if value)

    def is_short(name: str) -> bool:
        return all(len(str(value).split()) <= 3 for value in samples[name]) and any(samples[name])

    def variety(name: str) -> int:
        return len(set(map(str, samples[name])))

    guesses = [name for name in flat if is_words(name) and is_short(name)]
    if len(left) == 2 and len(guesses) != 1 and any(is_words(name) or holds_lists(samples[name]) for name in left):
        guesses = [name for name in flat if is_short(name) and variety(name) < max(map(variety, left))]
    if len(guesses) != 1 or len(left) < 2:
        return None
    if expected.labels and not set(expected.labels) & {str(value).strip() for value in samples[guesses[0]]}:
        return None
    logger.warning("%s: reading the labels from column %r; --label-column chooses another", table.name, guesses[0])
    return guesses[0]
