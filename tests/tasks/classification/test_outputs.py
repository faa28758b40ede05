"""Numbers keep their digits, and labels stay text."""

import csv
import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from transformers import pipeline

from modeling_tattention import ReservoirAttentionEstimator, ReservoirAttentionRegressor
from tattention_cli.printing import print_metrics
from tests.support.command import run
from tests.tasks.classification.test_classifier import train, write_json

RANDOM = np.random.default_rng(0)
Y = RANDOM.uniform(0, 0.5, 60)
X = RANDOM.normal(size=(60, 8)) * 0.05 + Y[:, None]
CELLS = {"=1+1": "'=1+1", " @a": "' @a", "-x": "'-x", "+2*3": "'+2*3", "-1": "-1", '"big': '"big', "走る": "走る"}
CELLS |= {"a\tb\r\nc": r"a\tb\r\nc", "\x1b[2J\x9b\u2028\u202e": r"\x1b[2J\x9b\u2028\u202e"}


def test_inputs_and_targets_far_from_zero_lose_nothing(tmp_path):
    near = ReservoirAttentionRegressor(random_state=0, num_units=16).fit(X, Y).predict(X)
    data = write_json(tmp_path / "a.jsonl", (X + 1e7).tolist(), (Y + 1e9).tolist())
    scores = train(data, model := tmp_path / "model", "--set", "model.num_units=16", "model.problem_type=regression")
    far = ReservoirAttentionRegressor.from_pretrained(model).predict(X + 1e7) - 1e9
    assert scores["r2"] > 0.95
    assert_allclose(far, near, atol=0.04)
    assert_allclose(np.float64(run("classify", model, data).out.split()) - 1e9, far, atol=1e-4)
    piped = pipeline("sequence-classification", str(model))((X + 1e7)[..., None])
    assert_allclose([result["score"] - 1e9 for result in piped], far, atol=1e-4)
    assert json.loads((model / "config.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e5)])
def test_gradient_descent_learns_targets_of_any_size(offset, scale, tmp_path):
    data = write_json(tmp_path / "a.jsonl", X.tolist(), (Y * scale + offset).tolist())
    options = "model.problem_type=regression", "model.num_units=4", "training.save_strategy=no", "data.holdout=0.3"
    assert train(data, tmp_path / "model", "--max-steps", 30, "--set", *options)["r2"] > 0.8


def test_a_label_is_one_cell_of_text_and_exact_in_json(tmp_path):
    series, labels = RANDOM.normal(size=(18, 8)) + 9 * (np.arange(18) % 9)[:, None], [*CELLS] * 2
    ReservoirAttentionEstimator(random_state=0, num_units=64).fit(series, labels).save_pretrained(tmp_path)
    np.savez(data := tmp_path / "a.npz", X=series[:9])
    plain, exact = (run("classify", tmp_path, data, *flags).out for flags in ([], ["--json"]))
    assert list(csv.reader(io.StringIO(plain), delimiter="\t")) == [[cell] for cell in CELLS.values()]
    assert [json.loads(line)["label"] for line in exact.splitlines()] == [*CELLS]
    assert all(line.isprintable() for line in exact.splitlines())


def test_a_label_with_tabs_or_line_breaks_is_learned_and_scored(tmp_path):
    labels = ["a\tb", "a\nb", "\x1b[2J", "a b"] * 3
    series = RANDOM.normal(size=(12, 8)) + 9 * (np.arange(12) % 4)[:, None]
    data, model = write_json(tmp_path / "a.jsonl", series.tolist(), labels), tmp_path / "model"
    assert train(data, model, "--set", "model.num_units=64")["classes"].keys() == {*labels}
    assert run("classify", model, data).out.splitlines() == [r"a\tb", r"a\nb", r"\x1b[2J", "a b"] * 3
    assert json.loads(run("evaluate", model, "--data", data, "--json").out)["accuracy"] == 1


def test_the_table_of_classes_has_a_line_for_each(capsys):
    print_metrics({"classes": {name: {"precision": 1, "recall": 1, "examples": 1} for name in CELLS}}, False)
    lines = capsys.readouterr().out.splitlines()[2:]
    assert (len(lines), all(map(str.isprintable, lines))) == (len(CELLS), True)
