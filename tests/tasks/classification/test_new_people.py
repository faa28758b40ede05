"""Variations of a motion sensor's axes, the novelty score, and the anomaly detector."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, pipeline

from modeling_tattention import ReservoirAttentionDetector, ReservoirAttentionEstimator
from modeling_tattention.models.reservoir.series import with_lengths
from modeling_tattention.tasks.classification.held_out import preferred
from modeling_tattention.tasks.classification.motion import Variations, find_axes
from modeling_tattention.tasks.classification.sample import Task
from tattention_runtime import ExportedModel
from tests.support.command import assert_refused, run
from tests.tasks.classification.test_classifier import QUIET, train
from tests.tasks.classification.test_recordings import streamed

STEPS, SMALL = 24, ("--set", "model.num_units=16", "training.use_cpu=true")
# Each activity's direction of gravity, and the rate and strength of its swing along y.
ACTIVITIES = {"reach": ((8, 0, 5), 0.5, 2), "rest": ((0, 0, 9.8), 0.5, 2), "run": ((6, 7, 0), 1.5, 4)}
OTHERS = {"shake": ((0, -9, 3), 2.8, 9), "reach left": ((-8, 0, 5), 0.5, 2)}


def windows(activities, people, count=6, mirrored=(), seed=0):
    """Returns X [windows, 3, STEPS], labels and people. Each person wears the sensor at an angle of their own."""
    random, found = np.random.default_rng(seed), []
    for person in range(people):
        worn = Rotation.from_rotvec(0.15 * random.normal(size=3)).as_matrix() * [-1 if person in mirrored else 1, 1, 1]
        for name in activities * count:
            gravity, rate, strength = (ACTIVITIES | OTHERS)[name]
            swing = strength * np.sin(rate * np.arange(STEPS) + random.uniform(0, 6))
            found.append(
                (worn @ (gravity + np.outer(swing, (0, 1, 0)) + 0.3 * random.normal(size=(STEPS, 3))).T, name, person)
            )
    return map(np.array, zip(*found, strict=True))


def write(path, X, labels, people, drop=()):
    table = pd.DataFrame(X.mT.reshape(-1, 3).round(3), columns=["acc_x", "acc_y", "acc_z"])
    table.assign(subject=people.repeat(STEPS), activity=labels.repeat(STEPS)).drop(columns=list(drop)).to_csv(
        path, index=False
    )
    return path


def results(*arguments):
    return [json.loads(line) for line in run("classify", *arguments, "--json").out.splitlines()]


def faulty(X):
    stuck = X.copy()
    stuck[:, 1] = stuck[:, 1, :1]
    return np.concatenate((0 * X, stuck, X / 9.81, X * 9.81))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    data = write(folder / "train.csv", *windows([*ACTIVITIES], 8, mirrored=[5]))
    return folder / "model", data, train(data, folder / "model", "--window", STEPS, *SMALL)


@pytest.mark.parametrize(
    ("names", "axes"),
    [
        ("x y z", [[0, 1, 2]]),
        ("temp AccZ AccX AccY gx gy gz", [[2, 3, 1], [4, 5, 6]]),
        ("x-axis(g) y-axis(g) z-axis(g) x-axis(deg/s) y-axis(deg/s) z-axis(deg/s)", [[0, 1, 2], [3, 4, 5]]),
        ("acc1_x acc1_y acc1_z acc2_x acc2_y acc2_z acc3_x acc3_y acc3_z", [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        ("gyro_1 gyro_2 gyro_3", [[0, 1, 2]]),
        ("AccV AccML AccAP", [[2, 1, 0]]),
        ("dim_0 dim_1 dim_2", [[0, 1, 2]]),
        ("0 1 2 3", []),
        ("qw qx qy qz", []),
        ("lead1 lead2 lead3", []),
        ("humidity max pressure", []),
    ],
)
def test_axes_are_found_by_their_names(names, axes):
    assert find_axes(names.split(), len(names.split())) == axes


def test_a_variation_moves_the_sensors_as_one_body_in_their_own_units():
    random = np.random.default_rng(0)
    mean, std, first, second = random.normal(size=10), random.uniform(1, 3, 10), *random.normal(size=(2, 5, 3))
    raw = np.c_[first, second, np.cross(first, second), np.arange(5)]  # a cross product mirrors as a gyroscope does
    axes = np.arange(9).reshape(3, 3).tolist()
    config = SimpleNamespace(axes=axes, channel_mean=mean, channel_std=std, variation="mirrored")
    names = [f"{sensor}_{axis}" for sensor in ("acc", "gravity", "gyro") for axis in "xyz"] + ["pulse"]
    hands = set()
    for series in Variations(config, names).varied([((raw - mean) / std).astype(np.float32)] * 20, random):
        a, b, turning, pulse = np.split(series * std + mean, [3, 6, 9], axis=1)
        scale = np.linalg.norm(a) / np.linalg.norm(first)
        assert_allclose(a @ b.T, scale**2 * first @ second.T, atol=1e-4)
        assert_allclose(np.c_[np.cross(a, b) / scale, pulse], np.c_[turning, np.arange(5)], atol=1e-4)
        length = with_lengths(torch.from_numpy(series), config)[:, 10] * np.hypot.reduce([*mean[:3], *std[:3]])
        assert_allclose(length, np.linalg.norm(a, axis=1), atol=1e-4)
        hands.add(np.sign(np.linalg.det(a[:3])))
    assert hands == {-1, 1}


def test_a_variation_spreads_no_gap_to_the_other_axes():
    config = SimpleNamespace(axes=[[0, 1, 2]], channel_mean=[1, 2, 3], channel_std=[1, 1, 2], variation="turned")
    series = np.where(np.tile(np.eye(3), (2, 1)), np.arange(1, 7)[:, None], np.nan)  # the axes are read in turn
    filled = pd.DataFrame(series).ffill().fillna(0).to_numpy()
    assert_allclose(*(Variations(config, None).varied([one], np.random.default_rng(0)) for one in (series, filled)))


def test_a_variation_that_is_set_is_applied_without_subjects_too(tmp_path):
    X, y, _ = windows(["reach", "rest"], 2)
    np.savez(tmp_path / "a.npz", X=X, y=y)
    scores = train(tmp_path / "a.npz", tmp_path / "model", *SMALL, "model.variation=mirrored-x")
    estimator = ReservoirAttentionEstimator({"variation": "mirrored-x"}, 0, num_units=16).fit(X, y)
    assert scores["scored_on"] == estimator.scores_["scored_on"] == "held-out series"
    for one in (estimator, ReservoirAttentionEstimator.from_pretrained(tmp_path / "model")):
        assert one.predict(X * [[-1], [1], [1]]).tolist() == y.tolist()


def test_a_rate_of_false_alarms_that_would_do_nothing_is_refused(tmp_path):
    X, y, _ = windows(["reach", "rest"], 1)
    np.savez(tmp_path / "a.npz", X=X, y=y)
    flags = ("--channels-first", "--output", tmp_path / "model", "--false-alarm-rate", 0.1)
    assert_refused(run("train", "classifier", "--train", tmp_path / "a.npz", *flags), "is for the classes of windows")


@pytest.mark.parametrize("people", [1, 4])
def test_one_of_several_labels_is_learned_from_one_person_or_one_stretch(people, tmp_path):
    X, y, who = windows([*ACTIVITIES, "shake"], people, 4)
    order = [at for at in np.lexsort((y, who)) if y[at] != "shake" or who[at] == 0]
    data = write(tmp_path / "a.csv", X[order], np.where(y == "run", "run;rest", y)[order], who[order])
    train(data, tmp_path / "model", "--window", STEPS, *SMALL, "model.problem_type=multi_label_classification")
    found = results(tmp_path / "model", data)
    assert ["shake" in one["labels"] for one in found] == (y[order] == "shake").tolist()
    classes = json.loads(run("evaluate", tmp_path / "model", "--data", data, "--json").out)["classes"]
    assert min(own["recall"] for own in classes.values()) > 0.8


def test_overlapping_windows_are_not_so_many_that_their_labels_may_weigh_the_features(tmp_path, monkeypatch):
    monkeypatch.setattr("modeling_tattention.tasks.classification.statistics.relevance", pytest.fail)
    data = write(tmp_path / "a.csv", *windows(["rest"], 4, 5))
    pd.read_csv(data).assign(activity=lambda table: table["subject"] % 2).to_csv(data, index=False)
    flags = ("--window", STEPS, "--stride", 1, *SMALL, "model.axes=[]")
    assert train(data, tmp_path / "model", *flags)["examples"] > 300


def test_the_false_alarms_do_not_all_fall_on_a_rare_class():
    common, rare = windows([*ACTIVITIES], 4, 40), windows(["shake"], 4, 1)
    X, y, people = map(np.concatenate, zip(common, rare, strict=True))
    estimator = ReservoirAttentionEstimator({"variation": "none"}, 0, num_units=16).fit(X, y, groups=people)
    assert (estimator.novelty(next(windows(["shake"], 20, 1, seed=1))) > 1).mean() <= 0.1
    assert (estimator.novelty(faulty(X[:3])) > 1).all()


def test_a_few_held_out_windows_stay_in_the_sample_but_set_no_threshold(fitted, tmp_path):
    task = Task([None] * 9000, np.zeros(9000, int), np.ones(9000), [(np.arange(8990), np.arange(8990, 9000))])
    assert len(task.part(100)[0].scored) == 10
    one = write(tmp_path / "a.csv", *windows(["rest"], 1, 1, seed=1))
    train(fitted[1], tmp_path / "model", "--model", fitted[0], "--eval", one, "--max-steps", 1, *QUIET)
    assert "unknown" not in {one["label"] for one in results(tmp_path / "model", fitted[1])}


def test_training_keeps_the_mirror_that_helps_and_says_so(fitted, tmp_path):
    model, _, scores = fitted
    assert (scores["variation"], scores["chosen_on"]) == ("turned, scaled and mirrored in x", "the same folds")
    data = write(tmp_path / "a.csv", *windows([*ACTIVITIES], 6, mirrored=range(3), seed=1))
    scores = json.loads(run("evaluate", model, "--data", data, "--json").out)
    assert list(scores)[:2] == ["accuracy", "false_alarms"]
    assert scores["accuracy"] == 1
    assert scores["false_alarms"] == np.mean([one["label"] == "unknown" for one in results(model, data)]) < 0.06


def test_a_mirror_that_ties_wins_only_in_a_trial_on_part_of_the_data():
    losses = {"none": 1.04, "turned": 0.941, "mirrored-x": 0.942, "mirrored-y": 0.952, "mirrored": 0.939}
    assert [preferred(losses, is_part) for is_part in (False, True)] == ["turned", "mirrored-x"]
    assert preferred({"turned": 0.9, "mirrored-x": 1.0}, is_part=True) == "turned"


def test_left_and_right_are_never_mirrored_into_each_other():
    X, y, people = windows(["reach", "reach left"], 4)
    estimator = ReservoirAttentionEstimator(random_state=0, num_units=16).fit(X, y, groups=people)
    assert estimator.model_.config.variation not in ("mirrored-x", "mirrored")  # y is a true symmetry of both
    assert estimator.scores_["accuracy"] == 1


def test_every_way_in_gives_one_novelty_and_the_command_answers_unknown(fitted, tmp_path, monkeypatch):
    known, other = (next(windows(names, 1, 1, seed=2)) for names in ([*ACTIVITIES], ["shake"]))
    X = np.concatenate((known, other, faulty(known))).round(3)
    data = write(tmp_path / "a.csv", X, *np.zeros((2, len(X))), drop=["subject", "activity"])
    assert run("export", fitted[0], "--output", tmp_path / "exported").status == 0
    novelty = (estimator := ReservoirAttentionEstimator.from_pretrained(fitted[0])).novelty(X)
    live = streamed(monkeypatch, data.read_bytes(), fitted[0], "-", "--json").out.splitlines()
    for found in (results(fitted[0], data), results(tmp_path / "exported", data), list(map(json.loads, live))):
        assert [one["label"] for one in found] == [*ACTIVITIES] + ["unknown"] * 13
        assert_allclose([one["novelty"] for one in found], novelty, rtol=1e-2)
    piped = pipeline("sequence-classification", str(fitted[0]))(list(X.mT), batch_size=3)
    for found in (piped, ExportedModel(tmp_path / "exported").classify(list(X.mT))):
        assert [one["label"] for one in found[:4]] == estimator.predict(X[:4]).tolist()
        assert_allclose([one["novelty"] for one in found], novelty, rtol=1e-2)
    assert [one["label"] for one in results(fitted[0], data, "--events", "--change-cost", 0)] == [
        *ACTIVITIES,
        "unknown",
    ]


def test_the_novelty_is_its_formula_in_chunks_and_under_padding(fitted):
    estimator = ReservoirAttentionEstimator.from_pretrained(fitted[0])
    model, X = estimator.model_, next(windows([*ACTIVITIES, "shake"], 1, 1, seed=3))
    values = estimator.feature_extractor_(list(X.mT), return_tensors="pt")["input_values"]
    own = {name: buffer.double() for name, buffer in model.novelty.named_buffers()}
    features, signals = torch.from_numpy(estimator.transform(X)).double(), with_lengths(values.double(), model.config)
    sizes = signals[..., 3:].mean(1), signals.std(1, correction=0), signals.diff(dim=1).norm(dim=1) / STEPS**0.5
    summary = torch.cat((signals[..., :3].mean(1), (torch.cat(sizes, 1) + 1e-5).log()), 1)
    mismatch = torch.cdist((summary - own["summary_norm.centre"]) / own["summary_norm.spread"], own["centres"]).amin(1)
    doubt = torch.cdist(features @ own["weight"].T + own["bias"], torch.eye(3).double()).amin(1)
    residual = (features.square().sum(1) - (features @ own["directions"].T).square().sum(1)) / features.shape[1]
    product = (doubt + 0.2) * (residual * (mismatch + 0.5)).sqrt()
    expected = torch.maximum(product / own["limits"][0], mismatch / own["limits"][1]).float()
    padded = torch.cat((torch.full((4, 5, 3), 9.0), values), 1), (torch.arange(5 + STEPS) >= 5).expand(4, -1)
    with torch.no_grad():
        chunked = model(values[:, 7:], cache=model(values[:, :7], use_cache=True).cache)
        for found in (model(values), model(*padded, use_cache=False), model(*padded, use_cache=True), chunked):
            assert_close(found.novelty, expected, rtol=1e-3, atol=0)


def test_training_the_units_never_leaves_a_stale_novelty(fitted, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(fitted[0]).train()
    with torch.no_grad():
        assert model(torch.zeros(2, 4, 3)).novelty is not None
    with pytest.warns(UserWarning, match="drops the novelty"):
        assert model(torch.zeros(2, 4, 3), labels=torch.tensor([0, 1])).novelty is None
    assert (model.config.false_alarm_rate, [name for name in model.state_dict() if "novelty" in name]) == (None, [])
    scores = train(fitted[1], tmp_path / "tuned", "--model", fitted[0], "--max-steps", 2, *QUIET)
    assert (scores["accuracy"], scores["false_alarms"]) == (1, 0)
    dead = write(tmp_path / "dead.csv", np.zeros((1, 3, STEPS)), *np.zeros((2, 1)), drop=["activity"])
    assert results(tmp_path / "tuned", dead)[0]["label"] == "unknown"
    train(fitted[1], tmp_path / "sure", "--model", fitted[0], "--method", "ridge", "--false-alarm-rate", 0)
    (window,), (event,) = results(tmp_path / "sure", dead), results(tmp_path / "sure", dead, "--events")
    assert (window["novelty"] > 1, window["label"] in ACTIVITIES, event["label"]) == (True, True, window["label"])


@pytest.mark.parametrize("has_labels", [False, True])
def test_the_command_trains_a_detector_on_normal_data(has_labels, tmp_path):
    names, model = ["rest", "run", *["shake"] * has_labels], tmp_path / "model"
    data = write(tmp_path / "a.csv", *windows(names, 4), drop=["activity"] * (not has_labels))
    start = ("train", "detector", "--train", data, "--window", STEPS, "--json", "--output", model, *SMALL)
    if has_labels:
        assert_refused(run(*start), "say which are normal")
        assert_refused(run(*start, "--normal", "rest,walk"), "has no label 'walk'")
    assert json.loads(run(*start, *["--normal", "Rest,run"] * has_labels).out)["examples"] == 48
    X, y, people = windows(["rest", "run", "shake"], 3, seed=1)
    if not has_labels:
        assert_refused(run("evaluate", model, "--data", write(data, X, y, people)), "cannot tell which of the labels")
    data = write(data, X, y if has_labels else np.where(y == "shake", y, "normal"), people)
    scores = json.loads(run("evaluate", model, "--data", data, "--json").out)
    assert (scores["roc_auc"], scores["detected"], scores["false_alarms"] < 0.1) == (1, 1, True)
    expected = ReservoirAttentionDetector.from_pretrained(model).predict(X.round(3))
    assert [one["label"] for one in results(model, data)] == np.where(expected < 0, "unknown", "normal").tolist()


@pytest.mark.parametrize("trains_on_it", [False, True])
def test_a_column_of_alarms_is_a_detectors_label_and_never_its_channel(trains_on_it, tmp_path):
    table = pd.read_csv(write(tmp_path / "a.csv", *windows(["rest", "shake"], 4)))
    table = table.assign(Is_Anomaly=(table.pop("activity") == "shake") * 1.0)
    table.to_csv(tmp_path / "all.csv", index=False)
    table[table.pop("Is_Anomaly") == 0].to_csv(tmp_path / "normal.csv", index=False)
    data = ("--train", tmp_path / ("all.csv" if trains_on_it else "normal.csv"), "--eval", tmp_path / "all.csv")
    outcome = run("train", "detector", *data, "--window", STEPS, "--json", "--output", tmp_path / "model", *SMALL)
    assert "24 windows of 24 steps, 3 channel(s)" in outcome.err
    assert (json.loads(outcome.out)["detected"], json.loads(outcome.out)["false_alarms"]) == (1, 0)


@pytest.mark.parametrize(("separator", "place"), [("\t", None), (",", None), ("\t", 0), (",", 0), (",", STEPS)])
def test_a_detector_tells_labels_from_steps_without_a_header(separator, place, tmp_path):
    table = pd.DataFrame(next(windows(["run"], 1, 20))[:, 1].round(3))
    if place is not None:
        table.insert(place, "label", np.arange(20) % 2)
    table.to_csv(data := tmp_path / "a.csv", sep=separator, header=False, index=False)
    normal = ["--normal", 1] * (place is not None)
    outcome = run("train", "detector", "--train", data, *normal, "--output", tmp_path / "model", *SMALL)
    assert f"{10 if normal else 20} series of {STEPS} steps" in outcome.err
    expected = ReservoirAttentionDetector.from_pretrained(tmp_path / "model").novelty(table[[*range(STEPS)]].to_numpy())
    assert_allclose([one["novelty"] for one in results(tmp_path / "model", data)], expected, rtol=1e-3)


@pytest.mark.parametrize("rate", [0.02, 0.2])
def test_a_detector_of_whole_series_stays_within_its_rate_of_false_alarms(rate):
    random = np.random.default_rng(0)
    normal, new = np.sin(np.arange(30) / 2 + random.uniform(0, 6, (2, 400, 1))) + 0.2 * random.normal(size=(2, 400, 30))
    detector = ReservoirAttentionDetector(random_state=0, num_units=16, false_alarm_rate=rate).fit(normal)
    assert rate / 3 < np.mean(detector.predict(new) < 0) < rate + 0.01  # the final fit has more data than its folds
    assert (detector.predict(random.permuted(new, axis=1)) < 0).mean() > 0.95


def test_a_whole_series_gets_a_novelty_but_never_unknown(tmp_path):
    X, y, _ = windows([*ACTIVITIES], 2)
    ReservoirAttentionEstimator(random_state=0, num_units=16).fit(X, y).save_pretrained(tmp_path / "model")
    np.savez(tmp_path / "a.npz", X=faulty(X[:3]))
    assert all(
        one["novelty"] > 1 and one["label"] in ACTIVITIES for one in results(tmp_path / "model", tmp_path / "a.npz")
    )
