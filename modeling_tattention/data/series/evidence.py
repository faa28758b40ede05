"""What the values of a column show it to be."""

import hashlib
import math
import re
from typing import Any

import numpy as np

from ..tables.number_cells import parse_number
from ..tables.table import fold_name

CLOCK_WORD = re.compile(r"time|stamp|clock|epoch|elapsed|millis|(^|_)(ts|[mnu]s|sec(ond)?s?|ticks?|frame|seq)(_|$)")
_LIST_START = re.compile(r"\s*\[([-\[\s\d.]|np\.)")
MIN_STEPS = 4  # from one row to the next, before a column is judged by them


def plain_name(name: str) -> str:
    """One form for Series ID, seriesId and series_id, and for Time (s) and time."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", name))
    return "_".join(re.findall(r"[^\W_]+", fold_name(spaced)))


def as_numbers(cells: list[Any]) -> np.ndarray:
    """With NaN for whatever is not a finite number."""
    values = np.array(list(map(parse_number, cells)), np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def holds_lists(cells: list[Any]) -> bool:
    """As they are, or as the text that pandas writes for them."""
    return any(isinstance(cell, list) or (isinstance(cell, str) and _LIST_START.match(cell)) for cell in cells)


def holds_words(cells: list[Any]) -> bool:
    values = list(map(parse_number, cells))
    return None in values and all(value is None or math.isnan(value) for value in values)


def steps_within(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The changes from each value to the next of its series."""
    order = np.argsort(groups, kind="stable")
    order = order[~np.isnan(values[order])]
    return np.diff(values[order])[np.diff(groups[order]) == 0]


def counts_rows(values: np.ndarray) -> bool:
    """Even if the rows were shuffled later."""
    return len(values) > MIN_STEPS and bool((np.diff(np.sort(values)) == 1).all())


def may_be_time(values: np.ndarray, groups: np.ndarray, if_in_doubt: bool) -> bool:
    """Whether the values rise within each series, or would by steady steps if they were sorted."""
    steps, order = steps_within(values, groups), np.argsort(values)
    if len(steps) < MIN_STEPS:
        return if_in_doubt
    is_ordered = (steps > 0).all() or _is_steady(steps_within(values[order], groups[order]))
    return bool(is_ordered and not np.isnan(values).any())


def is_shuffled_time(values: np.ndarray, groups: np.ndarray) -> bool:
    """Out of order in the file, but steady within each series once it is sorted."""
    steps, order = steps_within(values, groups), np.argsort(values)
    is_mixed = len(steps) > 4 * MIN_STEPS and min((steps > 0).mean(), (steps < 0).mean()) > 0.2
    return is_mixed and not np.isnan(values).any() and _is_steady(steps_within(values[order], groups[order]))


def why_no_measurement(name: str, values: np.ndarray, groups: np.ndarray, order: np.ndarray) -> str | None:
    """For a column of a long table, whose rows `order` sorts by their time."""
    steps = steps_within(values[order], groups[order])
    if len(groups) - len(np.unique(groups)) >= MIN_STEPS and not steps.any():
        return "constant within each series"
    is_named_so = CLOCK_WORD.search(plain_name(name)) and (steps >= 0).all()
    in_turn = values[order[np.argsort(groups[order], kind="stable")]]  # one series after another
    rises_throughout = len(values) > 2 * MIN_STEPS and any((np.diff(one) > 0).all() for one in (values, in_turn))
    counts = counts_rows(values) or np.count_nonzero(steps == 1) >= 0.9 * len(steps)  # a packet's number wraps round
    if len(steps) >= MIN_STEPS and (is_named_so or rises_throughout or counts or _is_steady(steps)):
        return "counts the rows or tells the time"
    return None


def idle_channels(channels: dict[str, np.ndarray]) -> dict[str, str]:
    """Those that add nothing, with the reason."""
    reasons: dict[str, str] = {}
    originals: dict[bytes, str] = {}
    for name, values in channels.items():
        original = originals.setdefault(hashlib.sha256(values.tobytes()).digest(), name)
        if np.isnan(values).all():
            reasons[name] = "empty"
        elif np.nanmin(values) == np.nanmax(values):
            reasons[name] = "constant"
        elif original != name:
            reasons[name] = f"a copy of {original!r}"
    return {name: reason for name, reason in reasons.items() if len(channels[name]) > MIN_STEPS}


def _is_steady(steps: np.ndarray) -> bool:
    """One way only, and at one rate but for a few gaps."""
    is_one_way = (steps > 0).all() or (steps < 0).all()
    return bool(is_one_way and np.isclose(steps, np.median(steps), rtol=0.1, atol=0).mean() >= 0.9)
