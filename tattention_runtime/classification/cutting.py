"""Cuts one stretch of a recording into windows at a model's rate. Files and live streams go through the same steps.

Rows at the model's rate are taken as they are. Others, and those of several sensors, are resampled onto one grid.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tattention_runtime.arrays import FILTER_STEPS, GAP_STEPS, RATE_TOLERANCE, resampled
from tattention_runtime.classification.clock import LATE_ROWS
from tattention_runtime.classification.rates import Stretch, Timing
from tattention_runtime.data.series.examples import Track


class Cut(NamedTuple):
    values: np.ndarray  # [length, channels]
    rows: slice  # of the leading track, as it is now
    follows: bool = False  # no gap lies between the window before and this one


class _Pending(Exception):
    """The next window depends on rows that have not come."""


class Cutter:
    """The `tracks` may grow between the calls of `windows`. Without a period, there is only one."""

    def __init__(self, tracks: Stretch, timing: Timing, length: int, stride: int) -> None:
        self.tracks, self.timing, self.length, self.stride = tracks, timing, length, stride
        self.lead = tracks[timing.lead if len(tracks) > 1 else 0]
        self.forgotten = 0  # rows of the leading track
        self._row, self._start = 0, np.nan  # the next window's first row, or if it is a number, its time
        self._period, self._is_over = timing.period, False
        self._end: int | None = None  # of the last window's rows, unless a gap has come since

    def windows(self, is_over: bool) -> Iterator[Cut]:
        """Yields the windows that no late row can change any more, or all if the stretch `is_over`."""
        self._is_over = is_over
        try:
            while all(len(track.times) for track in self.tracks):
                cut, end = self._next(), self._end
                self._end = cut.rows.stop if cut else None
                if cut:
                    yield cut._replace(follows=end is not None and not self._has_gap_since(end, cut.rows))
        except _Pending:
            return

    def forget(self) -> None:
        """Drops the rows of a stream that no window needs any more."""
        times = self.lead.times
        if len(times) < 2 * LATE_ROWS:
            return
        start = times[min(self._row, len(times) - 1)] if np.isnan(self._start) else self._start
        for track in self.tracks:
            needed = bisect_left(track.times, start - (FILTER_STEPS + 1) * (self._period or 0)) - self.stride - 2
            if track is self.lead and self._end is not None:
                needed = min(needed, self._end - 1)
            if (count := min(needed, len(track.times) - LATE_ROWS - 1)) > 0:
                del track.times[:count], track.values[:count], track.stamps[:count]
                if track is self.lead:
                    self._row, self.forgotten = self._row - count, self.forgotten + count
                    self._end = None if self._end is None else self._end - count

    def _longest_pause(self, steps: np.ndarray) -> float:
        """Returns the longest time between two rows that is no gap. Without a period, a window's `steps` tell it."""
        usual = self._period or (np.median(steps[steps > 0]) if steps.any() else 0)
        return usual * min(self.timing.gaps) if usual else np.inf

    def _has_gap_since(self, end: int, rows: slice) -> bool:
        """Whether a gap lies between one window's `end` and the next one's `rows`, where neither has met it."""
        if rows.start < end:
            return False
        between = np.diff(self.lead.times[max(0, end - 1) : rows.start + 1])
        return bool(between.max(initial=0) > self._longest_pause(np.diff(self.lead.times[rows])))

    def _next(self) -> Cut | None:
        """Returns the next window, or moves on past a gap."""
        times = self.lead.times
        if not self.forgotten and not self._row:
            if len(times) < min(8, self.length) and not self._is_over:
                raise _Pending
            self._period = self.timing.period_for(times)
        if not np.isnan(self._start):
            self._row = bisect_left(times, self._start - 1e-3 * (self._period or 0))
        if self._row >= len(times):
            raise _Pending
        if len(self.tracks) > 1 and self._period:
            start = max(track.times[0] for track in self.tracks) if np.isnan(self._start) else self._start
            return self._on_grid(start, self._period)
        rows = slice(self._row, self._row + self.length)
        start, is_whole = times[self._row] if np.isnan(self._start) else self._start, rows.stop <= len(times)
        if is_whole:
            steps = np.diff(times[rows])
            gaps = np.flatnonzero(steps > self._longest_pause(steps))
            if not self._period or (not len(gaps) and _spans(steps, self._period)):
                self._wait_for(self.lead, slice(max(0, rows.start - max(1, self.stride - self.length + 1)), rows.stop))
                self._row, self._start = self._row + (int(gaps[0]) + 1 if len(gaps) else self.stride), np.nan
                return None if len(gaps) else Cut(np.asarray(self.lead.values[rows]), rows)
        if not self._period:
            raise _Pending
        return self._on_grid(start, self._period)

    def _on_grid(self, start: float, period: float) -> Cut | None:
        grid, pieces = start + period * np.arange(self.length), []
        before, after = FILTER_STEPS * period, max(FILTER_STEPS, RATE_TOLERANCE * self.length + 1) * period
        for track in self.tracks:
            rows = slice(
                max(0, bisect_left(track.times, start - before) - 2), bisect_right(track.times, grid[-1] + after) + 2
            )
            self._wait_for(track, rows)
            pieces.append((np.asarray(track.times[rows]), track, rows.start))
        values = np.empty((self.length, sum(map(len, self.timing.sensors))))
        for (times, track, first), channels, gap in zip(pieces, self.timing.sensors, self.timing.gaps, strict=True):
            edges = [0, *(np.flatnonzero(np.diff(times) > gap * period) + 1), len(times)]
            parts = (slice(*ends) for ends in pairwise(edges))
            if (part := next((part for part in parts if _reach(times[part], period) >= grid[-1]), None)) is None:
                raise _Pending
            if times[part.start] > start + period / 2:
                self._start = times[part.start]
                return None
            own = np.asarray(track.values[first + part.start : first + part.stop])[:, channels]
            values[:, channels] = resampled(times[part], own, grid, period)
        self._start, slack = start + self.stride * period, 1e-3 * period
        first, end = (bisect_left(self.lead.times, time - slack) for time in (start, grid[-1] + period))
        return Cut(values, slice(min(first, end - 1), end))

    def _wait_for(self, track: Track, rows: slice) -> None:
        """Goes on if the rows are all there. Where some may be missing, it waits until they would be too late."""
        if self._is_over or rows.stop + LATE_ROWS <= len(track.times):
            return
        if rows.stop > len(track.times):
            raise _Pending
        steps = np.diff(track.times[rows])
        if steps.any() and steps.max() > 1.5 * np.median(steps[steps > 0]):
            raise _Pending
        is_joined = len(self.tracks) < len(self.timing.sensors)
        if is_joined and np.isnan(track.values[rows]).any():
            raise _Pending


def _spans(steps: np.ndarray, period: float) -> bool:
    """Whether rows with these steps last as long as they would at the model's rate. A coarse clock is off by a tick."""
    if not steps.any():
        return True
    tick = steps.max() if steps.min() < steps.mean() / 4 else 0
    return bool(abs(steps.sum() - len(steps) * period) <= (RATE_TOLERANCE * len(steps) + 0.5) * period + tick)


def _reach(times: np.ndarray, period: float) -> float:
    """Returns the last time that the rows cover. The last of them stands for its whole step."""
    step = min((times[-1] - times[0]) / max(1, len(times) - 1), GAP_STEPS * period)
    return times[-1] + max(period / 2, step - period / 2)
