"""`tattention translate`."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

from .arguments import add_device, check_text, given, number
from .exported import task_module

ABOUT = """Reads its input to the end, and prints one line in UTF-8 for each line; an empty one stays empty. Lines are
cut into sentences. At a doubtful place, such as an abbreviation or a semicolon, the two sides are translated together
unless that leaves one of them out. A sentence of over max_position_embeddings tokens, or a line of over 32 characters
for each of those, is refused by its number; so is one whose translation stays incomplete when it is cut smaller. A
model that is stuck in a loop is stopped at three times the source's length plus 16, with a warning."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("translate", help="translate a file, line by line", description=ABOUT)
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="DIR|HUB_ID")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="sentences or paragraphs, one on each line (default: standard input)"
    )
    add_search(parser)
    add_device(parser)


def add_prefix(parser: ArgumentParser) -> None:
    examples = '"translate English to French: " for T5, or two language codes for M2M100, NLLB and mBART'
    parser.add_argument(
        "--prefix",
        metavar="TEXT",
        help=f"goes before every sentence: {examples} (default: the one it was trained with)",
    )


def add_search(parser: ArgumentParser) -> None:
    parser.add_argument("--num-beams", metavar="N", type=number(int, 1), help="1 is greedy (default: the model's)")
    add_prefix(parser)
    parser.add_argument("--whole-lines", action="store_true", default=None, help="do not cut a line into its sentences")


def search_options(args: Namespace) -> dict[str, Any]:
    check_text("--prefix", args.prefix or "")
    return given(args, "prefix", "whole_lines")


def run(args: Namespace) -> None:
    translate_file = task_module(args, "translation.predict").translate_file
    lines = translate_file(args.model, args.file, args.num_beams, args.device, **search_options(args))
    sys.stdout.writelines(f"{line}\n" for line in lines)
