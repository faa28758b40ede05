"""The flags that say what the columns of a table of series are."""

from argparse import ArgumentParser, Namespace
from typing import Any

from .arguments import given, number

LAYOUT_FLAGS = ("label_column", "id_column", "time_column", "ignored_columns", "kept_columns", "channels_first")
WINDOW_FLAGS = ("window", "stride")


def add_layout(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--label-column", metavar="NAME", help="the labels: a name, a number if there is no header, last or none")
    add("--id-column", metavar="NAME", help="what names each row's series in a long table, or none")
    add("--time-column", metavar="NAME", help="what orders the steps in a long table, or none")
    add("--ignore-column", metavar="NAME", dest="ignored_columns", action="append", help="leave it out; repeatable")
    add("--keep-column", metavar="NAME", dest="kept_columns", action="append", help="it is a channel; repeatable")
    order = parser.add_mutually_exclusive_group().add_argument
    flag: dict[str, Any] = {"dest": "channels_first", "default": None}
    order("--channels-first", action="store_true", help="a nested series is [channels, time]", **flag)
    order("--channels-last", action="store_false", help="a nested series is [time, channels]", **flag)


def add_windows(parser: ArgumentParser, default: str = "the model's") -> None:
    add, steps = parser.add_argument, number(int, 1, 10**9)
    add("--window", metavar="N", type=steps, help=f"cut recordings into windows of so many rows (default: {default})")
    add("--stride", metavar="N", type=steps, help="rows from one window's start to the next (default: a window)")


def layout_of(args: Namespace) -> Any:
    from tattention_runtime.data.series.examples import Layout

    return Layout(**given(args, "column", *LAYOUT_FLAGS))
