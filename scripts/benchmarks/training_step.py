"""A training step of the tiny preset, eager and with compiled blocks, beside the dot_product control.

    python scripts/benchmarks/training_step.py [--device cuda] [--json FILE]

This is what the command's choice to compile rests on. Compilation starts from an empty cache, so the first mixer also
pays the compiler's own start-up. A GPU runs under bf16 autocast, as the command does.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from measure import environment, interleaved_times, seconds

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_preset

MIXERS = ("t_attention", "dot_product")


def training_step(mixer: str, compiled: bool, args: argparse.Namespace) -> Callable[[], object]:
    config = TAttentionConfig(**load_preset(args.preset, "t_attention"), vocab_size=1024, mixers=mixer, use_cache=False)
    with torch.device(args.device):
        model, ids = TAttentionForCausalLM(config), torch.randint(config.vocab_size, (args.batch, args.length))
    for block in model.model.layers if compiled else ():
        block.compile(fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        # New tokens each time: a model that has memorised its batch has subnormal gradients, which slow a CPU down.
        ids.random_(config.vocab_size)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"batch": 8, "length": 128, "rounds": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    device = torch.device(args.device)

    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        calls = {
            f"{mixer}, {mode}": training_step(mixer, mode == "compiled", args)
            for mixer in MIXERS
            for mode in ("eager", "compiled")
        }
        first = {name: seconds(call, device) for name, call in calls.items()}
        times = interleaved_times(calls, device, args.rounds, turn_seconds=0.3)
    results = {name: {"first_step_s": first[name], "step_ms": 1e3 * statistics.median(times[name])} for name in calls}
    conditions = environment(device) | {name: value for name, value in vars(args).items() if name != "json"}
    print(", ".join(f"{name} {value}" for name, value in conditions.items()))
    print("\n| Mixer | First step, s | Later steps, ms |\n|---|---|---|")
    for name, result in results.items():
        print(f"| {name} | {result['first_step_s']:.1f} | {result['step_ms']:.1f} |")
    if args.json:
        args.json.write_text(json.dumps({"conditions": conditions, **results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
