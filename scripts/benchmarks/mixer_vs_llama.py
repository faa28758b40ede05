"""T-Attention against transformers' Llama: weights, FLOPs and time, for the mixer and for a whole block.

    python scripts/benchmarks/mixer_vs_llama.py [--device cuda --dtype bfloat16] [--json FILE]

The default shape is the paper's. Both sides use SDPA and get their rotary tables ready-made.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measure import add_run_options, compare, count_flops, environment, interleaved_times
from torch import nn
from transformers import LlamaConfig, LlamaModel

from modeling_tattention import TAttentionConfig, TAttentionModel
from modeling_tattention.layer_context import MixerContext
from modeling_tattention.ops_position import position_table

MODES = ("compiled", "eager", "training, compiled", "training, eager")  # training: forward and backward
Contender = tuple[nn.Module, Callable[[Callable], object]]  # a module, and how to call it or its compiled form


def contenders(args: argparse.Namespace) -> dict[str, dict[str, Contender]]:
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    sizes = {"vocab_size": 8, "hidden_size": args.width, "num_attention_heads": args.heads, "num_hidden_layers": 1}
    config = TAttentionConfig(**sizes, basis=args.basis)
    ours = TAttentionModel(config).to(device, dtype).eval()
    llama_sizes = sizes | {"intermediate_size": config.intermediate_size}
    llama = LlamaModel(LlamaConfig.from_dict(llama_sizes)).to(device, dtype).eval()
    with torch.no_grad():  # a new model's basis coefficients are all zero
        for weight in ours.layers[0].mixer.parameters():
            weight.add_(0.02 * torch.randn_like(weight))

    inputs = torch.randn(args.batch, args.length, args.width, device=device, dtype=dtype, requires_grad=True)
    positions, head = torch.arange(args.length, device=device)[None], args.width // args.heads
    context = MixerContext(positions, rotations={head: position_table(positions, head, config.rope_theta, dtype)})
    rotary = llama.rotary_emb(inputs, positions)

    def call_ours(module: Callable) -> object:
        return module(inputs, context)

    def call_llama(module: Callable) -> object:
        return module(inputs, position_embeddings=rotary, attention_mask=None)

    return {
        "mixer": {"ours": (ours.layers[0].mixer, call_ours), "llama": (llama.layers[0].self_attn, call_llama)},
        "block": {"ours": (ours.layers[0], call_ours), "llama": (llama.layers[0], call_llama)},
    }


@torch.enable_grad()
def with_backward(call: Callable[[], Any]) -> None:
    output = call()
    output = output[0] if isinstance(output, tuple) else output
    output.backward(output.detach())  # a dense gradient, at no cost


@torch.no_grad()
def measure_pair(pair: dict[str, Contender], args: argparse.Namespace, backward: bool) -> dict[str, Any]:
    calls: dict[str, Callable[[], object]] = {}
    for side, (module, call) in pair.items():
        calls[f"eager {side}"] = partial(call, module)
        calls[f"compiled {side}"] = partial(call, torch.compile(module, fullgraph=True))
        torch.testing.assert_close(calls[f"compiled {side}"](), calls[f"eager {side}"](), atol=0.05, rtol=0.02)
    if backward:
        calls |= {f"training, {name}": partial(with_backward, call) for name, call in calls.items()}
    times = interleaved_times(calls, torch.device(args.device), args.rounds)
    return {
        "weights": {side: sum(weight.numel() for weight in module.parameters()) for side, (module, _) in pair.items()},
        "flops": {side: count_flops(calls[f"eager {side}"]) for side in pair},
        **{mode: compare(times[f"{mode} ours"], times[f"{mode} llama"]) for mode in MODES if f"{mode} ours" in times},
    }


def table_rows(part: str, result: dict[str, Any]) -> list[str]:
    weights, flops = result["weights"], {side: count["total"] / 1e9 for side, count in result["flops"].items()}
    rows = [
        f"weights | {weights['ours']:,} | {weights['llama']:,} | {weights['ours'] / weights['llama']:.3f}",
        f"GFLOPs | {flops['ours']:.3f} | {flops['llama']:.3f} | {flops['ours'] / flops['llama']:.3f}",
    ]
    for mode in filter(result.__contains__, MODES):
        row = "{ours_ms:.3g} | {peer_ms:.3g} | {ratio:.2f} ({ratio_q1:.2f} to {ratio_q3:.2f})".format(**result[mode])
        rows.append(f"{mode}, ms | {row}")
    return [f"| {part} | {row} |" for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"batch": 32, "length": 128, "width": 256, "heads": 2, "rounds": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--basis", default="polynomial")
    add_run_options(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    results = {part: measure_pair(pair, args, part == "mixer") for part, pair in contenders(args).items()}
    settings = {name: value for name, value in vars(args).items() if name != "json"}
    conditions = environment(torch.device(args.device)) | settings
    print(", ".join(f"{name} {value}" for name, value in conditions.items()))
    print("\n| Part | Measure | T-Attention | Llama | Ratio (quartiles) |\n|---|---|---|---|---|")
    print("\n".join(row for part, result in results.items() for row in table_rows(part, result)))
    if args.json:
        args.json.write_text(json.dumps({"conditions": conditions, **results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
