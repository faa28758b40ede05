"""Reads a model's examples: puts the rows of recordings in the order of time, and brings them to the model's rate."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tattention_runtime.arrays import grid_over, has_rate, resampled
from tattention_runtime.classification.clock import in_stretches
from tattention_runtime.classification.rates import Stretch, Timing, check_times, timing_of, with_rate
from tattention_runtime.data.series.examples import Examples, Track, checked_series
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.roles import RECORDING
from tattention_runtime.data.series.schema import READING, Expected, Layout
from tattention_runtime.data.series.times import IN_FILE_ORDER
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

_AMBIGUOUS = f"--id-column names the series, --sensor-column their sensors, and {IN_FILE_ORDER}"


@dataclass
class Recordings(Examples):
    """Examples that are still to be cut into the windows of their schema."""

    stretches: list[list[Stretch]] = field(default_factory=list)
    timing: Timing = field(default_factory=lambda: Timing(None, None, [], []))


def read_series(source: str, layout: Layout, expected: Expected, **hub: Any) -> Examples:
    """Returns texts, whole series at the model's rate, or if there are windows, `Recordings`."""
    if layout.stride and not (layout.window or (expected.schema and expected.schema.window)):
        raise InputError("--stride needs --window")
    examples = read_examples(source, layout, expected, **hub)
    schema, name = examples.schema, examples.name
    if examples.is_text:
        if layout.window:
            raise InputError(f"{name}: holds text, and --window is for recordings")
        return examples
    is_windowed = bool(layout.window or schema.window)
    if examples.recordings is None:
        schema = replace(schema, time=[], sensors=[list(range(examples.inputs[0].shape[1]))])
        if is_windowed and examples.labels:  # as in a .ts file
            examples.labels = [[label] * len(one) for label, one in zip(examples.labels, examples.inputs, strict=True)]
        labels = examples.labels if is_windowed and examples.labels else [None] * len(examples)
        pairs = zip(examples.inputs, labels, strict=True)
        examples.recordings = [[Track(np.arange(len(one), dtype=float), one, None, own)] for one, own in pairs]
    sorts = not is_windowed or schema.reading < READING
    stretches = [_stretches(tracks, sorts, examples.where(at)) for at, tracks in enumerate(examples.recordings)]
    if expected.schema is None:
        schema = with_rate(schema, [one for own in stretches for one in own], examples.clock, layout, name)
    schema = schema.with_windows(layout)
    timing = timing_of(schema, examples.clock, layout, name)
    for index, own in enumerate(stretches):
        if timing.period or expected.schema:
            check_times(own[0][timing.lead].times, timing, examples.where(index))
    _check_channels(examples, timing, is_new=expected.schema is None)
    if timing.period is None and len(timing.sensors) > 1:
        stretches = [[[_joined(one, timing, examples.where(at))] for one in own] for at, own in enumerate(stretches)]
    examples = replace(examples, recordings=None, schema=replace(schema, time=examples.schema.time))
    if is_windowed:
        tracks = [[track for one in own for track in one] for own in stretches]
        examples.inputs = [np.concatenate([track.values for track in own]) for own in tracks]
        examples.labels = examples.labels and [[cell for track in own for cell in track.labels] for own in tracks]
        return Recordings(**vars(examples), stretches=stretches, timing=timing)
    for index in (index for index, own in enumerate(stretches) if len(own) > 1):
        raise InputError(
            f"{examples.where(index)}: the series' times start again; cut it with --window, or {_AMBIGUOUS}"
        )
    examples.inputs = [whole_series(own[0], timing) for own in stretches]
    return checked_series(examples, expected, layout)


def _check_channels(examples: Examples, timing: Timing, is_new: bool) -> None:
    """In a folder, a channel that a recording lacks has probably another name in its file."""
    is_folder, names = RECORDING in examples.schema.recording, examples.schema.channels
    is_empty = np.array([np.isnan(series).all(0) for series in examples.inputs])
    if not (names and is_empty.any()):
        return
    channel = is_empty.sum(0).argmax()
    message = f"{examples.name}: {is_empty[:, channel].sum()} recording(s) lack the channel {names[channel]!r}"
    message += f", such as that of {examples.places[is_empty[:, channel].argmax()]}"
    if is_folder and (2 * is_empty[:, channel].sum() >= len(examples) or not (is_new or len(timing.sensors) > 1)):
        raise InputError(f"{message}; see --rename-column, --ignore-column and --path-pattern")
    logger.warning("%s", message)


def _stretches(tracks: list[Track], sorts: bool, where: str) -> list[Stretch]:
    """Splits a recording wherever its clock starts again. If it `sorts`, stretches that do not overlap are one."""
    parts = []
    for track in tracks:
        orders, times = in_stretches(track.times), track.times
        if (np.diff(times) < 0).any():
            has_ties, spans = len(np.unique(times)) < len(times), sorted(tuple(times[one[[0, -1]]]) for one in orders)
            if has_ties and len(orders) == 1 and (sorts or len(orders[0]) == len(times)):
                raise InputError(f"{where}: its rows are out of order, and some have the same time; {_AMBIGUOUS}")
            if sorts and not has_ties and (np.diff(np.ravel(spans)) >= 0).all():
                orders = [times.argsort(kind="stable")]
        parts.append([_rows_of(track, order) for order in orders])
    if len(counts := {len(own) for own in parts if len(own[0].times)}) > 1:
        raise InputError(
            f"{where}: the clocks of its sensors start again {min(counts) - 1} and {max(counts) - 1} times"
        )
    return [[own[at % len(own)] for own in parts] for at in range(max(counts, default=1))]


def _rows_of(track: Track, order: np.ndarray) -> Track:
    if np.array_equal(order, np.arange(len(track.times))):
        return track
    return Track(*(None if part is None else part[order] for part in vars(track).values()))


def _joined(tracks: Stretch, timing: Timing, where: str) -> Track:
    """Without a rate, sensors share a row where they share a time, and are missing elsewhere."""
    order = np.array([label is None for track in tracks for label in track.labels]).argsort(kind="stable")
    times, firsts = np.unique(np.concatenate([track.times for track in tracks])[order], return_index=True)
    firsts = order[firsts]  # of a step's rows, one with a label
    values = np.full((len(times), tracks[0].values.shape[1]), np.nan)
    for track, channels in zip(tracks, timing.sensors, strict=True):
        if not np.diff(track.times).all():
            raise InputError(f"{where}: one sensor has the same time twice; {_AMBIGUOUS}")
        values[np.ix_(np.searchsorted(times, track.times), channels)] = track.values[:, channels]
    others = ([getattr(track, part) for track in tracks] for part in ("stamps", "labels"))
    return Track(times, values, *(None if own[0] is None else np.concatenate(own)[firsts] for own in others))


def whole_series(tracks: Stretch, timing: Timing) -> np.ndarray:
    """Returns a whole series at the model's rate, over the time of its fastest sensor."""
    lead = next((track for track in (tracks[timing.lead % len(tracks)], *tracks) if len(track.times)), tracks[0])
    if not (period := timing.period_for(lead.times)) or not len(lead.times):
        return lead.values
    is_kept = has_rate(lead.times, period)
    grid = lead.times if is_kept else grid_over(lead.times, period, min(timing.gaps))
    values = np.empty((len(grid), lead.values.shape[1]))
    for track, channels in zip(tracks, timing.sensors, strict=True):
        own = track.values[:, channels]
        is_on_grid = is_kept and np.array_equal(track.times, grid)
        values[:, channels] = own if is_on_grid else resampled(track.times, own, grid, period)
    return values
