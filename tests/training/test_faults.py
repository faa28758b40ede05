"""Kills, a full disk, damaged files and a loss gone NaN: nothing good is lost, and resuming repeats an unbroken run."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import Trainer

from tests.support.command import assert_refused, contents, run
from tests.support.forks import forked
from tests.support.jobs import ROOT, TASKS, job

on_unix = pytest.mark.skipif(os.name == "nt", reason="needs fork, and limits on a process's resources")
SAVING = "training.save_steps=2", "training.eval_strategy=no"


class Job:
    def __init__(self, task, folder):
        self.arguments, self.unbroken = [*job(task, folder, steps=6), *SAVING], folder / "unbroken"
        assert self.run(self.unbroken).status == 0

    def run(self, output, *flags):
        return run(*self.arguments, "--output", output, *flags)

    def assert_resumes(self, output):
        outcome = self.run(output, "--resume")
        if not (output / "training_recipe.yaml").exists():  # the run had not yet recorded anything
            assert_refused(outcome, "leave out --resume")
            outcome = self.run(output)
        assert outcome.status == 0, (output, outcome.err)
        assert_close(*(load_file(path / "model.safetensors") for path in (output, self.unbroken)), atol=0, rtol=0)
        assert not list(output.glob(".saving-*"))
        return outcome


@pytest.fixture(scope="module", params=TASKS)
def training(request, tmp_path_factory):
    return Job(request.param, tmp_path_factory.mktemp(request.param))


def before_step(monkeypatch, step, action):
    training_step = Trainer.training_step

    def disturbed(self, model, *args, **kwargs):
        if self.state.global_step + 1 == step:
            action(model)
        return training_step(self, model, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", disturbed)


@on_unix
def test_a_run_killed_at_any_moment_resumes(tmp_path):
    training = Job("lm", tmp_path)
    forked(ROOT / "tests" / "training" / "killer.py", tmp_path, 4, *training.arguments, CUDA_VISIBLE_DEVICES="")
    killed = sorted(tmp_path.glob("killed-*"))
    assert any(not list(folder.glob("*/trainer_state.json")) for folder in killed), "before any checkpoint"
    assert any(list(folder.glob(".saving-*/*")) for folder in killed), "while saving the finished model"
    for folder in killed:
        training.assert_resumes(folder)


@on_unix
@pytest.mark.parametrize("share_of_the_weights", [0.5, 1.2], ids=["weights", "optimizer"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(training, share_of_the_weights, tmp_path, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (training.unbroken / "checkpoint-6" / "model.safetensors").stat().st_size
    limit = int(share_of_the_weights * size), limits[1]
    with monkeypatch.context() as patch:
        # Some source files are larger than these weights.
        patch.setattr("modeling_tattention.models.common.source.flat_source", lambda _: {})
        before_step(patch, 3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
        try:
            outcome = training.run(tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 1
    assert "is the disk full?" in outcome.err.splitlines()[-1]
    assert (tmp_path / "checkpoint-4" / "optimizer.pt").exists() == (share_of_the_weights > 1)
    training.assert_resumes(tmp_path)


def test_a_loss_gone_nan_is_named_and_leaves_the_last_checkpoint(training, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda model: next(model.parameters()).data.fill_(torch.nan))
        outcome = training.run(tmp_path)
    assert outcome.status == 1
    assert "training diverged" in outcome.err.splitlines()[-1]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    training.assert_resumes(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_a_truncated_file_is_named_and_an_earlier_checkpoint_is_used(training, name, tmp_path):
    folder = shutil.copytree(training.unbroken, tmp_path / "run")
    (folder / "model.safetensors").unlink()
    os.truncate(folder / "checkpoint-6" / name, 3000)
    assert f"{name} is missing, damaged or cut short; going on from step 4" in training.assert_resumes(folder).err

    for path in folder.rglob(name):
        os.truncate(path, path.stat().st_size - 1)
    before = contents(folder)
    assert_refused(training.run(folder, "--resume"), "no earlier checkpoint")
    assert contents(folder) == before
    if name == "model.safetensors":
        target = ["--data-target", training.arguments[7]] if "translation" in training.arguments else []
        assert_refused(run("evaluate", folder, "--data", training.arguments[5], *target), "cannot load the model")


def test_resuming_without_the_optimizers_state_is_refused_unless_no_step_is_left(tmp_path):
    arguments = *job("lm", tmp_path, steps=1), "--output", tmp_path / "run"
    run(*arguments)
    (tmp_path / "run" / "checkpoint-1" / "optimizer.pt").unlink()
    assert run(*arguments, "--resume").status == 0
    outcome = run(*arguments, "--resume", "--max-steps", 2)
    assert (outcome.status, "checkpoint-1 has no optimizer state" in outcome.err) == (1, True)
