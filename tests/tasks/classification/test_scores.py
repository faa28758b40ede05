"""A reported score estimates what new data gets."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from modeling_tattention import ReservoirAttentionEstimator
from modeling_tattention.tasks.classification.batches import predict
from modeling_tattention.tasks.classification.copies import first_copies
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.classification.fold_ridge import FoldRidge
from modeling_tattention.tasks.classification.held_out import fit_on_folds
from modeling_tattention.tasks.classification.ridge import Rows, cross_fitted, fit_ridge
from modeling_tattention.tasks.classification.sample import Sample, Task
from modeling_tattention.tasks.classification.sizing import fit_reservoir, label_fields, reservoir_for_folds
from tattention_runtime.data.series.examples import Examples
from tests.support.command import run
from tests.tasks.classification.test_classifier import train, write_json

SIZE = "--set", "model.num_units=32"
NOISE, OTHER = np.random.default_rng(0).normal(size=(2, 60, 40, 1))
COPIES = {"exact": NOISE, "rounded": NOISE.round(1), "noisy": NOISE + 0.15 * OTHER, "cropped": NOISE[:, 2:]}
COPIES["shifted and noisy"] = np.roll(NOISE, 3, axis=1) + 0.05 * OTHER
Y = np.arange(120) % 2


@pytest.mark.parametrize("kind", COPIES)
def test_copies_are_found(kind):
    firsts = first_copies([*NOISE, *COPIES[kind], *OTHER[::-1]], np.arange(180) % 2)
    assert firsts[60:].tolist() == [*range(60), *range(120, 180)]


@pytest.mark.parametrize("classes", [None, np.arange(120) // 60])
def test_a_mirror_image_in_another_class_is_no_copy(classes):
    assert len(set(first_copies([*NOISE, *NOISE[:, ::-1]], classes))) == 120


def test_copies_are_found_among_many_and_a_tight_class_is_none(monkeypatch):
    monkeypatch.setattr("modeling_tattention.tasks.classification.copies.BLOCK", 40)
    tight = [*NOISE, *(NOISE + 1e-4 * OTHER)]
    assert len(set(first_copies(tight))) == 60
    assert len(set(first_copies(tight, np.arange(120) % 60))) == 120


def test_a_text_is_held_out_with_its_copies():
    random, words = np.random.default_rng(0), [f"w{number}x" for number in range(1000)]
    texts = [" ".join(random.choice(words, 30)) for _ in range(60)]
    examples = Examples("data", [""] * 120, texts + [f"{text.upper()} !" for text in texts])
    kept, held, _ = ClassificationData(train="data", method="gradient").split(examples, Y)
    assert (len(set(held % 60)), len(held), set(held % 60) & set(kept % 60)) == (6, 12, set())


def test_a_run_from_before_copies_were_found_keeps_its_hold_out():
    data = ClassificationData(train="data", method="gradient", holdout_with_copies=False)
    held = data.split(Examples("data", [""] * 120, [*NOISE, *NOISE]), Y)[1]
    assert held.tolist() == [15, 18, 19, 34, 45, 58, 67, 74, 99, 102, 103, 114]


@pytest.mark.parametrize(
    ("labels", "options", "score", "most"),
    [
        (Y.tolist(), (), "accuracy", 0.7),
        (Y.tolist(), ("data.class_weight={0: 3}",), "accuracy", 0.7),
        (Y.tolist(), ("data.holdout=0.4",), "accuracy", 0.7),
        ([["a"] * (i % 2) + ["b"] * (i % 3 == 0) for i in range(120)], (), "accuracy", 0.5),
        ([*OTHER[:, 0, 0]] * 2, ("model.problem_type=regression",), "r2", 0.2),
    ],
)
def test_noise_with_near_copies_scores_as_noise(labels, options, score, most, tmp_path):
    data = write_json(tmp_path / "a.jsonl", np.concatenate((NOISE, NOISE.round(1)))[..., 0].tolist(), labels)
    assert train(data, tmp_path / "model", *SIZE, *options)[score] < most


def test_leave_one_out_gets_half_of_a_little_noise():
    """It would get a third if the class that is left out lost its share."""
    fields, scores = {"num_units": 16} | label_fields("ab", "single_label_classification"), []
    for seed in range(40):
        noise = np.random.default_rng(seed).normal(size=(12, 10, 1)).astype(np.float32)
        fit = fit_reservoir(list(noise), Y[:12], fields, seed, "cpu")[1]
        scores.append((fit.logits.argmax(1) == fit.labels).double().mean())
    assert np.mean(scores) == pytest.approx(0.5, abs=0.08)


def test_copies_leave_the_features_of_the_final_fit_as_they_are(monkeypatch):
    series = list(np.concatenate((NOISE, NOISE[:20].round(1))).astype(np.float32))
    fields = {"num_units": 32} | label_fields("ab", "single_label_classification")
    model, fit = fit_reservoir(series, Y[:80], fields, 0, "cpu")
    monkeypatch.setattr("modeling_tattention.tasks.classification.readout.FEW_COPIES", 1)
    unaware, flattered = fit_reservoir(series, Y[:80], fields, 0, "cpu")
    assert (len(fit.labels), len(flattered.labels)) == (60, 80)
    torch.testing.assert_close(model.feature_norm.state_dict(), unaware.feature_norm.state_dict(), rtol=1e-2, atol=1e-5)


def test_equal_series_with_different_labels_get_even_odds(tmp_path):
    np.savez(data := tmp_path / "a.npz", X=np.tile(NOISE[0].T, (10, 1)), y=Y[:10])
    assert train(data, tmp_path / "model", *SIZE)["loss"] == pytest.approx(np.log(2), abs=0.01)


def test_the_estimator_is_unsure_of_noise_with_near_copies():
    estimator = ReservoirAttentionEstimator(random_state=0, num_units=32).fit([*NOISE.mT, *NOISE.round(1).mT], Y)
    assert estimator.predict_proba(OTHER.mT).max(1).mean() < 0.65


def test_small_classes_score_near_new_data_and_a_class_of_one_is_not_scored(tmp_path):
    random = np.random.default_rng(0)
    for name, count in {"pairs": 115, "single": 60, "test": 300}.items():
        y = np.arange(count) % 60
        np.savez(tmp_path / f"{name}.npz", X=NOISE[y, :, 0] + 0.5 * random.normal(size=(count, 40)), y=y)
    said = train(tmp_path / "pairs.npz", tmp_path / "model", *SIZE)
    got = json.loads(run("evaluate", tmp_path / "model", "--data", tmp_path / "test.npz", "--json").out)["accuracy"]
    assert said["examples"] == 110
    assert said["accuracy"] == pytest.approx(got, abs=0.08)
    assert train(tmp_path / "single.npz", tmp_path / "other", *SIZE).keys() == {"examples", "scored_on"}


@pytest.mark.parametrize("features", [8, 50], ids=["primal", "dual"])
def test_each_fold_is_the_plain_ridge_of_its_own_rows(features, monkeypatch):
    monkeypatch.setattr("modeling_tattention.tasks.classification.fold_ridge.COLUMNS", 3)
    torch.manual_seed(0)
    x, y, weights = 0.3 + torch.randn(30, features).double(), torch.randn(30, 2).double(), torch.rand(30).double() + 0.5
    subsets = [torch.arange(30) % 3 > 0, torch.ones(30, dtype=torch.bool)]
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        ridge = FoldRidge(Rows(x.to(dtype), y, weights), subsets)
        for fold, kept in enumerate(subsets):
            variance = torch.cov(x[kept].T, aweights=weights[kept], correction=0).trace()
            plain = Ridge(alpha=float(0.2 * variance)).fit(x[kept], y[kept], weights[kept].numpy())
            for found, expected in zip(ridge.solve(fold, 0.2), (plain.coef_, plain.intercept_), strict=True):
                np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("rows", [1000, 120], ids=["all in the sample", "some beyond it"])
def test_the_final_fit_sees_everything_and_a_fold_never_sees_a_scored_label(rows, monkeypatch):
    series, everyone = list(NOISE.astype(np.float32)), np.arange(60)
    fields = {"num_units": 32} | label_fields("ab", "single_label_classification")
    task = Task(series, Y[:60], np.ones(60), [(everyone[:40], everyone[40:])])
    model = reservoir_for_folds(task, fields, 0, "cpu")
    monkeypatch.setattr("modeling_tattention.tasks.classification.sample.MOST_VALUES", rows * model.config.pooled_size)
    monkeypatch.setattr("modeling_tattention.tasks.classification.held_out.MOST_STEPS", 0)
    sample = Sample.of(model, task)
    assert len(sample.indices) == min(60, rows // 3)
    monkeypatch.setattr("torch.linalg.solve", lambda a, b: a[:60, :60].inverse() @ b)  # only as large as the examples
    fit = fit_on_folds(model, task, sample)
    assert predict(model, series)[0].argmax(1).tolist() == Y[:60].tolist()
    flipped = replace(task, labels=np.r_[Y[:40], 1 - Y[40:60]])
    other = fit_on_folds(model, flipped, Sample.of(model, flipped))
    assert fit.scored.min() >= 40
    torch.testing.assert_close(*(one.logits / one.logits.norm() for one in (fit, other)))  # but for the calibration


def test_cross_fitting_is_leave_one_out_and_never_sees_the_label_that_it_predicts():
    torch.manual_seed(0)
    x, y, weights = torch.randn(3, 20, 30), torch.randn(20, 2).double(), torch.rand(20).double() + 0.5
    ridge = fit_ridge(Rows(x[0].double(), y, weights))
    torch.testing.assert_close(
        cross_fitted(x[:1] @ x[:1].mT, y, weights, ridge.penalty), ridge.held_out, atol=1e-4, rtol=0
    )
    changed = y.index_fill(0, torch.tensor(7), 9)
    torch.testing.assert_close(*(cross_fitted(x @ x.mT, t, weights, 0.1)[7] for t in (y, changed)), atol=1e-3, rtol=0)
