"""Cuts recordings into windows, and splits those so that no step is both trained on and scored."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.data.series.examples import Examples, label_key
from tattention_runtime.data.tables.number_cells import read_numbers
from tattention_runtime.data.tables.table import Row
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)


class Windowing(NamedTuple):
    length: int
    stride: int


def chosen_windowing(length: int | None, stride: int | None, config: Any = None) -> Windowing | None:
    """Returns what the user asks for, and else what a model with this `config` was trained on."""
    if length is None and config is not None:
        length, stride = getattr(config, "window_length", None), stride or getattr(config, "window_stride", None)
    if length is None:
        if stride is not None:
            raise InputError("--stride needs --window")
        return None
    if config is not None and config.vocab_size is not None:
        raise InputError("--window is for recordings, but the model reads text")
    return Windowing(length, stride or length)


class Span(NamedTuple):
    recording: int
    start: int  # the first step, counted from 0
    times: tuple[str, str] | None  # of the first step and the last, as the file has them


@dataclass
class Windows(Examples):
    """Windows in the order of their recordings, and of time. The inputs are views of the recordings."""

    spans: list[Span] = field(default_factory=list)

    def select(self, indices: Sequence[int] | np.ndarray) -> "Windows":
        selected: Any = super().select(indices)
        return replace(selected, spans=[self.spans[index] for index in indices])

    def disjoint(self) -> list[int]:
        """Returns the indices of as many windows as there can be without overlap."""
        chosen, free = [], 0
        for index, position in enumerate(self._positions().tolist()):
            if position >= free:
                chosen.append(index)
                free = position + len(self.inputs[0])
        return chosen

    def folds(self, labels: np.ndarray, count: int) -> tuple[str, list[tuple[np.ndarray, np.ndarray]]]:
        """Returns what is held out, and up to `count` ways to do so, each as the indices to train on and to score.

        Neighbouring windows are alike even if they share no step. So whole recordings are held out if that leaves each
        class one, or else whole runs of one label. Only a class's single run is cut into stretches.
        """
        classes = labels if labels.ndim == 1 else np.zeros(len(labels), int)  # numbers, or several labels
        groups, held = np.array([span.recording for span in self.spans]), "recordings"
        if (np.bincount(np.unique([classes, groups], axis=1)[0]) == 1).any():
            runs = np.cumsum(np.diff([classes, groups], prepend=-1).any(0))
            groups, held = runs * count, "stretches of time"
            for members in (np.flatnonzero(classes == one) for one in np.unique(classes)):
                if runs[members[0]] == runs[members[-1]]:
                    groups[members] += np.arange(len(members)) * count // len(members)
        _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
        turns = classes[firsts].argsort(kind="stable").argsort()[groups] % count  # dealt out, class by class
        splits = [(self._apart_from(scored), scored) for scored in _indices_of_each(turns)]
        if not (splits := [split for split in splits if len(self.select(split[0]).disjoint()) > 1]):
            raise InputError(f"{self.name}: too short to hold any of it out; pass a shorter --window, or --eval")
        return f"held-out {held}", splits

    def _positions(self) -> np.ndarray:
        """Returns the windows' starts, as if the recordings lay far apart on one line."""
        return np.array([(span.recording << 40) + span.start for span in self.spans])

    def _apart_from(self, indices: np.ndarray) -> np.ndarray:
        positions, length = self._positions(), len(self.inputs[0])
        before, after = (np.searchsorted(positions[indices], positions + shift) for shift in (1 - length, length))
        return np.flatnonzero(before == after)


def _indices_of_each(values: np.ndarray) -> Iterator[np.ndarray]:
    return (np.flatnonzero(values == value) for value in np.unique(values))


def cut_windows(recordings: Examples, windowing: Windowing, is_labelled: bool, is_regression: bool) -> Windows:
    """Cuts each recording on its own. A window's label is the one that over half of its rows have, or their mean."""
    if recordings.is_text:
        raise InputError(f"{recordings.name}: holds text, and --window is for recordings")
    (length, stride), lengths = windowing, [len(series) for series in recordings.inputs]
    if max(lengths) < length:
        raise InputError(
            f"{recordings.name}: the longest recording has {max(lengths):,} steps, and a window {length:,}"
        )
    if short := sum(steps < length for steps in lengths):
        logger.warning("%s: left out %d recording(s) shorter than a window of %d", recordings.name, short, length)
    spans, labels, left_out = [], [], 0
    for index, series in enumerate(recordings.inputs):
        starts = np.arange(0, len(series) - length + 1, stride)
        found = _labels_of(recordings, index, starts, length, is_regression) if is_labelled else [True] * len(starts)
        has_values = _window_sums(~np.isnan(series).all(1), starts, length) > 0
        times = recordings.times[index] if recordings.times else None
        for start, label, is_usable in zip(starts.tolist(), found, has_values, strict=True):
            if is_usable and label is not None:
                spans.append(Span(index, start, (times[start], times[start + length - 1]) if times else None))
                labels.append(label)
            else:
                left_out += 1
    cause = "no values" + " or no label on over half of their rows" * is_labelled
    if not spans:
        raise InputError(f"{recordings.name}: all windows of {length:,} steps have {cause}")
    if left_out:
        logger.warning("%s: left out %d window(s) with %s", recordings.name, left_out, cause)
    contents: dict[str, Any] = {
        "places": [f"{recordings.places[index]}, from step {start}" for index, start, _ in spans],
        "inputs": [recordings.inputs[index][start : start + length] for index, start, _ in spans],
        "ids": recordings.ids and [recordings.ids[span.recording] for span in spans],
        "labels": labels if is_labelled else None,
        "times": None,
    }
    return Windows(**vars(recordings) | contents, spans=spans)


def _labels_of(recordings: Examples, index: int, starts: np.ndarray, length: int, is_regression: bool) -> list[Any]:
    assert recordings.labels is not None
    cells = recordings.labels[index]
    if is_regression or recordings.has_numeric_targets:
        rows = (Row(f"{recordings.places[index]}, step {step}, label", [cell]) for step, cell in enumerate(cells))
        numbers = np.concatenate(list(read_numbers(recordings.name, rows)))
        is_labelled = 2 * _window_sums(~np.isnan(numbers), starts, length) > length
        return [float(np.nanmean(numbers[at : at + length])) if is_labelled[i] else None for i, at in enumerate(starts)]
    firsts: dict[str | None, int] = {}
    keys = (None if cell is None or label_key(cell) == "?" else label_key(cell) for cell in cells)
    codes = np.array([firsts.setdefault(key, step if key else -1) for step, key in enumerate(keys)])
    windows = (codes[start : start + length] for start in starts)
    medians = ((np.partition(window, length // 2)[length // 2], window) for window in windows)  # a majority holds it
    return [cells[code] if code >= 0 and 2 * (window == code).sum() > length else None for code, window in medians]


def _window_sums(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    totals = np.concatenate(([0], np.cumsum(values)))
    return totals[starts + length] - totals[starts]
