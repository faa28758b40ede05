"""Reads a table with a row for each step: a column for each channel, or one that names the channel beside its value."""

import logging
import re
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.data.tables.number_cells import parse_number, read_numbers
from tattention_runtime.data.tables.table import Row, fold_name, list_names, shown
from tattention_runtime.errors import InputError

from . import evidence
from .columns import CHANNEL_NAMES, Roles
from .evidence import MIN_STEPS, Column, as_numbers, codes_of, joined, names_of, read_values, steps_within
from .examples import Examples, Expected, Layout, label_key
from .periods import bare_numbers, respelled
from .times import CLOCK, factorized, time_orders

logger = logging.getLogger(__name__)

_PART_OF_TIME = re.compile(r"year|month|day|hour|minute|([mun]|milli|micro|nano)?sec(ond)?s?")
_IN_FILE_ORDER = "--time-column none takes the rows in the file's order"


class _Rows(NamedTuple):
    """A value for each row of the table. The arrays order the series, their steps, and the channels that are named."""

    places: list[str]
    ids: list[str]
    times: list[str]
    series: np.ndarray
    moments: np.ndarray
    kinds: np.ndarray

    @property
    def tracks(self) -> np.ndarray:
        """Numbers the named channels of all series."""
        return _group_numbers(self.series, self.kinds)

    def of_one_kind(self) -> "_Rows":
        return self._replace(kinds=np.zeros_like(self.kinds))


def read_long(roles: Roles, layout: Layout, expected: Expected) -> Examples:
    table, free = roles.table, [column for column in roles.values if not column.is_kept]
    words = [column for column in free if column.has_only_words and (expected.channels or not column.has_amounts)]
    day = next((column for column in words if _dates_the_times(column, roles.time)), None)
    naming = next((column for column in free if column.plain in CHANNEL_NAMES), None)
    rows = _read_rows(roles, day, naming)
    repeats = _group_numbers(rows.series, rows.moments).max() + 1 < len(rows.series)
    if naming and not (naming in words or repeats):  # numbers may name the channels, or be a channel called "sensor"
        is_code = not roles.time and len(roles.values) == 2 and not (as_numbers(naming.sample) % 1).any()
        naming, rows = (naming, rows) if is_code else (None, rows.of_one_kind())
    reasons = {day: "the date of each time", naming: "names the channels"}
    if {*roles.values} - {*words, *reasons}:  # or else they are read, as true and false can be, or a cell is named
        reasons = dict.fromkeys(words, "holds no numbers") | reasons
    roles = roles.without({column.name: reason for column, reason in reasons.items() if column})
    roles.require_values()
    names = names_of(roles.values)
    values = np.fromiter(read_values(table, roles.values), (float, (len(names),)))
    measured = dict(zip(names, values.T, strict=True))
    roles = roles.without(idle := _no_measurements(measured, rows, roles, expected))
    if naming and len(roles.values) > 1 and not repeats:
        roles, naming, rows = roles.without({naming.name: "holds no numbers"}), None, rows.of_one_kind()

    is_guessed = layout.time_column is None and expected.layout.time_column is None
    steps = _step_numbers(roles, rows, is_guessed, may_tie=expected.per_step and not naming)
    kinds, names = list(dict.fromkeys(naming.texts)) if naming else [""], names_of(roles.values)
    grid = np.full((steps.max() + 1, len(kinds), len(names)), np.nan)
    grid[steps, rows.kinds] = np.stack([measured[name] for name in names], axis=1)
    by_step, by_series = (np.unique(numbers, return_index=True)[1] for numbers in (steps, rows.series))  # first rows
    spans = [slice(*span) for span in pairwise(np.searchsorted(rows.series[by_step], range(len(by_series) + 1)))]

    channels = kinds if naming and len(names) == 1 else [f"{kind} {name}".strip() for kind in kinds for name in names]
    inputs = [grid[span].reshape(-1, len(channels)) for span in spans]
    places = [rows.places[row] for row in by_series]
    examples = Examples(table.name, places, inputs, channel_names=channels, layout=layout.ignoring(idle))
    examples.roles = roles.describe(f"channels {list_names(channels)}")
    examples.ids = [rows.ids[row] for row in by_series] if roles.ids else None
    if roles.label:
        labels = _shared_labels(roles.label, rows, steps if expected.per_step else rows.series)
        examples.labels = [labels[span] for span in spans] if expected.per_step else labels
    if roles.time and expected.per_step:
        examples.times = [[rows.times[row] for row in by_step[span]] for span in spans]
    return examples


def _dates_the_times(column: Column, time: Column | None) -> bool:
    has_clock = time is not None and all(re.match(CLOCK, text.lower()) for text in time.classes)
    return has_clock and column.plain in ("date", "day") and not np.isnan(time_orders(column.sample)).any()


def _read_rows(roles: Roles, day: Column | None, naming: Column | None) -> _Rows:
    table, count = roles.table, len(roles.table.places)
    if roles.ids and "" in roles.ids[-1].texts:
        cause = f"column {roles.ids[-1].name!r} is empty, so the row belongs to no series"
        raise InputError(f"{table.name}, {table.places[roles.ids[-1].texts.index('')]}: {cause}")
    ids = joined(roles.ids, "/") if roles.ids else [""] * count
    kinds = codes_of(naming) if naming else np.zeros(count, int)
    rows = _Rows(list(table.places), ids, [""] * count, factorized(ids)[0], np.arange(count), kinds)
    if not roles.time:
        return rows
    times = roles.time.texts
    if day:  # Excel gives each date a time of its own
        times = [re.sub(r"[ T]00:00:00 (?=\d)", " ", time) for time in joined([day, roles.time], " ")]
    rows = rows._replace(times=times)
    return rows._replace(moments=_moments(table.name, rows))


def _moments(name: str, rows: _Rows) -> np.ndarray:
    def fault(row: int, cause: str) -> InputError:
        return InputError(f"{name}, {rows.places[row]}: the time {shown(rows.times[row])} {cause}")

    texts = rows.times
    with_commas = (Row(rows.places[at], [time]) for at, time in enumerate(texts) if "," in time and parse_number(time))
    list(read_numbers(name, with_commas))  # 1,000 must not come before 2
    moments, *others = time_orders(texts)
    if np.isnan(moments).any():
        codes, times = factorized(list(map(fold_name, texts)))
        moments, *others = (order[codes] for order in time_orders(bare_numbers(respelled(times))))
    if np.isnan(moments).any():
        raise fault(int(np.isnan(moments).argmax()), f"is no number, date or time of day; {_IN_FILE_ORDER}")
    if all(re.fullmatch(CLOCK, time.lower()) for time in texts):
        moments = _past_midnight(rows, moments)
    order = np.lexsort((moments, rows.series))
    for other in others:
        if len(moved := order[order != np.lexsort((other, rows.series))]):
            cause = "may have the day or the month first, and the order of the rows depends on which"
            raise fault(moved.min(), f"{cause}; save dates as 2024-12-31, or {_IN_FILE_ORDER}")
    return moments


def _past_midnight(rows: _Rows, moments: np.ndarray) -> np.ndarray:
    """Times of day that only ever go back from the late evening to the small hours are in order as they stand."""
    before = _previous(tracks := rows.tracks)
    goes_back = moments < moments[before]
    for row in np.flatnonzero(goes_back):
        was_late = re.match(r"2[0-3]:|(9|1[01])\D.*pm", rows.times[before[row]].lower())
        if not (was_late and re.match(r"0?[0-5]:(?!.*pm)|12\D.*am", rows.times[row].lower())):
            return moments
    return moments + _running_totals(goes_back, tracks) * moments.max()


def _group_numbers(*keys: np.ndarray) -> np.ndarray:
    """Numbers the rows in the order of their keys, from 0. Rows with the same keys get the same number."""
    order, numbers = np.lexsort(keys[::-1]), np.zeros(len(keys[0]), int)
    numbers[order[1:]] = np.cumsum(np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    return numbers


def _previous(groups: np.ndarray) -> np.ndarray:
    """Returns the row before each row in its group. A group's first row gets its own index."""
    order, previous = np.argsort(groups, kind="stable"), np.arange(len(groups))
    previous[order[1:]] = np.where(np.diff(groups[order]) == 0, order[:-1], order[1:])
    return previous


def _running_totals(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the sum of the values in each row's group, up to and with that row."""
    order, totals = np.argsort(groups, kind="stable"), np.zeros(len(groups), int)
    sums = np.cumsum(values[order])
    totals[order] = sums - (sums - values[order])[np.searchsorted(groups[order], groups[order])]
    return totals


def _no_measurements(channels: dict[str, np.ndarray], rows: _Rows, roles: Roles, expected: Expected) -> dict[str, str]:
    """Returns the columns to leave out, with the reasons: none if a model takes them, or if no other would be left."""
    if len(channels) == expected.channels and not expected.channel_names:
        return {}
    groups, moments = rows.tracks, rows.moments
    order = np.lexsort((moments, groups))  # one series after another
    free, reasons, rising = [column for column in roles.values if not column.is_kept], {}, []
    labels = codes_of(roles.label) if roles.label and expected.per_step else np.zeros(len(groups), int)
    spells = np.cumsum((np.diff(labels[order], prepend=0) != 0) | (np.diff(groups[order], prepend=0) != 0))
    for column in free if len(groups) - groups.max() > MIN_STEPS else []:
        values = channels[column.name]
        if not (steps := steps_within(values, groups, moments)).any():
            reasons[column.name] = "constant within each series"
        elif len(steps) > MIN_STEPS * spells[-1] and not steps_within(values[order], spells).any():
            reasons[column.name] = "changes only with the label"
        elif len(steps) >= MIN_STEPS and _tells_the_time(column, values, order, steps):
            reasons[column.name] = "counts the rows or tells the time"
        elif len(steps) > 4 * MIN_STEPS and (steps >= 0).all() and np.mean(steps > 0) > 2 / 3:
            rising.append(column.name)
    for name in rising:  # an uneven clock or a running total
        needs_clock = not roles.time and len(rising) == 1 and not expected.channels
        is_clock = (needs_clock or _ticks(channels[name], groups, order)) and len(reasons) + 1 < len(channels)
        reasons |= {name: "rises like a clock"} if is_clock else {}
        reading = "the time, and left out; see --keep-column" if is_clock else "a channel; see --ignore-column"
        logger.warning("%s: column %r only ever rises, and is taken for %s", roles.table.name, name, reading)
    reasons |= evidence.idle_channels(channels)
    found = {name: reasons[name] for name in names_of(free) if name in reasons}
    return found if len(found) < len(channels) else {}


def _tells_the_time(column: Column, values: np.ndarray, order: np.ndarray, steps: np.ndarray) -> bool:
    is_named_so = bool(evidence.CLOCK_WORD.search(column.plain) and (steps >= 0).all())
    seldom_falls = 2 * np.sum(steps < 0) < np.sum(steps > 0)  # a duration falls as often as it rises
    is_named_so |= bool(_PART_OF_TIME.fullmatch(column.plain) and column.may_name and seldom_falls)
    rises_throughout = len(values) > 2 * MIN_STEPS and any((np.diff(one) > 0).all() for one in (values, values[order]))
    counts = evidence.counts_rows(values) or np.mean(steps == 1) >= 0.9  # a packet's number wraps round
    return bool(is_named_so or rises_throughout or counts or evidence.is_steady(steps))


def _ticks(values: np.ndarray, groups: np.ndarray, order: np.ndarray) -> bool:
    """Unlike a total, a clock has one rate or the same readings in all series, a span for each, or Unix times."""
    is_within = np.diff(groups[order]) == 0
    steps, owners = np.diff(values[order])[is_within], groups[order][1:][is_within]
    rates = np.bincount(owners, steps)[owners] / np.bincount(owners)[owners]
    are_apart = np.count_nonzero(np.diff(groups[np.argsort(values)])) == groups.max() > MIN_STEPS
    has_one_rate = steps.std() < 0.6 * steps.mean() and rates.var() < steps.var() / 2
    return bool(has_one_rate or evidence.is_shared(values, groups) or are_apart or evidence.are_unix_times(values))


def _step_numbers(roles: Roles, rows: _Rows, is_guessed: bool, may_tie: bool) -> np.ndarray:
    """Where each row goes among the steps of all series, laid end to end."""
    name, tracks, moments = roles.table.name, rows.tracks, rows.moments
    is_in_order = (moments >= moments[_previous(tracks)]).all()
    if not roles.time or (may_tie and is_in_order):  # a coarse clock gives several rows of a recording one time
        moments = _running_totals(np.ones_like(tracks), tracks)
    for row in np.flatnonzero(_previous(_group_numbers(tracks, moments)) != np.arange(len(tracks))):
        cause = f"series {rows.ids[row]!r} already has the time {rows.times[row]!r}"
        raise InputError(f"{name}, {rows.places[row]}: {cause}; --id-column names the series, and {_IN_FILE_ORDER}")
    if roles.time and is_guessed and not is_in_order:
        message = "%s: the rows are put in the order of column %r; if that is not the time, pass --time-column"
        logger.warning(message, name, roles.time.name)
    return _group_numbers(rows.series, moments)


def _shared_labels(column: Column, rows: _Rows, groups: np.ndarray) -> list[Any]:
    """One for each group of rows. It may stand on only one of them."""
    labels: list[Any] = [None] * (groups.max() + 1)
    for place, name, label, group in zip(rows.places, rows.ids, column.cells, groups.tolist(), strict=True):
        if label is None or label != label or label == labels[group] or not label_key(label):
            continue
        if labels[group] is None:
            labels[group] = label
        elif label_key(label) != label_key(labels[group]):
            cause = f"series {name!r} has the label {shown(label)} here, but {shown(labels[group])} before"
            raise InputError(f"{column.table.name}, {place}: {cause}; see --id-column and --label-column")
    return labels
