"""Saves a tiny checkpoint with the outputs that every later release must reproduce.

    python -m tests.released.add_checkpoint NAME '{"mixers": "dot_product"}' [HEAD]

Add one for each new model, mixer, basis or format version. An existing one is never made again.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import modeling_tattention
from tests.contract.models import build, tokens

CHECKPOINTS = Path(__file__).with_name("checkpoints")


def add_checkpoint(name, settings, head="TAttentionForCausalLM"):
    folder = CHECKPOINTS / name
    folder.mkdir(parents=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model, input_ids = build(sizes | settings, getattr(modeling_tattention, head)), tokens(1, 8)
    model.save_pretrained(folder)
    for source in folder.glob("*.py"):  # it is the installed code that must read the checkpoint
        source.unlink()
    with torch.no_grad():
        save_file({"input_ids": input_ids, "logits": model(input_ids).logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    add_checkpoint(sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:])
