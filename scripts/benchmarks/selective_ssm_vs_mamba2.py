"""The state-space mixers against transformers' Mamba-2 mixer, against length, and in decoding.

    python scripts/benchmarks/selective_ssm_vs_mamba2.py [peer] [length] [decoding] [--device cuda] [--json FILE]

peer: forward and backward, eager. Mamba-2 has our weights, and is timed at each chunk size; ours keeps its default.
length: forward and backward of each of our mixers, in microseconds a token.
decoding: one cached step of a whole model of six layers, after a short and after a long prompt.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import compare, environment, interleaved_times
from torch import Tensor, nn
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.common.mixing import MixerContext

MIXERS = "selective_ssm", "ssm"
PROMPTS = 100, 16_000


def new_model(mixer: str, args: argparse.Namespace, layers: int) -> Any:
    sizes = {"vocab_size": 1024, "hidden_size": args.width, "selective_ssm_state_size": args.state_size}
    config = TAttentionConfig.from_dict(sizes | {"mixers": mixer, "num_hidden_layers": layers})
    return nn.Module.to(TAttentionForCausalLM(config), args.device)


def as_mamba2(ours: Any, chunk_size: int) -> Mamba2Mixer:
    """transformers' mixer with the sizes and the weights of a selective_ssm mixer."""
    config, heads = ours.config, len(ours.skip)
    sizes = {"hidden_size": config.hidden_size, "expand": config.selective_ssm_expand, "n_groups": 1}
    sizes |= {"num_heads": heads, "head_dim": len(ours.output_norm) // heads, "conv_kernel": ours.kernel_size}
    sizes |= {"state_size": config.selective_ssm_state_size, "layer_norm_epsilon": config.rms_norm_eps}
    peer = Mamba2Mixer(Mamba2Config(**sizes, chunk_size=chunk_size), layer_idx=0)
    weights = {"in_proj.weight": ours.in_proj.weight, "out_proj.weight": ours.out_proj.weight}
    weights |= {"conv1d.weight": ours.kernel_weight.flip(0).T[:, None], "conv1d.bias": ours.kernel_bias}
    weights |= {"dt_bias": ours.step_bias, "A_log": ours.log_rate_bias, "D": ours.skip, "norm.weight": ours.output_norm}
    peer.load_state_dict(weights)
    return peer.to(ours.skip.device)


def training_pass(mixer: nn.Module, inputs: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    """A call that computes every gradient, and gives the output and the input's gradient."""
    context, output_grad = MixerContext(torch.arange(inputs.shape[1])[None]), inputs.detach().flip(1)

    def call() -> tuple[Tensor, Tensor]:
        output = mixer(inputs) if isinstance(mixer, Mamba2Mixer) else mixer(inputs, context)[0]
        return output, torch.autograd.grad(output, [inputs, *mixer.parameters()], output_grad)[0]

    return call


def random_inputs(length: int, args: argparse.Namespace) -> Tensor:
    return torch.randn(args.batch, length, args.width, device=args.device, requires_grad=True)


def against_mamba2(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    ours, results = new_model("selective_ssm", args, 1).model.layers[0].mixer, {}
    for length in args.peer_lengths:
        inputs = random_inputs(length, args)
        peers = {str(size): training_pass(as_mamba2(ours, size), inputs) for size in args.chunk_sizes}
        calls: dict[str, Callable[[], object]] = {"ours": training_pass(ours, inputs), **peers}
        torch.testing.assert_close(calls["ours"](), calls[str(args.chunk_sizes[0])](), atol=1e-4, rtol=1e-3)
        rounds = args.rounds * (4 if length < 1024 else 1)  # short calls are noisier
        times = interleaved_times(calls, inputs.device, rounds)
        medians = {size: 1e3 * statistics.median(times[size]) for size in peers}
        best = min(medians, key=lambda size: medians[size])
        by_size = {f"peer_ms_at_{size}": median for size, median in medians.items()}
        results[f"{length} tokens"] = compare(times["ours"], times[best]) | {"peer_chunk_size": int(best)} | by_size
    return results


def against_length(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    results = {}
    for name in MIXERS:
        mixer = new_model(name, args, 1).model.layers[0].mixer
        calls: Any = {length: training_pass(mixer, random_inputs(length, args)) for length in args.lengths}
        times = interleaved_times(calls, torch.device(args.device), args.rounds)
        results[name] = {f"us_at_{n}": 1e6 * statistics.median(times[n]) / (args.batch * n) for n in calls}
    return results


@torch.no_grad()
def decoding(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    results = {}
    for name in MIXERS:
        model, calls = new_model(name, args, 6).eval(), {}
        for length in PROMPTS:
            prompt = torch.randint(1024, (1, length), device=args.device)
            calls[str(length)] = partial(model, prompt[:, -1:], cache=model(prompt, logits_to_keep=1).cache)
        short, long = interleaved_times(dict(calls), torch.device(args.device), 4 * args.rounds, 0.02).values()
        result = compare(long, short)
        results[name] = {f"ms_at_{PROMPTS[0]}": result.pop("peer_ms"), f"ms_at_{PROMPTS[1]}": result.pop("ours_ms")}
        results[name] |= result
    return results


PARTS = {"peer": against_mamba2, "length": against_length, "decoding": decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="any of peer, length and decoding (default: all)")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--state-size", type=int, default=64, help="of the selective mixer")
    parser.add_argument("--peer-lengths", type=int, nargs="+", default=[256, 4096])
    parser.add_argument("--chunk-sizes", type=int, nargs="+", default=[16, 32, 64, 128], help="of Mamba-2")
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024, 4096, 16384])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}: choose from {', '.join(PARTS)}")

    torch.manual_seed(0)
    settings = {name: getattr(args, name) for name in ("batch", "width", "state_size", "rounds")}
    results: dict[str, Any] = {"conditions": environment(torch.device(args.device)) | settings}
    print(", ".join(f"{name} {value}" for name, value in results["conditions"].items()))
    for part in args.parts or PARTS:
        rows = results[part] = PARTS[part](args)
        columns = list(next(iter(rows.values())))
        print(f"\n| {part} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(f'{value:.4g}' for value in row.values())} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
