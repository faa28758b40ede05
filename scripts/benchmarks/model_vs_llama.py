"""A whole T-Attention model against transformers' Llama of the same sizes: training, generation and memory.

    python scripts/benchmarks/model_vs_llama.py [training] [generation] [lengths] [--preset base] [--json FILE]

Llama has as many key-value heads as heads. Compiled, both sides compile each block, as the command does. Generation is
greedy and eager, and makes 64 tokens after 128. lengths: 16 decoding steps, on a copy of a filled cache.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from measure import LENGTHS, Row, add_parts, add_run_options, report, timed_rows
from transformers import LlamaConfig, LlamaForCausalLM

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_preset

SHARED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
PROMPT, NEW, LONG, STEPS = 128, 64, 2048, 16
TRAINING_TARGET, GENERATION_TARGETS = 0.80, {"paper": 0.90, "base": 0.88}


def our_model(args: argparse.Namespace, **fields: Any) -> Any:
    config = TAttentionConfig(**{"vocab_size": 1024} | load_preset(args.preset, "t_attention") | fields)
    return torch.nn.Module.to(TAttentionForCausalLM(config), args.device, getattr(torch, args.dtype))


def models(args: argparse.Namespace) -> dict[str, Any]:
    ours = our_model(args)
    sizes = {name: getattr(ours.config, name) for name in SHARED} | {"tie_word_embeddings": True, "eos_token_id": None}
    llama: Any = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"max_position_embeddings": 2 * max(LENGTHS)}))
    return {"ours": ours, "peer": llama.to(ours.device, ours.dtype)}


def random_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    """New ones each time: a model that has memorised its batch has subnormal gradients, which slow a CPU down."""
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def training_step(
    model: Any, batch: int, length: int, compiled: bool = False, autocast: bool = False
) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    for block in model.model.layers if compiled else ():
        block.compile(fullgraph=True)

    def step() -> None:
        ids = random_ids(model, batch, length)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(args: argparse.Namespace) -> Iterator[Row]:
    for compiled in (False, True):
        calls = {side: training_step(model, args.batch, PROMPT, compiled) for side, model in models(args).items()}
        work = f"Training step, {args.batch} × {PROMPT} tokens"
        yield from timed_rows(work, "Llama", calls, args, TRAINING_TARGET, compiled)
    calls = {side: training_step(model, 1, LONG) for side, model in models(args).items()}
    calls["`b_spline` basis"] = training_step(our_model(args, basis="b_spline"), 1, LONG)  # the most arithmetic
    yield from timed_rows(f"Training step, 1 × {LONG:,} tokens", "Llama", calls, args, rounds=3)


def generate(model: Any, batch: int) -> None:
    ids = random_ids(model, batch, PROMPT)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False)


def generation(args: argparse.Namespace) -> Iterator[Row]:
    pair = {side: model.eval() for side, model in models(args).items()}
    size = f"{pair['ours'].num_parameters() / 1e6:.3g}M weights"
    for batch in dict.fromkeys((1, args.batch)):
        calls: Any = {side: partial(generate, model, batch) for side, model in pair.items()}
        work, rounds = f"`generate()`, {size}, batch {batch}", args.rounds * (3 if batch == 1 else 1)
        yield from timed_rows(work, "Llama", calls, args, GENERATION_TARGETS.get(args.preset), rounds=rounds)


@torch.no_grad()
def decode(model: Any, cache: Any) -> None:
    cache, token = copy.deepcopy(cache), random_ids(model, 1, 1)
    for _ in range(STEPS):
        model(token, cache=cache)


@torch.no_grad()
def against_length(args: argparse.Namespace) -> Iterator[Row]:
    every = models(args) | {"input cache": our_model(args, t_attention_cache="input")}
    for length in LENGTHS:
        calls: dict[str, Callable[[], object]] = {}
        for name, model in every.items():
            calls[name] = partial(decode, model, model.eval()(random_ids(model, 1, length), logits_to_keep=1).cache)
        yield from timed_rows(f"{STEPS} decoding steps", "Llama", calls, args, length=length, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--batch", type=int, default=16, help="for training, and beside batch 1 for generation")
    parser.add_argument("--rounds", type=int, default=9)
    add_run_options(parser)
    rows_of = add_parts(parser, {"training": training, "generation": generation, "lengths": against_length})
    args = parser.parse_args()
    torch.manual_seed(0)
    report(rows_of(args), args)


if __name__ == "__main__":
    main()
