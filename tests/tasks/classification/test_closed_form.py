"""Ridge regression, its calibration, and the estimator."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict, cross_val_score
from torch.testing import assert_close

from modeling_tattention import ReservoirAttentionEstimator, fit_readout
from modeling_tattention.tasks.classification import readout
from modeling_tattention.tasks.classification.batches import predict
from modeling_tattention.tasks.classification.calibration import sigmoid_scales, softmax_scales
from modeling_tattention.tasks.classification.ridge import Rows, fit_ridge, solve_ridge
from tests.models.reservoir.models import build, sequences, waves

SMALL = {"num_units": 8, "unit_size": 6}


@pytest.mark.parametrize(("count", "sample"), [(7, 7), (10, 10), (25, 25), (25, 10)])
@pytest.mark.parametrize("unevenness", [0, 1])
def test_ridge_and_its_leave_one_out_are_scikit_learns(count, sample, unevenness, monkeypatch):
    torch.manual_seed(0)
    x, weights = 5 + torch.randn(count, 10).double(), (unevenness * torch.randn(count).double()).exp()
    y = x[:, :2] + torch.randn(count, 2)
    more = list(map(Rows, *(part[sample:].split(4) for part in (x, y, weights)))) if count > sample else ()
    monkeypatch.setattr("modeling_tattention.tasks.classification.ridge.COLUMNS", 3)
    ridge = fit_ridge(first := Rows(x[:sample], y[:sample], weights[:sample]), more)
    assert_close(solve_ridge(first, more, ridge.penalty), ridge[:2])
    x, y, weights = x.numpy(), y.numpy(), weights.numpy()
    peer = Ridge(ridge.penalty * np.cov(x.T, aweights=weights, ddof=0).trace()).fit(x, y, weights)
    assert_close((ridge.weight.numpy(), ridge.bias.numpy()), (peer.coef_, peer.intercept_))
    held_out = cross_val_predict(peer, x, y, cv=LeaveOneOut(), params={"sample_weight": weights})
    assert_close(ridge.held_out.numpy(), held_out[:sample])


def test_calibration_finds_the_true_scale():
    torch.manual_seed(0)
    scores = torch.randn(8000, 3).double()
    one_hot = torch.distributions.OneHotCategorical(logits=2.5 * scores).sample()
    assert softmax_scales(scores, one_hot, torch.ones(8000).double())[0] == pytest.approx(2.5, rel=0.05)
    factor, offset = sigmoid_scales(scores, (2 * scores - 1).sigmoid().bernoulli(), torch.ones(8000).double())
    assert_close(torch.stack((factor, offset)).T, torch.tensor([[2.0, -1]] * 3).double(), atol=0.15, rtol=0)
    certain = softmax_scales(one_hot[:8], one_hot[:8], torch.ones(8).double())[0] * one_hot[0]
    assert certain.softmax(0).max() == pytest.approx(0.9, abs=1e-3), "8 right answers are no proof"


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression", "per_step"])
def test_the_closed_form_learns_every_kind_of_output(problem):
    fields = {"regression": {"num_labels": 1}, "per_step": {"output_per_step": True, "pooling": "last"}}.get(
        problem, {}
    )
    model = build({"num_units": 16, "num_labels": 2} | fields)
    inputs = sequences(model, 300, 5)
    means = inputs.mean(1)
    labels = {
        "single_label": (means[:, 0] > 0).long(),
        "multi_label": (means > 0).float(),
        "regression": 100 + means[:, 0],
        "per_step": (inputs[..., 0] > 0).long(),
    }[problem]
    fit_readout(model, inputs[:200], labels[:200])
    loss = model(inputs[200:], labels=labels[200:]).loss
    assert loss < 0.35 * (means[:, 0].var() if problem == "regression" else np.log(2))


def test_ridge_holds_no_more_examples_than_features(monkeypatch):
    model, rows = build({"num_labels": 1}), []

    def spy(sample, more):
        batches = list(more)
        rows.extend(len(batch.features) for batch in (sample, *batches))
        return fit_ridge(sample, batches)

    monkeypatch.setattr(readout, "fit_ridge", spy)
    inputs = sequences(model, 130, 2)
    fit_readout(model, inputs, inputs[:, 0, 0])
    assert (max(rows), sum(rows)) == (model.config.pooled_size, 130)


def test_batches_by_length_keep_the_order():
    model, series = build({"pooling": "stats"}), [np.float32(values) for values in waves(40, lengths=(1, 9))[0]]
    expected = torch.cat([model(torch.from_numpy(values)[None]).logits for values in series])
    assert_close(predict(model, series)[0].float(), expected)


@pytest.mark.parametrize("count", [6, 7])
def test_squashed_features_are_centred_and_scaled_by_medians(count):
    model = build({"squash_features": True})
    inputs = sequences(model, count, 4)
    fit_readout(model, inputs, torch.arange(count) % 3)
    poolings = model.model(inputs).pooler_output
    centre = poolings.median(0).values
    assert_close(model.feature_norm.centre, centre)
    assert_close(model.feature_norm.spread, 1.5 * (poolings - centre).abs().median(0).values)


def test_the_estimator_cross_validates_on_aeons_arrays():
    series, labels = waves(24)
    estimator, ragged = ReservoirAttentionEstimator(SMALL, random_state=0), [values.T for values in series]
    equal = np.stack([values[:, :12] for values in ragged])
    equal[0, 1, 3] = np.nan
    for inputs in (ragged, equal, equal[:, 0]):
        assert cross_val_score(estimator, inputs, labels, cv=2, error_score="raise").mean() > 0.9


def test_the_estimator_is_seeded_and_keeps_labels_and_settings():
    series, labels = waves(12, names=(30, -1))
    inputs, settings = (
        [values.T for values in series],
        SMALL | {"num_scales": 1, "min_leak": 0.2, "squash_features": True},
    )
    before = torch.get_rng_state()
    first, again, other = (ReservoirAttentionEstimator(settings, seed).fit(inputs, labels) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    assert first.predict(inputs).tolist() == labels
    assert {name: getattr(first.model_.config, name) for name in settings} == settings
    assert np.array_equal(first.predict_proba(inputs), again.predict_proba(inputs))
    assert not np.array_equal(first.predict_proba(inputs), other.predict_proba(inputs))
    with pytest.raises(ValueError, match=r"series 0: has 1 channel"):
        first.predict([inputs[0][:1]])
    with pytest.raises(ValueError, match="at least two classes"):
        first.fit(inputs, [1] * 12)


@pytest.mark.parametrize(
    ("channels", "settings", "sizes"),
    [
        (1, {}, (256, 4)),
        (5, {}, (512, 4)),
        (1200, {}, (600, 4)),
        (30, {"num_units": 3}, (3, 10)),
        (1, {"min_leak": 0.5}, (256, 4)),
        (5, {"group_size": None}, (64, 10)),
        (1200, {"group_size": None}, (200, 10)),
    ],
)
def test_the_reservoir_is_sized_to_the_channels(channels, settings, sizes):
    inputs = np.random.default_rng(0).normal(size=(4, channels, 2))
    estimator = ReservoirAttentionEstimator(settings, 0).fit(inputs, [0, 1, 0, 1])
    assert (estimator.model_.config.num_units, estimator.model_.config.unit_size) == sizes
    assert estimator.predict(inputs).tolist() == [0, 1, 0, 1]
