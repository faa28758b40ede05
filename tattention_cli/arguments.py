"""What the commands' grammars share."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, NoReturn


class Parser(ArgumentParser):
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
            raise ArgumentTypeError(f"must be {limits}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def keywords(args: Namespace) -> dict[str, Any]:
    """Returns the flags that the user has set, as the keywords of a function of the library."""
    return given(args, *vars(args).keys() - {"command", "run", "json"})


def given(args: Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the flags `names` that the user has set."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def check_text(flag: str, text: str) -> None:
    from tattention_runtime.errors import InputError

    if any("\ud800" <= character <= "\udfff" for character in text):  # how Python passes on undecodable bytes
        raise InputError(f"{flag} is not valid text in the terminal's encoding")


def add_assignments(parser: Any, of_the_model: str = "any field of the config") -> None:
    parser.add_argument(
        "--set",
        metavar="SECTION.FIELD=VALUE",
        dest="settings",
        action="extend",
        nargs="+",
        default=[],
        help=f"{of_the_model} (model.), of TrainingArguments (training.) or of the data (data.), as YAML",
    )


def add_device(parser: ArgumentParser) -> None:
    choices = "cpu, cuda, cuda:1, mps and so on (default: auto, which takes the faster for this work and says which)"
    parser.add_argument("--device", metavar="NAME", default="auto", help=choices)


def add_dataset_config(parser: ArgumentParser) -> None:
    parser.add_argument("--dataset-config", metavar="NAME", help="the config of a Hub data set")


def add_splits(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_dataset_config(parser)
    add("--eval-config", metavar="NAME", help="the config of the Hub data set to validate on")
    add("--train-split", metavar="NAME", help="the split of a data set or folder to train on, or all (default: train)")
    add("--eval-split", metavar="NAME", help="the split of --eval, or else of --train, to validate on")


def add_texts(parser: ArgumentParser, purpose: str = "(default: Python's standard library)") -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help=f"a file, folder or Hub data set {purpose}")
    add(
        "--eval",
        metavar="SOURCE",
        help="validation text (default: pieces from all over --train: a tenth, or about 2 MB)",
    )
    add_text_column(parser)


def add_tokenizer(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer", metavar="bpe|char|DIR|HUB_ID", help="train a new tokenizer (default: bpe), or use this one"
    )


def add_text_column(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--column", help="a column of text, messages or series, or PROMPT,REPLY (default: guessed where that is safe)"
    )


def add_pair_columns(parser: ArgumentParser) -> None:
    parser.add_argument("--source-column", metavar="NAME", help="the column or language to translate from")
    parser.add_argument("--target-column", metavar="NAME", help="the column or language to translate into")
