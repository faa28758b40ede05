"""`tattention generate`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from .arguments import add_device, check_text, number
from .exported import task_module

ABOUT = """Prints the prompt and streams its continuation, until --max-new-tokens or the end of a document. When the
model's context is full, it goes on from the later half. A prompt longer than the context is continued from its end."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue a prompt", description=ABOUT)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("--prompt", metavar="TEXT", default="", help="the text to continue (default: start a new document)")
    add_sampling(parser)
    add_device(parser)


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=number(int, 1), default=200, help="default: %(default)s")
    add("--temperature", metavar="T", type=number(float, 0), default=0.8, help="0 is greedy (default: %(default)s)")
    add("--top-k", metavar="K", type=number(int, 0), default=40, help="0 keeps all tokens (default: %(default)s)")
    add("--top-p", metavar="P", type=number(float, 0, 1), default=1.0, help="default: %(default)s")
    add("--seed", metavar="N", type=number(int, 0, 2**32 - 1), help="makes sampling repeatable")


def sampling_of(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}


def run(args: Namespace) -> None:
    check_text("--prompt", args.prompt)
    answer = task_module(args, "lm.generate").load_writer(args.model, args.device, False, **sampling_of(args))
    print(args.prompt, end="", flush=True)
    answer(args.prompt, lambda text: print(text, end="", flush=True))
    print()
