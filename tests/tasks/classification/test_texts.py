"""From a language model to a text classifier."""

import io
import json
import random
import shutil

import evaluate
import pytest
import torch
from transformers import AutoConfig, BertConfig, BertForMaskedLM, pipeline

from modeling_tattention import load_metric
from tests.support.command import assert_refused, run, weights
from tests.support.llamas import new_llama, save

WORDS = {"pets": ["cat", "sat", "mat"], "drinks": ["café", "茶", "cup"]}


def write_texts(path, count, rename=lambda label: label):
    choose, labels = random.Random(count), [*WORDS] * (count // 2)
    texts = [" ".join(choose.choices(WORDS[label], k=choose.randint(1, 7))) for label in labels]
    path.write_text(
        "".join(json.dumps({"words": x, "label": rename(y)}) + "\n" for x, y in zip(texts, labels, strict=True))
    )
    return texts, labels


def tune(start, data, output, *options, steps=2):
    quick = "--max-steps", steps, "--set", "training.save_strategy=no"
    return run("train", "classifier", "--model", start, "--train", data, "--output", output, *quick, *options)


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write_texts(folder / "train.jsonl", 100)
    texts, labels = write_texts(folder / "test.jsonl", 20)
    options = "training.learning_rate=1e-2", "--eval", folder / "test.jsonl", "--json"
    outcome = tune(trained[0], folder / "train.jsonl", folder / "model", *options, steps=30)
    assert outcome.status == 0, outcome.err
    return folder, json.loads(outcome.out), texts, labels


def test_the_command_and_the_stock_tools_agree_on_it(tuned, tmp_path):
    folder, scores, texts, labels = tuned
    assert scores["accuracy"] == 1
    said = run("evaluate", folder / "model", "--data", folder / "test.jsonl", "--json", "--plot", tmp_path / "a.png")
    assert json.loads(said.out) | {"scored_on": "validation data"} == scores
    ours = list(map(json.loads, run("classify", folder / "model", folder / "test.jsonl", "--json").out.splitlines()))
    stock = pipeline("text-classification", str(folder / "model"))
    assert [result["label"] for result in ours] == labels
    chances = [result["probabilities"][result["label"]] for result in ours]
    assert chances == pytest.approx([result["score"] for result in stock(texts)], abs=1e-5)
    assert 'pipeline("text-classification"' in (folder / "model" / "README.md").read_text()
    assert run("plot", "attention", folder / "model", "--text", "cat sat", "--output", tmp_path / "b.png").status == 0


def test_each_line_of_standard_input_is_a_text(tuned, monkeypatch):
    folder, _, texts, labels = tuned
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n\n".join(texts).encode("utf-8-sig"))))
    assert run("classify", folder / "model", "-").out.split() == labels


def test_classes_without_names_go_by_number_and_a_new_model_takes_the_old_picture_away(tuned, trained, tmp_path):
    model = shutil.copytree(tuned[0] / "model", tmp_path / "model")
    config = AutoConfig.from_pretrained(model)
    write_texts(data := tmp_path / "a.jsonl", 20, config.label2id.get)
    config.update({"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "label2id": {"LABEL_0": 0, "LABEL_1": 1}})
    config.save_pretrained(model)
    assert json.loads(run("evaluate", model, "--data", data, "--json").out)["accuracy"] == 1
    assert (model / "confusion_matrix.png").exists()
    assert tune(trained[0], data, model, "--overwrite", steps=1).status == 0
    assert not (model / "confusion_matrix.png").exists()


def test_the_metric_adds_up_batches_in_evaluate():
    metric = evaluate.combine([load_metric("classification")])
    metric.add_batch(predictions=[0, 1], references=[0, 0])
    metric.add_batch(predictions=[0, 1], references=[0, 0])
    assert metric.compute() == pytest.approx({"accuracy": 1 / 2, "macro_f1": 1 / 3})


def test_the_context_grows_to_the_training_texts_and_a_longer_one_is_cut_aloud(tuned, trained, tmp_path):
    before, after = (AutoConfig.from_pretrained(f).max_position_embeddings for f in (trained[0], tuned[0] / "model"))
    (tmp_path / "long.txt").write_text("cat sat " * 20 + "cup\n" + "cat sat " * 20 + "mat\n")
    outcome = run("classify", tuned[0] / "model", tmp_path / "long.txt", "--json")
    assert before < after
    assert f"line 1: too long, so the model reads only its first {after} tokens; 2 text(s)" in outcome.err
    assert len(set(outcome.out.splitlines())) == 1


def test_the_body_is_the_starting_models_and_the_head_only_for_the_same_labels(tuned, trained, tmp_path):
    write_texts(tmp_path / "other.jsonl", 20, str.upper)
    model, same = tuned[0] / "model", tuned[0] / "test.jsonl"
    for name, start, data in (
        ("lm", trained[0], same),
        ("same", model, same),
        ("new", model, tmp_path / "other.jsonl"),
    ):
        assert tune(start, data, tmp_path / name, "training.learning_rate=0", steps=1).status == 0
        before, after = weights(start), weights(tmp_path / name)
        changed = [key for key in after if key not in before or not torch.equal(before[key], after[key])]
        assert changed == ["score.weight"] * (name != "same")


@pytest.mark.parametrize(
    ("kind", "rename", "option", "score"),
    [
        ("llama", len, "model.problem_type=regression", "rmse"),
        ("bert", lambda label: [label, "all"], "training.seed=1", "macro_f1"),
    ],
)
def test_other_models_and_other_kinds_of_label(kind, rename, option, score, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    start = save(
        new_llama() if kind == "llama" else BertForMaskedLM(BertConfig(vocab_size=257, **sizes)), tmp_path / "a"
    )
    write_texts(data := tmp_path / "a.jsonl", 20, rename)
    outcome = tune(start, data, tmp_path / "b", option, "--eval", data, "--json")
    assert outcome.status == 0, outcome.err
    again = run("evaluate", tmp_path / "b", "--data", data, "--json")
    assert json.loads(again.out)[score] == json.loads(outcome.out)[score]


def test_a_resumed_run_equals_an_unbroken_one(tuned, trained, tmp_path, ctrl_c_in_step):
    def go(name, *flags):
        options = "training.save_strategy=steps", "training.save_steps=99", "--class-weight", "balanced"
        return tune(trained[0], tuned[0] / "train.jsonl", tmp_path / name, *options, *flags, steps=7).status

    assert go("whole") == 0
    ctrl_c_in_step(4)
    assert (go("broken"), go("broken", "--resume")) == (130, 0)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_mistakes_are_refused(tuned, trained, tmp_path):
    model, data = tuned[0] / "model", tuned[0] / "test.jsonl"
    start = "train", "classifier", "--model", trained[0], "--train", data, "--output", tmp_path / "out"
    (tmp_path / "series.csv").write_text("label,t0,t1\na,1,2\nb,3,4\n")
    for arguments, cause in [
        (("generate", model), "a text classification model, but this command needs a language model"),
        (("classify", trained[0], data), "a language model, but this command needs"),
        (("evaluate", model, "--data", data, "--context-length", 8), "does not apply"),
        (("classify", model, "-", "--window", 4), "reads text"),
        ((*start, "--method", "ridge"), "--method ridge does not apply"),
        ((*start, "--tokenizer", "char"), "--tokenizer does not apply"),
        ((*start, "--window", 4), "the model reads text"),
        ((*start, "--train", tmp_path / "series.csv"), "text"),
        ((*start, "--set", "model.hidden_size=64"), "do not fit"),
    ]:
        assert_refused(run(*arguments), cause)
