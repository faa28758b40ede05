"""Whole folders from the release with format 2. Never regenerated: a failure means a break.

runs/v2.tar.xz holds data, runs of four steps with their checkpoint of step 2, fitted reservoirs, two exports, a recipe
as a user writes it with its run, and in expected.json what the commands printed. `reading-2` and `reading-3` are one
classifier under each reading of a table's header.
"""

import json
from pathlib import Path

import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from modeling_tattention.models.common.source import flat_source
from tests.support.command import run, weights

RUNS = ["lm", "lm-chat", "lm-adamw", "lm-tuned", "translation", "classifier-text", "classifier-gradient"]


def assert_same(now, then):
    """The keys that a later release adds to a result do not count."""
    if isinstance(then, dict):
        for key in then:
            assert_same(now[key], then[key])
    else:
        assert now == (pytest.approx(then, rel=1e-4, abs=1e-5) if isinstance(then, float) else then)


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_resumes_to_the_releases_own_weights(name, unpack):
    unpack("v2")
    folder = Path(name)
    unbroken = {key: weight.clone() for key, weight in weights(folder).items()}
    for result in ("model.safetensors", "config.json", "metrics.json", "README.md"):
        (folder / result).unlink()
    outcome = run("train", name.partition("-")[0], "--output", folder, "--resume", "--device", "cpu")
    assert outcome.status == 0, outcome.err
    resumed = {key: weight for key, weight in weights(folder).items() if not key.startswith("novelty.")}  # it is newer
    assert_close(resumed, unbroken, atol=2e-5, rtol=0)  # a step moves a weight by 1e-4 or more


@pytest.mark.parametrize(("recipe", "name"), [("written.yaml", "written"), ("lm/training_recipe.yaml", "lm")])
def test_a_recipe_gives_the_model_that_it_gave(recipe, name, unpack):
    unpack("v2")
    outcome = run("train", "lm", "--recipe", recipe, "--output", "again", "--device", "cpu")
    assert outcome.status == 0, outcome.err
    assert_close(weights(Path("again")), weights(Path(name)), atol=2e-5, rtol=0)


def test_the_commands_print_what_they_did(unpack):
    for command, printed in unpack("v2")["printed"].items():
        now = run(*command.split(), "--device", "cpu", *["--no-heal"] * command.startswith("generate")).out
        if command.endswith("--json"):
            for line, then in zip(now.splitlines(), printed.splitlines(), strict=True):
                assert_same(json.loads(line), json.loads(then))
        else:
            assert now == printed, command


def test_saving_over_a_checkpoint_replaces_its_source_and_nothing_else(unpack):
    unpack("v2")
    Path("lm/mine.py").write_text("# Mine.")
    AutoModelForCausalLM.from_pretrained("lm").save_pretrained("lm")
    assert {path.name for path in Path("lm").glob("*.py")} == {*flat_source("t_attention"), "mine.py"}
