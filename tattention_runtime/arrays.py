"""A series as NumPy and pandas hold it: checked, made plain, and brought to a model's sampling rate.

It needs no torch, so an export's runtime uses it, and it travels with a checkpoint's feature extractor.
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

LARGEST_VALUE = 1e100  # beyond any measurement, and small enough to be squared
GAP_STEPS = 10  # a pause of more than so many usual steps is a gap
RATE_TOLERANCE = 0.05  # rows whose rate is this near to the model's are taken as they are
FILTER_STEPS = 8  # how far the low-pass filter reaches to each side
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
SECONDS |= {"sec": 1.0, "secs": 1.0, "seconds": 1.0, "msec": 1e-3, "millis": 1e-3, "milliseconds": 1e-3, "μs": 1e-6}
SECONDS |= {"micros": 1e-6, "microseconds": 1e-6, "nanos": 1e-9, "nanoseconds": 1e-9, "minutes": 60.0, "hours": 3600.0}
_TIME_NAME = re.compile(r"time|datetime|epoch|elapsed|ts?$")


def name_key(name: object) -> str:
    """Returns a column's name without its letter case, spaces and punctuation. A number keeps its sign and point."""
    return re.sub(r"(?![-.]\d)[\W_]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def as_steps(
    series: Any,
    where: str,
    channels: int | None = None,
    names: Sequence[str] | None = None,
    schema: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Returns [time, channels] in float64, with NaN for what is missing.

    A data frame gives its columns with these `names`. If the model has a `schema`, the frame may have other columns
    too, and its times bring it to the model's sampling rate.
    """
    times = None
    if hasattr(series, "columns"):
        times = _frame_times(series, where, schema, names or ()) if schema else None
        series = _channels_of(series, where, names, has_more=bool(schema)) if names else series
    try:
        values = np.asanyarray(series)
        if values.dtype.kind in "cM":
            raise TypeError(f"it holds {values.dtype}")
        if values.dtype == object and hasattr(series, "isna"):
            values = np.where(series.isna(), np.nan, values)
        values = np.asarray(np.ma.filled(values.astype(np.float64, copy=False), np.nan))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: not an array of numbers ({error})") from error
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"{where}: must be [time, channels] and not empty, but it is {list(values.shape)}")
    values = values.reshape(len(values), -1)
    if channels not in (None, values.shape[1]):
        steps, given = values.shape
        raise ValueError(f"{where}: has {given} channel(s) of {steps} steps, but a series must be [time, {channels}]")
    if (is_huge := abs(values) > LARGEST_VALUE).any():
        raise ValueError(f"{where}: step {is_huge.any(1).argmax()} holds an infinite or absurdly large value")
    if times is None or not schema:
        return values
    times, values = times[order := times.argsort(kind="stable")], values[order]
    if (period := schema.get("period")) is None or has_rate(times, period):
        return values
    if times[-1] - times[0] < period or np.median(np.diff(times)) > 100 * period:
        raise ValueError(f"{where}: its times do not fit the model's step of {period:.4g}; are they in another unit?")
    return resampled(times, values, grid_over(times, period, min(schema["gaps"])), period)


def frame_schema(layout: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns what a data frame needs of a config's `data_layout`, if the model learned from a long table."""
    keys = "recording", "time", "time_unit", "is_dated", "period", "gaps"
    return {key: layout[key] for key in keys} if layout and layout.get("form") == "long" else None


def _channels_of(frame: Any, where: str, names: Sequence[str], has_more: bool) -> Any:
    """Columns go by position only where the frame or the model has no real names for them."""
    own = [str(name) for name in frame.columns]
    keys = own if set(names) <= set(own) else list(map(name_key, own))
    wanted = list(names) if keys is own else list(map(name_key, names))
    if all(keys.count(key) == 1 for key in wanted) and (has_more or len(own) == len(names)):
        return frame.iloc[:, list(map(keys.index, wanted))]
    if all(map(str.isdecimal, own)) or all(map(str.isdecimal, names)):
        return frame
    raise ValueError(f"{where}: the data frame has the columns {own}, not {list(names)}; rename or select them")


def _frame_times(frame: Any, where: str, schema: Mapping[str, Any], channels: Sequence[str]) -> np.ndarray | None:
    """Returns the times in the unit of the schema's period, from its time column or from an index of times."""
    columns = {name_key(name): name for name in frame.columns}
    for name in (columns[key] for key in map(name_key, schema["recording"]) if key in columns):
        if frame[name].nunique() > 1:
            raise ValueError(f"{where}: column {name!r} names several recordings; pass a list with a frame for each")
    name = columns.get(name_key(schema["time"][0])) if len(schema["time"]) == 1 else None
    if name is None and frame.index.dtype.kind not in "mM":
        others = [columns[key] for key in columns.keys() - map(name_key, channels) if _TIME_NAME.match(key)]
        if others and schema["period"] and len(schema["time"]) == 1 and schema["time"] != ["none"]:
            raise ValueError(f"{where}: if column {others[0]!r} holds the times, rename it to {schema['time'][0]!r}")
        return None
    times = frame.index.to_series() if name is None else frame[name]
    if times.isna().any():
        raise ValueError(f"{where}: a time is missing")
    if times.dtype.kind in "mM":
        return (times - times.min()).dt.total_seconds().to_numpy() if schema["time_unit"] else None
    if times.dtype.kind not in "iuf":
        raise ValueError(f"{where}: column {name!r} holds text; convert it with pandas.to_datetime or to_numeric")
    values, unit = times.to_numpy(np.float64), schema["time_unit"] or 1
    is_counted = counts_steps(np.sort(values)) and not 0.5 < (schema["period"] or 0) / unit < 1.5
    return None if is_counted else values * ((schema["is_dated"] and unix_unit(values)) or unit)


def unix_unit(times: np.ndarray) -> float | None:
    """Returns the unit, in seconds, in which all times lie between 2001 and 2033, counted from 1970."""
    first, last = np.nanmin(times), np.nanmax(times)
    return next((unit for unit in (1.0, 1e-3, 1e-6, 1e-9) if 1e9 < first * unit <= last * unit < 2e9), None)


def counts_steps(times: Any) -> bool:
    """Whether sorted times start as plain step numbers do."""
    first = np.asarray(times[:8])
    return len(first) > 1 and not (first % 1).any() and first[0] < 1e9 and bool(np.median(np.diff(first)) == 1)


def usual_step(times: np.ndarray) -> tuple[float, float] | None:
    """Returns the time from row to row and the clock's usual tick, or None if the sorted times keep no rate.

    The two differ where a coarse clock gives several rows one time. Rows may also come in bursts.
    """
    steps = np.diff(times)
    if not len(rises := steps[steps > 0]):
        return None
    tick = float(max(np.median(rises), np.median(times[8:] - times[:-8]) / 8 if len(steps) >= 32 else 0))
    near = rises[abs(rises - tick) < tick / 2]
    is_even = len(near) >= 0.7 * len(rises)
    if is_even and len(rises) > 0.9 * len(steps):
        return float(near.mean()), tick
    spans = times[32:] - times[:-32]
    if is_even or (len(spans) > 32 and np.mean(abs(spans - np.median(spans)) < np.median(spans) / 5) > 0.9):
        return float(steps[steps <= GAP_STEPS * tick].mean()), tick
    return None


def has_rate(times: np.ndarray, period: float) -> bool:
    """Whether a whole series can be taken as it is. One that shows no step at all can."""
    if (found := usual_step(times)) is None:
        return bool(times[0] == times[-1])
    step, tick = found
    return abs(step - period) <= RATE_TOLERANCE * period + (tick > 1.5 * step) * tick / (len(times) - 1)


def grid_over(times: np.ndarray, period: float, gap: float) -> np.ndarray:
    """Returns times that lie a `period` apart, and start anew after each pause of over `gap` steps."""
    limit = max(gap * period, GAP_STEPS * float(np.median(np.diff(times)))) if len(times) > 1 else math.inf
    parts = np.split(times, np.flatnonzero(np.diff(times) > limit) + 1)
    return np.concatenate([part[0] + period * np.arange(round((part[-1] - part[0]) / period) + 1) for part in parts])


def resampled(times: np.ndarray, values: np.ndarray, grid: np.ndarray, period: float) -> np.ndarray:
    """Returns `values` [rows, channels] at the times of `grid`. A faster channel is low-pass filtered first."""
    result = np.full((len(grid), values.shape[1]), np.nan)
    ticks, firsts = np.unique(times - grid[0], return_index=True)
    times, grid = times - grid[0], grid - grid[0]
    if 1 < len(ticks) < len(times):  # rows that share a time are spread over its tick
        times = np.interp(np.arange(len(times)), [*firsts, len(times)], [*ticks, 2 * ticks[-1] - ticks[-2]])
    for channel, own in enumerate(values.T):
        moments, own = times[~np.isnan(own)], own[~np.isnan(own)]
        if len(own) < 2 or moments[0] == moments[-1]:
            result[:, channel] = own.mean() if len(own) else np.nan
            continue
        steps = np.diff(moments)
        speed = period / steps[steps <= max(GAP_STEPS * period, np.median(steps))].mean()
        if speed <= 1 + RATE_TOLERANCE:
            result[:, channel] = _cubic(moments, own, grid)
            continue
        factor = 2 * math.ceil(speed - RATE_TOLERANCE)  # fine steps in one period
        taps = np.arange(-FILTER_STEPS * factor, FILTER_STEPS * factor + 1)
        weights = np.sinc(taps / factor) * np.hanning(len(taps))
        starts = np.flatnonzero(~np.isclose(np.diff(grid, prepend=-np.inf), period))
        for start, end in zip(starts, [*starts[1:], len(grid)], strict=True):
            fine = grid[start] + period / factor * np.arange(taps[0], (end - start - 1) * factor + taps[-1] + 1)
            spans = np.lib.stride_tricks.sliding_window_view(_cubic(moments, own, fine), len(taps))[::factor]
            result[start:end, channel] = np.einsum("st,t->s", spans, weights / weights.sum())
    return result


def _cubic(times: np.ndarray, values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Interpolates with Catmull-Rom splines, which keep a signal's curvature. Beyond its ends, the signal holds."""
    left = (np.searchsorted(times, grid, "right") - 1).clip(0, len(times) - 2)
    before, right, after = (left - 1).clip(0), left + 1, (left + 2).clip(max=len(times) - 1)
    width, rise = times[right] - times[left], values[right] - values[left]
    share = ((grid - times[left]) / width).clip(0, 1)
    first = width * (values[right] - values[before]) / (times[right] - times[before]) - rise
    second = width * (values[after] - values[left]) / (times[after] - times[left]) - rise
    return values[left] + share * (rise + (1 - share) * ((1 - share) * first - share * second))


def without_padding(values: np.ndarray, where: str) -> np.ndarray:
    """Steps at the end with every channel missing are padding."""
    if not np.isnan(values[-1]).all():
        return values
    if not len(present := np.flatnonzero(~np.isnan(values).all(1))):
        raise ValueError(f"{where}: every value is missing")
    return values[: present[-1] + 1]


def channel_names_of(series: Any) -> list[str] | None:
    columns = list(getattr(series, "columns", ()))
    is_named = all(isinstance(name, str) for name in columns) and 0 < len(set(columns)) == len(columns)
    return columns if is_named else None


def unnested(table: Any) -> Any:
    """A nested data frame, whose cells each hold a channel, as a frame for each row. Anything else as it is."""
    if not (hasattr(table, "iterrows") and table.size and np.ndim(table.iat[0, 0])):
        return table
    return [type(table)({name: np.asarray(cell) for name, cell in row.items()}) for _, row in table.iterrows()]


def has_levels(table: Any) -> bool:
    """Whether pandas' rows have a MultiIndex."""
    return getattr(getattr(table, "index", None), "nlevels", 1) > 1
