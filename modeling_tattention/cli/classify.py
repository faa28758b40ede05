"""`tattention classify`."""

import json
from argparse import Namespace
from typing import Any

from .arguments import add_dataset_config, add_device, add_text_column
from .table_flags import add_layout, layout_of


def add_command(commands: Any) -> None:
    parser = commands.add_parser("classify", help="label each series or text in a file")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("file", metavar="SOURCE", help="series or texts, with or without labels: a file or a Hub data set")
    add_text_column(parser)
    add_layout(parser)
    add_dataset_config(parser)
    add("--split", metavar="NAME", help="the split of a Hub data set")
    add_device(parser)
    add("--json", action="store_true", help="print a JSON object for each example, with its id and probabilities")


def run(args: Namespace) -> None:
    from modeling_tattention.tasks.classification import predict

    hub = {"config_name": args.dataset_config, "split": args.split}
    for result in predict.classify(args.model, args.file, layout_of(args), args.device, **hub):
        if args.json:
            print(json.dumps(result, ensure_ascii=False))
        elif "values" in result:
            print(*(f"{value:.7g}" for value in result["values"]), sep="\t")
        else:
            print(*result["labels"] if "labels" in result else [result["label"]], sep="\t")
