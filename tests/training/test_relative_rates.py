"""AdamW with a rate that follows the size of each weight, and the runs that get it."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.training.relative_rates import relative_adamw
from tests.support.command import run
from tests.support.gpus import READS, Calls
from tests.support.pairs import write_pairs
from tests.support.t5s import new_t5, save_t5


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    t5 = save_t5(new_t5(num_decoder_layers=1), folder / "t5")
    source, target = write_pairs(folder, [("a cat", "the red dog and a cat"), ("a dog", "a cat")] * 2)

    def train(output, *others, steps=1):
        data = "--train", source, "--train-target", target, "--prefix", "", "--set", "training.generation_num_beams=1"
        outcome = run("train", "translation", "--model", t5, "--output", output, "--max-steps", steps, *data, *others)
        assert outcome.status == 0, outcome.err
        return load_recipe(output / "training_recipe.yaml").training

    return train


def test_a_step_is_a_share_of_each_weights_size_and_reads_nothing_back():
    starts = {"large": torch.full((2, 2), 20.0), "small": torch.tensor([0.05, -0.05]), "zero": torch.zeros(2)}
    starts |= {"log_scale": torch.zeros(2), "frozen": torch.ones(2)}
    model = nn.ParameterDict({name: weight.clone().double() for name, weight in starts.items()})
    for weight in model.values():
        weight.grad = torch.ones_like(weight)
    model["frozen"].requires_grad_(False)
    optimizer = relative_adamw(model, 0.01, weight_decay=0.5, eps=0)
    with Calls() as calls:
        optimizer.step()
    steps = {"large": 0.03 + 20 * 0.005, "small": 0.0005, "zero": 1e-5, "log_scale": 0.01, "frozen": 0}
    for name, step in steps.items():
        assert_close(model[name].detach(), starts[name].double() - step, rtol=1e-6, atol=0)
    assert READS.isdisjoint(calls.made)
    assert optimizer.param_groups[0]["lr"] == 0.01  # which Trainer logs


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ("adamw_relative", 3e-3, 0, 0)),
        (["training.weight_decay=0.2"], ("adamw_relative", 3e-3, 0.2, 0)),
        (["training.optim=adamw_relative", "training.learning_rate=0.01"], ("adamw_relative", 0.01, 0, 0)),
        (["training.learning_rate=1e-4"], (None, 1e-4, 0.1, None)),
        (["training.optim=adafactor"], ("adafactor", 3e-4, 0.1, None)),
    ],
)
def test_a_t5_gets_relative_rates_unless_a_rate_or_an_optimizer_is_named(fine_tune, options, expected, tmp_path):
    training = fine_tune(tmp_path, *options)
    assert tuple(map(training.get, ("optim", "learning_rate", "weight_decay", "adam_beta1"))) == expected


def test_a_resumed_run_keeps_the_sizes_that_it_began_with(fine_tune, tmp_path):
    steady = "training.lr_scheduler_type=constant", "training.keep_best=false", "model.dropout_rate=0"
    fine_tune(tmp_path / "whole", *steady, steps=4)
    fine_tune(tmp_path / "parts", *steady, steps=2)
    fine_tune(tmp_path / "parts", "--resume", steps=4)
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts")), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [[], ["training.optim=adamw_relative"]])
def test_a_resumed_run_keeps_what_its_recipe_leaves_open(fine_tune, optimizer, tmp_path):
    began = fine_tune(tmp_path, *optimizer, "training.learning_rate=1e-4", "training.weight_decay=0.2")
    resumed = fine_tune(tmp_path, "--recipe", "translation-finetune", "--resume", steps=2)
    assert resumed == began | {"max_steps": 2}
