"""A series as NumPy and pandas hold it, checked and made plain. It needs no torch, so an export's runtime uses it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

LARGEST_VALUE = 1e100  # beyond any measurement, and small enough to be squared


def as_steps(series: Any, where: str, channels: int | None = None, names: Sequence[str] | None = None) -> np.ndarray:
    """[time, channels] in float64, with NaN for what is missing, and a data frame's columns in the order of `names`."""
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
    if not names or not hasattr(series, "columns"):
        return values
    own = [str(name) for name in series.columns]
    if sorted(own) == sorted(names):
        return values[:, [own.index(name) for name in names]]
    # Other names go by position, unless one of ours shows that to be wrong.
    if any(name in names and name != expected for name, expected in zip(series.columns, names, strict=False)):
        raise ValueError(f"{where}: the data frame has the columns {own}, not {list(names)}")
    return values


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
