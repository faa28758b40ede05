"""The entry point: results go to standard output; progress, and a mistake as one line, to standard error."""

import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from . import classify, convert, curves, evaluate, generate, plot, train, translate
from .arguments import Parser
from .printing import is_first_rank

EXIT_ON_SIGNAL = 128  # plus the signal's number, as shells report it


def build_parser() -> Parser:
    parser = Parser(prog="tattention", description="Train, evaluate and run tattention's models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tattention')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (train, evaluate, generate, translate, classify, convert, curves, plot):
        command.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)

    from modeling_tattention.errors import InputError, Interrupted, one_line

    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or pipe on Windows would get a legacy code page
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with _progress_on_stderr():
            args.run(args)
            sys.stdout.flush()
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError) as error:
        return _fail(f"error: {one_line(error, 1000)}", 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        return _fail(f"error: out of memory; use a smaller model, batch or context ({one_line(error)})", 1)
    except Interrupted as stop:
        return _fail(str(stop), EXIT_ON_SIGNAL + stop.signal_number)
    except KeyboardInterrupt:
        return _fail("interrupted", EXIT_ON_SIGNAL + signal.SIGINT)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"tattention: {message}", file=sys.stderr)
    return status


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()  # it would draw one for every save and load
    logger, handler = logging.getLogger("modeling_tattention"), logging.StreamHandler(sys.stderr)
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
