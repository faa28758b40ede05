"""Each command: from parsed arguments to a task, and from its result to standard output."""

import json
import os
from argparse import Namespace

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError

DATA_FLAGS = ("train", "eval", "column", "dataset_config", "train_split", "eval_split", "tokenizer")

# Tasks are imported where they are needed: Trainer and matplotlib take seconds to load.


def train(args: Namespace) -> None:
    flags = Recipe(preset=args.preset, pretrained=args.model)
    flags.data = {name: getattr(args, name) for name in DATA_FLAGS if getattr(args, name) is not None}
    if args.max_steps is not None:
        flags.training["max_steps"] = args.max_steps
    for assignment in args.set:
        flags.set(assignment)
    requested = load_recipe(args.recipe).overridden_by(flags) if args.recipe else flags

    from modeling_tattention.tasks.lm import train_lm

    metrics = train_lm(requested, args.output, resume=args.resume, overwrite=args.overwrite)
    if os.environ.get("RANK", "0") == "0":
        _print_metrics(metrics, args.json)


def evaluate(args: Namespace) -> None:
    from modeling_tattention.tasks.lm_evaluation import evaluate_lm

    source = {"column": args.column, "config_name": args.dataset_config, "split": args.split}
    _print_metrics(evaluate_lm(args.model, args.data, args.context_length, **source), args.json)


def generate(args: Namespace) -> None:
    from modeling_tattention.tasks.lm_generation import generate_text

    if any("\ud800" <= character <= "\udfff" for character in args.prompt):  # how Python passes on undecodable bytes
        raise InputError("--prompt is not valid text in the terminal's encoding")
    sampling = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    generate_text(args.model, args.prompt, lambda text: print(text, end="", flush=True), **sampling)
    print()


def _print_metrics(metrics: dict[str, float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        print(f"{name.replace('_', ' '):<14}", f"{value:,}" if isinstance(value, int) else f"{value:.4f}")


COMMANDS = {"train": train, "evaluate": evaluate, "generate": generate}
