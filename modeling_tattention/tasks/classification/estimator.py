"""The closed form as scikit-learn's classifier, regressor and outlier detector."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from modeling_tattention.models.common.configuration import without_numpy
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.tasks.classification.batches import cpu_features, pooled_batches, predict
from modeling_tattention.tasks.classification.classifier import Classifier
from modeling_tattention.tasks.classification.estimator_inputs import (
    checked_groups,
    checked_weights,
    in_order,
    is_table,
    matched,
    merged_copies,
    series_of,
    split_by_index,
    steps_of,
)
from modeling_tattention.tasks.classification.folds import (
    FOLDS,
    SERIES,
    SUBJECTS,
    Fold,
    dealt_folds,
    subject_folds,
    without_copies,
)
from modeling_tattention.tasks.classification.motion import described, is_varied
from modeling_tattention.tasks.classification.novelty import FALSE_ALARM_RATE
from modeling_tattention.tasks.classification.sample import Task
from modeling_tattention.tasks.classification.sizing import (
    FEWEST_HELD_OUT,
    axis_fields,
    fit_classifier,
    fit_detector,
    fit_reservoir,
    label_fields,
    may_squash,
    reservoir_for_folds,
)
from modeling_tattention.training.options import checked_options
from tattention_runtime.arrays import channel_names_of, has_levels, unnested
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
        groups, (y, sample_weight) = matched(X, y, groups, "groups")[1], matched(X, y, sample_weight)
        X, y, targets = unnested(X), self._checked_targets(y), getattr(y, "columns", None)
        sizes = {name: size for name in SIZES if (size := getattr(self, name)) is not None}
        settings = without_numpy({**(self.settings or {}), **sizes})
        settings = checked_options("settings", settings, ReservoirAttentionConfig)
        X = split_by_index(X) if is_table(X) and has_levels(X) and len(X) != len(y) else X
        series, width = series_of(X)
        check_consistent_length(series, y, groups)
        was_table = is_table(X) and np.ndim(series[0]) == 1
        names, labelled = channel_names_of(series[0]), X if was_table else series[0]
        columns = labelled.columns if isinstance(labelled, pd.DataFrame) else None
        if was_table and columns is not None and columns.nlevels > 1 and min(columns.levshape) > 1:
            raise ValueError(
                "X has two levels of columns, but a row is one channel: give several as [series, channels, time], and "
                "one as X.to_numpy()"
            )
        series = [steps_of(one, index, columns, names) for index, one in enumerate(series)]
        weights = checked_weights(sample_weight, len(y))
        extractor = ReservoirAttentionFeatureExtractor.from_series(series, names)  # here an error names the series
        kept, merged = merged_copies(series, y, weights)
        labels, weights, fields, attributes = self._encoded(y[kept], merged[kept])
        extractor = extractor.from_series([series[index] for index in kept], names)
        inputs = [extractor.standardize(series[index], index) for index in kept.tolist()]
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        settings |= fields | {"input_size": extractor.feature_size}
        folds = [] if groups is None else _folds_of_groups(groups := checked_groups(groups)[kept], inputs, labels)
        if not folds and is_varied(settings.get("variation")):  # leave-one-out would see a series' varied copies
            folds = dealt_folds(inputs, labels)
        settings |= axis_fields(extractor, settings, finds=bool(folds))
        task = Task(inputs, labels, weights, folds, names)
        self.model_, self.scores_ = self._fitted(task, groups, settings, int(seed))
        self.__dict__.update(attributes, feature_extractor_=extractor, n_features_in_=width)
        self._was_table, self._columns, self._targets = was_table, columns, targets
        return self

    def _fitted(self, task: Task, groups: Any, settings: dict[str, Any], seed: int) -> tuple[Any, dict | None]:
        """Returns the model, and its scores on the task's folds if there are any."""
        if not task.folds:
            model, _ = fit_reservoir(task.inputs, task.labels, settings, seed, self.device, sample_weight=task.weights)
            return model, None
        model = reservoir_for_folds(task, settings, seed, self.device)
        logits, scored, _ = fit_classifier(model, task, FALSE_ALARM_RATE, may_squash(model, settings))
        subjects, scored_on = (None, SERIES) if groups is None else (groups[scored].tolist(), SUBJECTS)
        scores = score_logits(logits, task.labels[scored], labels_of(model.config), subjects)
        variation = {"variation": described(model.config.variation)} if model.config.variation else {}
        return model, scores | {"scored_on": scored_on} | variation | {"chosen_on": "the same folds"}

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike the training data each series is. Few held-out series lay above 1: by default, one in fifty."""
        inputs = self._inputs(X)
        if (novelty := predict(self.model_, inputs)[1]) is None:
            raise ValueError("this model was stored without a novelty score: fit it again")
        return novelty.numpy()

    def transform(self, X: Any) -> np.ndarray:
        """The standardised features that the readout sees: [series, features]."""
        inputs = self._inputs(X)
        if self._was_table and is_table(X) and len(inputs[0]) != self.n_features_in_:
            raise ValueError(
                f"X has {len(inputs[0])} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input; give series of another length as [series, 1, time]"
            )
        features = np.empty((len(inputs), self.model_.config.pooled_size), np.float32)
        with torch.no_grad():
            for indices, poolings, _ in pooled_batches(self.model_, inputs):
                features[indices] = cpu_features(self.model_, poolings).numpy()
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
            X = in_order(X, self._columns)
        elif is_table(X) and has_levels(X) and X.shape[1] == extractor.feature_size:
            X = split_by_index(X)
        elif names and sorted(names) == sorted(channel_names_of(X) or ()):  # each step would pass for a series
            raise ValueError("X is a data frame with the channels as columns, and so one series: put it in a list")
        series = enumerate(series_of(X)[0])
        steps = (steps_of(one, index, self._columns, names, extractor.schema) for index, one in series)
        return [extractor.standardize(one, index) for index, one in enumerate(steps)]

    def _logits(self, X: Any) -> torch.Tensor:
        inputs = self._inputs(X)
        return predict(self.model_, inputs)[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class _Supervised(_ClosedForm):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy, or for the regressor R². Rows and columns of `y` are matched as in `fit`."""
        y, sample_weight = matched(X, in_order(y, self._targets), sample_weight)
        return super().score(X, y, sample_weight)


class ReservoirAttentionEstimator(_Supervised, ClassifierMixin, BaseEstimator):
    """Classifies series as `tattention train classifier` does, on arrays as aeon has them.

    `X` is [series, channels, time], or [series, time], or a list of series of any lengths. Each of those is an array
    [channels, time], or a data frame with a row for each step. As in sktime, `X` may also be one data frame: nested, or
    with a sorted index of series and time. A frame's columns are matched with those that `fit` saw, in any order.
    Where pandas objects name their rows, `y` and `sample_weight` are matched with the series of `X` by that index.
    `fit(X, y, groups=subjects)` makes its choices on four folds of whole subjects, and keeps their scores in `scores_`.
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


class ReservoirAttentionRegressor(_Supervised, RegressorMixin, BaseEstimator):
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


class ReservoirAttentionDetector(OutlierMixin, _ClosedForm, BaseEstimator):
    """Finds series that are unlike the normal ones that `fit` saw, as `tattention train detector` does.

    It takes the `X` of `ReservoirAttentionEstimator`, and is one of scikit-learn's outlier detectors: `predict` gives 1
    for a normal series and −1 for an anomaly, and `score_samples` is minus the novelty. `fit` ignores `y`, and takes
    all of `X` as normal: this finds novelties in new data, not outliers in the training data.

    Args:
        settings, random_state, num_units, unit_size, context_length: As for `ReservoirAttentionEstimator`.
        false_alarm_rate: The share of held-out normal series that lie beyond the threshold. Pass `groups` to `fit` if
            new series will come from other subjects or recordings, or if the series are overlapping windows.
    """

    problem_type = SINGLE_LABEL
    offset_ = -1.0

    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        random_state: Any = None,
        device: str = "cpu",
        *,
        num_units: int | None = None,
        unit_size: int | None = None,
        context_length: int | None = None,
        false_alarm_rate: float = FALSE_ALARM_RATE,
    ) -> None:
        sizes = {"num_units": num_units, "unit_size": unit_size, "context_length": context_length}
        super().__init__(settings, random_state, device, **sizes)
        self.false_alarm_rate = false_alarm_rate

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:  # type: ignore[override]
        if not 0 < self.false_alarm_rate <= 0.5:
            raise ValueError(f"false_alarm_rate must be above 0 and at most 0.5, not {self.false_alarm_rate}")
        X = unnested(X)
        X = split_by_index(X) if is_table(X) and has_levels(X) else X
        names = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
        return super().fit(X, pd.Series(np.zeros(len(series_of(X)[0]), np.int64), names), groups=groups)

    def score_samples(self, X: Any) -> np.ndarray:
        return -self.novelty(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """One minus the novelty, which is negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)

    @classmethod
    def from_pretrained(cls, source: str | PathLike, device: str = "cpu") -> Self:
        detector = super().from_pretrained(source, device)
        if detector.model_.config.normal_labels is None:
            raise ValueError(f"{source} is no detector; ReservoirAttentionEstimator gives a classifier's novelty")
        return detector.set_params(false_alarm_rate=detector.model_.config.false_alarm_rate)

    def _checked_targets(self, y: Any) -> np.ndarray:
        return np.asarray(y)

    def _encoded(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict, dict]:
        if len(y) < FEWEST_HELD_OUT:
            raise ValueError(f"at least {FEWEST_HELD_OUT} different series are needed, but X has {len(y)} sample(s)")
        return y, weights, {}, {}

    def _fitted(self, task: Task, groups: np.ndarray | None, settings: dict[str, Any], seed: int) -> tuple[Any, None]:
        task = replace(task, folds=task.folds or dealt_folds(task.inputs, task.labels))
        return fit_detector(task, settings, seed, self.device, self.false_alarm_rate)[0], None


def _folds_of_groups(groups: np.ndarray, inputs: list[np.ndarray], labels: np.ndarray) -> list[Fold]:
    if not (folds := subject_folds(groups, labels, FOLDS)):
        raise ValueError("groups must name at least two subjects that share their classes")
    return without_copies(folds, inputs, labels, None)
