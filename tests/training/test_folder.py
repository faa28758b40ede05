"""What a run may replace, who may read what it saves, and what it finds out before it starts."""

import json
import os
import shutil
import stat

import pytest
import torch
from transformers import ByT5Tokenizer, GenerationConfig, Trainer

from modeling_tattention import TimeAwareEmbedding
from modeling_tattention.training.folder import RunFolder
from tattention_runtime.data.text.corpus import Corpus
from tests.contract.models import build
from tests.support.command import assert_refused, contents, run, train
from tests.support.llamas import edited, new_llama, save

QUICK = "training.eval_strategy=no", "--tokenizer", "char"


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr("modeling_tattention.training.trainer.save_loss_plot", lambda *_: None)


def put(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "tokenizer.json", "model.safetensors", "t_attention_modeling.py"),
        *("metrics.json", "loss.png", "training_recipe.yaml", "checkpoint-7/optimizer.pt"),
    ],
)
def test_a_users_file_is_not_replaced_even_with_overwrite(corpus, tmp_path, name):
    put(tmp_path, name, '{"model_type": "gpt2"}')
    before = contents(tmp_path)
    for flags in ([], ["--overwrite"]):
        assert_refused(train(corpus, tmp_path, *flags), f"already holds {name.split('/')[0]}, which no run wrote")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoint-7/a.txt", "checkpoint-150/a.txt", "chat_template.jinja", "adapter_config.json"),
        *("additional_chat_templates/a.jinja", "processor_config.json", "model.safetensors.index.json"),
    ],
)
def test_nor_is_one_that_was_added_to_a_run(corpus, trained, tmp_path, name):
    put(folder := shutil.copytree(trained[0], tmp_path / "run"), name)
    before = contents(folder)
    assert_refused(train(corpus, folder, "--overwrite"), f"already holds {name.removesuffix('/a.jinja')}")
    assert contents(folder) == before


def test_whatever_a_tokenizer_saves_is_the_runs_to_upload_and_to_remove(corpus, tmp_path, monkeypatch):
    def save_vocabulary(self, folder, **_):
        put(tmp_path / folder, "source.spm", "pieces")
        return ()

    (folder := tmp_path / "run").mkdir()
    ByT5Tokenizer().save_pretrained(tmp_path / "tokenizer")
    monkeypatch.setattr(ByT5Tokenizer, "save_vocabulary", save_vocabulary)
    mine = {"source.spm", "vocab.json", "pytorch_model.bin", "confusion_matrix.png"}
    for name in mine:
        put(folder, name)
    again = corpus, folder, *QUICK, "--tokenizer", tmp_path / "tokenizer"
    assert "already holds source.spm" in train(*again, steps=1).err
    (folder / "source.spm").unlink()
    assert train(*again, steps=1).status == 0
    assert mine & set(RunFolder(folder).shareable_files()) == {"source.spm"}
    assert train(corpus, folder, *QUICK, "--overwrite", steps=1).status == 0
    assert mine - {path.name for path in folder.iterdir()} == {"source.spm"}


def test_a_model_that_could_not_be_saved_costs_no_checkpoint(corpus, trained, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("a bad setting")

    before = contents(folder := shutil.copytree(trained[0], tmp_path / "run"))
    monkeypatch.setattr(GenerationConfig, "save_pretrained", refuse)
    assert train(corpus, folder, *QUICK, "--overwrite").err.endswith("could not be saved: a bad setting\n")
    assert contents(folder) == before


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
@pytest.mark.usefixtures("usual_umask")
def test_any_models_weights_are_saved_for_all_to_read_whatever_its_generation_settings(corpus, tmp_path):
    start = edited(save(new_llama(), tmp_path / "a"), tmp_path / "b", "generation_config.json", temperature=0.6)
    saved = tmp_path / "saved"
    outcome = run("train", "lm", "--train", corpus, "--model", start, "--max-steps", 1, "--output", saved / "run")
    assert outcome.status == 0, outcome.err
    assert GenerationConfig.from_pretrained(saved / "run").temperature == 0.6
    put(saved, "model-mine.safetensors")
    (saved / "model-mine.safetensors").chmod(0o600)
    build({}).save_pretrained(saved, max_shard_size="5KB")
    build({}).save_pretrained(saved, variant="fp32")
    TimeAwareEmbedding.from_vectors(torch.eye(3)).save(saved / "curves")
    modes = {path.relative_to(saved).as_posix(): stat.S_IMODE(path.stat().st_mode) for path in saved.rglob("*tensors")}
    assert {"run/checkpoint-1/model.safetensors", "model.fp32.safetensors", "curves/curves.safetensors"} < set(modes)
    assert {name: mode for name, mode in modes.items() if mode != 0o644} == {"model-mine.safetensors": 0o600}


def test_a_run_or_an_export_inside_the_training_folder_is_no_data(corpus, tmp_path):
    shutil.copy(corpus, tmp_path)
    assert_refused(train(tmp_path, tmp_path), "holds some of the data")
    first = train(tmp_path, tmp_path / "runs" / "a", "data.holdout_from=end", *QUICK, "--json", steps=1)
    assert json.loads(first.out)["bytes"] == pytest.approx(corpus.stat().st_size / 10, abs=3)
    for name in ("export.json", "model.onnx"):
        put(tmp_path / "runs" / "onnx", name)
    assert_refused(train(corpus, tmp_path / "runs" / "onnx", "--overwrite"), "holds an exported model")
    beside = train(tmp_path, tmp_path / "runs" / "b", "data.holdout_from=end", *QUICK, "--json", steps=1)
    assert beside.out == first.out
    assert "is the output of a run, and is not read" in beside.err
    assert run("train", "lm", "--output", tmp_path / "runs" / "a", "--resume", "--json").out == first.out


def test_a_folder_in_use_is_refused_and_then_free(corpus, tmp_path, tmp_path_factory, monkeypatch):
    llama = save(new_llama(), tmp_path_factory.mktemp("llama"))
    training_step, others = Trainer.training_step, []

    def disturbed(self, *args, **kwargs):
        others.append(run("convert", llama, "--output", tmp_path, "--overwrite"))
        return training_step(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "training_step", disturbed)
        assert train(corpus, tmp_path, *QUICK, steps=2).status == 0
    with RunFolder(tmp_path).locked():
        others += [train(corpus, tmp_path, flag) for flag in ("--resume", "--overwrite")]
    assert len(others) == 4
    for outcome in others:
        assert_refused(outcome, "in use by another run")
    assert [path.name for path in tmp_path.glob(".*")] == [".tattention-files"]


@pytest.mark.parametrize(
    ("flags", "validation"),
    [
        ("--eval c/d --eval-config de", ("c/d", "de", None)),
        ("--eval-config de --eval-split test", ("a/b", "de", "test")),
        ("--eval-split test", ("a/b", "en", "test")),
    ],
)
def test_validation_data_has_a_config_of_its_own(flags, validation, tmp_path, monkeypatch):
    def read_corpus(source, config_name, split, **_):
        asked.append((source, config_name, split))
        return Corpus.from_texts(source, ["too short"])

    asked = []
    monkeypatch.setattr("modeling_tattention.tasks.lm.data.read_corpus", read_corpus)
    train("a/b", tmp_path, *QUICK, "--dataset-config", "en", *flags.split())
    assert asked == [("a/b", "en", None), validation]
