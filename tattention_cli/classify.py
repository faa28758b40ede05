"""`tattention classify`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .arguments import add_dataset_config, add_device, add_text_column
from .event_flags import add_smoothing, event_finder
from .exported import task_module
from .printing import as_cell, as_json
from .table_flags import add_layout, layout_of

LONGEST_LINE = 1 << 22
ABOUT = """Prints a line for each example, in order: its label, or its labels or numbers with tabs between them. Labels
in the file are ignored. For a folder, a line starts with its file or recording. A window's line starts with its
recording's id and the times of its first and last row, or without times, its start and end in rows from 0, as in a
slice. With --json, the keys are `label` or `labels` with `probabilities`, or `values`; and where they apply `id`,
`subject`, `start`, `end`, `start_time` and `end_time`. Rows on standard input are separated by commas, tabs, semicolons
or spaces; without a header, they are the channels in the model's order. Each id is a recording of its own, and a
garbled row is counted and skipped. For a model of whole series, the window is their median length, and a shorter
recording is labelled whole. For a model of text, each line that is not blank is a text. Without --json, each label and
id stays one cell of text: control characters are escaped as in Python, quotation marks are doubled as in CSV, and an
apostrophe stands before a leading =, @, + or - that is not a number's sign. For a model of recordings, a window whose
`novelty` (a key of --json) is above 1 gets the label `unknown`. With --events, a line is an event in place of a window,
and --json gives its number of `windows`, with their mean `probability` and `novelty` where they apply. A stream prints
each event twice: once it has begun, with an empty cell or a null for its end, and again when it has ended."""


def add_command(commands: Any) -> None:
    summary = "label each series, text or window of a file or a live stream"
    parser = commands.add_parser("classify", help=summary, description=ABOUT)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add(
        "file",
        metavar="SOURCE",
        help="a file, folder or Hub data set, with or without labels; or - for rows or texts on standard input",
    )
    add_text_column(parser)
    add_layout(parser)
    add_dataset_config(parser)
    add("--split", metavar="NAME", help="the split of a Hub data set")
    add_device(parser)
    add("--events", action="store_true", help="join windows into stretches with a start, an end and one label")
    add_smoothing(parser)
    add("--json", action="store_true", help="print a JSON object for each example, with its id and probabilities")


def run(args: Namespace) -> None:
    from tattention_runtime.classification import predict
    from tattention_runtime.errors import InputError

    hub = {"config_name": args.dataset_config, "split": args.split}
    is_for_files = args.dataset_config or args.split or args.column or args.path_pattern
    if args.file == "-" and (is_for_files or args.channels_first is not None):
        flags = "--dataset-config, --split, --column, --path-pattern and --channels-*"
        raise InputError(f"a stream has a row for each step: leave out {flags}")
    if not args.events and (args.delay is not None or args.change_cost is not None):
        raise InputError("--delay and --change-cost are for --events")
    results: Iterable[dict[str, Any]]
    if args.events:
        finder = event_finder(args)
        classifier = finder.classifier
        results = finder.stream(_lines()) if args.file == "-" else finder.find(args.file, *hub.values())
    else:
        classifier = task_module(args, "classification.classifier").load_labeller(args.model, args.device)
        if args.file == "-":
            results = predict.classify_stream(classifier, _lines(), layout_of(args))
        else:
            results = predict.classify(classifier, args.file, layout_of(args), **hub)
    digits = 15 if getattr(classifier.config, "target_mean", None) else 7  # as many as float64 or float32 holds
    is_folder = Path(args.file).expanduser().is_dir()
    for result in results:
        print(as_json(result) if args.json else _line(result, digits, is_folder), flush=args.file == "-")


def _lines() -> Iterator[str]:
    from tattention_runtime.errors import InputError

    stream = getattr(sys.stdin, "buffer", sys.stdin)
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE) or None, None) if stream else (), 1):
        if len(line) == LONGEST_LINE:
            raise InputError(f"standard input, line {number}: no end after {LONGEST_LINE:,} bytes")
        yield line.decode(errors="surrogateescape") if isinstance(line, bytes) else line


def _line(result: dict[str, Any], digits: int, is_folder: bool) -> str:
    """Returns the cells of a result. Those of a window, or of a file in a folder, start with where it lies."""
    span = ("start_time", "end_time") if "start_time" in result else ("start", "end")
    places = [result[name] for name in ("id", *span) if name in result and ("start" in result or is_folder)]
    cells = ["" if place is None else str(place) for place in places]  # an event that has only begun has no end
    if "values" in result:
        cells += [f"{value:.{digits}g}" for value in result["values"]]
    else:
        cells += result["labels"] if "labels" in result else [result["label"]]
    return "\t".join(map(as_cell, cells))
