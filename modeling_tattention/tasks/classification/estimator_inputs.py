"""The arrays and data frames that scikit-learn, aeon and sktime pass to an estimator, checked and matched."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array, column_or_1d

from tattention_runtime.arrays import as_steps, has_levels


def is_table(X: Any) -> bool:
    return getattr(X, "ndim", None) == 2


def matched(X: Any, y: Any, sample_weight: Any, role: str = "sample_weight") -> tuple[Any, Any]:
    """Returns `y` and `sample_weight` in the order of the series of `X`, or if those have no names, in that of `y`."""
    names = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
    if names is not None and has_levels(X) and len(X) != len(y):
        names = names.droplevel(-1).unique()
    y = _by_index(y, names, "y")
    return y, _by_index(sample_weight, getattr(y, "index", None) if names is None else names, role)


def _by_index(values: Any, names: Any, role: str) -> Any:
    """Rows go by position if the two indices have no name in common, or if one of them only counts the rows."""
    if not isinstance(values, pd.DataFrame | pd.Series) or not isinstance(names, pd.Index) or len(values) != len(names):
        return values
    own, wanted = (pd.Index(list(map(str, index))) for index in (values.index, names))  # one may hold 7, the other "7"
    if own.equals(wanted) or not own.isin(wanted).any():
        return values
    has_same_names = own.is_unique and own.isin(wanted).all()
    only_counts = any(isinstance(x, pd.RangeIndex) and x.start == 0 and x.name is None for x in (values.index, names))
    if has_same_names == only_counts:
        raise ValueError(
            f"the index of {role} differs from that of the series, so their order is unclear: use {role}.loc[...] to "
            f"match them by name, or {role}.to_numpy() to match them by position"
        )
    return values.iloc[own.get_indexer(wanted)] if has_same_names else values


def split_by_index(X: Any) -> list[Any]:
    """The series of a data frame whose index is (series, time)."""
    if not X.index.is_monotonic_increasing:  # else nothing tells whether y follows the rows or the sorted index
        raise ValueError("a data frame indexed by series and time must be sorted: use sort_index(), and order y alike")
    return [frame for _, frame in X.groupby(X.index.droplevel(-1).factorize()[0])]


def series_of(X: Any) -> tuple[list[Any], int]:
    """Returns the series, and the size of X's second axis."""
    is_listed = isinstance(X, list | tuple) or (isinstance(X, np.ndarray | pd.Series) and X.dtype == object)
    if not is_listed or not len(X) or not np.ndim(X.flat[0] if isinstance(X, np.ndarray) else next(iter(X))):
        X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else X
        X = check_array(X, allow_nd=True, ensure_all_finite="allow-nan", input_name="X")
    elif is_table(X):  # a channel in each cell
        X = X.tolist()
    series = list(X)
    return series, len(getattr(series[0], "columns", series[0]))


def in_order(frame: Any, columns: Any) -> Any:
    """A data frame with the same `columns`, whatever their labels' type, gets them in that order."""
    is_matched = isinstance(frame, pd.DataFrame) and columns is not None and not frame.columns.equals(columns)
    return frame[columns] if is_matched and columns.is_unique and set(frame.columns) == set(columns) else frame


def steps_of(series: Any, index: int, columns: Any, names: list[str] | None, schema: Any = None) -> np.ndarray:
    """Returns [time, channels], with a data frame's columns in the order that `fit` saw."""
    if not hasattr(series, "columns"):
        if np.ndim(series) not in (1, 2):
            raise ValueError("X must be [series, channels, time], [series, time], or a list of series")
        series = np.transpose(series)
    return as_steps(in_order(series, columns), f"series {index}", names=names, schema=schema)


def checked_groups(groups: Any) -> np.ndarray:
    if np.any(pd.isna(groups := column_or_1d(np.asarray(groups, object)))):
        raise ValueError("groups contains NaN or another missing value")
    return groups.astype(str)


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,) or weights.min() < 0:
        raise ValueError(f"sample_weight must hold a number of at least 0 for each of the {count} series")
    if not weights.any():
        raise ValueError("every sample weight is zero")
    return weights


def merged_copies(series: list[np.ndarray], y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the different examples, in an order that their content alone decides, and weights in
    which the first of several copies stands for all. So a weight of 2 gives the same model as a copy.
    """
    firsts: dict[bytes, int] = {}
    totals = np.zeros_like(weights)
    for index in np.flatnonzero(weights).tolist():
        content = np.asarray(series[index], np.float64).tobytes() + str(y[index : index + 1].ravel().tolist()).encode()
        totals[firsts.setdefault(hashlib.blake2b(content, digest_size=16).digest(), index)] += weights[index]
    return np.array([firsts[digest] for digest in sorted(firsts)]), totals
