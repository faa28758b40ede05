"""`tattention plot`: attention, projections, evidence and events."""

import re
from argparse import ArgumentTypeError, Namespace
from typing import Any

from .arguments import add_device, check_text, number
from .event_flags import add_smoothing, event_finder
from .table_flags import add_layout

ABOUT = """For a translation model, `attention` draws the encoder's, the decoder's and the cross attention. `evidence`
shades a series red where it spoke for the label and blue where for the runner-up. The parts add up exactly to the
label's lead. Each is drawn where its units heard it, and is split among the channels by Shapley values, sampled from up
to 16 orders, against the training mean. `events` draws a recording's channels over a lane for each label, with the
events that `classify --events` finds, the single windows' labels, and the true events if the file has labels. Letters
that matplotlib's font lacks are taken from any installed font that has them; if none does, the command names a font to
install."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plot",
        help="draw a model's attention or its learned functions, why it gave a label, or a recording's events",
        description=ABOUT,
    )
    parser.set_defaults(run=run)
    pictures = parser.add_subparsers(dest="picture", required=True)
    attention = pictures.add_parser("attention", help="the attention weights for one input")
    given = attention.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", help="the input; a translation model translates it")
    given.add_argument("--data", metavar="FILE", help="for a classifier: the first example in this file")
    projections = pictures.add_parser("projections", help="T-Attention's functions for q, k and v")
    evidence = pictures.add_parser("evidence", help="the steps and channels of a series that spoke for its label")
    evidence.add_argument("--data", metavar="FILE", required=True, help="series, or recordings")
    evidence.add_argument("--example", metavar="I", type=number(int, 0), default=0, help="or window, counted from 0")
    events = pictures.add_parser("events", help="a recording with its true and found events")
    events.add_argument("--data", metavar="SOURCE", required=True, help="recordings, with or without labels")
    events.add_argument("--recording", metavar="ID", help="the one to draw (default: the first)")
    events.add_argument("--rows", metavar="START:END", type=rows, help="draw only these, counted from 0 as in a slice")
    add_smoothing(events)
    add_layout(events)
    for picture in (attention, projections, evidence, events):
        picture.add_argument("model", metavar="DIR|HUB_ID")
        if picture in (attention, projections):
            picture.add_argument("--layer", metavar="I", type=number(int, 0), help="only this one, counted from 0")
        picture.add_argument("--output", metavar="FILE", required=True, help="the picture: .png, .svg or .pdf")
        add_device(picture)


def rows(text: str) -> slice:
    if not re.fullmatch(r"\d*:\d*", text):
        raise ArgumentTypeError(f"must be two numbers of rows, such as 1000:5000, not {text!r}")
    return slice(*(int(part) if part else None for part in text.split(":")))


def run(args: Namespace) -> None:
    if args.picture == "events":  # an exported model draws them without torch
        event_finder(args).plot(args.data, args.output, args.recording, args.rows)
        return
    from modeling_tattention.tasks.classification.picture import plot_evidence
    from modeling_tattention.tasks.pictures import plot_attention, plot_projections

    if args.picture == "attention":
        check_text("--text", args.text or "")
        plot_attention(args.model, args.text, args.data, args.layer, args.output, args.device)
    elif args.picture == "evidence":
        plot_evidence(args.model, args.data, args.example, args.output, args.device)
    else:
        plot_projections(args.model, args.layer, args.output, args.device)
