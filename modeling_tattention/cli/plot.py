"""`tattention plot`: attention and projections."""

from argparse import Namespace
from typing import Any

from .arguments import add_device, check_text, number


def add_command(commands: Any) -> None:
    parser = commands.add_parser("plot", help="draw a model's attention or its learned functions")
    parser.set_defaults(run=run)
    pictures = parser.add_subparsers(dest="picture", required=True)
    attention = pictures.add_parser("attention", help="the attention weights for one input")
    given = attention.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", help="the input; a translation model translates it")
    given.add_argument("--data", metavar="FILE", help="for a classifier: the first example in this file")
    for picture in (attention, pictures.add_parser("projections", help="T-Attention's functions for q, k and v")):
        picture.add_argument("model", metavar="DIR|HUB_ID")
        picture.add_argument("--layer", metavar="I", type=number(int, 0), help="only this one, counted from 0")
        picture.add_argument("--output", metavar="FILE", required=True, help="the picture: .png, .svg or .pdf")
        add_device(picture)


def run(args: Namespace) -> None:
    from modeling_tattention.tasks.pictures import plot_attention, plot_projections

    if args.picture == "attention":
        check_text("--text", args.text or "")
        plot_attention(args.model, args.text, args.data, args.layer, args.output, args.device)
    else:
        plot_projections(args.model, args.layer, args.output, args.device)
