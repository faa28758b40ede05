"""Windows of recordings, their scores, and live streams."""

import io
import json
import shutil
import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

from modeling_tattention import ReservoirAttentionEstimator
from modeling_tattention.tasks.classification.classifier import load_labeller
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.classification.folds import folds_of
from tattention_runtime import ExportedModel
from tattention_runtime.classification.predict import classify_stream
from tattention_runtime.classification.rates import Timing
from tattention_runtime.classification.recordings import Recordings
from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.examples import Examples, Track
from tattention_runtime.data.series.schema import Layout, Schema
from tests.support.command import assert_refused, run
from tests.support.exports import EXPORTS
from tests.tasks.classification.test_classifier import QUIET, train

SMALL = ["--set", "model.num_units=16", "training.use_cpu=true"]
RATES = {"sit": 0.3, "walk": 1.1, "run": 2.3}


def rows_of(bouts, seed=0, length=60, first=""):
    random, labels = np.random.default_rng(seed), np.repeat(bouts, length)
    angles = np.cumsum([RATES[label] for label in labels])
    values = np.stack((np.sin(angles), np.cos(angles)), axis=1) + 0.05 * random.normal(size=(len(labels), 2))
    return [f"{first}{t / 50:.2f},{x:.3f},{y:.3f},{labels[t]}" for t, (x, y) in enumerate(values)]


def write(path, rows, header="time,x,y,label"):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def streamed(monkeypatch, content, *arguments):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    return run("classify", *arguments)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    data = write(folder / "train.csv", rows_of([*RATES] * 3))
    return folder / "model", data, train(data, folder / "model", "--window", 20, "--stride", 10, *SMALL)


def windows_of(labels, length, stride, is_regression=False):
    inputs = [np.arange(len(one), dtype=float)[:, None] for one in labels]
    stretches = [[[Track(one[:, 0], one, None, own)]] for one, own in zip(inputs, labels, strict=True)]
    parts = {"schema": Schema(window=length, stride=stride), "timing": Timing(None, None, [[0]], [10])}
    recordings = Recordings("data", ["line 1"] * len(labels), inputs, labels, stretches=stretches, **parts)
    return cut_windows(recordings, True, is_regression)


def test_a_window_lies_in_one_recording_and_has_the_label_of_most_rows(caplog):
    windows = windows_of([["a", "a", "a", "b", "b", "b", None, "?", "c"], ["a"] * 3, ["b", "c", "c", "c", "a"]], 4, 1)
    assert [span[:2] for span in windows.spans] == [(0, 0), (0, 2), (0, 3), (2, 0), (2, 1)]
    assert (windows.labels, windows.disjoint()) == (["a", "b", "b", "c", "c"], [0, 3])
    assert windows.inputs[2][:, 0].tolist() == [3, 4, 5, 6]
    assert "1 recording(s) shorter" in caplog.text
    assert "3 window(s)" in caplog.text
    assert windows_of([["1", "2", "6", None, None, "4"]], 3, 1, is_regression=True).labels == [3, 4]


@pytest.mark.parametrize(
    ("recordings", "held", "whole"),
    [
        (["a", "b", "a", "b", "a"], "recordings", 1),
        (["ab", "ba", "ab"], "recordings", 2),
        (["ababab"], "stretches of time", 1),
        (["a", "b"], "stretches of time", 0),
    ],
)
def test_folds_score_each_window_once_and_share_no_step(recordings, held, whole):
    windows = windows_of([[label for label in bouts for _ in range(40)] for bouts in recordings], 5, 2)
    classes = (np.array(windows.labels) == "b").astype(int)
    kind, folds = windows.folds(classes, 4)
    assert kind == f"held-out {held}"
    assert sorted(np.concatenate([scored for _, scored in folds])) == list(range(len(windows)))
    for kept, scored in folds:
        seen, unseen = (
            {(one.recording, one.start + step) for one in windows.select(part).spans for step in range(5)}
            for part in (kept, scored)
        )
        assert not seen & unseen
        assert set(classes[kept]) == {0, 1}
        if whole:  # nor are their middles in the same run, or recording
            runs = [{(one[0], (one[1] + 2) // (40 * whole)) for one in windows.select(x).spans} for x in (kept, scored)]
            assert not runs[0] & runs[1]


def test_overlap_does_not_inflate_the_score(tmp_path):
    """The labels have nothing to do with the values."""
    values, labels = np.random.default_rng(0).normal(size=1000).cumsum(), np.arange(1000) // 25 % 2
    data = write(tmp_path / "a.csv", [f"{x:.3f},{'ab'[y]}" for x, y in zip(values, labels, strict=True)], "x,label")
    metrics = train(data, tmp_path / "model", "--window", 21, "--stride", 1, *SMALL)
    assert (metrics["scored_on"], metrics["examples"]) == ("held-out stretches of time", 980)
    assert metrics["accuracy"] < 0.6
    X, y = np.lib.stride_tricks.sliding_window_view(values, 21), labels[10:-10]
    leaking = ReservoirAttentionEstimator(random_state=0, num_units=16).fit(X[::2], y[::2])
    assert leaking.score(X[1::2], y[1::2]) > 0.7


def test_a_recording_is_labelled_window_by_window_from_a_file_or_a_stream(fitted, tmp_path, monkeypatch):
    model, _, metrics = fitted
    assert (metrics["accuracy"], metrics["examples"]) == (1, 45)
    rows = rows_of(["run", "sit"], 1, 40, "ann,") + rows_of(["walk"], 2, 45, "bo,")
    data = write(tmp_path / "new.csv", rows, "subject,time,x,y,label")
    assert run("classify", model, data, "--window", 40).out.splitlines() == [
        "ann\t0.00\t0.78\trun",
        "ann\t0.80\t1.58\tsit",
        "bo\t0.00\t0.78\twalk",
    ]
    whole = [json.loads(line) for line in run("classify", model, data, "--json").out.splitlines()]
    live = [
        json.loads(line) for line in streamed(monkeypatch, data.read_bytes(), model, "-", "--json").out.splitlines()
    ]
    assert [(one["start"], one["end"]) for one in whole[6:]] == [(60, 80), (0, 20), (10, 30), (20, 40)]
    assert live == [
        one | {key: pytest.approx(one[key], abs=1e-4) for key in ("probabilities", "novelty")} for one in whole
    ]
    bare = "\n".join(",".join(row.split(",")[2:4]) for row in rows[:40]).encode()
    assert streamed(monkeypatch, bare, model, "-", "--stride", 20).out == "0\t20\trun\n20\t40\trun\n"
    assert json.loads(run("evaluate", model, "--data", data, "--json").out)["classes"]["walk"]["examples"] == 3


def test_a_recording_that_was_pasted_twice_does_not_inflate_the_score(tmp_path):
    values = np.random.default_rng(0).normal(size=(12, 60))
    rows = [f"r{id_},{x:.3f},{'ab'[id_ % 2]}" for id_ in range(24) for x in values[id_ % 12]]
    rows = [row for id_ in np.random.default_rng(0).permutation(24) for row in rows[60 * id_ : 60 * id_ + 60]]
    data = write(tmp_path / "a.csv", rows, "recording,x,label")
    assert train(data, tmp_path / "model", "--window", 20, *SMALL)["accuracy"] < 0.7


def test_a_model_of_whole_series_labels_a_short_recording_of_a_stream(tmp_path, monkeypatch):
    X = np.random.default_rng(0).normal(size=(8, 10)) + 5 * (np.arange(8) % 2)[:, None]
    ReservoirAttentionEstimator(random_state=0, num_units=16).fit(X, ["low", "high"] * 4).save_pretrained(tmp_path)
    content = "id,x\n" + "".join(f"{name},{x}\n" for name, one in (("a", X[1, :8]), ("b", X[0])) for x in one)
    assert streamed(monkeypatch, content.encode(), tmp_path, "-").out == "a\t0\t8\thigh\nb\t0\t10\tlow\n"


def test_a_stream_answers_when_a_window_is_due_and_keeps_no_more(fitted):
    read = 0

    def lines():
        nonlocal read
        while True:
            read += 1
            yield f"{np.sin(read):.3f},{np.cos(read):.3f}\n"

    results = classify_stream(load_labeller(str(fitted[0]), "cpu"), lines(), Layout(window=20, stride=500))
    assert [(result["end"], read) for result in islice(results, 2)] == [(20, 20), (520, 520)]
    tracemalloc.start()
    sizes = [tracemalloc.get_traced_memory()[0] for _ in islice(results, 8)]
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 50_000, "3,000 steps would take ten times that"


def test_trainer_takes_the_models_windows_and_holds_out_recordings(fitted, tmp_path):
    rows = [row for seed in range(3) for row in rows_of([*RATES], seed, 20, f"{seed},")]
    data = write(tmp_path / "a.csv", rows, "recording,time,x,y,label")
    metrics = train(data, tmp_path / "m", "--model", fitted[0], "--max-steps", 2, "--class-weight", "balanced", *QUIET)
    assert (metrics["scored_on"], metrics["examples"], metrics["accuracy"]) == ("held-out recordings", 3, 1)


def test_files_frames_and_exports_resample_alike(fitted, tmp_path):
    time = np.arange(160) / 200
    frame = pd.DataFrame(
        {"y": np.cos(55 * time), "time": time, "x": np.sin(55 * time)}
    )  # walking, at four times the rate
    frame.to_csv(data := tmp_path / "fast.csv", index=False)
    exported = tmp_path / "exported"
    assert run("classify", fitted[0], data, "--window", "0.8s").out == "0.0\t0.795\twalk\n"
    # Tracing takes long, so a stored export with two channels gets this model's schema.
    description = json.loads((shutil.copytree(EXPORTS / "v1-reservoir", exported) / "export.json").read_text())
    description["reading"]["data_layout"] = json.loads((fitted[0] / "config.json").read_text())["data_layout"]
    (exported / "export.json").write_text(json.dumps(description | {"channel_names": ["x", "y"]}))
    (from_frame,), (from_array,) = (
        ExportedModel(exported).classify([one]) for one in (frame, frame[["x", "y"]].values)
    )
    from_file = json.loads(run("classify", exported, data, "--json").out)["probabilities"]
    assert from_frame["probabilities"] == pytest.approx(from_file) != from_array["probabilities"]
    assert pipeline("sequence-classification", str(fitted[0]))(frame)[0]["label"] == "walk"
    assert ReservoirAttentionEstimator.from_pretrained(fitted[0]).predict([frame]).tolist() == ["walk"]


def people():
    """Half of them move one way for a label and half the other way, so a stranger is a toss of a coin."""
    random, subjects, labels = np.random.default_rng(0), np.arange(64) // 8, np.arange(64) % 2
    steps = np.sin(np.arange(30) * np.where((labels + subjects) % 2, 0.4, 1.3)[:, None] + random.uniform(0, 6, (64, 1)))
    marks = 4 * random.normal(size=(8, 2, 1))[subjects] + 0.3 * random.normal(size=(64, 2, 30))
    return np.concatenate((steps[:, None], marks), 1), labels, subjects


@pytest.mark.parametrize("options", [[], ["--window", 15]], ids=["whole series", "windows"])
def test_scores_hold_out_whole_subjects(options, tmp_path):
    X, y, subjects = people()
    for index, series in enumerate(X):
        path = tmp_path / "data" / f"p{subjects[index]}" / f"{'ab'[y[index]]}_{index}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(series.T, columns=["x", "y", "z"]).to_csv(path, index=False)
    options = [*options, "--path-pattern", "{subject}/{label}_*.csv", *SMALL]
    scores = train(tmp_path / "data", model := tmp_path / "model", *options)
    assert (scores["scored_on"], list(scores["subjects"])) == ("held-out subjects", [f"p{n}" for n in range(8)])
    assert scores["accuracy"] == pytest.approx(np.mean([one["accuracy"] for one in scores["subjects"].values()]))
    assert scores["accuracy"] < 0.7
    assert run("classify", model, tmp_path / "data").out.startswith("p0/a_0.csv\t")
    assert run("evaluate", model, "--data", tmp_path / "data").out.count("  p") == 8


def test_the_estimator_and_gradient_descent_hold_out_subjects():
    X, y, subjects = people()
    scores = ReservoirAttentionEstimator(random_state=0, num_units=16).fit(X, y, groups=subjects).scores_
    assert (scores["accuracy"] < 0.7, scores["examples"], len(scores["subjects"])) == (True, 64, 8)
    examples = Examples("data", [""] * 64, list(X.mT), subjects=list(map(str, subjects)))
    for kept, held in folds_of(examples, y)[1]:
        assert (len(set(subjects[held])), set(subjects[kept]) & set(subjects[held])) == (2, set())
    kept, held, kind = ClassificationData(train="data", method="gradient").split(examples, y)
    assert (kind, len(held), set(subjects[kept]) & set(subjects[held])) == ("held-out subjects", 8, set())


def test_mistakes_get_one_line(fitted, tmp_path, monkeypatch):
    model, data, _ = fitted
    start = ["train", "classifier", "--output", tmp_path / "out", "--train", data]
    assert_refused(run(*start, "--stride", 5), "--stride needs --window")
    assert_refused(run(*start, "--window", 541), "the longest recording has 540 steps, and a window 541")
    assert_refused(run(*start, "--window", 300), "no label on over half of their rows")
    short = write(tmp_path / "short.csv", rows_of(["sit", "run"], length=21))
    assert_refused(run(*start[:-1], short, "--window", 21), "too short to hold any of it out")
    assert not (tmp_path / "out").exists()
    for content, cause in (
        (b"1,2\n3,4\n", "the longest recording has 2 steps"),
        (b"1,2,3,4,5\n", "the model takes 2"),
    ):
        assert_refused(streamed(monkeypatch, content, model, "-"), cause)
