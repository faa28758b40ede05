"""`tattention chat`."""

import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .arguments import add_device, check_text
from .exported import task_module
from .generate import add_sampling, sampling_of

ABOUT = """Streams a reply to each line of standard input, until that ends (Ctrl-D). The model needs a chat template,
which `train lm` gives it on conversations. A model that reads any length gets the whole conversation. For any other,
the oldest exchanges are forgotten when the history fills three quarters of the context, and a message that alone
exceeds it is refused. A special token that you type stays text."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("chat", help="talk with a model", description=ABOUT)
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="DIR|HUB_ID")
    parser.add_argument("--system", metavar="TEXT", help="a system message to open the conversation with")
    add_sampling(parser)
    add_device(parser)


def run(args: Namespace) -> None:
    check_text("--system", args.system or "")
    answer = task_module(args, "lm.generate").load_writer(args.model, args.device, True, **sampling_of(args))
    messages = [{"role": "system", "content": args.system}] if args.system else []

    def write(text: str) -> None:
        print(text, end="", flush=True)
        messages[-1]["content"] += text

    for line in filter(None, map(str.strip, _lines())):
        check_text("standard input", line)
        messages += [{"role": "user", "content": line}, {"role": "assistant", "content": ""}]
        answer(messages[:-1], write)
        print(flush=True)


def _lines() -> Iterator[str]:
    """The prompt goes to standard error, so that standard output holds only the replies."""
    if sys.stdin is None:
        return
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        with suppress(io.UnsupportedOperation):  # once it has been read from
            sys.stdin.reconfigure(encoding=None if is_terminal else "utf-8-sig", errors="surrogateescape")
    while True:
        print("> " * is_terminal, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        yield line
    print("\n" * is_terminal, end="", file=sys.stderr)
