import pytest
import torch
from torch.torch_version import TorchVersion

from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.devices import choose_device
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run


@pytest.fixture
def machine(monkeypatch):
    def pretend(kind, count=1, version="2.13.0"):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: kind and torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count if kind else 0)
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))

    return pretend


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


def test_trainer_is_never_given_more_gpus_than_were_named(machine, tmp_path):
    machine("cuda", 2)
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES=1"):
        training_arguments({}, tmp_path, torch.device("cuda:1"))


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
