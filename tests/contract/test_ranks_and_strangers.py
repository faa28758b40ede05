"""Two ranks on the CPU, and checkpoints of every origin in the hands of someone without the package.

These share a file since the ranks save the checkpoints under FSDP2, and each new process costs seconds.
"""

import json
import os
import socket
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoTokenizer, pipeline

from modeling_tattention import ReservoirAttentionFeatureExtractor, lora_config
from tests.contract.models import ADDITIONS, build
from tests.contract.ranks import losses, with_shampoo
from tests.support.command import run
from tests.support.forks import forked, running
from tests.support.jobs import ROOT, TASKS, TOKENIZER, job
from tests.support.samples import KINDS, sample

EXACT = ["training.optim=sgd", "training.learning_rate=0.1", "training.per_device_train_batch_size=4"]
# On Linux, torchrun forks its ranks, so that they share one import of the libraries.
TORCHRUN = f"""
import sys, torch.distributed.run
sys.path.insert(0, {str(ROOT)!r})
torch.set_num_threads(1)
import tests.contract.ranks, modeling_tattention.tasks.train
start = "fork" if sys.platform == "linux" else "spawn"
torch.distributed.run.main(["--run-path", "--start-method", start, *sys.argv[1:]])
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def record(folder, model, batch):
    with torch.no_grad():
        logits = model.eval()(**batch).logits
    save_file(
        {name: tensor.clone() for name, tensor in batch.items()} | {"logits": logits}, folder / "expected.safetensors"
    )
    return folder


def deterministic(task, folder):
    """Without dropout, for which each rank draws its own numbers."""
    return [*job(task, folder), *EXACT, f"model.{'classifier' if task == 'classifier' else 'hidden'}_dropout=0"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The folder in which two ranks have worked, and each model after the same steps in this one process."""
    folder, alone = tmp_path_factory.mktemp("ranks"), {}
    for kind in KINDS:
        model, batch = sample(kind)
        model.save_pretrained(folder / kind)
        alone[kind] = model, batch, losses(model, batch, folder / "alone", ranks=1)[1]
    build(ADDITIONS).save_pretrained(folder / "additions")
    commands = [[*deterministic(task, folder), "--output", folder / task] for task in TASKS]
    commands[0] += ["--max-time", "9h"]  # on which the ranks agree in each step
    data = {"lm": ["text.txt"], "translation": ["in.en", "in.fr"], "classifier": ["series.jsonl"]}
    for task in TASKS:
        files = [folder / task, *(folder / name for name in data[task]), folder / f"{task}-tuned"]
        commands.append([ROOT / "scripts" / f"finetune_{task}.py", *files, "--max-steps", 2])
    (folder / "commands.json").write_text(json.dumps([list(map(str, command)) for command in commands]))
    launch = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    forked("-c", TORCHRUN, *launch, ROOT / "tests" / "contract" / "ranks.py", folder, cwd=ROOT, **variables)
    return folder, alone


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_give_the_losses_of_one(ranks, kind, strategy):
    folder, alone = ranks
    expected = alone[kind][2]
    assert expected[-1] < expected[0] - 0.01
    assert json.loads((folder / "losses.json").read_text())[f"{strategy} {kind}"] == pytest.approx(expected, abs=1e-4)


def test_two_ranks_take_shampoos_steps_as_one_does(ranks, tmp_path):
    alone = with_shampoo(build(ADDITIONS), tmp_path, ranks=1)
    ddp, fsdp = (load_file(ranks[0] / f"{name}.safetensors") for name in ("ddp", "fsdp"))
    assert_close([ddp, fsdp], [alone, alone], atol=2e-5, rtol=0)  # a step moves a weight by about 1e-3


@pytest.mark.parametrize("task", TASKS)
def test_the_command_and_its_script_run_on_two_ranks(ranks, task):
    folder = ranks[0]
    before, after = (load_file(folder / name / "model.safetensors") for name in (task, f"{task}-tuned"))
    assert any(not torch.equal(before[name], after[name]) for name in before)
    if task != "translation":  # whose batches are made of pairs of like length, and so depend on their size
        doubled = "training.per_device_train_batch_size=8", "--output", folder / f"{task}-alone"
        assert run(*deterministic(task, folder), *doubled).status == 0
        alone = load_file(folder / f"{task}-alone" / "model.safetensors")
        for name in [name for name in before if name.startswith("novelty.")]:  # a solve magnifies the weights' rounding
            assert_close(before.pop(name), alone.pop(name), atol=1e-4, rtol=1e-3)
        assert_close(before, alone)


def test_accelerate_launches_the_command_on_a_machine_without_a_compiler(tmp_path):
    launch = "-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1, "-m", "modeling_tattention"
    command = *launch, *job("lm", tmp_path), "training.torch_compile=true", "--output", tmp_path / "run", "--json"
    variables = {name: str(tmp_path / name) for name in ("HF_HOME", "CXX", "TORCHINDUCTOR_CACHE_DIR")}
    with running(command, tmp_path, None, os.environ | variables) as process:
        process.join(900)
    printed, said = ((tmp_path / name).read_text(encoding="utf-8") for name in ("stdout", "stderr"))
    assert process.exitcode == 0, said
    assert json.loads(printed) == json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert "running eagerly: no working compiler" in said
    assert "Traceback" not in said


def test_someone_without_the_package_uses_checkpoints_of_every_origin(ranks, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, pad_token="<|endoftext|>")
    folders = [record(ranks[0] / f"fsdp-{kind}", *ranks[1][kind][:2]) for kind in KINDS]
    for kind in KINDS:
        subclass = type("UsersSubclass", (type(ranks[1][kind][0]),), {"__module__": __name__})
        model, batch = sample(kind, subclass, **({} if kind == "reservoir" else {"vocab_size": len(tokenizer)}))
        if kind != "reservoir":
            adapted = peft.get_peft_model(model, lora_config(model, init_lora_weights=False))
            model = adapted.merge_and_unload()
        preprocessor = ReservoirAttentionFeatureExtractor([0, 0], [1, 1]) if kind == "reservoir" else tokenizer
        for part in (model, preprocessor):
            part.save_pretrained(tmp_path / kind)
        folders.append(record(tmp_path / kind, model, batch))

    printed = forked(ROOT / "tests" / "contract" / "stranger.py", *folders, cwd=tmp_path, HF_HOME=str(tmp_path))
    results = json.loads(printed.splitlines()[-1])
    assert len(results) == len(KINDS)
    for folder, (task, example, theirs) in results.items():  # and with the package, what they saved needs no trust
        options = {} if task == "sequence-classification" else {"max_new_tokens": 3, "do_sample": False}
        # Texts and labels are equal. A score is from a kernel here and the plain form there, so it may round apart.
        expected = [pytest.approx(result, abs=1e-6) for result in theirs]
        assert pipeline(task, f"{folder}-tuned", device="cpu")(example, **options) == expected
