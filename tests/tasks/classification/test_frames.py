"""What users of pandas and NumPy pass, as series, as labels and as settings."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from modeling_tattention import (
    ReservoirAttentionEstimator,
    ReservoirAttentionFeatureExtractor,
    ReservoirAttentionRegressor,
)
from modeling_tattention.models.reservoir.pipeline import SequenceClassificationPipeline

Y = np.arange(8) % 2
STEPS = np.random.default_rng(0).integers(9, size=(8, 6, 3)) + 3.0 * Y[:, None, None]
STEPS[:, 2, 1] = np.nan
FRAMES = [pd.DataFrame(steps, columns=["x", "y", "z"]) for steps in STEPS]
LONG = pd.concat(FRAMES, keys=range(8))
NESTED = pd.DataFrame({name: [frame[name] for frame in FRAMES] for name in "xyz"}, index=np.arange(8) + 5)
MASKED = np.ma.masked_equal(np.nan_to_num(STEPS, nan=-1), -1)
BATCHES = {
    "nested": NESTED,
    "nullable": [frame.astype("Int64") for frame in FRAMES],
    "objects": [frame.astype(object).where(frame.notna(), pd.NA) for frame in FRAMES],
    "column of frames": pd.Series(dict(enumerate(FRAMES, 5))),
    "in mixed orders": [frame.iloc[:, :: (-1) ** index] for index, frame in enumerate(FRAMES)],
}
TABLES = {"long": LONG, "nested array": NESTED.to_numpy(), "masked": MASKED.transpose(0, 2, 1)}


def fit(X, y=Y):
    return ReservoirAttentionEstimator({"unit_size": np.array(4)}, np.uint8(0), num_units=np.int8(4)).fit(X, y)


@pytest.fixture(scope="module")
def expected():
    return fit(STEPS.transpose(0, 2, 1)).predict_proba(STEPS.transpose(0, 2, 1))


@pytest.fixture(scope="module")
def named():
    return fit(FRAMES)


@pytest.mark.parametrize("form", BATCHES | TABLES)
def test_every_form_gives_the_estimator_the_same_series(form, expected):
    X = (BATCHES | TABLES)[form]
    assert_allclose(fit(X).predict_proba(X), expected, atol=1e-5)


@pytest.mark.parametrize("X", [*BATCHES.values(), MASKED], ids=[*BATCHES, "masked"])
def test_every_form_gives_the_pipeline_the_same_series(X, named, expected):
    extractor = ReservoirAttentionFeatureExtractor.from_series(X)
    assert_allclose(extractor.mean, np.nanmean(STEPS, (0, 1)))
    pipeline = SequenceClassificationPipeline(named.model_, feature_extractor=extractor)
    assert_allclose([one["score"] for one in pipeline(X, batch_size=np.int64(3))], expected.max(1), atol=1e-5)


def test_columns_are_matched_whatever_their_labels():
    frames, wide = [pd.DataFrame(steps) for steps in STEPS], pd.DataFrame(STEPS[..., 0]).add_prefix("t")
    wide.index = pd.MultiIndex.from_product([range(4), range(2)])  # a row is still a series
    for X, reordered in ((frames, [frame[[2, 0, 1]] for frame in frames]), (wide, wide.iloc[:, ::-1])):
        estimator = fit(X)
        assert_allclose(estimator.transform(reordered), estimator.transform([np.asarray(x).T for x in np.asarray(X)]))


def test_labels_keep_their_type():
    for y in (pd.Series(Y, dtype="Int64"), pd.Series(Y > 0, dtype="boolean"), pd.Categorical(np.array(["b", "a"])[Y])):
        assert list(map(str, fit(FRAMES, y).predict(FRAMES))) == list(map(str, y))


def test_what_would_be_misread_is_refused(named):
    extractor = named.feature_extractor_
    for call, cause in (
        (lambda: fit([frame[["x"]] for frame in FRAMES]).predict(FRAMES[0][["x"]]), "put it in a list"),
        (lambda: named.predict(LONG[::-1]), "must be sorted"),
        (lambda: fit(FRAMES, ["a", "b"] * 3 + ["a", np.nan]), "missing label"),
        (lambda: fit(FRAMES, pd.Series(["a", "b"] * 3 + ["a", None], dtype="string")), "missing label"),
        (lambda: extractor(FRAMES[0].set_axis(["z", "y", "w"], axis=1)), "has the columns"),
        (lambda: extractor(FRAMES[0].add_prefix("other_")), "rename or select them"),
        (lambda: extractor(STEPS * 1j), "complex"),
        (lambda: extractor(LONG), "one series or several"),
        (lambda: fit(LONG.unstack()), "two levels of columns"),
        (lambda: fit(NESTED, pd.Series(Y, range(7, 15))), "the index of y differs"),
        (lambda: fit(NESTED.reset_index(drop=True), pd.Series(Y).sort_values()), "the index of y differs"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
    assert_allclose(
        extractor(FRAMES[0].iloc[:, ::-1].rename(columns=str.upper))["input_values"],
        extractor(STEPS[0])["input_values"],
    )


def test_a_window_may_be_numpys(named):
    values = torch.tensor(STEPS).float()
    assert_allclose(*(named.model_(values, window=window).logits.detach() for window in (np.uint8(4), 4)))


@pytest.mark.parametrize("X", [LONG.rename(lambda id_: id_ + 5, level=0), NESTED, BATCHES["column of frames"]])
def test_labels_weights_and_targets_are_matched_by_their_index(X):
    y, weights = pd.Series(Y, NESTED.index), pd.Series(np.arange(1.0, 9), NESTED.index)
    estimator, order = ReservoirAttentionEstimator(random_state=0, num_units=4), [3, 0, 1, 2, 7, 6, 4, 5]
    expected = estimator.fit(X, Y, weights.to_numpy()).predict_proba(X)
    assert_allclose(estimator.fit(X, y.iloc[order], weights[::-1]).predict_proba(X), expected)
    assert_allclose(estimator.fit(X, pd.Series(Y), weights.rename(str)[::-1]).predict_proba(X), expected)
    assert estimator.score(X, y.mask(y.index == 5, 1).iloc[order], weights[::-1]) == pytest.approx(35 / 36)
    targets = pd.DataFrame({"a": y, "b": 5 - 2 * y})
    regressor = ReservoirAttentionRegressor(random_state=0, num_units=4).fit(X, targets.iloc[order])
    assert regressor.score(X, targets.iloc[::-1, ::-1]) == regressor.score(X, targets.to_numpy()) > 0.9
