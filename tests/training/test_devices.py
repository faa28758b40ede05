"""`--device`, with a GPU played by the test."""

from unittest.mock import Mock

import pytest
import torch
from transformers import Trainer, TrainingArguments

from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.training import placement
from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.devices import CPU, choose_device
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
from tests.support.gpus import pretend
from tests.support.jobs import job, script
from tests.support.samples import sample

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")
on_a_cpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="Trainer would find the real GPU")


@pytest.fixture
def machine(monkeypatch):
    return lambda kind, count=1, version="2.13.0": pretend(monkeypatch, kind, count, version)


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """Every run is long enough for a trial, in which a step takes 1 s on the CPU and `trial.gpu` on the GPU."""

    def seconds(device, model, batch):
        placement.try_step(model, batch)
        return 1 if device == CPU else timer.gpu

    monkeypatch.setattr(placement, "_seconds_on", timer := Mock(side_effect=seconds))
    monkeypatch.setattr(placement, "LONG_WORK", 0)
    monkeypatch.setattr(placement, "cached_assets_path", lambda *_: tmp_path)
    return timer


@pytest.fixture
def two_gpus(machine, monkeypatch):
    """Trainer counts them too. Returns the arguments of the Trainers that are built, which stop there."""
    machine("cuda", 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(Trainer, "__init__", built := Mock(side_effect=KeyboardInterrupt))
    return lambda: next(one for one in built.call_args.args if isinstance(one, TrainingArguments))


def unplaced(task, folder, steps=1):
    return [*(word for word in job(task, folder, steps) if word != "training.use_cpu=true"), "--output", folder / "run"]


@pytest.mark.parametrize(
    ("kind", "version", "name", "chosen"),
    [
        (None, "2.13.0", "auto", "cpu"),
        ("cuda", "2.11.0", "auto", "cuda"),
        ("cuda", "2.13.0", "cpu", "cpu"),
        ("cuda", "2.13.0", "cuda:1", "cuda:1"),
        ("mps", "2.13.0", "auto", "mps"),
        ("mps", "2.12.1", "auto", "cpu"),
        ("mps", "2.9.0", "auto", "cpu"),
    ],
)
def test_the_choice(machine, kind, version, name, chosen):
    machine(kind, 2, version)
    assert choose_device(name) == torch.device(chosen)


def test_a_device_that_computes_wrongly_is_refused(machine):
    machine("mps", version="2.12.1")
    with pytest.raises(InputError, match="upgrade torch, or pass --device cpu"):
        choose_device("mps")


@pytest.mark.parametrize("name", ["cuda:2", "mps", "gpu", "meta", ""])
def test_an_absent_device_is_refused_with_those_that_are_there(machine, name):
    machine("cuda", 2)
    with pytest.raises(InputError, match=r"choose from auto, cpu, cuda, cuda:0, cuda:1$"):
        choose_device(name)


def test_trainer_is_never_given_more_gpus_than_were_named(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES=1"):
        training_arguments({}, tmp_path, torch.device("cuda:1"))


@on_a_cpu
def test_one_process_takes_one_of_several_gpus_and_says_how_to_take_all(machine, monkeypatch, tmp_path):
    machine("cuda", 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert TrainingArguments(tmp_path, per_device_train_batch_size=12).train_batch_size == 24
    args = training_arguments({"per_device_train_batch_size": 12}, tmp_path, torch.device("cuda"))
    assert (args.n_gpu, args.train_batch_size, args.accelerator_config.non_blocking) == (1, 12, True)
    outcome = run(*unplaced("lm", tmp_path), "--device", "cuda")
    assert outcome.status == 0
    assert "one of 2 GPUs; to use them all, start `torchrun --nproc-per-node 2 -m modeling_tattention" in outcome.err


@on_a_cpu
def test_the_script_takes_one_of_several_gpus(corpus, trained, two_gpus, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        script("finetune_lm.py", trained[0], corpus, tmp_path / "out")
    assert (two_gpus().n_gpu, two_gpus().train_batch_size) == (1, 8)
    assert "one of 2 GPUs" in capsys.readouterr().err


@pytest.mark.parametrize(("task", "reason"), [("lm", placement.SHORT), ("classifier", placement.RESERVOIR)])
def test_a_short_run_and_a_reservoir_stay_on_the_cpu(task, reason, machine, tmp_path):
    machine("mps")
    outcome = run(*unplaced(task, tmp_path))
    assert f"running on cpu, since {reason}" in outcome.err
    assert load_recipe(tmp_path / "run" / "training_recipe.yaml").training["use_cpu"] is True


@on_a_cpu
@pytest.mark.parametrize(
    ("task", "gpu", "device"),
    [("lm", 0.5, "mps"), ("lm", 2, "cpu"), ("translation", 0.5, "mps"), ("texts", 0.5, "mps")],
)
def test_a_trial_chooses_once_and_a_resumed_or_repeated_run_keeps_to_it(
    task, gpu, device, machine, trial, trained, tmp_path
):
    machine("mps")
    if task == "texts":
        (tmp_path / "texts.csv").write_text("text,label\n" + "".join(f"the cat {n},{'ab'[n % 2]}\n" for n in range(20)))
        arguments = "train", "classifier", "--model", trained[0], "--train", tmp_path / "texts.csv", "--max-steps", 1
        arguments += "--output", tmp_path / "run"
    else:
        arguments = unplaced(task, tmp_path)
    trial.gpu = gpu
    assert f"running on {device}, since in a trial, a step on mps took {gpu:.2f}" in run(*arguments).err
    trial.gpu = 1 / gpu
    for how in (["--resume", "--max-steps", 2], ["--overwrite"]) if task == "lm" else ():
        outcome = run(*arguments, *how)
        assert (outcome.status, f"steps on {device}" in outcome.err) == (0, True)
    assert trial.call_count == 2
    assert load_recipe(tmp_path / "run" / "training_recipe.yaml").training["use_cpu"] is (device == "cpu")


@pytest.mark.parametrize(
    ("kind", "large", "tokens", "device"),
    [
        ("t_attention", 1e9, 0, "cpu"),
        ("t_attention", 1e9, 1e3, "cpu"),
        ("t_attention", 1e9, 1e9, "mps"),
        ("t_attention", 1, 0, "mps"),
        ("reservoir", 1, 1e9, "cpu"),
    ],
)
def test_a_model_answers_on_a_gpu_if_it_is_large_or_has_much_to_read(kind, large, tokens, device, machine, monkeypatch):
    machine("mps")
    monkeypatch.setattr(placement, "LARGE_MODEL", large)
    model = sample(kind)[0]
    model.to = lambda chosen: chosen.type
    assert placement.placement("auto")(model, tokens) == device
    assert [placement.placement(name)(model, tokens) for name in ("cpu", "mps")] == ["cpu", "mps"]


@pytest.mark.parametrize("command", ["generate --max-new-tokens 1", "evaluate --data TEXT"])
def test_a_command_says_where_it_runs(command, machine, trained, corpus):
    machine("cuda")
    name, *flags = (corpus if word == "TEXT" else word for word in command.split())
    outcome = run(name, trained[0], *flags)
    assert (outcome.status, "running on cpu, since" in outcome.err) == (0, True)


def test_a_comparison_stays_where_it_began(machine, trial, corpus, tmp_path, monkeypatch):
    machine("mps")
    sizes = "model.hidden_size=16", "model.num_hidden_layers=1"
    arguments = "compare", "--train", corpus, "--output", tmp_path / "out", "--max-steps", 1, "--seeds", 1
    arguments += "--reference-set", *sizes, "--set", *sizes, "data.context_length=16"
    trial.gpu = 2
    assert "running on cpu, since in a trial" in run(*arguments).err
    assert "running on cpu, since the comparison began there" in run(*arguments).err


def test_trainer_does_not_compile_for_mps(tmp_path):
    options = {"torch_compile_backend": "eager"}
    assert not training_arguments(options, tmp_path, torch.device("mps")).torch_compile
    assert training_arguments(options, tmp_path, torch.device("cpu")).torch_compile


@pytest.mark.parametrize(
    "command",
    [
        *(f"train {task} --train x --output OUT" for task in ("lm", "translation", "classifier")),
        "evaluate MODEL --data x",
        "generate MODEL",
        "translate MODEL",
        "classify MODEL x",
        "convert MODEL --output OUT",
        "convert MODEL --output OUT --layers 0",
        "curves travel MODEL --word a --sentence a --output PICTURE",
        "plot attention MODEL --text a --output PICTURE",
        "plot projections MODEL --output PICTURE",
    ],
)
def test_every_command_that_runs_a_model_takes_a_device(command, trained, tmp_path):
    paths = {"MODEL": trained[0], "OUT": tmp_path / "out", "PICTURE": tmp_path / "picture.png"}
    assert_refused(run(*(paths.get(word, word) for word in command.split()), "--device", "cuda:99"), "--device cuda:99")
    assert not list(tmp_path.iterdir())
