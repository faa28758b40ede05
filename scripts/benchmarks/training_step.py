"""A whole training step on a GPU against that of transformers' Llama of the same sizes. Prints JSON lines.

    python scripts/benchmarks/training_step.py [--presets quick paper base] [--compiled]

`default` is the model that `train lm --preset` builds, with its memory and Shampoo. `plain` has T-Attention alone, and
fused AdamW as Llama has. All run under autocast in bf16, or in fp16 on a GPU without it. A round has as many steps as
lie between two of Shampoo's roots, so their cost is in the mean.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import modeling_tattention  # noqa: F401  isort: skip  (before torch, which reads its setting for idle threads)
import torch
from measure import Row, compare, environment, interleaved_times, seconds

from modeling_tattention import Shampoo, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.kernels import choice
from modeling_tattention.tasks.comparison.contenders import llama
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.devices import CPU, choose_device, trains_in_bf16
from modeling_tattention.training.placement import is_out_of_memory
from modeling_tattention.training.run import complete_recipe
from modeling_tattention.training.whitening import steps_between_roots
from tattention_runtime.errors import InputError

SHAPES = {"quick": (12, 128), "paper": (32, 256), "base": (8, 512)}  # batch, length
NGRAM_ROWS, WARM_UP = 50_000, 5
PLAIN = {"gate_and_path": False, "ngram_length": 1, "sliding_window": None, "match_reach": None}


def contenders(preset: str, length: int, settings: list[str]) -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    """Returns each model with what makes its optimizer."""
    recipe = complete_recipe("lm", Recipe(preset=preset, model={"ngram_rows": NGRAM_ROWS}).with_settings(settings))
    data = TextData(context_length=length)
    default = TAttentionForCausalLM(setup.lm_config(recipe, data))
    default.count_ngrams([torch.randint(8, (4096,))], epochs=1, overlap=1)
    plain = setup.lm_config(recipe.overridden_by(Recipe(model=PLAIN)), data)

    def adamw(model: Any) -> Any:
        return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    return {
        "default": (default, partial(Shampoo, lr=1e-4)),
        "plain": (TAttentionForCausalLM(plain), adamw),
        "peer": (llama(plain), adamw),
    }


def stepper(model: Any, optimizer: Any, shape: Sequence[int], dtype: torch.dtype) -> Callable[[int], None]:
    def steps(count: int) -> None:
        draw = partial(torch.randint, model.config.vocab_size, device=model.device)
        for _ in range(count):
            ids, inputs = draw(shape), setup.training_options(model)
            if memory := getattr(model.config, "remembered_tokens", 0):
                inputs["earlier_ids"] = draw((shape[0], memory), dtype=torch.int32)
            with torch.autocast(model.device.type, dtype):
                loss = model(ids, labels=ids, use_cache=False, **inputs).loss
            loss.backward()
            optimizer.step()
            model.zero_grad()

    return steps


def rows_of(preset: str, device: torch.device, dtype: torch.dtype, args: argparse.Namespace) -> list[Row]:
    shape, steppers = args.shape or SHAPES[preset], {}
    torch.compiler.reset()
    for name, (model, optimizer_of) in contenders(preset, shape[1], args.set).items():
        for block in model.model.layers if args.compiled else ():
            block.compile(fullgraph=True, backend=args.backend)
        steppers[name] = stepper(model.to(device).train(), optimizer_of(model), shape, dtype)
    count = steps_between_roots(model.config.hidden_size)
    first = {name: seconds(partial(steps, WARM_UP), device) for name, steps in steppers.items()}
    calls: Any = {name: partial(steps, count) for name, steps in steppers.items()}
    rounds = interleaved_times(calls, device, args.rounds, turn_seconds=0, is_warm=True)
    times = {name: [total / count for total in totals] for name, totals in rounds.items()}
    return [
        {"preset": preset, "model": name, "batch": shape[0], "length": shape[1]}
        | compare(times[name], times["peer"])
        | {"ours_start_s": first[name], "peer_start_s": first["peer"]}
        for name in ("default", "plain")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", help="default: the GPU")
    parser.add_argument("--presets", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--compiled", action="store_true", help="compile every model's blocks")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", nargs=2, type=int, metavar=("BATCH", "LENGTH"), help="in place of each preset's")
    parser.add_argument("--set", nargs="+", default=[], metavar="model.FIELD=VALUE")
    args = parser.parse_args()
    try:
        if (device := choose_device(args.device)) == CPU and args.device == "auto":
            raise InputError(f"torch {torch.__version__} finds no GPU here")
    except InputError as error:
        print(json.dumps({"refusal": str(error)}))
        raise SystemExit(1) from None
    dtype = torch.bfloat16 if device.type != "cuda" or trains_in_bf16(device) else torch.float16
    print(json.dumps({"conditions": environment(device) | {"device": device.type, "autocast": str(dtype)}}))
    torch.manual_seed(0)
    for preset in args.presets:
        try:
            rows = rows_of(preset, device, dtype, args)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            rows = [{"preset": preset, "model": "all", "error": "out of memory"}]
        print(json.dumps({"rows": rows, "kernels_that_gave_way": sorted(choice.failed)}))


if __name__ == "__main__":
    main()
