"""`tattention translate`."""

import sys
from argparse import Namespace
from typing import Any

from .arguments import add_beams, add_device
from .exported import task_module

ABOUT = """Reads its input to the end, and prints one line in UTF-8 for each line; an empty one stays empty. Lines are
cut into sentences by their punctuation, passing over initials and usual abbreviations. A sentence of over
max_position_embeddings tokens, or a line of over 32 characters for each of those, is refused by its number. A
translation that passes three times its source's length plus 16, or the decoder's last position, is stopped with a
warning. One that is as much shorter than its source gets a warning too."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("translate", help="translate a file, line by line", description=ABOUT)
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="DIR|HUB_ID")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="sentences or paragraphs, one on each line (default: standard input)"
    )
    add_beams(parser)
    parser.add_argument("--whole-lines", action="store_true", help="do not cut a line into its sentences")
    add_device(parser)


def run(args: Namespace) -> None:
    translate_file = task_module(args, "translation.predict").translate_file
    lines = translate_file(args.model, args.file, args.num_beams, args.device, args.whole_lines)
    sys.stdout.writelines(f"{line}\n" for line in lines)
