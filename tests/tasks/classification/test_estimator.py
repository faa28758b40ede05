"""The estimator as a citizen of scikit-learn."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import check_estimator

from modeling_tattention import ReservoirAttentionDetector, ReservoirAttentionEstimator, ReservoirAttentionRegressor
from tests.models.reservoir.models import waves

ANY_LENGTH = "a row of a table is a series, which may have any length"
ALL_NORMAL = "the training data is normal, and need not hold an outlier"
EXCUSED = {
    ReservoirAttentionEstimator: {
        "check_classifiers_train": ANY_LENGTH,
        "check_n_features_in_after_fitting": ANY_LENGTH,
    },
    ReservoirAttentionRegressor: {"check_n_features_in_after_fitting": ANY_LENGTH},
    ReservoirAttentionDetector: {
        "check_n_features_in_after_fitting": ANY_LENGTH,
        "check_outliers_train": ALL_NORMAL,
        "check_outliers_fit_predict": ALL_NORMAL,
    },
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", EXCUSED)
def test_scikit_learns_checks(kind):
    results = check_estimator(kind(num_units=16), expected_failed_checks=EXCUSED[kind], on_fail=None)
    assert len(results) > (40 if kind is ReservoirAttentionDetector else 50)
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


def test_a_data_frame_has_a_row_for_each_step_and_its_columns_in_any_order():
    series, labels = waves(12)
    frames = [pd.DataFrame(values, columns=["x", "y"]) for values in series]
    estimator = ReservoirAttentionEstimator(random_state=0, num_units=8).fit(frames, labels)
    expected = ReservoirAttentionEstimator(random_state=0, num_units=8).fit([values.T for values in series], labels)
    assert_allclose(estimator.transform([frame[["y", "x"]] for frame in frames]), expected.transform(frames))
    with pytest.raises(ValueError, match=r"series 0: the data frame has the columns \['x', 'z'\]"):
        estimator.predict([frames[0].rename(columns={"y": "z"})])


def test_balanced_weights_find_a_rare_class():
    random, y, y_test = np.random.default_rng(0), (np.arange(600) < 30).astype(int), np.arange(600) % 2
    X, X_test = (random.normal(size=(600, 30)) + 0.35 * labels[:, None] for labels in (y, y_test))

    def recalls(sample_weight=None, **options):
        estimator = ReservoirAttentionEstimator(random_state=0, num_units=16, **options).fit(X, y, sample_weight)
        return recall_score(y_test, estimator.predict(X_test), average=None)

    assert recalls()[1] < 0.4
    balanced = recalls(class_weight="balanced")
    assert balanced.min() > 0.65
    assert_allclose(recalls(compute_sample_weight("balanced", y)), balanced)


def test_sizes_can_be_searched_and_the_best_is_saved_and_loaded(tmp_path):
    series, labels = waves(18, names=(7, -1, 30))
    X = [values.T for values in series]
    search = GridSearchCV(ReservoirAttentionEstimator(random_state=0), {"num_units": np.array([4, 8])}, cv=2)
    best = search.fit(X, labels).best_estimator_
    assert best.model_.config.num_units == search.best_params_["num_units"]
    best.save_pretrained(tmp_path)
    loaded, readout = ReservoirAttentionEstimator.from_pretrained(tmp_path), best.model_.score.requires_grad_(False)
    assert loaded.predict(X).tolist() == labels
    logits = best.transform(X) @ readout.weight.numpy().T + readout.bias.numpy()
    assert_allclose(loaded.decision_function(X), logits, atol=1e-4)
    with pytest.raises(ValueError, match="is for single_label_classification"):
        ReservoirAttentionRegressor.from_pretrained(tmp_path)


def test_threads_neither_share_nor_disturb_a_generator_and_a_fit_pickles():
    X, before = np.random.default_rng(0).normal(size=(12, 2, 20)), torch.get_rng_state()

    def logits(seed):
        estimator = ReservoirAttentionEstimator(random_state=seed, num_units=16).fit(X, [0, 1] * 6)
        return pickle.loads(pickle.dumps(estimator)).decision_function(X + 0.5)

    alone = list(map(logits, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(logits, [0, 1, 2, 3] * 3)), alone * 3, atol=1e-4)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_regressor_finds_frequency_and_height():
    random = np.random.default_rng(0)
    y = random.uniform(0.5, 1.5, size=(120, 2))
    X = y[:, 1:] * np.sin(y[:, :1] * np.arange(40) + random.uniform(0, 6, size=(120, 1)))
    assert ReservoirAttentionRegressor(random_state=0, num_units=32).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.95
