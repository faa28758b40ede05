"""Finds the events of recordings and of live streams, with a checkpoint or an exported model alike."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tattention_runtime.classification.joining import Joiner, Result, Smoothing, default_cost
from tattention_runtime.classification.labeller import Labeller, reads_text
from tattention_runtime.classification.live import device_windows
from tattention_runtime.classification.predict import STREAM, results_for
from tattention_runtime.classification.recordings import Recordings, read_series
from tattention_runtime.classification.windows import Windows, cut_windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION
from tattention_runtime.data.series.schema import Layout, Schema, seconds_of
from tattention_runtime.data.series.stream import Stream
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

LIVE_DELAY = 2  # in lengths of a window


class EventFinder:
    """Joins the windows of recordings into events, as `tattention classify --events` does.

    An event is a dict with the keys that `--json` prints. A mistake raises a ValueError that names its cause.
    Further keywords say how to read the data, as in a recipe's `data` section: `stride`, `id_column` and so on.
    `tattention_runtime.EventFinder` is the same for an exported model and data on disk, and loads no torch.

    Args:
        model: The folder or Hub id of a classifier of recordings, or an exported folder.
        change_cost: The evidence that a change of label must bring, in nats. More gives fewer and longer events.
            None: 3 + ln(classes - 1), or 3 for each of several labels.
        delay: How long a window's label may wait for later rows, in steps or as a time such as "10s". None: two
            windows for a stream, and the whole recording for a file.
        device: Such as "cpu" or "cuda". "auto" takes a GPU if there is one.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        change_cost: float | None = None,
        delay: int | str | None = None,
        device: str = "auto",
        **layout: Any,
    ) -> None:
        if change_cost is not None and not 0 <= change_cost < math.inf:
            raise InputError(f"--change-cost must be a number from 0 up, not {change_cost}")
        self.layout, self.classifier = Layout(**layout), self._load(os.fspath(model), device)
        self.schema = _schema_of(self.classifier, self.layout)
        classes = 2 if self.classifier.labels.problem_type == MULTI_LABEL else len(self.classifier.labels.names)
        self._cost = default_cost(classes) if change_cost is None else change_cost
        self._delay = None if delay is None else _steps_of(delay, self.schema)

    def find(self, data: Any, dataset_config: str | None = None, split: str | None = None) -> list[Result]:
        """Returns the events of a file, folder, Hub data set, data frame or `Dataset`, recording by recording."""
        hub = {"config_name": dataset_config, "split": split}
        return self._events_of(self.classifier.read(self._source(data), self.layout, needs_labels=False, **hub))[1]

    def stream(self, lines: Iterable[str]) -> Iterator[Result]:
        """Yields each event in the lines of a live table twice: with an "end" of None once it has begun, then whole."""
        delay = LIVE_DELAY * (self.schema.window or 1) if self._delay is None else self._delay
        smoothing, config = self._smoothing(delay), self.classifier.config
        self._results(Examples(STREAM, [""], [np.zeros((2, config.input_size))]))  # loads the kernel early
        waits = _as_time((smoothing.lag or 0) * (self.schema.stride or 1), self.schema)
        logger.info("each window's label is final at most %s after its last row; see --delay", waits)
        expected = replace(self.classifier.expects(needs_labels=False), schema=self.schema)
        windows = device_windows(Stream(STREAM, lines, self.layout, expected), self.schema, are_in_turn=True)
        joiners = WeakKeyDictionary[object, Joiner]()  # each goes when the stream forgets its device
        try:
            for device, window in windows:
                joiner = joiners.setdefault(device, Joiner(smoothing))
                if window is None:
                    yield from joiner.finish()
                else:
                    yield from joiner.add(self._results(window)[0], window.rows[0])
        except (KeyboardInterrupt, InputError):  # the open events are not lost
            for joiner in list(joiners.values()):
                yield from joiner.finish()
            raise

    def plot(
        self, data: Any, output: str | os.PathLike[str], recording: str | None = None, rows: slice | None = None
    ) -> None:
        """Draws the `recording` with that id, or else the first, with its true and found events, or its `rows`."""
        from tattention_runtime.classification.event_picture import save_events_plot
        from tattention_runtime.plot import picture_path

        path, classifier = picture_path(os.fspath(output)), self.classifier
        recordings = read_series(self._source(data), self.layout, classifier.expects(needs_labels=False))
        assert isinstance(recordings, Recordings)
        chosen = _only(recordings, recording)
        results, events = self._events_of(cut_windows(chosen, is_labelled=False, is_regression=False))
        save_events_plot(
            chosen, classifier.channel_names, classifier.labels, results, events, rows or slice(None), path
        )

    def _events_of(self, windows: Examples) -> tuple[list[Result], list[Result]]:
        """Returns the windows' results, and their events."""
        assert isinstance(windows, Windows)
        results, smoothing, events = self._results(windows), self._smoothing(self._delay), []
        for _, indices in groupby(range(len(windows)), lambda index: windows.spans[index].recording):
            joiner = Joiner(smoothing)
            own = [event for at in indices for event in joiner.add(results[at], windows.rows[at])] + joiner.finish()
            events += sorted((event for event in own if event["end"] is not None), key=lambda event: event["start"])
        return results, events

    def _results(self, windows: Examples) -> list[Result]:
        """Only a model that answers `unknown` has its novelty heard."""
        left_out = () if self.classifier.answers_unknown else ("novelty",)
        results = results_for(self.classifier, windows)
        return [{key: value for key, value in one.items() if key not in left_out} for one in results]

    def _smoothing(self, delay: int | None) -> Smoothing:
        return smoothing_for(self.schema.window or 1, self.schema.stride or 1, self._cost, delay)

    def _load(self, model: str, device: str) -> Labeller:
        from tattention_runtime.exported.commands import load_labeller

        return load_labeller(model, device)

    def _source(self, data: Any) -> str:
        if not isinstance(data, str | os.PathLike):
            raise InputError(f"expected the path of a file or folder, not a {type(data).__name__}")
        return os.fspath(data)


def smoothing_for(window: int, stride: int, cost: float, delay: int | None) -> Smoothing:
    """All lengths are in steps."""
    return Smoothing(cost, min(1, stride / window), None if delay is None else delay // stride)


def _schema_of(classifier: Labeller, layout: Layout) -> Schema:
    """Returns the model's schema with the user's windows, or refuses a model that can have no events."""
    if reads_text(classifier.config):
        raise InputError("events are stretches of a recording, but the model reads text")
    if classifier.labels.problem_type == REGRESSION:
        raise InputError("events are stretches with one label, but the model predicts numbers")
    schema = (classifier.expects(needs_labels=False).schema or Schema()).with_windows(layout)
    if not schema.window:
        length = getattr(classifier.config, "series_length", None)
        advice = f"pass --window, such as their usual length of {length}" if length else "pass --window"
        raise InputError(f"events are made of windows, but the model learned from whole series: {advice}")
    return schema


def _only(recordings: Recordings, name: str | None) -> Recordings:
    """Returns the recording with this id, or else the first. Where subjects share ids, a name is SUBJECT/ID."""
    names = recordings.ids or recordings.subjects or []
    if len(set(names)) < len(names) and recordings.subjects:
        names = [f"{subject}/{own}" for subject, own in zip(recordings.subjects, names, strict=True)]
    if name is not None and name not in names:
        known = f"it has {list_names(names)}" if names else "it has only one, without an id"
        raise InputError(f"{recordings.name}: no recording {name!r}; {known}")
    if name is None and len(recordings) > 1:
        logger.info("drawing the first of %d recordings; --recording chooses among %s", len(names), list_names(names))
    index = 0 if name is None else names.index(name)
    chosen: Any = recordings.select([index])
    return replace(chosen, stretches=[recordings.stretches[index]], ids=names[index : index + 1] or None)


def _steps_of(delay: int | str, schema: Schema) -> int:
    if str(delay).isdecimal():
        return int(delay)
    if (seconds := seconds_of(delay)) is None:
        raise InputError(f"--delay must be a number of steps, or a time such as 10s or 500ms, not {delay!r}")
    if seconds and not (schema.period and schema.time_unit):
        advice = "count in steps, or train with --time-unit or --sampling-rate"
        raise InputError(f"--delay {delay}: the sampling rate is not known in seconds; {advice}")
    steps, stride = seconds / (schema.period or 1), schema.stride or 1
    whole = stride * round(steps / stride)  # strides are rounded to steps, so two of 5s may last a little over 10s
    return whole if math.isclose(whole, steps, rel_tol=0.02) else round(steps)


def _as_time(steps: int, schema: Schema) -> str:
    return f"{steps * schema.period:.4g} s" if schema.period and schema.time_unit else f"{steps:,} steps"
