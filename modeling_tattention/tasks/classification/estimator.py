"""The closed form as scikit-learn's classifier and regressor."""

import hashlib
from collections.abc import Callable
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from modeling_tattention.models.common.configuration import without_numpy
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.tasks.classification.batches import feature_batches, predict_logits
from modeling_tattention.tasks.classification.classifier import Classifier
from modeling_tattention.tasks.classification.folds import FOLDS, SUBJECTS, Fold, subject_folds, without_copies
from modeling_tattention.tasks.classification.readout import fold_logits
from modeling_tattention.tasks.classification.sizing import fit_reservoir, label_fields
from modeling_tattention.training.options import checked_options
from tattention_runtime.arrays import as_steps, channel_names_of, has_levels, unnested
from tattention_runtime.classification.labeller import labels_of, score_logits
from tattention_runtime.data.series.labels import REGRESSION, SINGLE_LABEL

SIZES = ("num_units", "unit_size", "context_length")


class _ClosedForm(TransformerMixin):
    problem_type: str
    _checked_targets: Callable[[Any], np.ndarray]
    _encoded: Callable[..., tuple]  # gives the labels, their weights, config fields, and the estimator's attributes
    scores_: dict[str, Any] | None
    _was_table = False
    _columns: Any = None  # of the table that `fit` was given, or of its first series
    _targets: Any = None  # the columns of a data frame of targets

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        random_state: Any = None,
        device: str = "cpu",
        *,
        num_units: int | None = None,
        unit_size: int | None = None,
        context_length: int | None = None,
    ) -> None:
        self.settings = settings
        self.random_state = random_state
        self.device = device
        self.num_units = num_units
        self.unit_size = unit_size
        self.context_length = context_length

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fits all series. With `groups`, which names each one's subject, `scores_` tells what new subjects get."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        groups, (y, sample_weight) = _matched(X, y, groups, "groups")[1], _matched(X, y, sample_weight)
        X, y, targets = unnested(X), self._checked_targets(y), getattr(y, "columns", None)
        sizes = {name: size for name in SIZES if (size := getattr(self, name)) is not None}
        settings = without_numpy({**(self.settings or {}), **sizes})
        settings = checked_options("settings", settings, ReservoirAttentionConfig)
        X = _split_by_index(X) if _is_table(X) and has_levels(X) and len(X) != len(y) else X
        series, width = _series_of(X)
        check_consistent_length(series, y, groups)
        was_table = _is_table(X) and np.ndim(series[0]) == 1
        names, labelled = channel_names_of(series[0]), X if was_table else series[0]
        columns = labelled.columns if isinstance(labelled, pd.DataFrame) else None
        if was_table and columns is not None and columns.nlevels > 1 and min(columns.levshape) > 1:
            raise ValueError(
                "X has two levels of columns, but a row is one channel: give several as [series, channels, time], and "
                "one as X.to_numpy()"
            )
        series = [_as_steps(one, index, columns, names) for index, one in enumerate(series)]
        weights = _checked_weights(sample_weight, len(y))
        extractor = ReservoirAttentionFeatureExtractor.from_series(series, names)  # here an error names the series
        kept, merged = _merged(series, y, weights)
        labels, weights, fields, attributes = self._encoded(y[kept], merged[kept])
        extractor = extractor.from_series([series[index] for index in kept], names)
        inputs = [extractor.standardize(series[index], index) for index in kept.tolist()]
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        settings |= fields | {"input_size": extractor.feature_size}
        folds = [] if groups is None else _folds_of_groups(groups := _checked_groups(groups)[kept], inputs, labels)
        model, fit = fit_reservoir(inputs, labels, settings, int(seed), self.device, sample_weight=weights)
        self.model_, self.scores_ = model, None
        if folds:
            logits, held = (
                fold_logits(model, fit, inputs, labels, weights, folds),
                np.concatenate([one[1] for one in folds]),
            )
            scores = score_logits(logits, labels[held], labels_of(model.config), groups[held].tolist())
            self.scores_ = scores | {"scored_on": SUBJECTS}
        self.__dict__.update(attributes, feature_extractor_=extractor, n_features_in_=width)
        self._was_table, self._columns, self._targets = was_table, columns, targets
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy, or for the regressor R². Rows and columns of `y` are matched as in `fit`."""
        y, sample_weight = _matched(X, _in_order(y, self._targets), sample_weight)
        return super().score(X, y, sample_weight)

    def transform(self, X: Any) -> np.ndarray:
        """The standardised features that the readout sees: [series, features]."""
        inputs = self._inputs(X)
        if self._was_table and _is_table(X) and len(inputs[0]) != self.n_features_in_:
            raise ValueError(
                f"X has {len(inputs[0])} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input; give series of another length as [series, 1, time]"
            )
        features = np.empty((len(inputs), self.model_.config.pooled_size), np.float32)
        for indices, batch in feature_batches(self.model_, inputs):
            features[indices] = batch.numpy()
        return features

    def save_pretrained(self, folder: str | PathLike) -> None:
        """Saves an ordinary checkpoint, for the pipeline, the command or Trainer."""
        check_is_fitted(self)
        self.model_.save_pretrained(folder)
        self.feature_extractor_.save_pretrained(folder)

    @classmethod
    def from_pretrained(cls, source: str | PathLike, device: str = "cpu") -> Self:
        """A fitted estimator from a checkpoint of series, whatever trained it. `fit` would start anew."""
        loaded, estimator = Classifier.load(str(source)), cls(device=device)
        if loaded.model.config.vocab_size is not None:
            raise ValueError(f"{source} reads text, but {cls.__name__} takes series")
        if loaded.labels.problem_type != cls.problem_type:
            raise ValueError(f"{source} is for {loaded.labels.problem_type}, but {cls.__name__} for {cls.problem_type}")
        estimator.model_, estimator.feature_extractor_ = loaded.model.to(device), loaded.preprocessor
        return estimator

    def _inputs(self, X: Any) -> list[np.ndarray]:
        check_is_fitted(self)
        X, extractor = unnested(X), self.feature_extractor_
        names = extractor.channel_names
        if self._was_table:
            X = _in_order(X, self._columns)
        elif _is_table(X) and has_levels(X) and X.shape[1] == extractor.feature_size:
            X = _split_by_index(X)
        elif names and sorted(names) == sorted(channel_names_of(X) or ()):  # each step would pass for a series
            raise ValueError("X is a data frame with the channels as columns, and so one series: put it in a list")
        series = enumerate(_series_of(X)[0])
        steps = (_as_steps(one, index, self._columns, names, extractor.schema) for index, one in series)
        return [extractor.standardize(one, index) for index, one in enumerate(steps)]

    def _logits(self, X: Any) -> torch.Tensor:
        inputs = self._inputs(X)
        return predict_logits(self.model_, inputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class ReservoirAttentionEstimator(_ClosedForm, ClassifierMixin, BaseEstimator):
    """Classifies series as `tattention train classifier` does, on arrays as aeon has them.

    `X` is [series, channels, time], or [series, time], or a list of series of any lengths. Each of those is an array
    [channels, time], or a data frame with a row for each step. As in sktime, `X` may also be one data frame: nested, or
    with a sorted index of series and time. A frame's columns are matched with those that `fit` saw, in any order.
    Where pandas objects name their rows, `y` and `sample_weight` are matched with the series of `X` by that index.
    `fit(X, y, groups=subjects)` also scores four folds of whole subjects, and keeps the result in `scores_`.
    After `fit`, `model_` and `feature_extractor_` are the Hugging Face objects. It passes scikit-learn's
    `check_estimator`, but for the two checks which demand that a series of another length be refused.

    Args:
        settings: Fields of `ReservoirAttentionConfig`, in place of those that would be chosen from the data.
        random_state: Seeds the wiring and the weights.
        num_units, unit_size, context_length: The same fields as plain parameters, which win over `settings`.
        class_weight: "balanced", or a weight for each class. It multiplies `sample_weight`.
    """

    problem_type = SINGLE_LABEL
    classes_: np.ndarray

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        random_state: Any = None,
        device: str = "cpu",
        *,
        num_units: int | None = None,
        unit_size: int | None = None,
        context_length: int | None = None,
        class_weight: dict[Any, float] | str | None = None,
    ) -> None:
        sizes = {"num_units": num_units, "unit_size": unit_size, "context_length": context_length}
        super().__init__(settings, random_state, device, **sizes)
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        classes = super().fit(X, y, sample_weight, groups).classes_.tolist()
        if all(isinstance(name, int | float) for name in classes):  # a checkpoint's labels are text
            self.model_.config.classes = classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, or for two classes the second's lead over the first."""
        logits = self._logits(X).numpy()
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._logits(X).softmax(-1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(1).numpy()
        return self.classes_[best]

    @classmethod
    def from_pretrained(cls, source: str | PathLike, device: str = "cpu") -> Self:
        estimator = super().from_pretrained(source, device)
        config: Any = estimator.model_.config
        names, values = [config.id2label[index] for index in range(config.num_labels)], getattr(config, "classes", [])
        estimator.classes_ = np.array(values if list(map(str, values)) == names else names)
        return estimator

    def _checked_targets(self, y: Any) -> np.ndarray:
        if np.any(pd.isna(np.asarray(y, object))):  # among texts, it would become the class "nan"
            raise ValueError("Input y contains NaN or another missing label: leave those series out")
        y = np.asarray(y) if isinstance(y, pd.Series) else y  # or scikit-learn makes floats of nullable integers
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        return y

    def _encoded(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict, dict]:
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"at least two classes are needed, but y has one class: {classes.tolist()}")
        weights = weights * compute_class_weight(self.class_weight, classes=classes, y=y, sample_weight=weights)[labels]
        fields = label_fields([str(name) for name in classes], SINGLE_LABEL)
        return labels, weights, fields, {"classes_": classes}


class ReservoirAttentionRegressor(_ClosedForm, RegressorMixin, BaseEstimator):
    """Predicts a number, or several, for each series. It takes what `ReservoirAttentionEstimator` takes."""

    problem_type = REGRESSION
    _is_column = False

    def predict(self, X: Any) -> np.ndarray:
        values = self._logits(X).numpy()
        return values if values.shape[1] > 1 or self._is_column else values[:, 0]

    def _checked_targets(self, y: Any) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")

    def _encoded(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict, dict]:
        if len(y) < 2:
            raise ValueError("at least two different examples are needed, but there is 1 sample")
        labels = y.reshape(len(y), -1)
        fields = label_fields([f"target_{index}" for index in range(labels.shape[1])], REGRESSION)
        return labels, weights, fields, {"_is_column": y.ndim == 2}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _is_table(X: Any) -> bool:
    return getattr(X, "ndim", None) == 2


def _matched(X: Any, y: Any, sample_weight: Any, role: str = "sample_weight") -> tuple[Any, Any]:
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


def _split_by_index(X: Any) -> list[Any]:
    """The series of a data frame whose index is (series, time)."""
    if not X.index.is_monotonic_increasing:  # else nothing tells whether y follows the rows or the sorted index
        raise ValueError("a data frame indexed by series and time must be sorted: use sort_index(), and order y alike")
    return [frame for _, frame in X.groupby(X.index.droplevel(-1).factorize()[0])]


def _series_of(X: Any) -> tuple[list[Any], int]:
    """Returns the series, and the size of X's second axis."""
    is_listed = isinstance(X, list | tuple) or (isinstance(X, np.ndarray | pd.Series) and X.dtype == object)
    if not is_listed or not len(X) or not np.ndim(X.flat[0] if isinstance(X, np.ndarray) else next(iter(X))):
        X = np.ma.filled(X.astype(np.float64), np.nan) if np.ma.isMaskedArray(X) else X
        X = check_array(X, allow_nd=True, ensure_all_finite="allow-nan", input_name="X")
    elif _is_table(X):  # a channel in each cell
        X = X.tolist()
    series = list(X)
    return series, len(getattr(series[0], "columns", series[0]))


def _in_order(frame: Any, columns: Any) -> Any:
    """A data frame with the same `columns`, whatever their labels' type, gets them in that order."""
    is_matched = isinstance(frame, pd.DataFrame) and columns is not None and not frame.columns.equals(columns)
    return frame[columns] if is_matched and columns.is_unique and set(frame.columns) == set(columns) else frame


def _as_steps(series: Any, index: int, columns: Any, names: list[str] | None, schema: Any = None) -> np.ndarray:
    """Returns [time, channels], with a data frame's columns in the order that `fit` saw."""
    if not hasattr(series, "columns"):
        if np.ndim(series) not in (1, 2):
            raise ValueError("X must be [series, channels, time], [series, time], or a list of series")
        series = np.transpose(series)
    return as_steps(_in_order(series, columns), f"series {index}", names=names, schema=schema)


def _checked_groups(groups: Any) -> np.ndarray:
    if np.any(pd.isna(groups := column_or_1d(np.asarray(groups, object)))):
        raise ValueError("groups contains NaN or another missing value")
    return groups.astype(str)


def _folds_of_groups(groups: np.ndarray, inputs: list[np.ndarray], labels: np.ndarray) -> list[Fold]:
    if not (folds := subject_folds(groups, labels, FOLDS)):
        raise ValueError("groups must name at least two subjects that share their classes")
    return without_copies(folds, inputs, labels, None)


def _checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,) or weights.min() < 0:
        raise ValueError(f"sample_weight must hold a number of at least 0 for each of the {count} series")
    if not weights.any():
        raise ValueError("every sample weight is zero")
    return weights


def _merged(series: list[np.ndarray], y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the different examples, in an order that their content alone decides, and weights in
    which the first of several copies stands for all. So a weight of 2 gives the same model as a copy.
    """
    firsts: dict[bytes, int] = {}
    totals = np.zeros_like(weights)
    for index in np.flatnonzero(weights).tolist():
        content = np.asarray(series[index], np.float64).tobytes() + str(y[index : index + 1].ravel().tolist()).encode()
        totals[firsts.setdefault(hashlib.blake2b(content, digest_size=16).digest(), index)] += weights[index]
    return np.array([firsts[digest] for digest in sorted(firsts)]), totals
