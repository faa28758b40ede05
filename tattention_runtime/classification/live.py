"""Cuts a live stream into the windows that its rows give in a file, for any number of devices in turn."""

import logging
from collections.abc import Iterator
from itertools import chain

import numpy as np

from tattention_runtime.classification.clock import LATE_ROWS, Sorter
from tattention_runtime.classification.cutting import Cut, Cutter
from tattention_runtime.classification.rates import Timing, check_times, timing_of
from tattention_runtime.classification.recordings import whole_series
from tattention_runtime.classification.windows import Rows, Span, Windows, rows_of, span_of
from tattention_runtime.data.series.examples import Track, label_key
from tattention_runtime.data.series.schema import Schema
from tattention_runtime.data.series.stream import Step, Stream
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

IDLE_ROWS = 4096  # a device that is silent for so many rows of others has no late rows to come
MOST_DEVICES, MOST_ROWS = 10_000, 1 << 20  # they bound the memory; the second is for a sensor that waits for another


class _Device:
    """The rows of one id. Each sensor has its own clock, and their n-th stretches belong together."""

    def __init__(self, step: Step, timing: Timing, length: int, stride: int) -> None:
        self.id, self.subject, self.timing, self.sizes = step.id, step.subject, timing, (length, stride)
        self.is_joined = timing.period is None and len(timing.sensors) > 1
        self.sorters = [Sorter(self.is_joined) for _ in timing.sensors[: 1 if self.is_joined else None]]
        self.counts, self.rows, self.windows, self.offset = [0] * len(timing.sensors), 0, 0, 0
        self.cutter, self.stretch = self._new_cutter(), 0

    def _new_cutter(self) -> Cutter:
        return Cutter([sorter.tracks[0] for sorter in self.sorters], self.timing, *self.sizes)

    def add(self, step: Step) -> None:
        self.rows += 1
        for sensor in step.sensors[: 1 if self.is_joined else None]:
            sorter = self.sorters[0 if self.is_joined else sensor]
            sorter.add(float(self.counts[sensor]) if step.time is None else step.time, step.values, step.stamp)
            self.counts[sensor] += 1
            if len(sorter.tracks[-1].times) > MOST_ROWS + self.sizes[0]:
                raise InputError(f"a sensor has sent {MOST_ROWS:,} rows, and another none that go with them")

    def cuts(self, is_over: bool) -> Iterator[tuple[Cut, Span, Rows]]:
        for sorter in self.sorters if is_over else ():
            sorter.finish()
        while True:
            has_next = all(len(sorter.tracks) > 1 for sorter in self.sorters)
            for cut in self.cutter.windows(is_over or has_next):
                self.windows += 1
                self.stretch += not cut.follows or bool(np.isnan(cut.values).all())
                span = span_of(0, self.cutter.lead, cut.rows, self.offset + self.cutter.forgotten)
                yield cut, span, rows_of(self.stretch, self.cutter.lead, cut.rows)
            if not has_next:
                return self.cutter.forget()
            self.offset += self.cutter.forgotten + len(self.cutter.lead.times)
            for sorter in self.sorters:
                del sorter.tracks[0]
            self.cutter = self._new_cutter()


def live_windows(stream: Stream, schema: Schema, labels_short_ones: bool) -> Iterator[Windows]:
    """Yields each window as soon as its rows have come. With `labels_short_ones`, a shorter recording is one too."""
    return (window for _, window in device_windows(stream, schema, labels_short_ones) if window is not None)


def device_windows(
    stream: Stream, schema: Schema, labels_short_ones: bool = False, are_in_turn: bool = False
) -> Iterator[tuple[object, Windows | None]]:
    """Yields each window with an object that stands for its device, and None when that device has fallen silent.

    Until devices are known to send in turn, a new one is taken to end the one before, whose last windows then come.
    """
    length, stride, steps = schema.window or 1, schema.stride or 1, iter(stream)
    devices: dict[tuple[str, str], _Device] = {}  # the one that was heard last comes last
    count, longest = 0, 0

    def windows(device: _Device, is_over: bool) -> Iterator[tuple[object, Windows | None]]:
        nonlocal count
        found = list(device.cuts(is_over))
        lead, has_rows = device.cutter.lead, all(track.times for track in device.cutter.tracks)
        if is_over and labels_short_ones and device.id is not None and not device.windows and has_rows:
            device.windows, rows = 1, slice(0, len(lead.times))
            tracks = [Track(np.array(one.times), np.array(one.values)) for one in device.cutter.tracks]
            whole = Cut(whole_series(tracks, timing), rows)
            found = [(whole, span_of(0, lead, rows, device.offset), rows_of(0, lead, rows))]
        for cut, span, own in found:
            if np.isnan(cut.values).all():
                logger.warning("%s: left out the window from step %d, which has no values", stream.name, span.start)
                continue
            ids, subjects = (None if one is None else [one] for one in (device.id, device.subject))
            count += 1
            place = f"from step {span.start}"
            yield device, Windows(stream.name, [place], [cut.values], None, ids, subjects, spans=[span], rows=[own])

    def ending(device: _Device) -> Iterator[tuple[object, Windows | None]]:
        yield from windows(device, is_over=True)
        yield device, None

    try:
        if (first := next(steps, None)) is not None:
            timing = timing_of(stream.roles, stream.clock, stream.layout, stream.name)
        heard: dict[_Device, int] = {}
        last = None
        for number, step in enumerate(chain([first], steps) if first is not None else ()):
            device = devices.pop(key := (label_key(step.id), label_key(step.subject)), None)
            are_in_turn |= device is not None and device is not last
            if device is None and last and not are_in_turn and 2 * last.rows >= length:  # one recording follows another
                yield from windows(last, is_over=True)
            last = devices[key] = device = device or _Device(step, timing, length, stride)
            device.add(step)
            heard.pop(device, None)
            heard[device], longest = number, max(longest, device.rows)
            if device.rows == LATE_ROWS:
                check_times(device.cutter.lead.times, timing, stream.name)
            yield from windows(device, is_over=False)
            if number - heard[silent := next(iter(heard))] > IDLE_ROWS + 8 * len(heard):
                del heard[silent]
                yield from ending(silent)
            if len(devices) > MOST_DEVICES:
                heard.pop(oldest := devices.pop(next(iter(devices))), None)
                yield from ending(oldest)
        for device in devices.values():
            yield from ending(device)
    finally:
        late = sum(sorter.dropped for device in devices.values() for sorter in device.sorters)
        if stream.skipped or late:
            logger.warning(
                "%s: skipped %d garbled row(s), and %d that came too late or twice", stream.name, stream.skipped, late
            )
    if not count:
        raise InputError(
            f"{stream.name}: the longest recording has {longest:,} steps, and a window {length:,} without a gap"
        )
    if short := [device.id for device in devices.values() if not device.windows]:
        message = "%s: %d recording(s) shorter than a window, as %r is, got no label; --id-column none joins them"
        logger.warning(message, stream.name, len(short), short[0])
