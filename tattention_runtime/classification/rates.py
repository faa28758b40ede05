"""Learns a model's sampling rate from its training recordings, and relates the times of any data to it."""

import re
from dataclasses import replace
from statistics import median_high
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.arrays import GAP_STEPS, SECONDS, counts_steps, unix_unit, usual_step
from tattention_runtime.data.series.examples import Track
from tattention_runtime.data.series.schema import NO_COLUMN, Layout, Schema, seconds_of
from tattention_runtime.data.series.times import CLOCK, IN_FILE_ORDER, NUMBER, Times
from tattention_runtime.data.tables.table import fold_name
from tattention_runtime.errors import InputError

Stretch = list[Track]  # a track for each sensor, from one start of the clock to the next
MOST_TIMES_OFF = 100  # a rate that differs more from the model's is a mistake in the unit


class Timing(NamedTuple):
    """How the times of some data relate to the steps of a model."""

    period: float | None  # one step, in the unit of these times; None takes the rows as they are
    counted_period: float | None  # the same if the times are step numbers; None if they are known not to be
    sensors: list[list[int]]  # the channels of each
    gaps: list[float]  # for each sensor, the longest pause that is no gap, in steps

    @property
    def lead(self) -> int:
        """The fastest sensor, whose rows say where a window lies and what its label is."""
        return self.gaps.index(min(self.gaps))

    def period_for(self, times: Any) -> float | None:
        return self.counted_period if self.counted_period and counts_steps(times) else self.period


def _stated_unit(time: list[str], clock: Times | None, layout: Layout) -> float | None:
    """Returns the unit that the cells, the user or the column's name give, in seconds."""
    if clock is None or not time or time == [NO_COLUMN]:
        return None
    words = re.findall(r"[^\W_]+", fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", time[-1])))
    in_name = next((SECONDS[word] for word in reversed(words) if word in SECONDS), None)
    return clock.unit or SECONDS.get(layout.time_unit or "") or in_name


def with_rate(schema: Schema, stretches: list[Stretch], clock: Times | None, layout: Layout, name: str) -> Schema:
    """The model's rate is the fastest sensor's in the median recording. Uneven times and step numbers have none."""
    stated, by_flag = _stated_unit(schema.time, clock, layout), layout.sampling_rate and 1 / layout.sampling_rate
    sensors = [[one[at].times for one in stretches if len(one[at].times) > 1] for at in range(len(schema.sensors))]
    found = [[step for step in map(usual_step, tracks) if step] for tracks in sensors]
    usual = [
        median_high(steps) if 2 * len(steps) > len(all_) else None for steps, all_ in zip(found, sensors, strict=True)
    ]
    step = min((one[0] for one in usual if one), default=None)
    are_counted = not stated and any(2 * sum(map(counts_steps, tracks)) > len(tracks) for tracks in sensors)
    if clock is None or are_counted or not (step or by_flag):
        return replace(schema, period=by_flag, time_unit=by_flag and 1.0)
    unix = None if stated else unix_unit(clock.values)
    longest = max((times[-1] - times[0] for tracks in sensors for times in tracks), default=0)
    fitting = _units_that_fit(step or 0.5, longest, layout) if seconds_of(layout.window) else []
    if (
        unix and fitting and max(map(SECONDS.__getitem__, fitting)) < unix
    ):  # weeks of uptime in ns look like a date in µs
        unix = None
    unit = stated or unix or _fitting_unit(step or 0.5, longest, layout, f"{name}, column {schema.time[-1]!r}")
    period = by_flag or (step or 0) * (unit or 1)
    gaps = [0.0] * sum(map(len, schema.sensors))
    for channels, own, tracks in zip(schema.sensors, usual, sensors, strict=True):
        tick = own[1] if own else max((np.median(np.diff(times)) for times in tracks), default=0)
        for channel in channels:
            gaps[channel] = max(GAP_STEPS, round(GAP_STEPS * tick * (unit or 1) / period))
    is_dated = bool(unix) or clock.kind not in (NUMBER, CLOCK)
    return replace(schema, period=period, time_unit=unit, is_dated=is_dated, day_first=clock.day_first, gaps=gaps)


def _window_seconds(layout: Layout) -> float | None:
    return seconds_of(layout.window) or (layout.sampling_rate and 30 / layout.sampling_rate)


def _units_that_fit(step: float, longest: float, layout: Layout) -> list[str]:
    """Returns those in which a window in seconds spans at least two rows, and at most the longest recording."""
    seconds = _window_seconds(layout) or 0
    return [unit for unit in ("s", "ms", "us", "ns") if 2 * step <= seconds / SECONDS[unit] <= longest + step]


def _fitting_unit(step: float, longest: float, layout: Layout, where: str) -> float | None:
    """Steps below 1 are seconds. For others, a window in seconds leaves only one unit in which it fits the data."""
    seconds, units = _window_seconds(layout), _units_that_fit(step, longest, layout)
    if step < 1 and (not units or units[0] == "s"):
        return 1.0
    if seconds and len(units) != 1:
        raise InputError(f"{where}: cannot tell the unit of times that lie {step:.4g} apart; pass --time-unit")
    return SECONDS[units[0]] if seconds else None


def timing_of(roles: Schema, clock: Times | None, layout: Layout, name: str) -> Timing:
    """`roles` is the model's schema with the names and the sensors of the data at hand."""
    stated, period = _stated_unit(roles.time, clock, layout), roles.period
    unix = clock and unix_unit(clock.values) if roles.is_dated or roles.time_unit == 1 else None
    counted = period * layout.sampling_rate if period and roles.time_unit and layout.sampling_rate else 1.0
    if layout.sampling_rate and not (period and roles.time_unit):
        raise InputError("--sampling-rate has no use, since the model does not know its own; train it with that flag")
    if period and roles.time_unit:
        period /= stated or unix or roles.time_unit
    elif period and clock and clock.kind != NUMBER:
        advice = f"train it with --time-unit, or {IN_FILE_ORDER}"
        raise InputError(f"{name}: cannot be brought to the model's rate, since its times had no unit; {advice}")
    gaps = [max(roles.gaps[at % len(roles.gaps)] for at in own) if roles.gaps else np.inf for own in roles.sensors]
    is_untimed = roles.time in ([], [NO_COLUMN])
    may_count = period and stated is None and (layout.sampling_rate or is_untimed or not 0.5 < period < 1.5)
    return Timing(period, counted if may_count else None, roles.sensors, gaps)


def check_times(times: Any, timing: Timing, where: str) -> None:
    """Refuses times that cannot be those of one sensor, in the unit that the model takes them to have."""
    steps = np.diff(times[:1000])
    if len(steps) < 8 or not steps.any():
        return
    period, tick = timing.period_for(times), np.median(steps[steps > 0])
    if np.mean(steps == 0) > 0.4 and abs(tick / (period or 1) - 1) < 0.2 and min(timing.gaps) < np.inf:
        raise InputError(f"{where}: several rows have each time; if they are from several devices, pass --id-column")
    if not period:
        return
    ratio, most = tick / period, MOST_TIMES_OFF * min(timing.gaps) / GAP_STEPS
    if ratio > most or steps.mean() < period / MOST_TIMES_OFF:
        cause = f"its rows lie {ratio:.3g} of the model's steps apart"
        raise InputError(f"{where}: {cause}; if its times are in another unit, pass --time-unit")
