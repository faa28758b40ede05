"""The command's grammar."""

import argparse
import math
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds an option.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def build_parser(*tools: Callable[[Any], None]) -> Parser:
    """Each of `tools` adds a command that has its grammar, and its `run`, in a file of its own."""
    parser = Parser(prog="tattention", description="Train, evaluate and run tattention's models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tattention')}")
    commands = parser.add_subparsers(dest="command", required=True)
    tasks = commands.add_parser("train", help="train a model").add_subparsers(dest="task", required=True)
    _add_train_lm(tasks.add_parser("lm", help="a causal language model"))
    _add_train_translation(tasks.add_parser("translation", help="a translation model with Wiener attention"))
    _add_train_classifier(tasks.add_parser("classifier", help="a reservoir classifier of series or text"))
    _add_evaluate(commands.add_parser("evaluate", help="score a model on held-out data"))
    _add_generate(commands.add_parser("generate", help="continue a prompt"))
    _add_translate(commands.add_parser("translate", help="translate a file, line by line"))
    _add_classify(commands.add_parser("classify", help="label each series or text in a file"))
    for add_command in tools:
        add_command(commands)
    return parser


def _add_dataset_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset-config", metavar="NAME", help="the config of a Hub data set")


def _add_text_column(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column", help="the column of text or series in a table (default: guessed where that is safe)"
    )


def _add_pair_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source-column", metavar="NAME", help="the column or language to translate from")
    parser.add_argument("--target-column", metavar="NAME", help="the column or language to translate into")


def _add_layout(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label-column", metavar="NAME", help="the labels: a name, a number if there is no header, last or none")
    add("--id-column", metavar="NAME", help="what names each row's series in a long table, or none")
    add("--time-column", metavar="NAME", help="what orders the steps in a long table, or none")
    add("--ignore-column", metavar="NAME", dest="ignored_columns", action="append", help="leave it out; repeatable")
    order = parser.add_mutually_exclusive_group().add_argument
    flag: dict[str, Any] = {"dest": "channels_first", "default": None}
    order("--channels-first", action="store_true", help="a nested series is [channels, time]", **flag)
    order("--channels-last", action="store_false", help="a nested series is [time, channels]", **flag)


def _add_beams(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-beams", metavar="N", type=number(int, 1), help="1 is greedy (default: the model's)")


def _add_train_lm(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="a file, folder or Hub data set (default: Python's language reference)")
    add("--eval", metavar="SOURCE", help="validation text (default: the last tenth of --train, at most 2 MB)")
    _add_text_column(parser)
    _add_training(parser, "lm", presets="tiny (default), paper, base, hybrid-tiny and others", steps=2000)


def _add_train_translation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="a file of source sentences, a table of pairs or a Hub data set")
    add("--train-target", metavar="FILE", help="the translations of --train, line by line")
    add("--eval", metavar="SOURCE", help="validation pairs (default: a tenth of --train, at most 1,000)")
    add("--eval-target", metavar="FILE", help="the translations of --eval, line by line")
    _add_pair_columns(parser)
    _add_training(parser, "translation", presets="wiener-tiny (default), wiener-literal or wiener-base", steps=3000)


def _add_train_classifier(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="labelled series or texts: a file or a Hub data set")
    add("--eval", metavar="SOURCE", help="validation data (default: leave-one-out, or a tenth for gradient descent)")
    add("--method", choices=("ridge", "gradient"), help="default: ridge, unless --model or a Trainer option is given")
    _add_text_column(parser)
    _add_layout(parser)
    _add_training(parser, "classifier", presets=None, steps=2000)


def _add_training(parser: argparse.ArgumentParser, task: str, presets: str | None, steps: int) -> None:
    add = parser.add_argument
    _add_dataset_config(parser)
    add("--train-split", metavar="NAME", help="the split of a Hub data set to train on (default: train)")
    add("--eval-split", metavar="NAME", help="the split of --eval, or else of --train, to validate on")
    add("--output", metavar="DIR", default=f"runs/{task}", help="for model and checkpoints (default: %(default)s)")
    add("--recipe", metavar="NAME|FILE", help="settings for the run, from the package or a YAML file")
    if presets:
        add("--preset", metavar="NAME", help=f"the size of a new model: {presets}")
    add("--model", metavar="DIR|HUB_ID", help="fine-tune this checkpoint instead of starting a new model")
    add("--tokenizer", metavar="bpe|char|DIR|HUB_ID", help="train a new tokenizer (default: bpe), or use this one")
    add("--max-steps", metavar="N", type=number(int, 1), help=f"default: {steps}, or fewer for little data")
    add(
        "--set",
        metavar="SECTION.FIELD=VALUE",
        action="extend",
        nargs="+",
        default=[],
        help="any field of the config (model.), of TrainingArguments (training.) or of the recipe's data (data.)",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    existing.add_argument("--overwrite", action="store_true", help="replace the model and checkpoints in --output")
    add("--json", action="store_true", help="print the validation scores as one JSON object")
    add("--push-to-hub", metavar="OWNER/NAME", help="upload the finished model and its card to this repository")
    add("--private", action="store_true", help="if that repository is new, make it private")


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("--data", metavar="SOURCE", required=True, help="a file, folder or Hub data set")
    add("--data-target", metavar="FILE", help="the reference translations of --data, line by line")
    _add_text_column(parser)
    _add_pair_columns(parser)
    _add_layout(parser)
    add("--plot", metavar="FILE", help="for a classifier's confusion matrix (default: DIR/confusion_matrix.png)")
    _add_dataset_config(parser)
    _add_beams(parser)
    add("--split", metavar="NAME", help="the split of a Hub data set")
    add("--context-length", metavar="N", type=number(int, 1), help="tokens in a window (default: the model's context)")
    add("--json", action="store_true", help="print one JSON object")


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("--prompt", metavar="TEXT", default="", help="the text to continue (default: start a new document)")
    add("--max-new-tokens", metavar="N", type=number(int, 1), default=200, help="default: %(default)s")
    add("--temperature", metavar="T", type=number(float, 0), default=0.8, help="0 is greedy (default: %(default)s)")
    add("--top-k", metavar="K", type=number(int, 0), default=40, help="0 keeps all tokens (default: %(default)s)")
    add("--top-p", metavar="P", type=number(float, 0, 1), default=1.0, help="default: %(default)s")
    add("--seed", metavar="N", type=number(int, 0, 2**32 - 1), help="makes sampling repeatable")


def _add_translate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR|HUB_ID")
    parser.add_argument("file", metavar="FILE", nargs="?", help="a sentence on each line (default: standard input)")
    _add_beams(parser)


def _add_classify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("file", metavar="SOURCE", help="series or texts, with or without labels: a file or a Hub data set")
    _add_text_column(parser)
    _add_layout(parser)
    _add_dataset_config(parser)
    add("--split", metavar="NAME", help="the split of a Hub data set")
    add("--json", action="store_true", help="print a JSON object for each example, with its id and probabilities")
