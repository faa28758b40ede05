import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import pipeline

from modeling_tattention.tasks.classification.balance import weighted_loss
from tests.models.reservoir.models import waves
from tests.support.command import assert_refused, run

NAMES = ("007", "=$x^$", "走る fast")
SMALL = ["--set", "model.num_units=8", "model.unit_size=6", "training.use_cpu=true"]
QUIET = ["--set", "training.eval_steps=2", "training.save_steps=2"]


def write_long(path, series, labels):
    rows = [f"s{i},{t},{x},{y},{labels[i]}" for i, values in enumerate(series) for t, (x, y) in enumerate(values)]
    path.write_text("\n".join(["run,t,x,y,kind of wave", *rows]), encoding="utf-8")
    return path


def write_json(path, inputs, labels, name="series"):
    path.write_text("\n".join(json.dumps({name: x, "label": y}) for x, y in zip(inputs, labels, strict=True)))
    return path


def train(data, output, *arguments):
    outcome = run("train", "classifier", "--train", data, "--output", output, "--json", *arguments)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    data = write_long(folder / "train.csv", *waves(30, names=NAMES))
    return (
        folder / "my model",
        data,
        train(data, folder / "my model", "--id-column", "run", "--label-column", "Kind of wave"),
    )


def test_the_defaults_train_evaluate_and_classify(fitted, tmp_path):
    model, _, metrics = fitted
    assert (metrics["accuracy"], metrics["examples"], metrics["scored_on"]) == (1, 24, "leave-one-out")  # 6 near copies
    series, labels = waves(9, seed=1, names=NAMES)
    test = write_long(tmp_path / "test.csv", series, [labels[1], *labels[1:]])
    outcome = run("evaluate", model, "--data", test, "--json")
    assert json.loads(outcome.out)["accuracy"] == pytest.approx(8 / 9)
    assert (model / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")
    assert run("classify", model, test).out.splitlines() == [label.replace("=", "'=") for label in labels]
    first = json.loads(run("classify", model, test, "--json").out.splitlines()[0])
    assert (first["id"], first["label"], set(first["probabilities"])) == ("s0", "007", set(NAMES))
    assert sum(first["probabilities"].values()) == pytest.approx(1)


def test_imbalance_is_told_and_weighed_and_each_class_is_scored(tmp_path):
    random, labels = np.random.default_rng(0), ["rare"] * 20 + ["usual"] * 380
    series = random.normal(size=(400, 30)) + 0.35 * (np.arange(400) < 20)[:, None]
    data = write_json(tmp_path / "a.jsonl", series.round(2).tolist(), labels)
    size = "--set", "model.num_units=16"
    outcome = run("train", "classifier", "--train", data, "--output", tmp_path / "plain", *size)
    assert "'rare' has 20 example(s) and 'usual' has 380" in outcome.err
    _, recall, *rest = outcome.out.splitlines()[-2].split()
    assert (float(recall) < 0.4, rest) == (True, ["20", "rare"])
    balanced = train(data, tmp_path / "balanced", "--class-weight", "balanced", *size)["classes"]
    assert min(scores["recall"] for scores in balanced.values()) > 0.65
    assert train(data, tmp_path / "by name", *size, "data.class_weight={rare: 19}")["classes"] == balanced
    scores = json.loads(run("evaluate", tmp_path / "balanced", "--data", data, "--json").out)["classes"]["rare"]
    is_found = np.array(run("classify", tmp_path / "balanced", data).out.split()) == "rare"
    assert scores == {"precision": is_found[:20].sum() / is_found.sum(), "recall": is_found[:20].mean(), "examples": 20}


def test_the_weighted_loss_is_torchs():
    logits, labels, weights = torch.randn(6, 2), torch.tensor([0, 0, 0, 0, 0, 1]), np.array([0.6, 3])
    expected = torch.nn.functional.cross_entropy(logits, labels, torch.tensor([0.6, 3]))
    assert_close(
        weighted_loss("single_label_classification", weights, 0.0, SimpleNamespace(logits=logits), labels, None),
        expected,
    )


def test_the_saved_recipe_repeats_the_run(fitted, tmp_path):
    assert run("train", "classifier", "--recipe", fitted[0] / "training_recipe.yaml", "--output", tmp_path).status == 0
    assert_close(*(load_file(folder / "model.safetensors") for folder in (tmp_path, fitted[0])), rtol=0, atol=0)


def test_trainer_goes_on_from_the_closed_form_and_resumes(fitted, tmp_path):
    model, data, _ = fitted
    assert train(data, tmp_path, "--model", model, "--max-steps", 4, *QUIET)["accuracy"] == 1
    unbroken = load_file(tmp_path / "model.safetensors")
    assert not unbroken["model.units.in_weight"].equal(load_file(model / "model.safetensors")["model.units.in_weight"])
    shutil.rmtree(tmp_path / "checkpoint-4")
    (tmp_path / "model.safetensors").unlink()
    assert run("train", "classifier", "--output", tmp_path, "--resume").status == 0
    assert_close(load_file(tmp_path / "model.safetensors"), unbroken, rtol=0, atol=0)


def test_other_labels_get_a_new_readout(fitted, tmp_path):
    series, labels = waves(12, names=("a", "b"))
    data = write_json(tmp_path / "a.jsonl", [values.tolist() for values in series], labels)
    train(data, tmp_path / "new", "--model", fitted[0], "--method", "ridge")
    assert run("classify", tmp_path / "new", data).out.split() == labels


def test_series_of_one_step_with_several_labels_or_a_number(tmp_path):
    values = [[[x / 4, y]] for x in range(-8, 9) if x for y in (-1, 1)]
    tags = [["right"] * (x > 0) + ["up"] * (y > 0) for ((x, y),) in values]
    data = write_json(tmp_path / "tags.jsonl", values, tags)
    train(data, tmp_path / "tags", "--channels-last", *SMALL)
    assert [line.split() for line in run("classify", tmp_path / "tags", data).out.splitlines()] == tags
    data = write_json(tmp_path / "sums.jsonl", values, sums := [100 + x + y for ((x, y),) in values])
    assert train(data, tmp_path / "sums", "--channels-last", *SMALL, "model.problem_type=regression")["r2"] > 0.99
    assert list(map(float, run("classify", tmp_path / "sums", data).out.split())) == pytest.approx(sums, abs=0.1)


@pytest.mark.parametrize(
    "method",
    [
        [],
        ["--max-steps", 20, "--set", "training.learning_rate=2e-2", "training.eval_steps=20", "training.save_steps=20"],
    ],
)
def test_text(method, tmp_path):
    texts = [f"{thing} is {word}" for thing in ("it", "the film", "this", "all", "she") for word in ("good", "bad")] * 2
    data = write_json(tmp_path / "a.jsonl", texts, ["yes", "no"] * 10, "text")
    train(data, tmp_path / "model", *SMALL, "model.input_size=16", *method)
    (tmp_path / "new.txt").write_text("the film is bad\nit is good\n")
    assert run("classify", tmp_path / "model", tmp_path / "new.txt").out == "no\nyes\n"
    results = pipeline("sequence-classification", str(tmp_path / "model"))(texts[1:3], batch_size=2)
    assert [result["label"] for result in results] == ["no", "yes"]


def test_mistakes_get_one_line(fitted, tmp_path):
    model, data, _ = fitted
    narrow = write_json(tmp_path / "narrow.jsonl", [[1, 2, 3]], ["007"])
    unknown = write_json(tmp_path / "unknown.jsonl", [[[1, 2]]] * 2, ["007", "8"])
    start = ["train", "classifier", "--output", tmp_path / "out"]
    for arguments, cause in (
        (["classify", model, narrow], "narrow.jsonl, line 1: 1 channel(s), but the model takes 2"),
        (["evaluate", model, "--data", unknown], "unknown.jsonl, line 2: unknown label '8'"),
        (["evaluate", model, "--data", data, "--num-beams", 2], "--num-beams does not apply"),
        (["generate", model], "a reservoir model, but this command needs a language model"),
        ([*start], "needs --train"),
        ([*start, "--train", narrow], "narrow.jsonl, line 1: only one class"),
        ([*start, "--train", data, "--method", "ridge", "--max-steps", 5], "has no use with --method ridge"),
        ([*start, "--train", data, "--set", "model.num_unit=3"], "did you mean 'num_units'"),
    ):
        assert_refused(run(*arguments), cause)
    assert not (tmp_path / "out").exists()
