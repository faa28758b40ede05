"""From a language model to a text classifier."""

import io
import json
import random
import shutil
import string

import evaluate
import pytest
import torch
from transformers import AutoConfig, BertConfig, BertForMaskedLM, pipeline

from modeling_tattention import load_metric
from modeling_tattention.tasks.classification.texts import joined
from tattention_runtime.classification.texts import encode_pieces, joined_logits
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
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


def test_a_text_beyond_the_context_gets_what_the_pipeline_gives(tuned, tmp_path):
    model, texts = tuned[0] / "model", ["cat sat " * 30 + word for word in ("cup", "mat")]
    (tmp_path / "long.txt").write_text("\n".join(texts))
    ours = map(json.loads, run("classify", model, tmp_path / "long.txt", "--json").out.splitlines())
    stock = pipeline("text-classification", str(model))
    assert len(stock.tokenizer.encode(texts[0])) > stock.model.config.max_position_embeddings
    chances = [result["probabilities"][result["label"]] for result in ours]
    assert chances == pytest.approx([result["score"] for result in stock(texts)], abs=1e-5)


def test_pieces_cover_a_text_and_each_is_framed_as_one():
    class Tokenizer:
        def __call__(self, texts, **_):
            return {"input_ids": list(map(self.encode, texts))}

        def encode(self, text, add_special_tokens=True):
            return [1, *text.encode(), 2] if add_special_tokens else [*text.encode()]

    texts = ["abc", string.ascii_letters]
    short, long = encode_pieces(Tokenizer(), Examples("data", ["", ""], texts), 18)
    assert short.tolist() == [[1, *b"abc", 2]]
    assert (long.shape, set(long[:, 0]), set(long[:, -1])) == ((4, 18), {1}, {2})
    pieces = [bytes(row[1:-1].tolist()).decode() for row in long]
    assert all(any(texts[1][at : at + 3] in piece for piece in pieces) for at in range(52))


@pytest.mark.parametrize("problem_type", [SINGLE_LABEL, MULTI_LABEL, REGRESSION])
def test_training_joins_pieces_as_classify_does(problem_type):
    logits = torch.randn(5, 3)
    assert joined(logits, problem_type).numpy() == pytest.approx(joined_logits(logits.numpy(), problem_type), abs=1e-6)


def test_a_model_with_a_hard_limit_learns_and_finds_evidence_anywhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"initializer_range": 0.2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    start = save(BertForMaskedLM(BertConfig(vocab_size=257, max_position_embeddings=16, **sizes)), tmp_path / "a")
    choose = random.Random(0)

    def write(name, places, length):
        rows = [("".join(choose.choices("abc", k=length)), at, mark) for at in places for mark in "XY"]
        lines = [json.dumps({"text": text[:at] + 2 * mark + text[at:], "label": mark}) for text, at, mark in rows]
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    data, test = write("a.jsonl", [*range(18, 50)] * 2, 50), write("b.jsonl", range(0, 401, 50), 400)
    options = "training.learning_rate=1e-2", "training.eval_strategy=no"
    assert tune(start, data, tmp_path / "b", *options, steps=40).status == 0
    assert json.loads(run("evaluate", tmp_path / "b", "--data", test, "--json").out)["accuracy"] == 1
    options = *options, "training.optim=sgd", "training.warmup_steps=0"
    assert tune(start, data, tmp_path / "at once", *options).status == 0
    monkeypatch.setattr("modeling_tattention.tasks.classification.texts.TOKENS_PER_BACKWARD", 800)
    assert tune(start, data, tmp_path / "in parts", *options).status == 0
    torch.testing.assert_close(weights(tmp_path / "in parts"), weights(tmp_path / "at once"), atol=1e-7, rtol=1e-5)


def test_the_body_is_the_starting_models_and_the_head_only_for_the_same_labels(tuned, trained, tmp_path):
    write_texts(tmp_path / "other.jsonl", 20, "not {}".format)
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
    write_texts(far := tmp_path / "far.jsonl", 20, lambda label: 2000 + len(label))
    for arguments, cause in [
        (("generate", model), "a text classification model, but this command needs a language model"),
        (("classify", trained[0], data), "a language model, but this command needs"),
        (("evaluate", model, "--data", data, "--context-length", 8), "does not apply"),
        (("classify", model, "-", "--window", 4), "reads text"),
        ((*start, "--method", "ridge"), "--method ridge does not apply"),
        ((*start, "--tokenizer", "char"), "--tokenizer does not apply"),
        ((*start, "--window", 4), "the model reads text"),
        ((*start, "--train", tmp_path / "series.csv"), "text"),
        ((*start, "--train", far, "--set", "model.problem_type=regression"), "cannot reach targets near 2.01e+03"),
        ((*start, "--set", "model.hidden_size=64"), "do not fit"),
    ]:
        assert_refused(run(*arguments), cause)
