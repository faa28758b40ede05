"""`--max-time` sizes a run by its time, its text and the machine's speed."""

import json
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.tasks.lm import dial, setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.run import open_run
from tests.support.command import TINY, run
from tests.support.gpus import pretend

MINUTE, HOUR, NOVELS = 60, 3600, 24_000_000


class Gpu(NamedTuple):
    launching: float = 0.01  # the seconds of the smallest step
    speed: float = 1e13
    memory: float = 80e9
    bytes_per_work: float = 0.02


@pytest.fixture
def sized(tmp_path, monkeypatch):
    """Returns the config and the arguments of a run on a machine that trains so many weights × tokens a second."""

    def size(seconds, num_bytes=NOVELS, settings=(), speed=6e9, recipe=None, gpu=None):
        def timed(run, model, batch):
            work = model.num_parameters() * batch["input_ids"].numel()
            if run.device.type == "cpu":
                return work / speed
            taken.append(work * gpu.bytes_per_work)
            if taken[-1] > gpu.memory:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return max(gpu.launching, work / gpu.speed)

        taken = []
        monkeypatch.setattr(dial, "_seconds", timed)
        monkeypatch.setattr(dial, "memory_taken", lambda _, step: (step() or taken[-1], gpu.memory))
        pretend(monkeypatch, gpu and "cuda")
        requested = (recipe or Recipe()).with_settings([f"training.max_time={seconds}", *settings])
        data = TextData(**requested.data)
        with open_run("lm", requested, tmp_path / "run") as chosen, torch.device("meta"):
            if dial.follows_the_dial(chosen, requested):
                chosen = dial.sized_by_time(chosen, requested, data, SimpleNamespace(num_bytes=num_bytes))
        return setup.lm_config(chosen.recipe, data), chosen.args

    return size


def rung_of(config, args):
    sizes = config.num_hidden_layers, config.hidden_size, config.intermediate_size, config.vocab_size
    return [rung[:6] for rung in dial.RUNGS].index((*sizes, args.train_batch_size, args.learning_rate))


def test_more_time_text_or_speed_gives_a_larger_model(sized):
    assert [rung_of(*sized(seconds)) for seconds in (20, 3 * MINUTE, 20 * MINUTE, 2 * HOUR)] == [0, 1, 2, 3]
    assert [rung_of(*sized(99 * HOUR, size)) for size in (1_000_000, NOVELS, 200 * NOVELS)] == [0, 3, 5]
    assert rung_of(*sized(3 * MINUTE, speed=3e11)) == 3


def test_a_gpu_gets_a_larger_model_and_batch_within_its_memory_and_the_text(sized):
    def plan(seconds, num_bytes=200 * NOVELS, **options):
        config, args = sized(seconds, num_bytes, **{"gpu": Gpu()} | options)
        return "cpu" if args.use_cpu else "gpu", config.num_hidden_layers, args.train_batch_size

    assert plan(10 * MINUTE) == ("gpu", 8, 64)
    assert plan(2 * MINUTE) == ("gpu", 6, 128)
    assert plan(2 * MINUTE, gpu=Gpu(memory=2e9)) == ("gpu", 6, 64)
    assert plan(10 * MINUTE, gpu=Gpu(memory=1e9)) == ("gpu", 6, 32)
    assert plan(2 * MINUTE, NOVELS) == ("gpu", 4, 16)  # a larger batch would leave too few steps
    assert plan(2 * MINUTE, settings=["training.per_device_train_batch_size=48"]) == ("gpu", 6, 48)
    assert plan(2 * MINUTE, gpu=Gpu(launching=1))[0] == plan(5)[0] == "cpu"


def test_a_small_text_ends_a_long_budget_after_six_passes(corpus, tmp_path):
    outcome = run(
        "train",
        "lm",
        "--train",
        corpus,
        "--output",
        tmp_path,
        "--max-time",
        "9h",
        *TINY,
        "training.eval_strategy=no",
        "training.save_steps=9999",
    )
    state = max((json.loads(path.read_text()) for path in tmp_path.glob("*/*state.json")), key=lambda s: s["epoch"])
    assert (outcome.status, state["epoch"], "too small for that time" in outcome.err) == (0, 6, True)


@pytest.mark.parametrize(
    "setting",
    ["model.hidden_size=96", "model.num_attention_heads=8", "model.num_hidden_layers=1", "model.vocab_size=300"],
)
def test_what_the_user_names_stays(sized, setting):
    config, args = sized(2 * HOUR, settings=[setting, "training.learning_rate=1e-3"])
    name, value = setting.removeprefix("model.").split("=")
    assert (getattr(config, name), args.learning_rate) == (int(value), 1e-3)
    assert args.train_batch_size > dial.RUNGS[0].batch


def test_a_preset_a_number_of_steps_and_an_older_recipe_are_left_alone(sized, tmp_path):
    (tmp_path / "old.yaml").write_text("format_version: 2\ntask: lm")
    for options in (
        {"recipe": Recipe(preset="quick")},
        {"recipe": load_recipe(tmp_path / "old.yaml")},
        {"settings": ["training.max_steps=9"]},
    ):
        config, args = sized(2 * HOUR, **options)
        assert (config.hidden_size, config.vocab_size, args.train_batch_size) == (128, 1024, 12)


def test_the_command_prints_its_choice_and_saves_it(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(dial, "RUNGS", [dial.RUNGS[0], dial.Rung(1, 64, 16, 270, 3, 5e-3, least_tokens=0)])
    outcome = run(
        "train", "lm", "--train", corpus, "--output", tmp_path / "run", "--max-time", "0.2s", "--device", "cpu"
    )
    assert "width 64 and depth 1, a vocabulary of 270, batches of 3 and a rate of 0.005" in outcome.err
    saved = load_recipe(tmp_path / "run" / "training_recipe.yaml")
    assert (saved.model["vocab_size"], saved.training["per_device_train_batch_size"]) == (270, 3)
