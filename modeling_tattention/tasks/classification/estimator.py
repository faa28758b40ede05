"""The closed-form classifier as a scikit-learn estimator."""

from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.models.reservoir.pipeline import scores_from
from modeling_tattention.tasks.classification.readout import predict_logits
from modeling_tattention.tasks.classification.search import fit_best_reservoir, label_fields
from modeling_tattention.training.options import checked_options


class ReservoirAttentionEstimator(ClassifierMixin, BaseEstimator):
    """Classifies series as `tattention train classifier` does, on arrays as aeon has them.

    `X` is [series, channels, time], or [series, time], or a list of [channels, time] arrays of any lengths.
    After `fit`, `model_` and `feature_extractor_` are the Hugging Face objects.

    Args:
        settings: Fields of `ReservoirAttentionConfig`. With `num_units`, `num_scales`, `min_leak` and
            `squash_features`, nothing is left to search.
        random_state: Seeds the wiring and the weights.
    """

    def __init__(self, settings: dict[str, Any] | None = None, random_state: Any = None, device: str = "cpu") -> None:
        self.settings = settings
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        series, y = _time_first(X), column_or_1d(y, warn=True)
        check_consistent_length(series, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"at least two classes are needed, but y has {len(classes)}: {classes.tolist()}")
        extractor = ReservoirAttentionFeatureExtractor.from_series(series)
        settings = checked_options("settings", self.settings or {}, ReservoirAttentionConfig)
        settings |= label_fields([str(name) for name in classes], "single_label_classification")
        settings["input_size"] = extractor.feature_size
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        inputs = [extractor.standardize(one, index) for index, one in enumerate(series)]
        self.model_, _ = fit_best_reservoir(inputs, labels, settings, int(seed), torch.device(self.device))
        self.classes_, self.feature_extractor_ = classes, extractor
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        inputs = [self.feature_extractor_.standardize(one, index) for index, one in enumerate(_time_first(X))]
        return scores_from(predict_logits(self.model_, inputs), self.model_.config).numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def save_pretrained(self, folder: str | PathLike) -> None:
        """Saves an ordinary checkpoint, for the pipeline, the command or Trainer."""
        check_is_fitted(self)
        self.model_.save_pretrained(folder)
        self.feature_extractor_.save_pretrained(folder)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags


def _time_first(X: Any) -> list[np.ndarray]:
    series = [np.asarray(one).T for one in (X if isinstance(X, list | tuple) else np.asarray(X))]
    if any(one.ndim not in (1, 2) for one in series):
        raise ValueError("X must be [series, channels, time], [series, time], or a list of [channels, time] arrays")
    return series
