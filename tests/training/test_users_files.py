"""What no command may replace, remove or read back as data, and what each finds out before it works."""

import json
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from transformers import Trainer

from modeling_tattention.training.folder import RunFolder
from tattention_runtime.data.text.corpus import read_corpus
from tests.support.command import assert_refused, contents, run, train
from tests.support.exports import language_model, reservoir

QUICK = "training.eval_strategy=no", "--tokenizer", "char"


def test_the_limit_on_checkpoints_spares_a_copy_and_one_with_a_users_file(corpus, tmp_path, monkeypatch):
    training_step = Trainer.training_step

    def disturbed(self, *args, **kwargs):
        if self.state.global_step == 2:
            shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-1-good")
            (tmp_path / "checkpoint-2" / "samples.txt").write_text("mine")
        return training_step(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", disturbed)
    assert train(corpus, tmp_path, "training.save_steps=1", *QUICK, steps=5).status == 0
    assert {path.name[11:] for path in tmp_path.glob("checkpoint-*")} == {"1-good", "2", "4", "5"}


def test_a_comparison_curves_and_a_saved_model_in_the_training_folder_are_no_data(corpus, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "comparison.json").write_text('[{"text": "a text of mine"}]')
    shutil.copy(corpus, tmp_path)
    before = read_corpus(str(tmp_path)).fingerprint()
    for output in (tmp_path, tmp_path / "mine"):
        assert_refused(run("compare", "--train", tmp_path, "--output", output), "holds some of the data")

    language_model(tmp_path / "model")
    assert run("curves", "fit", tmp_path / "model", "--output", tmp_path / "curves").status == 0
    sizes = "model.num_hidden_layers=1", "model.hidden_size=32"
    once = "--max-steps", 1, "--seeds", 1, "--lengths", 1, "--tokenizer", "char", "--reference-set", *sizes
    command = "compare", "--train", tmp_path, "--output", tmp_path / "race", *once, "--set", *sizes
    assert run(*command, "data.context_length=8").status == 0
    assert read_corpus(str(tmp_path)).fingerprint() == before
    learned = "model.position_embedding=learned", "model.max_position_embeddings=8", "data.context_length=16"
    assert_refused(run(*command, *learned), "does not fit the model's 8 positions")


def test_curves_take_a_free_folder_and_spare_a_users_file_beside_their_tokenizer(tmp_path):
    language_model(tmp_path / "model")
    fit, folder = ("curves", "fit", tmp_path / "model", "--overwrite", "--output"), tmp_path / "curves"
    assert_refused(run(*fit, tmp_path / "model" / "config.json" / "a"), "is not a writable folder")
    with RunFolder(folder).locked():
        assert_refused(run(*fit, folder), "in use by another run")
    assert run(*fit, folder).status == 0
    (folder / "tokenizer" / "notes.txt").write_text("mine")
    before = contents(folder)
    assert run(*fit, folder).status == 0
    assert contents(folder) == before


@pytest.fixture
def scoring(tmp_path):
    reservoir(tmp_path / "model", num_units=2)
    np.savez(tmp_path / "series.npz", x=np.random.default_rng(0).normal(size=(6, 5, 2)), y=list("abcabc"))
    return "evaluate", tmp_path / "model", "--data", tmp_path / "series.npz", "--json"


def test_only_our_own_confusion_matrix_is_replaced_uploaded_or_removed(scoring, tmp_path):
    folder, picture = RunFolder(tmp_path / "model"), tmp_path / "model" / "confusion_matrix.png"
    for _ in ("drawn", "drawn again"):
        assert "saved the confusion matrix" in run(*scoring).err
    assert picture.name in folder.shareable_files()

    again = "--train", tmp_path / "series.npz", "--output", folder.path, "--overwrite", "--set", "model.num_units=2"
    assert_refused(run("train", "classifier", *again), "already holds config.json, which no run wrote")
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (folder.path / name).unlink()
    assert run("train", "classifier", *again).status == 0
    assert not picture.exists()

    Figure().savefig(picture)
    mine, outcome = picture.read_bytes(), run(*scoring)
    assert (json.loads(outcome.out)["examples"], "someone else's picture" in outcome.err) == (6, True)
    assert picture.name not in folder.shareable_files()
    assert run("train", "classifier", *again).status == 0
    assert picture.read_bytes() == mine


def test_a_name_that_only_looks_like_a_home_folder_is_a_name(scoring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(*scoring, "--plot", "~old.png").status == 0
    assert (tmp_path / "~old.png").is_file()
    assert_refused(train("~missing.txt", "~old"), "~missing.txt: no such file")


def test_a_plot_that_cannot_be_saved_is_refused_before_the_data_is_read(scoring, tmp_path):
    assert run(*scoring, "--plot", tmp_path / "a.jpg").status == 0
    assert (tmp_path / "a.jpg").read_bytes().startswith(b"\xff\xd8")
    (tmp_path / "series.npz").unlink()
    (tmp_path / "b.png").mkdir()
    for name, cause in {"a.txt": "must end in", "no/a.png": "no such folder", "b.png": "cannot be written"}.items():
        assert_refused(run(*scoring, "--plot", tmp_path / name), cause)
