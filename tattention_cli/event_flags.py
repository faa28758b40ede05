"""The flags that say how windows are joined into events."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from typing import Any

from .arguments import given, number
from .table_flags import LAYOUT_FLAGS, length


def add_smoothing(parser: ArgumentParser) -> None:
    cost = "the evidence that a change of label must bring; more gives fewer events (default: 3 + ln(classes - 1))"
    parser.add_argument("--change-cost", metavar="NATS", type=number(float, 0), help=cost)
    delay = "how long a window's label may wait for later rows (default: two windows in a stream, no limit in a file)"
    parser.add_argument("--delay", metavar="N|TIME", type=length, help=delay)


def event_finder(args: Namespace) -> Any:
    from tattention_runtime.exported.folder import is_exported

    package = import_module("tattention_runtime" if is_exported(args.model) else "modeling_tattention")
    return package.EventFinder(args.model, **given(args, "change_cost", "delay", "device", "column", *LAYOUT_FLAGS))
