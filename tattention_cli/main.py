"""The entry point: results go to standard output; progress, and a mistake as one line, to standard error."""

import logging
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from . import chat, classify, compare, convert, curves, evaluate, export, generate, plot, train, translate
from .arguments import Parser
from .printing import is_first_rank
from .streams import ReaderLeft, guarded_streams

EXIT_ON_SIGNAL = 128  # plus the signal's number, as shells report it
# Each system and allocator has its own words, and its own type of error. Windows translates all but the number.
OUT_OF_MEMORY = re.compile(
    r"out.?of.?(shared |device_|host_)?memory|(not enough|insufficient) memory|bad[_ ]alloc|alloc(ation)?[_ ]failed"
    r"|(can't|cannot|failed to|unable to) allocate|invalid buffer size|array is too big|size calculation overflowed"
    r"|paging file is too small|\[WinError (8|14|1450|1455)]",
    re.IGNORECASE,
)
ABOUT = """Train, evaluate and run tattention's models. Results go to standard output and progress to standard error. A
mistake gets one line that names its cause, and a non-zero exit."""


def build_parser() -> Parser:
    parser = Parser(prog="tattention", description=ABOUT)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tattention')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (train, compare, evaluate, generate, chat, translate, classify, export, convert, curves, plot):
        command.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with guarded_streams():
        return _run(args)


def _run(args: Namespace) -> int:
    from tattention_runtime.errors import InputError, Interrupted, one_line

    try:
        with _progress_on_stderr():
            args.run(args)
            sys.stdout.flush()
    except ReaderLeft:
        return 0
    except InputError as error:
        return _fail(f"error: {one_line(error, 1000)}", 1)
    except Interrupted as stop:
        return _fail(str(stop), EXIT_ON_SIGNAL + stop.signal_number)
    except ModuleNotFoundError as error:
        if not error.name or "." in error.name:  # a broken package, not a missing one
            raise
        advice = "without tattention's dependencies, only exported folders run"
        return _fail(f"error: this needs {error.name}, which is not installed; {advice}", 1)
    except Exception as error:
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            return _fail(f"error: out of memory; use a smaller model, batch or context ({one_line(error)})", 1)
        if not isinstance(error, OSError):
            raise
        return _fail(f"error: {one_line(error, 1000)}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", EXIT_ON_SIGNAL + signal.SIGINT)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"tattention: {message}", file=sys.stderr)
    return status


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers would draw one for every save and load
    if "transformers" in sys.modules:  # a program that calls `main` has loaded it, so the variable comes too late
        sys.modules["transformers"].logging.disable_progress_bar()
    loggers = [logging.getLogger(package) for package in ("modeling_tattention", "tattention_runtime")]
    handler = logging.StreamHandler(sys.stderr)
    for logger in loggers:
        logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
