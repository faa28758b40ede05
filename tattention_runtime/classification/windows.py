"""Cuts recordings into windows, and splits those so that no step is both trained on and scored."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.classification.cutting import Cutter
from tattention_runtime.classification.recordings import Recordings
from tattention_runtime.data.series.examples import Examples, Track, label_key
from tattention_runtime.data.tables.number_cells import read_numbers
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

STRETCHES = "held-out stretches of time"


class Span(NamedTuple):
    recording: int
    start: int  # the first row, counted from 0; of several sensors, the fastest counts
    end: int  # as in a slice
    times: tuple[str, str] | None  # of the first row and the last, as the file has them


def span_of(recording: int, track: Track, rows: slice, offset: int) -> Span:
    first = None if track.stamps is None else track.stamps[rows.start]
    times = None if first is None else (first, track.stamps[rows.stop - 1])
    return Span(recording, offset + rows.start, offset + rows.stop, times)


class Rows(NamedTuple):
    """What it takes to join a window to its neighbours."""

    stretch: int  # it changes at each gap, start of the clock, or window that is left out
    stamps: Any  # the time of each row as the file has it, or None


def rows_of(stretch: int, track: Track, rows: slice) -> Rows:
    return Rows(stretch, None if track.stamps is None or track.stamps[rows.start] is None else track.stamps[rows])


@dataclass
class Windows(Examples):
    """Windows in the order of their recordings, and of time."""

    spans: list[Span] = field(default_factory=list)
    rows: list[Rows] = field(default_factory=list)

    def select(self, indices: Sequence[int] | np.ndarray) -> "Windows":
        selected: Any = super().select(indices)
        rows = [self.rows[index] for index in indices] if self.rows else []
        return replace(selected, spans=[self.spans[index] for index in indices], rows=rows)

    def disjoint(self) -> list[int]:
        """Returns the indices of as many windows as there can be without overlap."""
        chosen, free = [], 0
        for index, (start, end) in enumerate(self._positions().tolist()):
            if start >= free:
                chosen.append(index)
                free = end
        return chosen

    def effective_size(self) -> float:
        """Returns the number of windows, of which each counts only by its share of rows that no earlier one has."""
        starts, ends = self._positions().T
        return 1 + float(np.minimum(1, np.diff(ends) / np.maximum(1, ends - starts)[1:]).sum())

    def folds(self, labels: np.ndarray, count: int) -> tuple[str, list[tuple[np.ndarray, np.ndarray]]]:
        """Returns what is held out, and up to `count` ways to do so, each as the indices to train on and to score.

        Neighbouring windows are alike even if they share no step. So whole recordings are held out if that leaves each
        class one, or else whole runs of one label. Only a class's single run is cut into stretches.
        """
        classes = labels if labels.ndim == 1 else np.zeros(len(labels), int)  # numbers, or several labels
        groups, held = np.array([span.recording for span in self.spans]), "held-out recordings"
        if (np.bincount(np.unique([classes, groups], axis=1)[0]) == 1).any():
            runs = np.cumsum(np.diff([classes, groups], prepend=-1).any(0))
            groups, held = runs * count, STRETCHES
            for members in (np.flatnonzero(classes == one) for one in np.unique(classes)):
                if runs[members[0]] == runs[members[-1]]:
                    groups[members] += np.arange(len(members)) * count // len(members)
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        turns = classes[firsts].argsort(kind="stable").argsort()[groups] % count  # dealt out, class by class
        splits = [(self._apart_from(scored), scored) for scored in _indices_of_each(turns)]
        if not (splits := [split for split in splits if len(self.select(split[0]).disjoint()) > 1]):
            raise InputError(f"{self.name}: too short to hold any of it out; pass a shorter --window, or --eval")
        return held, splits

    def _positions(self) -> np.ndarray:
        """Returns the windows' starts and ends, as if the recordings lay far apart on one line."""
        return np.array([[(span.recording << 40) + row for row in span[1:3]] for span in self.spans]).reshape(-1, 2)

    def _apart_from(self, indices: np.ndarray) -> np.ndarray:
        starts, ends = self._positions().T
        return np.flatnonzero(np.searchsorted(ends[indices], starts, "right") == np.searchsorted(starts[indices], ends))


def _indices_of_each(values: np.ndarray) -> Iterator[np.ndarray]:
    return (np.flatnonzero(values == value) for value in np.unique(values))


def cut_windows(recordings: Examples, is_labelled: bool, is_regression: bool) -> Examples:
    """Cuts each stretch of `Recordings` on its own, and returns other examples as they are."""
    if not isinstance(recordings, Recordings):
        return recordings
    name, length, stride = recordings.name, recordings.schema.window or 1, recordings.schema.stride or 1
    is_regression |= recordings.has_numeric_targets
    spans: list[Span] = []
    inputs, labels, all_rows, left_out, short, breaks = [], [], [], 0, 0, 0
    for index, stretches in enumerate(recordings.stretches):
        offset, before = 0, len(spans) + left_out
        for tracks in stretches:
            cutter = Cutter(tracks, recordings.timing, length, stride)
            label_of = _labeller(recordings, index, cutter.lead.labels, is_regression) if is_labelled else bool
            for values, rows, follows in cutter.windows(is_over=True):
                breaks += not follows
                if (label := label_of(rows)) is None or np.isnan(values).all():
                    left_out += 1
                    continue
                spans.append(span_of(index, cutter.lead, rows, offset))
                all_rows.append(rows_of(breaks + left_out, cutter.lead, rows))
                inputs.append(values)
                labels.append(label)
            offset += len(cutter.lead.times)
        short += before == len(spans) + left_out
    cause = "no values" + " or no label on over half of their rows" * is_labelled
    if short == len(recordings):
        longest = max(sum(len(one[0].times) for one in own) for own in recordings.stretches)
        advice = "; gaps and its rate count too, so see --max-gap" * bool(recordings.timing.period or longest >= length)
        raise InputError(f"{name}: the longest recording has {longest:,} steps, and a window {length:,}{advice}")
    if not spans:
        raise InputError(f"{name}: all windows of {length:,} steps have {cause}")
    if short:
        logger.warning("%s: left out %d recording(s) shorter than a window of %d between gaps", name, short, length)
    if left_out:
        logger.warning("%s: left out %d window(s) with %s", name, left_out, cause)
    if lacking := sum(np.isnan(values).all(0).any() for values in inputs):
        logger.warning("%s: in %d window(s), a channel has no value at all", name, lacking)
    own = recordings.select([span.recording for span in spans])
    places = [f"{place}, from step {span.start}" for place, span in zip(own.places, spans, strict=True)]
    contents: dict[str, Any] = {"has_numeric_targets": own.has_numeric_targets, "schema": own.schema, "spans": spans}
    return Windows(
        name, places, inputs, labels if is_labelled else None, own.ids, own.subjects, rows=all_rows, **contents
    )


def _labeller(recordings: Examples, index: int, cells: Any, is_regression: bool) -> Callable[[slice], Any]:
    """Returns the function that gives some rows the label that over half of them have, or their mean, or None."""
    if is_regression:
        where = recordings.where(index)
        numbers = read_numbers(list(cells), lambda step: f"{where}, step {step}, label", recordings.schema.decimal)
        return lambda rows: float(np.nanmean(numbers[rows])) if np.isnan(numbers[rows]).mean() < 0.5 else None
    texts = ["" if cell is None else str(cell) for cell in cells]
    keys, firsts = {text: label_key(text) for text in set(texts)}, {"": -1, "?": -1}
    codes = np.array([firsts.setdefault(keys[text], step) for step, text in enumerate(texts)], int)

    def label(rows: slice) -> Any:
        window = codes[rows]
        code = np.partition(window, len(window) // 2)[len(window) // 2]  # a majority holds the median
        return cells[code] if code >= 0 and 2 * (window == code).sum() > len(window) else None

    return label
