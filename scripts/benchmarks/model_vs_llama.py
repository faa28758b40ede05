"""A whole T-Attention model against transformers' Llama of the same sizes: training, generation and memory.

    python scripts/benchmarks/model_vs_llama.py [training] [compiling] [sharing] [generation] [lengths] [--json FILE]

Llama has as many key-value heads as heads. training: forward and backward, eagerly, with the `dot_product` control too,
which has our kernels but Llama's attention. compiling: our model with its blocks compiled, against itself. sharing: a
step with AdamW while a second process does the same on the same cores, against that step alone. generation: greedy,
64 tokens after 128. lengths: 16 decoding steps, on a copy of a filled cache.
"""

import argparse
import copy
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import modeling_tattention  # noqa: F401  isort: skip  (before torch, which reads its setting for idle threads)
import torch
from measure import LENGTHS, Row, add_parts, add_run_options, compare, report, seconds, timed_rows
from transformers import LlamaConfig, LlamaForCausalLM

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_preset

SHARED = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
PROMPT, NEW, STEPS = 128, 64, 16
BATCHES = {"tiny": 8, "paper": 16, "base": 16}


def our_model(args: argparse.Namespace, preset: str, **fields: Any) -> Any:
    config = TAttentionConfig(**{"vocab_size": 1024} | load_preset(preset, "t_attention") | fields)
    return torch.nn.Module.to(TAttentionForCausalLM(config), args.device, getattr(torch, args.dtype))


def models(args: argparse.Namespace, preset: str) -> dict[str, Any]:
    ours = our_model(args, preset)
    sizes = {name: getattr(ours.config, name) for name in SHARED} | {"tie_word_embeddings": True, "eos_token_id": None}
    llama: Any = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"max_position_embeddings": 2 * max(LENGTHS)}))
    return {"ours": ours, "peer": llama.to(ours.device, ours.dtype)}


def random_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    """New ones each time: a model that has memorised its batch has subnormal gradients, which slow a CPU down."""
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def both_passes(model: Any, batch: int, compiled: bool = False, length: int = PROMPT) -> Callable[[], object]:
    """A GPU runs under bf16 autocast, as in the command."""
    for block in model.model.layers if compiled else ():
        block.compile(fullgraph=True)

    def call() -> None:
        ids = random_ids(model.train(), batch, length)
        model.zero_grad()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()

    return call


def training(args: argparse.Namespace) -> Iterator[Row]:
    for preset in args.presets:
        every = models(args, preset) | {"the `dot_product` control": our_model(args, preset, mixers="dot_product")}
        calls = {side: both_passes(model, BATCHES[preset], args.compiled) for side, model in every.items()}
        work = f"`{preset}`, forward and backward, {BATCHES[preset]} × {PROMPT} tokens"
        yield from timed_rows(work, "Llama", calls, args, args.compiled, rounds=args.rounds * 8 // BATCHES[preset])


def compiling(args: argparse.Namespace) -> Iterator[Row]:
    preset = args.presets[0]
    calls = {side: both_passes(our_model(args, preset), BATCHES[preset], side == "ours") for side in ("ours", "peer")}
    yield from timed_rows(f"`{preset}`, forward and backward", "itself, eager", calls, args, compiled=True)


def training_step(model: Any, batch: int, length: int = PROMPT) -> Callable[[], object]:
    passes, optimizer = (
        both_passes(model, batch, length=length),
        torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
    )
    return lambda: (passes(), optimizer.step())


def second_run(args: argparse.Namespace, is_wanted: Any, is_running: Any) -> None:
    step = training_step(our_model(args, "tiny"), BATCHES["tiny"])
    while is_wanted.wait():
        step()
        is_running.set()


def sharing(args: argparse.Namespace) -> Iterator[Row]:
    processes, step, device = (
        multiprocessing.get_context("spawn"),
        training_step(our_model(args, "tiny"), BATCHES["tiny"]),
        torch.device(args.device),
    )
    is_wanted, is_running = processes.Event(), processes.Event()
    other = processes.Process(target=second_run, args=(args, is_wanted, is_running), daemon=True)
    other.start()
    shared, alone = [], []
    for _ in range(args.rounds // 2):
        is_running.clear()
        is_wanted.set()
        if not is_running.wait(timeout=120):
            raise SystemExit("the second run did not start")
        step()
        shared.append(seconds(step, device, repeats=4))
        is_wanted.clear()
        seconds(step, device, repeats=2)  # the other's last step ends meanwhile
        alone.append(seconds(step, device, repeats=4))
    other.kill()
    work = "`tiny`, a training step beside a second run"
    yield {"work": work, "peer": "itself, alone", "compiled": False, "length": None} | compare(shared, alone)


def generate(model: Any, batch: int) -> None:
    ids = random_ids(model, batch, PROMPT)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False)


def generation(args: argparse.Namespace) -> Iterator[Row]:
    for preset, batch, rounds in (("paper", 1, args.rounds // 2), ("paper", 16, args.rounds // 5), ("base", 1, 3)):
        calls: Any = {side: partial(generate, model.eval(), batch) for side, model in models(args, preset).items()}
        yield from timed_rows(f"`{preset}`, `generate()`, batch {batch}", "Llama", calls, args, rounds=max(2, rounds))


@torch.no_grad()
def decode(model: Any, cache: Any) -> None:
    cache, token = copy.deepcopy(cache), random_ids(model, 1, 1)
    for _ in range(STEPS):
        model(token, cache=cache)


@torch.no_grad()
def against_length(args: argparse.Namespace) -> Iterator[Row]:
    every = models(args, "paper") | {"input cache": our_model(args, "paper", t_attention_cache="input")}
    for length in LENGTHS:
        calls: dict[str, Callable[[], object]] = {}
        for name, model in every.items():
            calls[name] = partial(decode, model, model.eval()(random_ids(model, 1, length), logits_to_keep=1).cache)
        yield from timed_rows(f"{STEPS} decoding steps", "Llama", calls, args, length=length, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=BATCHES, default=["tiny", "paper"], help="to train")
    parser.add_argument("--compiled", action="store_true", help="train with every model's blocks compiled")
    parser.add_argument("--rounds", type=int, default=21)
    add_run_options(parser)
    parts = {part.__name__: part for part in (training, compiling, sharing, generation)}
    rows_of = add_parts(parser, parts | {"lengths": against_length})
    args = parser.parse_args()
    torch.manual_seed(0)
    report(rows_of(args), args)


if __name__ == "__main__":
    main()
