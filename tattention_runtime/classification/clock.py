"""Puts a sensor's rows in the order of time, by one rule for files and for live streams."""

from bisect import bisect_left
from typing import Any

import numpy as np

from tattention_runtime.data.series.examples import Track

LATE_ROWS = 64  # a row may come so many rows too late


class Sorter:
    """Rows that go back in time are late if the clock then jumps ahead again, and else it has started anew."""

    def __init__(self, joins: bool = False) -> None:
        self._joins = joins  # rows of different sensors become one where they have the same time
        self.tracks, self.dropped = [Track()], 0  # a track for each start of the clock
        self._behind: list[tuple[float, Any, Any]] = []

    def add(self, time: float, values: Any, stamp: Any = None) -> None:
        times = self.tracks[-1].times
        if times and time < times[-1]:
            self._behind.append((time, values, stamp))
            if len(self._behind) > LATE_ROWS:
                self._place_rows_behind(are_late=False)
        elif self._behind:
            steps = np.diff([*(row[0] for row in self._behind), time])
            has_run_on = len(steps) > (1 if time == times[-1] else 8) and steps[-1] < 1.5 * steps[:-1].min()
            self._place_rows_behind(are_late=not has_run_on)
            self.add(time, values, stamp)
        elif not (times and self._joined(len(times) - 1, time, values)):
            self._insert(len(times), time, values, stamp)

    def finish(self) -> None:
        """Places the rows that are still behind. They are late if they are few, or fill holes."""
        while behind := [row[0] for row in self._behind]:
            recent = self.tracks[-1].times[-LATE_ROWS:]
            is_late = len(behind) < 2 or (min(behind) > recent[0] and set(behind).isdisjoint(recent))
            self._place_rows_behind(is_late)

    def _place_rows_behind(self, are_late: bool) -> None:
        """Drops a late row that is too late, or whose time is there already."""
        times, rows, self._behind = self.tracks[-1].times, self._behind, []
        if not are_late:
            self.tracks.append(Track())
        earliest = len(times) - LATE_ROWS
        for row in rows:
            if not are_late:
                self.add(*row)
            elif (index := bisect_left(times, row[0])) < earliest or times[index] == row[0]:
                self.dropped += index < earliest or not self._joined(index, *row[:2])
            else:
                self._insert(index, *row)

    def _joined(self, index: int, time: float, values: Any) -> bool:
        track = self.tracks[-1]
        if not (self._joins and track.times[index] == time and np.isnan(track.values[index] + values).all()):
            return False
        track.values[index] = np.fmax(track.values[index], values)
        return True

    def _insert(self, index: int, time: float, values: Any, stamp: Any) -> None:
        track = self.tracks[-1]
        track.times.insert(index, time)
        track.values.insert(index, values)
        track.stamps.insert(index, stamp)


def in_stretches(times: np.ndarray) -> list[np.ndarray]:
    """Returns the indices of a file's rows for each start of the clock. Rows in no order at all are sorted."""
    backward = np.count_nonzero(np.diff(times) < 0)
    if not backward or 4 * backward >= len(times) - 1:
        return [times.argsort(kind="stable")]
    sorter = Sorter()
    for index, time in enumerate(times.tolist()):
        sorter.add(time, index)
    sorter.finish()
    return [np.array(track.values) for track in sorter.tracks]
