"""T-Attention against transformers' Llama attention: weights, FLOPs and time, with every basis and against length.

    python scripts/benchmarks/mixer_vs_llama.py [shape] [bases] [lengths] [--device cuda --dtype bfloat16] [--json FILE]

shape: the mixer and a whole block, by default at the paper's shape. bases: inference with each other basis.
lengths: one sequence. All is eager, unless --compiled compiles both sides.
Both use SDPA and get their rotary tables ready-made.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from measure import LENGTHS, Row, add_parts, add_run_options, count_flops, report, timed_rows
from torch import nn
from transformers import LlamaConfig, LlamaModel

from modeling_tattention import TAttentionConfig, TAttentionModel
from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.common.operations import position_table
from modeling_tattention.models.mixers.t_attention import BASES

PEER = "Llama's"


class Contender(NamedTuple):
    module: nn.Module
    call: Callable[[Callable], Any]  # takes the module or its compiled form

    def timed(self, backward: bool, compiled: bool) -> Callable[[], object]:
        forward = partial(self.call, torch.compile(self.module, fullgraph=True) if compiled else self.module)
        return partial(with_backward, forward) if backward else torch.no_grad()(forward)


def with_backward(forward: Callable[[], Any]) -> None:
    output = forward()
    output = output[0] if isinstance(output, tuple) else output
    output.backward(output.detach())  # a dense gradient, at no cost


def contenders(args: argparse.Namespace, basis: str, batch: int, length: int) -> dict[str, dict[str, Contender]]:
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    sizes = {"vocab_size": 8, "hidden_size": args.width, "num_attention_heads": args.heads, "num_hidden_layers": 1}
    config = TAttentionConfig(**sizes, basis=basis)
    ours = TAttentionModel(config).to(device, dtype).eval().layers[0]
    llama_sizes = sizes | {"intermediate_size": config.intermediate_size}
    llama = LlamaModel(LlamaConfig.from_dict(llama_sizes)).to(device, dtype).eval()
    with torch.no_grad():  # a new model's basis coefficients are all zero
        for weight in ours.mixer.parameters():
            weight.add_(0.02 * torch.randn_like(weight))

    inputs = torch.randn(batch, length, args.width, device=device, dtype=dtype, requires_grad=True)
    positions, head = torch.arange(length, device=device)[None], args.width // args.heads
    context = MixerContext(positions, rotations={head: position_table(positions, head, config.rope_theta, dtype)})
    rotary = llama.rotary_emb(inputs, positions)

    def call_ours(module: Callable) -> object:
        return module(inputs, context)

    def call_llama(module: Callable) -> object:
        return module(inputs, position_embeddings=rotary, attention_mask=None)

    peer = llama.layers[0]
    return {
        "mixer": {"ours": Contender(ours.mixer, call_ours), "peer": Contender(peer.self_attn, call_llama)},
        "block": {"ours": Contender(ours, call_ours), "peer": Contender(peer, call_llama)},
    }


def pair_rows(
    work: str, pair: dict[str, Contender], args: argparse.Namespace, backward: bool = False, **options: Any
) -> list[Row]:
    torch.compiler.reset()
    calls = {side: contender.timed(backward, args.compiled) for side, contender in pair.items()}
    work += ", forward and backward" if backward else ", inference"
    return timed_rows(work, PEER, calls, args, compiled=args.compiled, **options)


def at_one_shape(args: argparse.Namespace) -> Iterator[Row]:
    pairs = contenders(args, args.basis, args.batch, args.length)
    for backward in (False, True):
        yield from pair_rows("Mixer", pairs["mixer"], args, backward)
    yield from pair_rows("Block", pairs["block"], args)


def with_each_basis(args: argparse.Namespace) -> Iterator[Row]:
    for basis in (name for name in BASES if name != args.basis):
        pair = contenders(args, basis, args.batch, args.length)["mixer"]
        yield from pair_rows(f"Mixer, `{basis}`", pair, args, rounds=args.rounds // 2)


def against_length(args: argparse.Namespace) -> Iterator[Row]:
    for backward in (False, True):
        for length in LENGTHS:
            pair = contenders(args, args.basis, 1, length)["mixer"]
            yield from pair_rows("Mixer on one sequence", pair, args, backward, length=length, rounds=3)


def counts(args: argparse.Namespace) -> dict[str, Any]:
    return {
        part: {
            side: {"weights": sum(weight.numel() for weight in contender.module.parameters())}
            | {"flops": count_flops(contender.timed(False, False))["total"]}
            for side, contender in pair.items()
        }
        for part, pair in contenders(args, args.basis, args.batch, args.length).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"batch": 32, "length": 128, "width": 256, "heads": 2, "rounds": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--basis", default="polynomial", choices=BASES)
    parser.add_argument("--compiled", action="store_true")
    add_run_options(parser)
    rows_of = add_parts(parser, {"shape": at_one_shape, "bases": with_each_basis, "lengths": against_length})
    args = parser.parse_args()
    torch.manual_seed(0)
    report(rows_of(args), args, counts=counts(args))


if __name__ == "__main__":
    main()
