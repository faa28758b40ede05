"""Joins the results of one recording's windows into events, which have a start, an end and a label."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.classification.smoothing import Smoother
from tattention_runtime.classification.windows import Rows
from tattention_runtime.data.series.labels import UNKNOWN

TWO_CLASS_COST = 3.0  # of a change of label, in nats; scripts/studies/events.py measures others
NOVELTY_POWER = 10  # the odds for `unknown` against the best class are the novelty to this power
_LEAST = 1e-12  # a probability or a novelty of 0 would outweigh any other evidence

Result = dict[str, Any]


class Smoothing(NamedTuple):
    cost: float  # of a change of label
    weight: float  # of one window's evidence: overlapping windows repeat it, so it is their stride over their length
    lag: int | None  # a window is decided at the latest so many windows later; None waits for the stretch's end


def default_cost(classes: int) -> float:
    """The chance of a change is shared among all the classes that may come next."""
    return TWO_CLASS_COST + math.log(max(1, classes - 1))


class _Window(NamedTuple):
    result: Result
    rows: Rows

    def time_of(self, key: str, row: int) -> Result:
        return {} if self.rows.stamps is None else {key: self.rows.stamps[row - self.result["start"]]}


class Joiner:
    """Gives each event twice: with an "end" of None when it is known to have begun, and whole when it has ended."""

    def __init__(self, smoothing: Smoothing) -> None:
        self._smoothing, self._series = smoothing, list[_Series]()
        self._last: _Window | None = None
        self._is_open = False  # the next window may go on from the last

    def add(self, result: Result, rows: Rows) -> list[Result]:
        """Takes what `classify` says of the next window, and returns the events that have thereby begun or ended."""
        events = self.finish() if self._last and rows.stretch != self._last.rows.stretch else []
        if self._last and not self._moves_on(result, self._last.result):
            return events
        self._last, self._is_open = _Window(result, rows), True
        self._series = self._series or [_Series(states, self._smoothing) for states in _states_of(result)]
        return events + [event for series in self._series for event in series.add(self._last)]

    def finish(self) -> list[Result]:
        """Ends the open events at the last window's end."""
        self._is_open = False
        return [event for series in self._series for event in series.finish()]

    def _moves_on(self, result: Result, last: Result) -> bool:
        """Windows of slow data may repeat their rows, and those after a break may reach back into ended events."""
        if self._is_open:
            return bool(result["start"] > last["start"] and result["end"] > last["end"])
        return bool(result["start"] >= last["end"])


def _states_of(result: Result) -> list[list[str | None]]:
    """Returns the states of each series of events. With several labels, each is either on or None."""
    names = list(dict.fromkeys([*result["probabilities"], *[UNKNOWN] * ("novelty" in result)]))
    return [[None, name] for name in names] if "labels" in result else [names]


def _evidence(result: Result, states: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log odds of each state, and whether it may begin here: `unknown` only does at a novel window."""
    known, novelty = result["probabilities"], result.get("novelty", 0)
    strange = NOVELTY_POWER * math.log(min(max(novelty, _LEAST), 1 / _LEAST))
    may_begin = np.array([state is None or state in known or novelty > 1 for state in states])
    if "labels" in result:
        chance = known.get(states[1], 0)
        odds = math.log(max(chance, _LEAST) / max(1 - chance, _LEAST))
        if states[1] != UNKNOWN:
            return np.array([0, min(odds, -strange) if novelty > 1 else odds]), may_begin
        return np.array([0, max(odds, strange) if UNKNOWN in known else strange]), may_begin
    evidence = np.log(np.maximum([known.get(state, 0) for state in states], _LEAST))
    if "novelty" in result:
        at, odds = states.index(UNKNOWN), evidence.max() + strange
        evidence[at] = max(evidence[at], odds) if UNKNOWN in known else odds
    return evidence, may_begin


class _Series:
    """Events that exclude each other."""

    def __init__(self, states: list[str | None], smoothing: Smoothing) -> None:
        self._states, self._smoothing, self._smoother = states, smoothing, Smoother(smoothing.cost)
        self._undecided: deque[_Window] = deque()
        self._last: _Window | None = None  # that was decided
        self._label: str | None = None
        self._opening: Result = {}  # the open event's names and start
        self._count, self._sums = 0, dict[str, float]()  # over its windows

    def add(self, window: _Window) -> list[Result]:
        evidence, may_begin = _evidence(window.result, self._states)
        self._undecided.append(window)
        self._smoother.add(self._smoothing.weight * evidence, may_begin)
        return [] if self._smoothing.lag is None else list(self._take(self._smoother.decide(self._smoothing.lag)))

    def finish(self) -> list[Result]:
        events = list(self._take(self._smoother.finish()))
        if self._last and self._label is not None:
            events.append(self._ended(self._last, self._last.result["end"]))
        self._last, self._label = None, None
        return events

    def _take(self, decided: list[int]) -> Iterator[Result]:
        """Where two windows overlap and differ in their label, the boundary lies in the middle of the overlap."""
        for label in (self._states[state] for state in decided):
            window, last = self._undecided.popleft(), self._last
            result = window.result
            if label != self._label:
                middle = (last.result["end"] + result["start"]) // 2 if last else result["start"]
                if last and self._label is not None:
                    yield self._ended(last, min(middle, last.result["end"]))
                self._label, self._count, self._sums = label, 0, {}
                if label is not None:
                    yield self._begun(window, max(middle, result["start"]))
            scores = {"probability": result["probabilities"].get(label), "novelty": result.get("novelty")}
            self._sums = {name: self._sums.get(name, 0) + score for name, score in scores.items() if score is not None}
            self._last, self._count = window, self._count + 1

    def _begun(self, window: _Window, start: int) -> Result:
        names = {key: window.result[key] for key in ("id", "subject") if key in window.result}
        times = window.time_of("start_time", start)
        times |= {"end_time": None} if times else {}
        self._opening = names | {"start": start, "end": None} | times | {"label": self._label}
        return dict(self._opening)

    def _ended(self, window: _Window, end: int) -> Result:
        means = {name: total / self._count for name, total in self._sums.items()}
        return self._opening | {"end": end} | window.time_of("end_time", end - 1) | means | {"windows": self._count}
