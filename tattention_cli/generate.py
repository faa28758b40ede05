"""`tattention generate`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from .arguments import add_device, check_text, given, number
from .exported import task_module
from .printing import as_json

ABOUT = """Prints the prompt and streams its continuation, until --max-new-tokens, a --stop text or the end of a
document. The prompt may end anywhere, as within a word or an indentation. A model with a sliding window and rotary
positions, as `train lm` makes, reads a prompt of any length. Any other continues a long prompt from its end, and goes
on from the later half of its context whenever that is full."""
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def add_command(commands: Any) -> None:
    parser = commands.add_parser("generate", help="continue a prompt", description=ABOUT)
    parser.set_defaults(run=run)
    add, add_source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("model", metavar="DIR|HUB_ID")
    add_source("--prompt", metavar="TEXT", help="the text to continue (default: start a new document)")
    add_source(
        "--prompts",
        metavar="FILE",
        help="a prompt on each line or row, or - for standard input; prints JSON lines of prompt and completion",
    )
    add("--column", metavar="NAME", help="the column of --prompts (default: prompt, or the one that holds the text)")
    add("--no-heal", dest="heal", action="store_false", help="keep the prompt's last tokens as they are")
    add_sampling(parser)
    add_device(parser)


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=number(int, 1), default=200, help="default: %(default)s")
    add(
        "--stop",
        metavar="TEXT",
        type=stop_text,
        action="append",
        help=r"end before this text, in which \n, \r, \t and \\ are escapes; may be repeated",
    )
    add("--temperature", metavar="T", type=number(float, 0), default=0.8, help="0 is greedy (default: %(default)s)")
    add("--top-k", metavar="K", type=number(int, 0), default=40, help="0 keeps all tokens (default: %(default)s)")
    add("--top-p", metavar="P", type=number(float, 0, 1), default=1.0, help="default: %(default)s")
    add(
        "--repetition-penalty",
        metavar="X",
        type=number(float, 0.01, 100),
        help="lowers the scores of the last 64 tokens (default: the model's own; else 1.1 when a text is sampled from "
        "a model with matches; else 1, which is none)",
    )
    add("--seed", metavar="N", type=number(int, 0, 2**32 - 1), help="makes sampling repeatable")


def stop_text(text: str) -> str:
    if not text:
        raise ArgumentTypeError("must not be empty")
    return re.sub(r"\\([nrt\\])", lambda found: ESCAPES[found[1]], text)


def sampling_of(args: Namespace) -> dict[str, Any]:
    check_text("--stop", "".join(args.stop or ()))
    options = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    return options | given(args, "stop", "repetition_penalty", "heal")


def run(args: Namespace) -> None:
    check_text("--prompt", prompt := args.prompt or "")
    prompts = _read_prompts(args)
    answer = task_module(args, "lm.generate").load_writer(args.model, args.device, False, **sampling_of(args))
    if prompts is None:
        print(prompt, end="", flush=True)
        answer(prompt, lambda text: print(text, end="", flush=True))
        print()
    for prompt in prompts or ():
        answer(prompt, (pieces := list[str]()).append)
        print(as_json({"prompt": prompt, "completion": "".join(pieces)}), flush=True)


def _read_prompts(args: Namespace) -> list[str] | None:
    from tattention_runtime.errors import InputError

    if args.prompts is not None:
        from tattention_runtime.data.text.prompts import read_prompts

        return read_prompts(args.prompts, args.column)
    if args.column is not None:
        raise InputError("--column needs --prompts")
    return None
