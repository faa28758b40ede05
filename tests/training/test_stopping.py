"""The best model, early stopping and a time limit, through the command."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from torch.testing import assert_close
from transformers import ByT5Tokenizer, MixtralConfig, MixtralForCausalLM

from tests.support.command import TINY, assert_refused, run, train, weights

OVERFIT = "training.learning_rate=0.02", "training.eval_steps=4", "training.save_steps=30", "--json"


@pytest.fixture
def noise(tmp_path):
    """A text of which little can be learned but by heart."""
    (tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=1500)))
    return tmp_path / "noise.txt"


def history(folder, key):
    states = [json.loads(path.read_text()) for path in folder.glob("checkpoint-*/trainer_state.json")]
    entries = max(states, key=lambda state: state["global_step"])["log_history"]
    return {entry["step"]: entry[key] for entry in entries if key in entry}


def test_a_run_that_overfits_gives_its_best_model(noise, tmp_path, ctrl_c_in_step):
    outcome, losses = train(noise, tmp_path / "run", *OVERFIT, steps=40), history(tmp_path / "run", "eval_loss")
    best, metrics = min(losses, key=losses.get), json.loads(outcome.out)
    assert losses[40] > losses[best] + 0.3
    assert (metrics["step"], metrics["loss"]) == (best, pytest.approx(losses[best], abs=0.03))
    assert "also chose this model" in metrics["scored_on"]
    assert f"lowest at step {best}" in outcome.err
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "run" / f"checkpoint-{best}"), atol=0, rtol=0)

    ctrl_c_in_step(25)
    train(noise, tmp_path / "broken", "training.save_total_limit=1", *OVERFIT, steps=40)
    assert {path.name for path in (tmp_path / "broken").glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-25"}
    moved = (tmp_path / "broken").rename(tmp_path / "moved")
    for _ in ("to the end", "from the end"):
        assert json.loads(run("train", "lm", "--output", moved, "--resume", "--json").out) == metrics


def test_patience_stops_a_run_and_the_last_model_can_be_kept(noise, tmp_path):
    outcome = train(noise, tmp_path / "run", "training.keep_best=false", *OVERFIT, "--patience", 2, steps=40)
    losses = history(tmp_path / "run", "eval_loss")
    assert max(losses) == min(losses, key=losses.get) + 8 < 40
    assert "stopping early" in outcome.err
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "run" / f"checkpoint-{max(losses)}"), atol=0, rtol=0)

    again = run("train", "lm", "--output", tmp_path / "run", "--resume", "--json")
    assert (again.out, "raise --patience" in again.err) == (outcome.out, True)
    run("train", "lm", "--output", tmp_path / "run", "--resume", "--patience", 3)
    assert max(history(tmp_path / "run", "eval_loss")) == max(losses) + 4


def test_the_best_model_is_whole_where_its_files_have_other_names(noise, tmp_path):
    """Mixtral's experts are joined on loading. A validation before the first step has no model that could be kept."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=384, num_hidden_layers=1, num_local_experts=2, **sizes)
    MixtralForCausalLM(config).save_pretrained(tmp_path / "start")
    ByT5Tokenizer().save_pretrained(tmp_path / "bytes")
    start = "--model", tmp_path / "start", "--tokenizer", tmp_path / "bytes", "--output", tmp_path / "run"
    settings = "training.learning_rate=3", "training.eval_on_start=true", "training.save_steps=9"
    outcome = run("train", "lm", "--train", noise, *start, "--max-steps", 2, "--set", *settings)
    assert_close(weights(tmp_path / "run"), weights(tmp_path / "run" / "checkpoint-1"), atol=0, rtol=0)
    assert "lowest at step 1" in outcome.err


@pytest.mark.parametrize("setting", ["warmup_steps=10", "lr_scheduler_kwargs={num_decay_steps: 10}"])
def test_a_time_limit_refuses_a_schedule_in_steps(noise, tmp_path, setting):
    limited = "--train", noise, "--output", tmp_path / "run", "--max-time", "1s"
    assert_refused(run("train", "lm", *limited, *TINY, f"training.{setting}"), "with --max-time")


def test_a_time_limit_anneals_fully_and_counts_the_time_before_a_break(noise, tmp_path, monkeypatch, ctrl_c_in_step):
    clock = SimpleNamespace(monotonic=itertools.count(step=3).__next__)  # a step takes 3 s
    monkeypatch.setattr("modeling_tattention.training.stopping.time", clock)
    ctrl_c_in_step(7)
    timed = "--train", noise, "--output", tmp_path / "run", "--preset", "quick", "--max-time", "1m", *TINY
    assert run("train", "lm", *timed).status == 130
    for _ in ("to the end", "from the end"):
        assert run("train", "lm", "--output", tmp_path / "run", "--resume").status == 0
    rates = history(tmp_path / "run", "learning_rate")
    assert list(rates.values()) == pytest.approx([0, *[4e-3] * 10, *(4e-4 * left for left in range(9, 0, -1))])
    assert list(history(tmp_path / "run", "eval_loss")) == list(range(2, 21, 2))


def test_an_interrupted_step_is_validated_and_so_is_a_timed_run_that_goes_on_by_steps(noise, tmp_path, ctrl_c_in_step):
    """The validation text is less than a batch, which `drop_last` must not drop."""
    timed = "--train", noise, "--output", tmp_path / "run", "--preset", "quick", "--max-time", "99h", *TINY
    ctrl_c_in_step(1)
    assert run("train", "lm", *timed, "training.eval_steps=0.34", "training.dataloader_drop_last=true").status == 130
    ctrl_c_in_step(4)
    assert run("train", "lm", "--output", tmp_path / "run", "--resume", "--max-steps", 5).status == 130
    assert list(history(tmp_path / "run", "eval_loss")) == [2, 4]
