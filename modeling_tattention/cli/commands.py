"""Each command: from parsed arguments to a task, and from its result to standard output."""

import json
import os
import sys
from argparse import Namespace
from typing import Any

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError

DATA_FLAGS: tuple[str, ...] = (
    "train",
    "train_target",
    "eval",
    "eval_target",
    "column",
    "source_column",
    "target_column",
)
DATA_FLAGS += ("dataset_config", "train_split", "eval_split", "tokenizer", "method")
LAYOUT_FLAGS = ("label_column", "id_column", "time_column", "ignored_columns", "channels_first")
DATA_FLAGS += LAYOUT_FLAGS
PAIR_FLAGS = ("data_target", "source_column", "target_column", "num_beams")

# Tasks are imported where they are needed: Trainer and matplotlib take seconds to load.


def train(args: Namespace) -> None:
    flags = Recipe(preset=getattr(args, "preset", None), pretrained=args.model)
    flags.data = {name: getattr(args, name) for name in DATA_FLAGS if getattr(args, name, None) is not None}
    if args.max_steps is not None:
        flags.training["max_steps"] = args.max_steps
    for assignment in args.set:
        flags.set(assignment)

    from modeling_tattention.training.hub import check_access, push_folder
    from modeling_tattention.training.run import with_flags

    requested = with_flags(load_recipe(args.recipe), flags) if args.recipe else flags
    if args.task == "lm":
        from modeling_tattention.tasks.lm.train import train_lm as train_task
    elif args.task == "classifier":
        from modeling_tattention.tasks.classification.train import train_classifier as train_task
    else:
        from modeling_tattention.tasks.translation.train import train_translation as train_task

    if args.private and not args.push_to_hub:
        raise InputError("--private needs --push-to-hub")
    if args.push_to_hub and (ignored := [name for name in requested.training if str(name).startswith("hub_")]):
        raise InputError(f"training.{ignored[0]} does not reach --push-to-hub, which uses --private and your login")
    if is_first_rank() and args.push_to_hub is not None:
        check_access(args.push_to_hub)
    metrics = train_task(requested, args.output, resume=args.resume, overwrite=args.overwrite)
    if is_first_rank():
        print_metrics(metrics, args.json)
        if args.push_to_hub:
            push_folder(args.output, args.push_to_hub, args.private)


def evaluate(args: Namespace) -> None:
    from modeling_tattention.tasks.classification.predict import evaluate_classifier
    from modeling_tattention.tasks.lm.evaluate import evaluate_lm
    from modeling_tattention.tasks.translation.predict import evaluate_translation
    from modeling_tattention.training.loading import load_config, model_kind

    hub = {"config_name": args.dataset_config, "split": args.split}
    kind = model_kind(load_config(args.model))
    if kind == "reservoir":
        _refuse_flags(args, kind, "context_length", *PAIR_FLAGS)
        metrics = evaluate_classifier(args.model, args.data, _layout(args), args.plot, **hub)
    elif kind == "translation":
        _refuse_flags(args, kind, "column", "context_length", "plot", *LAYOUT_FLAGS)
        columns = {"source_column": args.source_column, "target_column": args.target_column}
        metrics = evaluate_translation(args.model, args.data, args.data_target, args.num_beams, **columns, **hub)
    else:
        _refuse_flags(args, kind, "plot", *PAIR_FLAGS, *LAYOUT_FLAGS)
        metrics = evaluate_lm(args.model, args.data, args.context_length, column=args.column, **hub)
    print_metrics(metrics, args.json)


def _refuse_flags(args: Namespace, kind: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            flag = "ignore-column" if name == "ignored_columns" else name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {args.model}, a {kind} model")


def _layout(args: Namespace) -> Any:
    from modeling_tattention.data.series.examples import Layout

    return Layout(
        **{name: getattr(args, name) for name in ("column", *LAYOUT_FLAGS) if getattr(args, name) is not None}
    )


def classify(args: Namespace) -> None:
    from modeling_tattention.tasks.classification import predict

    hub = {"config_name": args.dataset_config, "split": args.split}
    for result in predict.classify(args.model, args.file, _layout(args), **hub):
        if args.json:
            print(json.dumps(result, ensure_ascii=False))
        elif "values" in result:
            print(*(f"{value:.7g}" for value in result["values"]), sep="\t")
        else:
            print(*result["labels"] if "labels" in result else [result["label"]], sep="\t")


def translate(args: Namespace) -> None:
    from modeling_tattention.tasks.translation.predict import translate_file

    sys.stdout.writelines(f"{line}\n" for line in translate_file(args.model, args.file, args.num_beams))


def generate(args: Namespace) -> None:
    from modeling_tattention.tasks.lm.generate import generate_text

    check_text("--prompt", args.prompt)
    sampling = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    generate_text(args.model, args.prompt, lambda text: print(text, end="", flush=True), **sampling)
    print()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def check_text(flag: str, text: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):  # how Python passes on undecodable bytes
        raise InputError(f"{flag} is not valid text in the terminal's encoding")


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        print(f"{name.replace('_', ' '):<14}", format(value, {int: ",", float: ".4f"}.get(type(value), "")))


COMMANDS = {"train": train, "evaluate": evaluate, "generate": generate, "translate": translate, "classify": classify}
