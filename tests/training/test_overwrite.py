"""An --overwrite that fails leaves the earlier run as it was, and the advice that it prints works."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest
from transformers import Trainer

from modeling_tattention.training.folder import INCOMING, NEW_RUN, RunFolder
from tests.contract.models import build
from tests.support.command import contents, run
from tests.support.jobs import TASKS, job
from tests.support.llamas import new_llama, save

QUICK = "training.eval_strategy=no", "training.save_steps=1"
FULL = OSError(errno.ENOSPC, "No space left on device")


def visible(folder):
    return {path: content for path, content in contents(folder).items() if path.parts[0] != NEW_RUN}


def fail(monkeypatch, owner, name, error=FULL):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    assert run(*job("classifier", folder, steps=3), *QUICK, "--output", folder / "run").status == 0
    return folder / "run"


@pytest.fixture
def folder(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "run")


@pytest.mark.parametrize("task", [*TASKS, "convert"])
@pytest.mark.usefixtures("short_conversions")
def test_each_failure_leaves_the_earlier_run_and_the_new_one_goes_on(task, folder, tmp_path, monkeypatch):
    command = job("lm" if task == "convert" else task, tmp_path, steps=2)
    if task == "convert":
        swap = "--layers", 0, "--set", "data.context_length=8"
        command = ["convert", save(new_llama(), tmp_path / "llama"), *command[2:6], *swap]
    command, before, flag = [*command, *QUICK, "--output", folder], contents(folder), "--overwrite"
    for owner, name, advice in [
        (Trainer, "_save_optimizer_and_scheduler", "run again with --overwrite"),
        (RunFolder, "save_model", "run again with --resume in place of --overwrite"),
        (RunFolder, "save_card", "run again with --resume"),
    ]:
        with monkeypatch.context() as patch:
            fail(patch, owner, name)
            assert advice in run(*command, flag).err.splitlines()[-1]
        assert visible(folder) == before
        flag = advice.split()[3]
    assert run(*command, flag).status == 0
    assert "max_steps: 2" in (folder / "training_recipe.yaml").read_text()
    assert "# run\n" in (folder / "README.md").read_text()
    assert {path.name for path in folder.glob("checkpoint-*")} <= {"checkpoint-1", "checkpoint-2"}
    assert [path.name for path in folder.glob(".*")] == [".tattention-files"]
    assert (folder / "preprocessor_config.json").exists() == (task == "classifier")


def test_after_ctrl_c_the_new_run_resumes_to_the_files_of_an_unbroken_one(folder, tmp_path, ctrl_c_in_step):
    command, before = [*job("lm", tmp_path, steps=2), *QUICK], contents(folder)
    run(*command, "--output", whole := tmp_path / "whole" / "run")
    ctrl_c_in_step(1)
    assert run(*command, "--output", folder, "--overwrite").err.endswith("--resume in place of --overwrite\n")
    assert visible(folder) == before
    assert run("train", "lm", "--output", folder, "--resume").status == 0
    assert contents(folder).keys() == contents(whole).keys()
    for name in ("model.safetensors", "training_recipe.yaml", "metrics.json", "README.md"):
        assert (folder / name).read_bytes() == (whole / name).read_bytes()


def test_a_finished_run_keeps_its_recipe_until_training_on_has_given_a_new_model(folder, ctrl_c_in_step):
    resume, recipe = ["train", "classifier", "--output", folder, "--resume"], folder / "training_recipe.yaml"
    before = recipe.read_text()
    ctrl_c_in_step(4)
    assert "stopped at step 4 of 5" in run(*resume, "--max-steps", 5).err
    assert recipe.read_text() == before
    assert run(*resume).status == 0
    assert recipe.read_text() == before.replace("max_steps: 3", "max_steps: 5")
    assert [path.name for path in folder.glob(".*")] == [".tattention-files"]


def test_a_fit_without_steps_leaves_no_trace_when_it_fails(folder, tmp_path, monkeypatch):
    series = job("classifier", tmp_path)[4:9]
    ridge, before = ["train", "classifier", *series, "--output", folder, "--overwrite"], contents(folder)
    for error, said in ((FULL, "run again with --overwrite"), (KeyboardInterrupt(), "interrupted")):
        with monkeypatch.context() as patch:
            fail(patch, RunFolder, "save_metrics", error)
            assert said in run(*ridge).err.splitlines()[-1]
        assert contents(folder) == before
    assert run(*ridge).status == 0
    assert not [*folder.glob("checkpoint-*"), *folder.glob("loss.png")]


def test_moving_the_files_is_undone_after_a_failure_and_completed_after_a_kill(folder, tmp_path, monkeypatch):
    model, replace, killed = build({}), Path.replace, []
    for path in folder.rglob("*.py"):  # fewer files to move
        path.unlink()
    monkeypatch.setattr("modeling_tattention.models.common.source.flat_source", lambda _: {})
    before = contents(folder)

    def failing(source, target):
        if next(moves) == 0:
            killed.append(shutil.copytree(folder, tmp_path / f"killed-{len(killed)}"))
            raise KeyboardInterrupt
        return replace(source, target)

    while True:
        moves = itertools.count(-len(killed))
        try:
            with monkeypatch.context() as patch, (new := RunFolder(folder).for_run(resume=False)).locked():
                new.save_model(model, model.generation_config)
                patch.setattr(Path, "replace", failing)
            break
        except KeyboardInterrupt:
            assert contents(folder) == before
    assert len(killed) > 10
    for copy in killed[1:]:
        assert (copy / INCOMING).exists()
        assert not (copy / "config.json").exists() or copy == killed[1], "no mixture can be loaded"
        RunFolder(copy).for_run(resume=True)
        assert contents(copy) == contents(folder)
    assert {path.name for path in folder.glob("[!.]*")} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
