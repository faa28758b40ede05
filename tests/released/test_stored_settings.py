"""What the release with format 2 has stored still opens, where today's defaults would refuse or divide its data.

comparisons/v1.json is that release's `compare` on the text of runs/v2.tar.xz. It is never regenerated.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.devices import describe_device
from tattention_runtime.data.text.encoding import encode_corpus
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run, weights

CHAT = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "a dog"}]


def stored(tmp_path, task, entries):
    (tmp_path / "old.yaml").write_text(
        json.dumps({"format_version": 2, "task": task, "data_fingerprint": "0"} | entries)
    )
    return load_recipe(tmp_path / "old.yaml")


def test_a_comparison_goes_on_without_repeating_its_runs(unpack):
    unpack("v2")
    then = json.loads((Path(__file__).parent / "comparisons" / "v1.json").read_bytes())
    here = {"torch": torch.__version__, "transformers": transformers.__version__}
    then["conditions"] |= here | {"hardware": describe_device(torch.device("cpu"))}
    Path("out").mkdir()
    Path("out/comparison.json").write_text(json.dumps(then))
    flags = "--train text.txt --output out --max-steps 3 --seeds 1 --lengths 1 --json --device cpu"
    for _ in ("as it was stored", "as it is saved now"):
        outcome = run("compare", *flags.split(), "--set", "model.hidden_size=16", "data.context_length=16")
        assert json.loads(outcome.out)["runs"] == then["runs"], outcome.err
    outcome = run("compare", *flags.split(), "--seeds", 2, "--set", "model.hidden_size=16", "data.context_length=16")
    assert "scored in separate windows" in outcome.err


def test_a_run_on_text_that_is_now_refused_resumes_but_excuses_no_other_text(unpack):
    unpack("v2")
    Path("splits").mkdir()
    shutil.move("text.txt", "splits/train.txt")
    Path("splits/test.txt").write_text(" ")
    recipe, unbroken = Path("lm/training_recipe.yaml"), weights(shutil.copytree("lm", Path("unbroken")))
    recipe.write_text(recipe.read_text().replace("text.txt", "splits"))
    Path("lm/model.safetensors").unlink()
    assert run("train", "lm", "--output", "lm", "--resume", "--device", "cpu").status == 0
    assert_close(weights(Path("lm")), unbroken, atol=2e-5, rtol=0)
    assert_refused(run("train", "lm", "--recipe", recipe, "--train", shutil.copytree("splits", "other")), "the splits")


@pytest.mark.parametrize(
    ("name", "row", "document"),
    [
        ("a.jsonl", {"messages": CHAT, "text": "a cat"}, "a cat"),
        ("a.jsonl", {"role": "assistant", "content": "a dog"}, "a dog"),
        ("a.jsonl", {"prompt": "a cat", "completion": "a dog", "history": [["a", "b"]]}, json.dumps(CHAT)),
        ("a.txt", {"text": "a cat"}, '{"text": "a cat"}'),
    ],
)
def test_a_run_reads_its_table_as_it_did(name, row, document, tmp_path):
    (tmp_path / name).write_text("\n".join([json.dumps(row)] * 20))
    data = {"train": str(tmp_path / name)}
    with pytest.raises(InputError):
        TextData(**data).read(takes_conversations=True)
    text, _ = TextData(**stored(tmp_path, "lm", {"data": data}).data).read(takes_conversations=True)
    assert next(text.documents()).splitlines()[0] == document


def test_a_run_keeps_a_tokenizer_that_hardly_knows_its_text(tmp_path):
    model = {"type": "WordLevel", "vocab": {"<unk>": 0, "</s>": 1, "a": 2, "b": 3}, "unk_token": "<unk>"}
    (tmp_path / "words.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}))
    (tmp_path / "a.txt").write_text("a cat " * 50)
    for text in TextData(**stored(tmp_path, "lm", {"data": {"train": str(tmp_path / "a.txt")}}).data).read():
        assert set(encode_corpus(text, load_tokenizer(str(tmp_path / "words.json")))) == {0, 1, 2}


def test_a_fine_tuning_of_a_translator_goes_on_without_a_prefix(tmp_path):
    recipe = stored(tmp_path, "translation", {"pretrained": "facebook/m2m100_418M"})
    assert recipe.data == {"prefix": "", "keep_copies": True}
