"""A whole T-Attention model against transformers' Llama of the same sizes, eagerly: training, generation and memory.

    python scripts/benchmarks/model_vs_llama.py [--preset base] [--device cuda --dtype bfloat16] [--json FILE]

Llama has as many key-value heads as heads. Generation is greedy, and makes 64 tokens after 128.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from measure import add_run_options, compare, environment, interleaved_times, peak_bytes
from transformers import LlamaConfig, LlamaForCausalLM

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_preset

SHARED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
PROMPT, NEW, LONG = 128, 64, 2048


def models(args: argparse.Namespace) -> dict[str, Any]:
    fields = {"vocab_size": 1024} | load_preset(args.preset, "t_attention")
    config = TAttentionConfig(**fields)
    sizes = {name: getattr(config, name) for name in SHARED} | {"tie_word_embeddings": True, "eos_token_id": None}
    built: dict[str, Any] = {
        "ours": TAttentionForCausalLM(config),
        "input cache": TAttentionForCausalLM(TAttentionConfig(**fields, t_attention_cache="input")),
        "llama": LlamaForCausalLM(LlamaConfig.from_dict(sizes)),
    }
    return {name: model.to(args.device, getattr(torch, args.dtype)) for name, model in built.items()}


def random_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def backward(model: Any, batch: int, length: int) -> None:
    ids = random_ids(model, batch, length)
    model.train()(ids, labels=ids, use_cache=False).loss.backward()


def training_step(model: Any, batch: int) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        backward(model, batch, PROMPT)
        optimizer.step()
        optimizer.zero_grad()

    return step


def generate(model: Any, batch: int) -> None:
    ids = random_ids(model, batch, PROMPT)
    model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--batch", type=int, default=16, help="for training, and beside batch 1 for generation")
    parser.add_argument("--rounds", type=int, default=7)
    add_run_options(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    built, device = models(args), torch.device(args.device)
    pair = {name: built[name] for name in ("ours", "llama")}

    work: dict[str, dict[str, Any]] = {
        f"training step, batch {args.batch}": {name: training_step(model, args.batch) for name, model in pair.items()},
        "generate, batch 1": {name: partial(generate, model, 1) for name, model in built.items()},
        f"generate, batch {args.batch}": {name: partial(generate, model, args.batch) for name, model in pair.items()},
    }
    results = {}
    for title, calls in work.items():
        times = interleaved_times(calls, device, args.rounds)
        for name in sorted(times.keys() - {"llama"}, reverse=True):
            results[title if name == "ours" else f"{title}, {name}"] = compare(times[name], times["llama"])
    memory = {name: peak_bytes(partial(backward, model, 1, LONG), device) / 1e6 for name, model in pair.items()}

    conditions = environment(device) | {name: value for name, value in vars(args).items() if name != "json"}
    print(", ".join(f"{name} {value}" for name, value in conditions.items()))
    print("\n| Work | T-Attention | Llama | Ratio (quartiles) |\n|---|---|---|---|")
    for title, result in results.items():
        row = "{ours_ms:.0f} | {peer_ms:.0f} | {ratio:.2f} ({ratio_q1:.2f} to {ratio_q3:.2f})".format(**result)
        print(f"| {title}, ms | {row} |")
    ours, llama = memory.values()
    print(f"| training at {LONG} tokens, added MB | {ours:.0f} | {llama:.0f} | {ours / llama:.2f} |")
    if args.json:
        args.json.write_text(
            json.dumps({"conditions": conditions, "time": results, "memory_mb": memory}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
