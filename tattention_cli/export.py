"""`tattention export`."""

from argparse import Namespace
from typing import Any

from .printing import print_metrics

ABOUT = """Writes a language model, text classifier, translation model or reservoir as ONNX, for input of any length.
generate, chat, translate, classify and evaluate take the folder in place of a checkpoint, and run it on a CPU without
torch. Nothing is written unless the result agrees with the model on a sample. Refused by name: other libraries' models,
token classifiers, is_causal=false, output_per_step, a tokenizer without a tokenizer.json, saved generation settings
that change the scores (such as repetition_penalty), and --int8 for a reservoir."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a model as ONNX, to run without torch", description=ABOUT)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("--output", metavar="DIR", required=True, help="a new or empty folder")
    add("--int8", action="store_true", help="8-bit weights, at about 28%% of the size and at most 1%% more loss")
    add("--overwrite", action="store_true", help="replace an exported model that the output holds")
    add("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    from modeling_tattention.tasks.export.export import export_model

    metrics = export_model(args.model, args.output, args.int8, args.overwrite)
    forms = {"logit_error": ".1e", "int8_loss_increase": ".2%"}
    shown = {name: format(metrics[name], form) for name, form in forms.items() if name in metrics}
    print_metrics(metrics if args.json else metrics | shown, args.json)
