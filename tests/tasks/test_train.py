"""`train`, the command as a function."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from torch.testing import assert_close
from transformers import AutoConfig, SchedulerType, TrainerCallback

from modeling_tattention import TAttentionConfig, WienerConfig
from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.tasks import train as module
from modeling_tattention.tasks.train import train
from tests.support.command import run, weights
from tests.support.pairs import PAIRS

SERIES = np.random.default_rng(0).normal(size=(40, 6, 2))
ROWS = {
    "lm": [{"text": source} for source, _ in PAIRS],
    "translation": [{"source": source, "target": target} for source, target in PAIRS[:20]],
    "classifier": [{"series": one.tolist(), "label": "ab"[int(one.sum() > 0)]} for one in SERIES],
}
QUICK = {"training": {"eval_strategy": "no", "seed": np.int64(3)}, "model.hidden_size": 16}


@pytest.fixture
def text():
    return {"train": Dataset.from_list(ROWS["lm"]), "context_length": 8, "settings": QUICK, "device": "cpu"}


@pytest.mark.parametrize(
    ("task", "flags", "keywords", "config"),
    [
        ("lm", "--max-steps 2 --set training.seed=3", {"max_steps": 2, "set": {"training.seed": 3}}, TAttentionConfig),
        (
            "translation",
            "--max-steps 2 --set training.generation_num_beams=1 data.max_length=16",
            {"max_steps": 2, "max_length": 16, "settings": ["training.generation_num_beams=1"]},
            WienerConfig,
        ),
        ("classifier", "--channels-last", {"channels_last": True}, None),
    ],
)
def test_a_data_set_gives_the_model_that_the_command_gets_from_its_file(task, flags, keywords, config, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[task])))
    printed = run("train", task, "--train", file, "--output", tmp_path / "command", "--json", *flags.split())
    scores = train(task, train=Dataset.from_list(ROWS[task]), output=tmp_path / "python", **keywords)
    assert scores == json.loads(printed.out)
    assert_close(weights(tmp_path / "python"), weights(tmp_path / "command"), atol=0, rtol=0)
    assert ModelCard.load(tmp_path / "python" / "README.md").data.datasets is None
    if config:
        trained, preset = (
            AutoConfig.from_pretrained(tmp_path / "python").to_dict(),
            config.from_preset("quick").to_dict(),
        )
        differing = {name for name in preset if trained[name] != preset[name] and not name.endswith("_token_id")}
        assert differing <= {"vocab_size", "ngram_rows", "architectures", "dtype", "_name_or_path"}


def test_ctrl_c_is_a_keyboard_interrupt_and_the_same_data_set_resumes(text, tmp_path, ctrl_c_in_step):
    handler, whole = signal.getsignal(signal.SIGINT), train("lm", output=tmp_path / "whole", max_steps=2, **text)
    ctrl_c_in_step(1)
    with pytest.raises(KeyboardInterrupt, match="stopped at step 1 of 2"):
        train("lm", output=tmp_path / "run", max_steps=2, **text)
    assert signal.getsignal(signal.SIGINT) is handler
    assert load_recipe(tmp_path / "run" / "training_recipe.yaml").data["train"] == "<train data>"
    with pytest.raises(ValueError, match="pass it again"):
        train("lm", output=tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match="not what the run began with"):
        train("lm", output=tmp_path / "run", resume=True, train=text["train"].skip(1))
    assert train("lm", output=tmp_path / "run", resume=True, train=text["train"]) == whole


def test_threads_get_the_same_model_even_with_gradients_off(text, tmp_path):
    @torch.no_grad()
    def trained(name):
        return train("lm", output=tmp_path / name, max_steps=2, **text)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(trained, "ab")
    assert first == second


def test_a_notebooks_cell_gets_one_progress_bar_and_its_rerun_is_told_the_keywords(text, tmp_path, monkeypatch):
    class NotebookProgress(TrainerCallback):
        def on_train_begin(self, *_, **__):
            pytest.fail("a second bar")

    monkeypatch.setattr("transformers.trainer.DEFAULT_PROGRESS_CALLBACK", NotebookProgress)
    monkeypatch.chdir(tmp_path)
    with torch.inference_mode():
        train("lm", max_steps=1, **text)
    with pytest.raises(ValueError, match=r"runs.lm already holds .* overwrite=True"):
        train("lm", max_steps=1, **text)


@pytest.mark.parametrize(
    ("keywords", "training"),
    [
        *(({"max_time": time}, {"max_time": 5400}) for time in ("1h30m", "90min", "1.5H", 5400, timedelta(hours=1.5))),
        ({"settings": {"training.lr_scheduler_type": SchedulerType.COSINE}}, {"lr_scheduler_type": "cosine"}),
        (
            {"settings": {"training": {"report_to": ("a",), "deepspeed": Path("b")}}},
            {"report_to": ["a"], "deepspeed": "b"},
        ),
    ],
)
def test_pythons_values_become_a_recipes(keywords, training, monkeypatch):
    monkeypatch.setitem(module.TASKS, "lm", (lambda recipe, *_, **__: dict(recipe.training), module.TextData))
    assert train("lm", **keywords) == training


@pytest.mark.parametrize(
    ("task", "keywords", "kind", "cause"),
    [
        ("lm", {"max_step": 1}, TypeError, "did you mean 'max_steps'"),
        ("lm", {"learning_rate": 1}, TypeError, "go in `settings`"),
        ("lm", {"window": 4}, TypeError, "unexpected keyword argument 'window'"),
        ("classify", {}, ValueError, "did you mean 'classifier'"),
        ("lm", {"train": ["a text"]}, ValueError, "not a list"),
        ("lm", {"model": object()}, ValueError, "model must be a path"),
        ("lm", {"tokenizer": object()}, ValueError, "data.tokenizer must be text"),
        ("lm", {"max_steps": 0}, ValueError, "must be positive"),
        ("lm", {"max_steps": "many"}, ValueError, "must be of type int"),
        *(("lm", {"max_time": time}, ValueError, "must be") for time in ("", "10", "0s", "5d", -1)),
        ("lm", {"settings": {"seed": 1}}, ValueError, "section.field"),
        ("lm", {"resume": True, "overwrite": True}, ValueError, "cannot be used together"),
    ],
)
def test_a_mistake_names_its_cause_and_writes_nothing(task, keywords, kind, cause, tmp_path):
    with pytest.raises(kind, match=cause):
        train(task, output=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()
