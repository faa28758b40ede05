"""`tattention compare`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from .arguments import add_assignments, add_device, add_splits, add_texts, add_tokenizer, given, number

DATA_FLAGS = ("train", "eval", "column", "dataset_config", "eval_config", "train_split", "eval_split", "tokenizer")
ABOUT = """Trains stock Llama (in fp32, with AdamW, on batches of 8 windows, for at most 3 passes), our default model,
and our recipe with standard attention, and prints how soon each reaches Llama's final loss, beside a Kneser-Ney model
of plain counts. Each is scored as `evaluate` would score it. Runs are eager, and the clock stops for
validation. On one thread it counts the process's own time; otherwise, leave the machine alone. The
table gives each model's longest run, and says when a t-test cannot tell a difference from noise."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "compare", help="race our language model against Llama on your text", description=ABOUT
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add_texts(parser)
    add_splits(parser)
    add_tokenizer(parser)
    add("--output", metavar="DIR", default="runs/compare", help="a rerun resumes from it (default: %(default)s)")
    add("--max-steps", metavar="N", type=number(int, 1), help="of Llama (default: 4000, or fewer for little text)")
    add("--seeds", metavar="N", type=number(int, 1), default=2, help="default: %(default)s")
    lengths = "of the other models' runs, as shares of Llama's steps (default: 1, and whichever others are needed)"
    add("--lengths", metavar="SHARE", type=number(float, 0.001, 100), nargs="+", default=[], help=lengths)
    add("--preset", metavar="NAME", help="the size of our models (default: that of train lm)")
    add_assignments(parser)
    add("--reference-preset", metavar="NAME", help="the size of Llama (default: tiny)")
    repeated: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add("--reference-set", metavar="SECTION.FIELD=VALUE", help="as --set, for Llama's sizes and training", **repeated)
    add("--mixer", metavar="NAME", help="also train our model with this mixer", **repeated)
    add("--recipe", metavar="NAME|FILE", help="also train the model of this recipe", **repeated)
    add_device(parser)
    add("--json", action="store_true", help="print the summary and every run as one JSON object")


def run(args: Namespace) -> None:
    from modeling_tattention.configuration.recipe import Recipe
    from modeling_tattention.tasks.comparison.compare import compare
    from modeling_tattention.tasks.comparison.report import table

    ours = Recipe(preset=args.preset, data=given(args, *DATA_FLAGS)).with_settings(args.settings)
    reference = Recipe(preset=args.reference_preset).with_settings(args.reference_set)
    options = given(args, "max_steps", "seeds", "lengths", "device")
    with redirect_stdout(sys.stderr):
        results = compare(ours, reference, args.output, mixers=args.mixer, others=args.recipe, **options)
    print(json.dumps(results) if args.json else table(results))
