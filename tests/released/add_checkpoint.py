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
from tests.contract.models import build, build_seq2seq, tokens
from tests.models.reservoir import models as reservoirs

CHECKPOINTS = Path(__file__).with_name("checkpoints")


def add_checkpoint(name, settings, head="TAttentionForCausalLM"):
    folder = CHECKPOINTS / name
    folder.mkdir(parents=True)
    sizes, inputs = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}, {"input_ids": tokens(1, 8)}
    if settings.get("match_reach"):  # random ids would hardly match
        inputs["input_ids"] = torch.tensor([[1, 2, 3, 1, 2, 4, 1, 2, 3, 1, 2, 3, 1, 5, 1, 2, 3, 1, 2, 3]])
    if head == "WienerSeq2Seq":
        model, inputs["decoder_input_ids"] = build_seq2seq(sizes | {"decoder_layers": 1} | settings), tokens(1, 5, 2)
    elif head == "ReservoirAttentionClassifier":
        model = reservoirs.build({"num_units": 3, "unit_size": 4} | settings)
        inputs = {model.main_input_name: reservoirs.sequences(model, 2, 8)}
    else:
        model = build(sizes | {"num_hidden_layers": 1} | settings, getattr(modeling_tattention, head))
    model.save_pretrained(folder)
    for source in folder.glob("*.py"):  # it is the installed code that must read the checkpoint
        source.unlink()
    with torch.no_grad():
        save_file(inputs | {"logits": model(**inputs).logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    add_checkpoint(sys.argv[1], json.loads(sys.argv[2]), *sys.argv[3:])
