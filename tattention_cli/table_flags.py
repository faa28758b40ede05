"""The flags that say how to read series and recordings."""

from argparse import ArgumentParser, Namespace
from typing import Any

from .arguments import given, number

LAYOUT_FLAGS = ["label_column", "id_column", "time_column", "group_column", "sensor_column", "channels_first"]
LAYOUT_FLAGS += ["ignored_columns", "kept_columns", "renamed_columns", "column_names", "path_pattern", "decimal"]
LAYOUT_FLAGS += ["time_unit", "sampling_rate", "window", "stride", "max_gap"]


def add_layout(parser: ArgumentParser, window: str = "the model's") -> None:
    add = parser.add_argument
    add(
        "--window",
        metavar="N|TIME",
        type=length,
        help=f"cut recordings into windows, as 100 steps or 5s (default: {window})",
    )
    add("--stride", metavar="N|TIME", type=length, help="from one window's start to the next (default: a window)")
    add("--max-gap", metavar="N|TIME", type=length, help="the longest pause that a window may span (default: 10 steps)")
    pattern = "{label}, {subject}, {recording} and {sensor} in the paths of a folder's files, with * for the rest"
    add("--path-pattern", metavar="PATTERN", help=pattern)
    add("--label-column", metavar="NAME", help="the labels: a name, a number if there is no header, last or none")
    add("--id-column", metavar="NAME", help="what names each row's series in a long table, or none")
    add("--time-column", metavar="NAME", help="the time of each row in a long table, or none")
    add("--group-column", metavar="NAME", help="the subjects, whom scores hold out whole, or none")
    add("--sensor-column", metavar="NAME", help="what names the sensor or channel of each row, or none")
    add("--ignore-column", metavar="NAME", dest="ignored_columns", action="append", help="leave it out; repeatable")
    add("--keep-column", metavar="NAME", dest="kept_columns", action="append", help="it is a channel; repeatable")
    add("--rename-column", metavar="OLD=NEW", dest="renamed_columns", action="append", help="repeatable")
    add("--column-names", metavar="A,B,...", help="the names of all columns, for files without a header")
    add("--decimal", metavar="MARK", choices=(".", ","), help="the decimal mark, where 1.200 has two readings")
    add("--time-unit", choices=("s", "ms", "us", "ns", "min", "h", "d"), help="of times that are numbers")
    add(
        "--sampling-rate",
        metavar="HZ",
        type=number(float, 1e-9),
        help="of rows without times; in training, the model's too",
    )
    order = parser.add_mutually_exclusive_group().add_argument
    flag: dict[str, Any] = {"dest": "channels_first", "default": None}
    order("--channels-first", action="store_true", help="a nested series is [channels, time]", **flag)
    order("--channels-last", action="store_false", help="a nested series is [time, channels]", **flag)


def length(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def layout_of(args: Namespace) -> Any:
    from tattention_runtime.data.series.schema import Layout

    return Layout(**given(args, "column", *LAYOUT_FLAGS))
