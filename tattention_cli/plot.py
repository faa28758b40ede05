"""`tattention plot`: attention, projections and evidence."""

from argparse import Namespace
from typing import Any

from .arguments import add_device, check_text, number

ABOUT = """For a translation model, `attention` draws the encoder's, the decoder's and the cross attention. `evidence`
shades a series red where it spoke for the label and blue where for the runner-up. The parts add up exactly to the
label's lead. Each is drawn where its units heard it, and is split among the channels by Shapley values, sampled from up
to 16 orders, against the training mean. Letters that matplotlib's font lacks are taken from any installed font that has
them; if none does, the command names a font to install."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plot", help="draw a model's attention or its learned functions, or why it gave a label", description=ABOUT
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
    for picture in (attention, projections, evidence):
        picture.add_argument("model", metavar="DIR|HUB_ID")
        if picture is not evidence:
            picture.add_argument("--layer", metavar="I", type=number(int, 0), help="only this one, counted from 0")
        picture.add_argument("--output", metavar="FILE", required=True, help="the picture: .png, .svg or .pdf")
        add_device(picture)


def run(args: Namespace) -> None:
    from modeling_tattention.tasks.classification.picture import plot_evidence
    from modeling_tattention.tasks.pictures import plot_attention, plot_projections

    if args.picture == "attention":
        check_text("--text", args.text or "")
        plot_attention(args.model, args.text, args.data, args.layer, args.output, args.device)
    elif args.picture == "evidence":
        plot_evidence(args.model, args.data, args.example, args.output, args.device)
    else:
        plot_projections(args.model, args.layer, args.output, args.device)
