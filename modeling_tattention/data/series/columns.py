"""Finds which columns of a table hold the labels, the series' names and the times. Values outweigh likely names."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tables.number_cells import parse_number
from ..tables.table import SAMPLE_ROWS, Table, fold_name, list_names, matching_names
from . import evidence
from .evidence import as_numbers, holds_lists, holds_words, plain_name
from .examples import NO_COLUMN, Expected, Layout
from .times import time_orders

logger = logging.getLogger(__name__)

# The likeliest names first.
LABEL_NAMES = ("label", "labels", "class", "class_label", "class_val", "classlabel", "target", "category")
_THINGS = ("series", "sequence", "seq", "case", "instance", "sample", "example", "recording", "segment", "trial")
ID_NAMES = (*(f"{thing}_id" for thing in _THINGS), "unique_id", "item_id", "id", *_THINGS)
_TIMES = "time t step timestep time_step timestamp time_stamp timepoint time_point time_index time_idx seconds frame"
TIME_NAMES = (*_TIMES.split(), "reading_id", "datetime", "date", "ds", "times", "timestamps")
CHANNEL_NAMES = ("channel", "channel_id", "dim", "dim_id", "dimension", "variable", "sensor", "kind")
SUBJECT_NAME = re.compile(r"(subj(ect)?|participant|patient|person|user|session)(_?(id|no|nr|num|number))?")
_STEP_NAME = re.compile(r"((t|time|step)[\W_]?)\d+", re.IGNORECASE)
_MAX_CLOCKS = 5  # each costs a pass over the file, and a wide table may have frame_1 to frame_9999
_FRAME_INDEX = re.compile(r"|unnamed_\d+(_\d+)?|index_level_\d")  # as pandas names it


@dataclass(frozen=True)
class Columns:
    values: list[str]  # all that have no other role
    kept: set[str]  # the user or the model says that these are measurements
    label: str | None
    ids: list[str]  # together they name a series
    time: str | None
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason

    def without(self, reasons: dict[str, str]) -> "Columns":
        values = [name for name in self.values if name not in reasons]
        return Columns(values, self.kept, self.label, self.ids, self.time, self.left_out | reasons)

    def describe(self, content: str) -> str:
        roles: dict[str, Any] = {"label": [self.label], "id": self.ids, "time": [self.time]}
        parts = [f"{role} {list_names(names)}" for role, names in roles.items() if any(names)] + [content]
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name in self.left_out if self.left_out[name] == reason]
            parts.append(f"left out {list_names(names)} ({reason})")
        return "; ".join(parts)


def find_columns(table: Table, layout: Layout, expected: Expected) -> Columns:
    table.find_column(Counter(table.columns).most_common(1)[0][0])  # refuses a name that two columns share
    channels = set(map(fold_name, [*(expected.channel_names or ()), *expected.layout.kept_columns]))
    channels |= {fold_name(table.find_column(name)) for name in [*layout.kept_columns, layout.column] if name}
    kept = {name for name in table.columns if fold_name(name) in channels}
    ignored = {name for hint in expected.layout.ignored_columns for name in matching_names(hint, table.columns)} - kept
    ignored.update(map(table.find_column, layout.ignored_columns))
    usable = [name for name in table.columns if name not in ignored and name not in kept]
    roles = "label_column", "id_column", "time_column"
    label, series, time = given = [
        _given(table, usable, getattr(layout, r), getattr(expected.layout, r)) for r in roles
    ]
    free = {name: plain_name(name) for name in usable if name not in given}

    def named(usual: tuple[str, ...]) -> list[str]:
        return sorted((name for name in free if free[name] in usual), key=lambda name: usual.index(free[name]))

    ids = [] if series in (None, NO_COLUMN) else [series]
    if series is None:
        subjects = [name for name in free if SUBJECT_NAME.fullmatch(free[name])]
        ids = _guess_ids(table, named(ID_NAMES), subjects, bool(time or named(TIME_NAMES)), expected.per_step)
        clock = time if time not in (None, NO_COLUMN) else next(iter(named(TIME_NAMES)), None)
        if clock and not ids and not expected.per_step and not name_steps(list(free)):
            ids = _ids_by_values(table, [name for name in free if free[name] not in LABEL_NAMES], subjects, clock)
    groups = series_codes(table, ids) if ids or expected.per_step else None
    if time is None:
        clocks = [name for name in free if evidence.CLOCK_WORD.search(free[name]) and name not in ids]
        time = _guess_time(table, named(TIME_NAMES), clocks[:_MAX_CLOCKS], groups)
        others = [name for name in free if name not in ids]
        if time is None and groups is not None and groups.max() + 1 < len(groups) and not name_steps(others):
            cells = zip(others, zip(*(row.values for row in table.rows(others)), strict=True), strict=True)
            time = next((name for name, own in cells if _is_unnamed_time(list(own), groups)), None)
    values = [name for name in table.columns if name not in (label, time, *ids)]
    left_out = {name: "ignored" for name in values if name in ignored}
    left_out |= {name: "counts the rows" for name in values if name in free and _is_index(table, name, expected)}
    values = [name for name in values if name not in left_out]
    if label is None:
        label = _guess_label(table, values, kept, named(LABEL_NAMES), groups, expected)
    label, time = (None if name == NO_COLUMN else name for name in (label, time))
    return Columns([name for name in values if name != label], kept, label, ids, time, left_out)


def name_steps(names: list[str]) -> bool:
    """Whether most are like t1 or step_2."""
    return len(list(filter(_STEP_NAME.fullmatch, names))) > max(1, len(names) / 2)


def series_codes(table: Table, ids: list[str]) -> np.ndarray:
    """For each row, the number of its series."""
    codes: dict[tuple[str, ...], int] = {}
    keys = (tuple(str(cell).strip() for cell in cells) for _, cells in table.rows(ids))
    return np.array([codes.setdefault(key, len(codes)) for key in keys])


def repeat(table: Table, ids: list[str]) -> bool:
    codes = series_codes(table, ids)
    return bool(codes.max() + 1 < len(codes))


def _given(table: Table, usable: list[str], name: str | None, hint: str | None) -> str | None:
    """The column that the user names now, or that had the role in the training data."""
    if name == "last" and not matching_names(name, table.columns):
        return table.columns[-1]
    # A number is a position in a file without a header, and not the name of a step here.
    if name is None and hint and (not hint.isdecimal() or table.columns[0] == "1"):
        name = hint if hint == NO_COLUMN or matching_names(hint, usable) else None
    return name if name in (None, NO_COLUMN) else table.find_column(name)


def _guess_ids(table: Table, names: list[str], subjects: list[str], has_time: bool, per_step: bool) -> list[str]:
    # A column called "sequence" or "sample" may be the series or the text itself.
    names = [name for name in names if _is_short(table.sample[name]) and not holds_lists(table.sample[name])]
    if has_time or per_step:  # an id that never repeats there only numbers the rows
        names = [name for name in names if repeat(table, [name])] or (subjects if per_step else names)
    ids = names[:1] or (subjects[:1] if per_step else [])
    for name in subjects:  # trials are often numbered anew for each subject
        if (
            ids
            and _may_name(table.sample[name])
            and series_codes(table, [name, *ids]).max() > series_codes(table, ids).max()
        ):
            ids = [name, *ids]
    return ids


def _ids_by_values(table: Table, names: list[str], subjects: list[str], time: str) -> list[str]:
    """The one column within whose values no time comes twice, where many series share their times."""
    rows = len(times := series_codes(table, [time]))

    def parts_the_times(name: str) -> bool:
        is_few = _may_name(table.sample[name]) and (series_codes(table, [name]).max() + 1) * evidence.MIN_STEPS < rows
        return is_few and not repeat(table, [name, time])

    found = list(filter(parts_the_times, names)) if 2 * (times.max() + 1) < rows and len(names) < 100 else []
    return [name for name in found if name in subjects][:1] or found[: len(found) == 1]


def _may_name(cells: list[Any]) -> bool:
    return not (as_numbers(cells) % 1 > 0).any() and not any(cell in (None, "") for cell in cells)


def _is_unnamed_time(cells: list[Any], groups: np.ndarray) -> bool:
    """Dates of which none comes twice in a series, or numbers that are steady once they are sorted."""
    if not holds_words(cells[:SAMPLE_ROWS]):
        return evidence.is_shuffled_time(as_numbers(cells), groups)
    if np.isnan(time_orders(cells[:20])[0]).any():
        return False
    ranks = time_orders(cells)[0]
    return not np.isnan(ranks).any() and len(np.unique(ranks * len(groups) + groups)) == len(groups)


def _guess_time(table: Table, names: list[str], clocks: list[str], groups: np.ndarray | None) -> str | None:
    """T is as often a temperature, and `reaction_time` is no clock."""
    for name in names + ([] if groups is None else clocks):
        if groups is None or (name in names and name != "T"):
            return name
        if evidence.may_be_time(as_numbers(table.cells(name)), groups, if_in_doubt=name in names):
            return name
    return None


def _is_index(table: Table, name: str, expected: Expected) -> bool:
    if plain_name(name) == "level_0":
        return _may_name(table.sample[name])
    if plain_name(name) not in ("index", "idx"):
        return bool(_FRAME_INDEX.fullmatch(plain_name(name)))
    values = as_numbers(table.cells(name))  # it may be a finger, or a price; if so, a model knows it
    is_like_one = not (values % 1 > 0).any() and len(np.unique(values, equal_nan=False)) == len(values)
    return is_like_one or bool(expected.channels)


def _guess_label(
    table: Table, values: list[str], kept: set[str], named: list[str], groups: np.ndarray | None, expected: Expected
) -> str | None:
    """By its name, unless the column behaves like a measurement."""
    flat = [name for name in values if name not in kept and not holds_lists(table.sample[name])]
    if not named and expected.layout.label_column == "last" and (last := table.columns[-1]) in flat:
        known = [str(cell).strip() in expected.labels for cell in table.sample[last]]
        if sum(known) > len(known) / 2 or (expected.needs_labels and expected.is_regression):
            return last
    if not named and not any(plain_name(name) == "x" and not holds_lists(table.sample[name]) for name in values):
        named = [name for name in flat if plain_name(name) == "y"]  # beside x, it is an axis
    doubtful = [name for name in named if plain_name(name) in ("target", "category", "y")]
    guesses = [name for name in named if not _is_measured(table, name, groups, expected, name in doubtful)]
    others = _like_labels(table, values, [name for name in flat if name not in named], expected)
    if named and not guesses and not others and groups is not None:  # classes by number
        others = [name for name in flat if _may_name(table.sample[name]) and _is_constant(table, name, groups)]
    if named:
        others = [name for name in others if not SUBJECT_NAME.fullmatch(plain_name(name))]
    label = next(iter(guesses or (others if len(others) == 1 else named)), None)
    rivals = [name for name in named + (others if label in doubtful else []) if name != label]
    if label is not None and (rivals or label not in named):
        rest = f", not {list_names(rivals)}" if rivals else ""
        logger.warning("%s: reading the labels from column %r%s; --label-column chooses", table.name, label, rest)
    return label


def _like_labels(table: Table, values: list[str], names: list[str], expected: Expected) -> list[str]:
    """The last column that the file calls classes, or those of short words, or the one beside the input."""
    sample = table.sample
    if declared := [name for name in names if name in table.class_names]:
        return declared[-1:]
    if len(values) < 2 or not (expected.needs_labels or expected.labels):
        return []
    short = [name for name in names if any(sample[name]) and _is_short(sample[name])]
    short = [name for name in short if plain_name(name) not in CHANNEL_NAMES]
    found = [name for name in short if all(isinstance(c, str) and parse_number(c) is None for c in sample[name] if c)]
    found = [name for name in found if not SUBJECT_NAME.fullmatch(plain_name(name))] or found
    if len(values) == 2 and len(found) != 1 and any(holds_words(sample[n]) or holds_lists(sample[n]) for n in values):
        variety = {name: len(set(map(str, sample[name]))) for name in values}
        found = [name for name in short if variety[name] < max(variety.values())]
    known = set(expected.labels)
    return [name for name in found if not known or known & {str(cell).strip() for cell in sample[name]}]


def _is_short(cells: list[Any]) -> bool:
    return all(len(str(cell).split()) <= 3 for cell in cells)


def _is_constant(table: Table, name: str, groups: np.ndarray) -> bool:
    codes = series_codes(table, [name])
    return bool(codes.any() and not evidence.steps_within(codes, groups).any())


def _is_measured(table: Table, name: str, groups: np.ndarray | None, expected: Expected, is_doubtful: bool) -> bool:
    """A series has one label, and that of a recording changes only now and then."""
    if groups is None or (expected.per_step and (expected.is_regression or not is_doubtful)):
        return False
    steps = evidence.steps_within(as_numbers(table.cells(name)), groups)
    if not is_doubtful:  # a few changes are a mistake, which is named later
        return bool(np.count_nonzero(steps) > max(evidence.MIN_STEPS, len(steps) / 2))
    return bool((steps % 1).any() or np.count_nonzero(steps) > (len(steps) / 2 if expected.per_step else 0))
