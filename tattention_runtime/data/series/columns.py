"""Finds which columns of a table hold the labels, the series' names and the times. Values outweigh likely names."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tattention_runtime.data.tables.table import Table, list_names
from tattention_runtime.errors import InputError

from . import evidence
from .evidence import CLOCK_WORD, MIN_STEPS, Column, codes_of, names_of, repeat, steps_within, variety
from .examples import NO_COLUMN, Expected, Layout
from .times import time_orders

logger = logging.getLogger(__name__)

# The likeliest names first.
LABEL_NAMES = ("label", "labels", "class", "class_label", "class_val", "classlabel", "target", "category")
_DOUBTFUL_LABELS = ("target", "category", "y")
_TASK_NAME = re.compile(r"(.*_)?(sentiment|polarity|emotion|stance|intent|activity|gesture|diagnosis|outcome)(_label)?")
_VERDICT_NAME = re.compile(r"(.*_)?(rating|stars|score|overall)|is_.*")
_THINGS = ("series", "sequence", "seq", "case", "instance", "sample", "example", "recording", "segment", "trial")
ID_NAMES = (*(f"{thing}_id" for thing in _THINGS), "unique_id", "item_id", "id", *_THINGS)
_TIMES = "time t step timestep time_step timestamp time_stamp timepoint time_point time_index time_idx seconds frame"
TIME_NAMES = (*_TIMES.split(), "reading_id", "datetime", "date", "ds", "times", "timestamps")
CHANNEL_NAMES = ("channel", "channel_id", "dim", "dim_id", "dimension", "variable", "sensor", "kind")
_STEP_NAME = re.compile(r"((t|time|step)[\W_]?)\d+", re.IGNORECASE)
_FRAME_INDEX = re.compile(r"|unnamed_\d+(_\d+)?|index_level_\d")  # as pandas names it


@dataclass(frozen=True)
class Roles:
    table: Table
    values: list[Column]  # all that have no other role
    label: Column | None
    ids: list[Column]  # together they name a series
    time: Column | None
    left_out: dict[str, str]  # with the reason

    def without(self, reasons: dict[str, str]) -> "Roles":
        values = [column for column in self.values if column.name not in reasons]
        return replace(self, values=values, left_out=self.left_out | reasons)

    def only(self, names: list[str], reason: str) -> "Roles":
        wanted = set(names)
        return self.without({name: reason for name in names_of(self.values) if name not in wanted})

    def require_values(self) -> None:
        if not self.values:
            columns = list_names(self.table.columns)
            raise InputError(f"{self.table.name}: no column is left for the values; it has {columns}")

    def describe(self, content: str) -> str:
        roles = {"label": names_of([self.label]), "id": names_of(self.ids), "time": names_of([self.time])}
        by_reason = defaultdict(list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        taken = [f"{role} {list_names(names)}" for role, names in roles.items() if any(names)]
        return "; ".join([*taken, content, *(f"left out {list_names(by_reason[why])} ({why})" for why in by_reason)])


def find_roles(table: Table, layout: Layout, expected: Expected) -> Roles:
    """The user's options come first, then the model's, then guesses. In a table without rows, the names decide."""
    table.find_column(Counter(table.columns).most_common(1)[0][0])  # refuses a name that two columns share
    hints = expected.layout
    kept = {name for hint in [*(expected.channel_names or ()), *hints.kept_columns] for name in table.matches(hint)}
    kept.update(map(table.find_column, filter(None, [*layout.kept_columns, layout.column])))
    ignored = {name for hint in hints.ignored_columns for name in table.matches(hint)} - kept
    ignored.update(map(table.find_column, layout.ignored_columns))
    roles = "label_column", "id_column", "time_column"
    given = [_given(table, getattr(layout, role), getattr(hints, role), kept | ignored) for role in roles]
    columns = {name: Column(table, name, name in kept) for name in table.columns}
    label, series, time = (None if name in (None, NO_COLUMN) else columns[name] for name in given)
    free = [column for name, column in columns.items() if not (name in kept or name in ignored or name in given)]
    likely = [label, series, time, *_named(free, (*LABEL_NAMES, *ID_NAMES, *TIME_NAMES))]
    table.load(names_of([*likely, *(column for column in free if column.is_subject)]))

    clock = time or next(iter(_named(free, TIME_NAMES)), None)
    ids = [series] if series else [] if given[1] else _guess_ids(free, clock, bool(clock or given[2]), expected)
    groups = codes_of(*ids) if ids else np.zeros(len(table.places), int) if expected.per_step else None
    if given[2] is None:
        time = _guess_time(table, [column for column in free if column.name and column not in ids], groups, expected)
    values = [column for column in columns.values() if column not in (label, time, *ids)]
    left_out = {column.name: "ignored" for column in values if column.name in ignored}
    left_out |= {one.name: "counts the rows" for one in free if _is_index(one, expected) and one in values}
    values = [column for column in values if column.name not in left_out]
    if given[0] is None:
        label = _guess_label(table, values, groups, expected)
    return Roles(table, [column for column in values if column is not label], label, ids, time, left_out)


def name_steps(columns: list[Column]) -> bool:
    """Whether most are named like t1 or step_2."""
    return len(list(filter(_STEP_NAME.fullmatch, names_of(columns)))) > max(1, len(columns) / 2)


def _named(columns: list[Column], usual: tuple[str, ...]) -> list[Column]:
    return sorted((column for column in columns if column.plain in usual), key=lambda one: usual.index(one.plain))


def _given(table: Table, name: str | None, hint: str | None, taken: set[str]) -> str | None:
    """The column that the user names now, or that had the role in the training data."""
    if name == "last" and not table.matches(name):
        return table.columns[-1]
    # A number is a position in a file without a header, and not the name of a step here.
    if name is None and hint and (not hint.isdecimal() or table.columns[0] == "1"):
        name = hint if hint == NO_COLUMN or set(table.matches(hint)) - taken else None
    return name if name in (None, NO_COLUMN) else table.find_column(name)


def _guess_ids(free: list[Column], clock: Column | None, has_time: bool, expected: Expected) -> list[Column]:
    subjects = [column for column in free if column.is_subject]
    # A column called "sequence" or "sample" may be the series or the text itself.
    named = [column for column in _named(free, ID_NAMES) if column.is_short and not column.has_lists]
    if has_time or expected.per_step:  # an id that never repeats there only numbers the rows
        named = [one for one in named if repeat(one) or not one.cells] or (subjects if expected.per_step else named)
    ids = named[:1]
    for subject in subjects:  # trials are often numbered anew for each subject
        if ids and subject.may_name and variety(subject, *ids) > variety(*ids):
            ids = [subject, *ids]
    if ids or expected.per_step or not clock or name_steps(free) or 2 * variety(clock) >= len(clock.cells):
        return ids
    # Many series share their times, so the id is the one column within whose values no time comes twice.
    others = [column for column in free if column.plain not in LABEL_NAMES and column.may_name]
    clock.table.load(names_of(others))
    others = [column for column in others if variety(column) * MIN_STEPS < len(column.cells)]
    if found := [column for column in others if not repeat(column, clock)]:
        return [column for column in found if column.is_subject][:1] or found[: len(found) == 1]
    for other in others if subjects else ():  # a second column names the channels, or numbers each subject's series
        may_be_label = other.has_only_words or other.plain == "y" or _TASK_NAME.fullmatch(other.plain)
        if (other.plain in CHANNEL_NAMES or not may_be_label) and not repeat(subjects[0], other, clock):
            return subjects[:1] if other.plain in CHANNEL_NAMES else [subjects[0], other]
    return []


def unnamed_id(roles: Roles) -> str | None:
    """One of the first columns, if its values come in runs that each have one label and in which another one rises."""
    if roles.label is None or name_steps(roles.values):
        return None
    first = [column for column in roles.values[:4] if not column.is_kept]
    for column in first:
        if column.may_name and len(column.classes) * MIN_STEPS < len(column.sample):
            roles.table.load(names_of([*first, roles.label]))
            groups = codes_of(column)
            are_runs = (np.diff(groups) >= 0).all() and variety(column, roles.label) == variety(column) > 1
            if are_runs and any(_is_clock_within(other, groups) for other in first):
                return column.name
    return None


def _is_clock_within(column: Column, groups: np.ndarray) -> bool:
    values = time_orders(column.cells)[0] if column.has_only_words else column.numbers
    steps = steps_within(values, groups)
    return bool(len(steps) > 4 * MIN_STEPS and (steps > 0).all() and not evidence.counts_rows(values))


def _guess_time(table: Table, free: list[Column], groups: np.ndarray | None, expected: Expected) -> Column | None:
    named = _named(free, TIME_NAMES)
    goes_by_name = named and (named[0].name != "T" or expected.reading == 1)
    if goes_by_name or groups is None or len(np.unique(groups)) == len(groups):
        return next(iter(named), None)
    clocks = [column for column in free if CLOCK_WORD.search(column.plain)]
    others = [] if name_steps(free) or expected.reading == 1 else free
    table.load(names_of(others or clocks))
    for column in named + clocks:  # T is as often a temperature, and `reaction_time` is no clock
        steps = steps_within(column.numbers, groups)
        if column in named and (column.name != "T" or len(steps) < MIN_STEPS):
            return column
        is_rising = (steps > 0).all() and not np.isnan(column.numbers).any()
        if len(steps) >= MIN_STEPS and (is_rising or _is_steady_when_sorted(column.numbers, groups)):
            return column
    return next((column for column in others if _is_unnamed_time(column, groups, expected)), None)


def _is_unnamed_time(column: Column, groups: np.ndarray, expected: Expected) -> bool:
    """Dates of which none comes twice in a series, or shuffled numbers that are steady or the same in all series."""
    if not column.has_only_words:
        steps = steps_within(values := column.numbers, groups)
        is_mixed = len(steps) > 4 * MIN_STEPS and min((steps > 0).mean(), (steps < 0).mean()) > 0.2
        return is_mixed and (evidence.is_shared(values, groups) or _is_steady_when_sorted(values, groups))
    if np.isnan(time_orders(column.sample[:20], takes_rare=expected.reading > 2)[0]).any():
        return False
    ranks = time_orders(column.cells)[0]
    return not np.isnan(ranks).any() and bool(steps_within(ranks, groups, ranks).all())


def _is_steady_when_sorted(values: np.ndarray, groups: np.ndarray) -> bool:
    return not np.isnan(values).any() and evidence.is_steady(steps_within(values, groups, values))


def _is_index(column: Column, expected: Expected) -> bool:
    if column.plain not in ("index", "idx"):
        return column.may_name if column.plain == "level_0" else bool(_FRAME_INDEX.fullmatch(column.plain))
    values = column.numbers  # it may be a finger, or a price; if so, a model knows it
    is_like_one = not (values % 1 > 0).any() and len(np.unique(values, equal_nan=False)) == len(values)
    return len(values) > 0 and (is_like_one or bool(expected.channels))


def _guess_label(table: Table, values: list[Column], groups: np.ndarray | None, expected: Expected) -> Column | None:
    """By its name, unless the column behaves like a measurement or another has a better claim."""
    free, known = [column for column in values if not column.is_kept], set(expected.labels)
    named, flat = _named(free, LABEL_NAMES), [column for column in free if not column.has_lists]
    if not named and expected.layout.label_column == "last" and table.columns[-1] in names_of(flat[-1:]):
        is_known = [str(cell).strip() in known for cell in flat[-1].sample]
        if sum(is_known) > len(is_known) / 2 or (expected.needs_labels and expected.is_regression):
            return flat[-1]
    has_axes = any(column.plain == "x" and not column.has_lists for column in values)
    are_channels = len(values) == expected.channels and not table.places  # in a stream
    named = named or ([] if has_axes or are_channels else _named(flat, ("y",)))
    guesses = [column for column in named if not _is_measured(column, groups, expected)]
    others = _like_labels(table, values, [column for column in flat if column not in named], expected)
    if named and not guesses and not others and groups is not None:  # classes by number
        table.load(names_of(whole := [column for column in flat if column.may_name]))
        others = [column for column in whole if _holds_classes(column, groups, per_step=False)]
    others = [column for column in others if not (named and column.is_subject)]
    label = next(iter(guesses or (others if len(others) == 1 else named)), None)
    rivals = named + (others if not label or label.plain in _DOUBTFUL_LABELS else [label])
    tasks = [column for column in flat if _TASK_NAME.fullmatch(column.plain) or table.class_names.get(column.name)]
    task = next((column for column in tasks if _holds_classes(column, groups, expected.per_step)), None)
    if task and (_gives_way(label, task, values) and not known & label.classes if label else expected.needs_labels):
        label = task
    if label and label.plain in _DOUBTFUL_LABELS:
        rivals += [column for column in flat if _VERDICT_NAME.fullmatch(column.plain)]
    rivals = [column for column in dict.fromkeys(rivals) if column is not label]
    if label and (rivals or label not in named):
        rest = f", not {list_names(names_of(rivals))}" if rivals else ""
        logger.warning("%s: reading the labels from column %r%s; --label-column chooses", table.name, label.name, rest)
    return label


def _gives_way(label: Column, task: Column, values: list[Column]) -> bool:
    """Beside a `sentiment`, a `category` is the kind of product, and a varied `target` what the text is about."""
    if label.plain in LABEL_NAMES or label.plain in _DOUBTFUL_LABELS:
        is_topic = label.plain in _DOUBTFUL_LABELS and label.has_only_words and variety(label) > variety(task)
    else:  # beside series, a number such as `activity` may be a measurement
        is_topic = any(column.has_text and not column.is_short for column in values)
    return (is_topic or label.plain == "category") and not label.table.class_names.get(label.name)


def _holds_classes(column: Column, groups: np.ndarray | None, per_step: bool) -> bool:
    steps = np.zeros(0) if groups is None else steps_within(codes_of(column), groups)
    is_lasting = np.count_nonzero(steps) <= (len(steps) / 5 if per_step else 0)
    may_be_classes = column.may_name or (column.has_only_words and len(column.filled) > len(column.sample) / 2)
    return bool(is_lasting and may_be_classes and column.is_short and variety(column) > 1)


def _like_labels(table: Table, values: list[Column], flat: list[Column], expected: Expected) -> list[Column]:
    """The last column that the file calls classes, or those of short words, or the one beside the input."""
    if declared := [column for column in flat if column.name in table.class_names]:
        return declared[-1:]
    if len(values) < 2 or not (expected.needs_labels or expected.labels):
        return []
    short = [column for column in flat if any(column.sample) and column.is_short and column.plain not in CHANNEL_NAMES]
    found = [one for one in short if all(isinstance(cell, str) and cell in one.words for cell in one.sample if cell)]
    found = [column for column in found if not (column.is_subject or column.has_amounts)] or found
    if len(values) == 2 and len(found) != 1 and any(column.has_only_words or column.has_lists for column in values):
        found = [column for column in short if len(column.classes) < max(len(other.classes) for other in values)]
    return [column for column in found if not expected.labels or column.classes.intersection(expected.labels)]


def _is_measured(column: Column, groups: np.ndarray | None, expected: Expected) -> bool:
    """A series has one label, and that of a recording changes only now and then."""
    is_doubtful = column.plain in _DOUBTFUL_LABELS
    if groups is None or column.has_only_words or (expected.per_step and (expected.is_regression or not is_doubtful)):
        return False
    steps = steps_within(column.numbers, groups)
    if not is_doubtful:  # a few changes are a mistake, which is named later
        return bool(np.count_nonzero(steps) > max(MIN_STEPS, len(steps) / 2))
    return bool((steps % 1).any() or np.count_nonzero(steps) > (len(steps) / 2 if expected.per_step else 0))
