"""The choice of bf16 on a CPU, with the processor and the clock played by the test."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.training import precision
from tests.support.command import run
from tests.support.jobs import job


def play_processor(monkeypatch, has_it=True, seconds=0.7):
    ticks = itertools.accumulate(itertools.cycle([0, 1] * 4 + [0, seconds] * 4))
    monkeypatch.setattr(precision, "time", SimpleNamespace(perf_counter=ticks.__next__))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_it})
    monkeypatch.setattr(precision, "LEAST_WORK", 0)


@pytest.mark.parametrize(
    ("has_it", "seconds", "agreement", "options", "chosen"),
    [
        (True, 0.7, 0.99, [], True),
        (True, 0.95, 0.99, [], False),
        (True, 0.7, 1.01, [], False),
        (False, 0.7, 0.99, [], None),
        (True, 0.7, 0.99, ["training.bf16=false"], False),
        (True, 0.7, 0.99, ["training.bf16=null"], None),
    ],
)
def test_bf16_is_taken_only_where_it_is_faster_and_agrees(
    has_it, seconds, agreement, options, chosen, tmp_path, monkeypatch
):
    play_processor(monkeypatch, has_it, seconds)
    monkeypatch.setattr(precision, "LEAST_AGREEMENT", agreement)
    assert run(*job("lm", tmp_path, steps=1), *options, "--output", tmp_path / "run").status == 0
    assert load_recipe(tmp_path / "run" / "training_recipe.yaml").training.get("bf16") is chosen


def test_a_translator_tries_bf16_when_it_is_fine_tuned_for_long_enough(tmp_path, monkeypatch):
    def trained(name, *options):
        outcome = run(*options, "--output", tmp_path / name)
        assert outcome.status == 0, outcome.err
        return load_recipe(tmp_path / name / "training_recipe.yaml").training

    play_processor(monkeypatch)
    new = job("translation", tmp_path, steps=1)
    assert "bf16" not in trained("new", *new)
    tuning = (
        *new[: new.index("--train-target") + 2],
        "--model",
        tmp_path / "new",
        "--set",
        "training.generation_num_beams=1",
    )
    training = trained("tuned", *tuning)
    assert [training[name] for name in ("bf16", "learning_rate", "weight_decay")] == [True, 3e-4, 0.1]
    assert trained("told", *tuning, "training.bf16=false")["bf16"] is False
    assert "bf16" not in trained("short", *tuning, "--max-time", "30s")
