"""Reads a table with a row for each step: a column for each channel, or one that names the channel beside its value.

The readers here share `rows`, a frame indexed by place: `id` and `time` as text, and `series`, `moment` and `kind` as
numbers that order the series, their steps, and the channels that a column names.
"""

import logging
import re
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError
from ..tables.number_cells import parse_number, read_numbers
from ..tables.table import Row, Table, list_names, shown
from . import evidence
from .columns import CHANNEL_NAMES, Columns
from .evidence import as_numbers, holds_words, plain_name
from .examples import Examples, Expected, Layout, label_key
from .times import CLOCK, time_orders

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger(__name__)

_IN_FILE_ORDER = "--time-column none takes the rows in the file's order"


def read_long(table: Table, columns: Columns, layout: Layout, expected: Expected) -> Examples:
    free = [name for name in columns.values if name not in columns.kept]
    words = [name for name in free if holds_words(table.sample[name])]
    day = next((name for name in words if _dates_the_times(table, name, columns.time)), None)
    naming = next((name for name in free if plain_name(name) in CHANNEL_NAMES), None)
    rows = _read_rows(table, columns, day, naming)
    repeats = rows.duplicated(["series", "moment"]).any()
    if naming and not (naming in words or repeats):  # numbers may name the channels, or be a channel called "sensor"
        is_code = not columns.time and len(columns.values) == 2 and not (as_numbers(table.sample[naming]) % 1).any()
        naming = naming if is_code else None
    reasons = dict.fromkeys(words, "holds no numbers") | {day: "the date of each time", naming: "names the channels"}
    columns = columns.without({name: reason for name, reason in reasons.items() if name})
    if not columns.values:
        list(read_numbers(table.name, table.rows(words), words))  # names the first cell that is no number
    values = np.stack(list(read_numbers(table.name, table.rows(columns.values), columns.values)))
    measured = dict(zip(columns.values, values.T, strict=True))
    columns = columns.without(_no_measurements(measured, rows if naming else rows.assign(kind=0), columns, expected))
    if naming and len(columns.values) > 1 and not repeats:
        columns, naming = columns.without({naming: "holds no numbers"}), None

    kinds, names = rows["kind"].factorize() if naming else (np.zeros(len(rows), int), [""])
    is_guessed = layout.time_column is None and expected.layout.time_column is None
    steps = _step_numbers(table, rows.assign(kind=kinds), columns.time, is_guessed, expected.per_step and not naming)
    grid = np.full((steps.max() + 1, len(names), len(columns.values)), np.nan)
    grid[steps, kinds] = np.stack([measured[name] for name in columns.values], axis=1)
    by_step, by_series = rows.iloc[np.unique(steps, return_index=True)[1]], rows.drop_duplicates("series")
    spans = [slice(*span) for span in pairwise(np.searchsorted(by_step["series"], range(len(by_series) + 1)))]

    channels = [f"{kind} {name}".strip() for kind in names for name in columns.values]
    channels = list(names) if naming and len(columns.values) == 1 else channels if naming else columns.values
    inputs = [grid[span].reshape(-1, len(channels)) for span in spans]
    examples = Examples(table.name, list(by_series.index), inputs, channel_names=channels, layout=layout)
    examples.roles = columns.describe(f"channels {list_names(channels)}")
    examples.ids = list(by_series["id"]) if columns.ids else None
    if columns.label:
        labels = _shared_labels(table, rows, steps if expected.per_step else rows["series"].to_numpy())
        examples.labels = [labels[span] for span in spans] if expected.per_step else labels
    if columns.time and expected.per_step:
        examples.times = [list(by_step["time"].iloc[span]) for span in spans]
    return examples


def _dates_the_times(table: Table, name: str, time: str | None) -> bool:
    clocks = (re.match(CLOCK, str(cell).strip().lower()) for cell in table.sample.get(time or "", [""]))
    return plain_name(name) in ("date", "day") and all(clocks) and not np.isnan(time_orders(table.sample[name])).any()


def _read_rows(table: Table, columns: Columns, day: str | None, naming: str | None) -> "DataFrame":
    import pandas as pd

    wanted = [
        name for name in dict.fromkeys([*columns.ids, columns.label, day, columns.time, naming]) if name is not None
    ]
    places, cells = zip(*table.rows(wanted), strict=True)
    frame = pd.DataFrame(cells, places, wanted, dtype=object)

    def text(names: list[Any], separator: str = "") -> list[str]:
        parts = [["" if cell is None else str(cell).strip() for cell in frame[name]] for name in names if name]
        return list(map(separator.join, zip(*parts, strict=True))) or [""] * len(frame)

    if columns.ids and "" in (own := text(columns.ids[-1:])):
        cause = f"column {columns.ids[-1]!r} is empty, so the row belongs to no series"
        raise InputError(f"{table.name}, {places[own.index('')]}: {cause}")
    times = [re.sub("[ T]00:00:00 (?=\\d)", " ", time) for time in text([day, columns.time], " ")]  # Excel's dates
    rows = pd.DataFrame({"id": text(columns.ids, "/"), "time": times, "kind": text([naming])}, places, dtype=object)
    rows["label"] = frame[columns.label].to_numpy() if columns.label else None
    rows["series"] = rows["id"].factorize()[0]
    rows["moment"] = _moments(table, rows) if columns.time else range(len(rows))
    return rows


def _moments(table: Table, rows: "DataFrame") -> np.ndarray:
    def fault(row: int, cause: str) -> InputError:
        return InputError(f"{table.name}, {rows.index[row]}: the time {shown(rows['time'].iloc[row])} {cause}")

    with_commas = (
        Row(str(place), [time]) for place, time in rows["time"].items() if "," in time and parse_number(time)
    )
    list(read_numbers(table.name, with_commas))  # 1,000 must not come before 2
    moments, *others = time_orders(list(rows["time"]))
    if np.isnan(moments).any():
        raise fault(int(np.isnan(moments).argmax()), f"is no number, date or time of day; {_IN_FILE_ORDER}")
    if rows["time"].str.fullmatch(CLOCK, case=False).all():
        moments = _past_midnight(rows, moments)
    order = np.lexsort((moments, rows["series"]))
    for other in others:
        if len(moved := order[order != np.lexsort((other, rows["series"]))]):
            cause = "may have the day or the month first, and the order of the rows depends on which"
            raise fault(moved.min(), f"{cause}; save dates as 2024-12-31, or {_IN_FILE_ORDER}")
    return moments


def _past_midnight(rows: "DataFrame", moments: np.ndarray) -> np.ndarray:
    """Times of day that only ever go back from the late evening to the small hours are in order as they stand."""
    time, tracks = rows["time"].str.lower(), [rows["series"], rows["kind"]]
    was_late = time.str.match(r"2[0-3]:|(9|1[01])\D.*pm").groupby(tracks).shift(fill_value=False)
    goes_back = rows.assign(moment=moments)["moment"].groupby(tracks).diff() < 0
    if (goes_back & ~(was_late & time.str.match(r"0?[0-5]:(?!.*pm)|12\D.*am"))).any():
        return moments
    return moments + goes_back.groupby(tracks).cumsum().to_numpy() * moments.max()


def _no_measurements(
    channels: dict[str, np.ndarray], rows: "DataFrame", columns: Columns, expected: Expected
) -> dict[str, str]:
    """With the reasons. None are left out if a model takes them, or if nothing else would be left."""
    groups, order = (
        rows.groupby(["series", "kind"]).ngroup().to_numpy(),
        np.argsort(rows["moment"].to_numpy(), kind="stable"),
    )
    reasons = {name: evidence.why_no_measurement(name, values, groups, order) for name, values in channels.items()}
    found = {
        name: why
        for name, why in (reasons | evidence.idle_channels(channels)).items()
        if why and name not in columns.kept
    }
    is_complete = len(channels) == expected.channels and not expected.channel_names
    return {} if is_complete or len(found) == len(channels) else found


def _step_numbers(table: Table, rows: "DataFrame", time: str | None, is_guessed: bool, may_tie: bool) -> np.ndarray:
    """Where each row goes among the steps of all series, laid end to end."""
    tracks = rows.groupby(["series", "kind"])
    is_in_order = not (tracks["moment"].diff() < 0).any()
    if time is None or (may_tie and is_in_order):  # a coarse clock gives several rows of a recording one time
        rows = rows.assign(moment=tracks.cumcount().to_numpy())
    if (twice := rows.duplicated(["series", "moment", "kind"])).any():
        row = rows[twice.to_numpy()].iloc[0]
        cause = f"series {row['id']!r} already has the time {row['time']!r}"
        raise InputError(f"{table.name}, {row.name}: {cause}; --id-column names the series, and {_IN_FILE_ORDER}")
    if is_guessed and not is_in_order:
        message = "%s: the rows are put in the order of column %r; if that is not the time, pass --time-column"
        logger.warning(message, table.name, time)
    return rows.groupby(["series", "moment"]).ngroup().to_numpy()


def _shared_labels(table: Table, rows: "DataFrame", groups: np.ndarray) -> list[Any]:
    """One for each group of rows. It may stand on only one of them."""
    labels: list[Any] = [None] * (groups.max() + 1)
    for place, name, label, group in zip(rows.index, rows["id"], rows["label"], groups.tolist(), strict=True):
        if label is None or label != label or label == labels[group] or not label_key(label):
            continue
        if labels[group] is None:
            labels[group] = label
        elif label_key(label) != label_key(labels[group]):
            cause = f"series {name!r} has the label {shown(label)} here, but {shown(labels[group])} before"
            raise InputError(f"{table.name}, {place}: {cause}; see --id-column and --label-column")
    return labels
