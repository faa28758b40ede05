"""What each of two ranks does under torchrun: ranks.py FOLDER"""

import json
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from modeling_tattention import Shampoo, TAttentionForCausalLM
from tattention_cli.main import main
from tests.contract.models import ADDITIONS, build, tokens
from tests.support.samples import KINDS, sample


def losses(model, batch, folder, ranks):
    """Three steps of the stock Trainer on one batch, with plain SGD, which shows a gradient of the wrong size."""
    options = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, "max_steps": 3, "logging_steps": 1}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=4 // ranks, use_cpu=True, save_strategy="no", disable_tqdm=True, **options
    )
    trainer = Trainer(model, arguments, train_dataset=[{name: batch[name][i] for name in batch} for i in range(4)])
    trainer.train()
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_shampoo(model, folder, ranks):
    """The whole weights after four steps."""
    options = {"learning_rate": 4e-3, "max_steps": 4, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=4 // ranks, **options)
    examples = [{"input_ids": ids, "labels": ids} for ids in tokens(4, 24)]
    trainer = Trainer(model, arguments, train_dataset=examples, optimizer_cls_and_kwargs=Shampoo.for_trainer(arguments))
    trainer.train()
    return {name: (w.full_tensor() if isinstance(w, DTensor) else w).detach() for name, w in model.named_parameters()}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    dist.init_process_group("gloo")
    for kind in KINDS:
        model, batch = sample(kind)
        trainer, results[f"ddp {kind}"] = losses(model, batch, folder / "ddp", ranks=2)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    for command in json.loads((folder / "commands.json").read_text()):
        if command[0] == "train":
            assert main(command) == 0
        else:
            sys.argv = command
            runpy.run_path(command[0], run_name="__main__")
        dist.barrier()
    for kind in KINDS:
        model, batch = sample(kind)
        sharded = type(model).from_pretrained(folder / kind, distributed_config=DistributedConfig(fsdp_size=2))
        assert all(isinstance(weight, DTensor) for weight in sharded.parameters())
        trainer, results[f"fsdp {kind}"] = losses(sharded, batch, folder / f"fsdp-{kind}", ranks=2)
        trainer.save_model()
    weights = {"ddp": with_shampoo(build(ADDITIONS), folder / "shampoo-ddp", ranks=2)}
    sharding = DistributedConfig(fsdp_size=2)
    sharded = TAttentionForCausalLM.from_pretrained(folder / "additions", distributed_config=sharding)
    weights["fsdp"] = with_shampoo(sharded, folder / "shampoo-fsdp", ranks=2)
    if dist.get_rank() == 0:
        for name in weights:
            save_file(weights[name], folder / f"{name}.safetensors")
        (folder / "losses.json").write_text(json.dumps(results))
    dist.destroy_process_group()
