"""The flags that only `tattention train classifier` has."""

from argparse import ArgumentParser

from .arguments import add_text_column
from .table_flags import LAYOUT_FLAGS, WINDOW_FLAGS, add_layout, add_windows

# Each sets the field of that name in the recipe's data.
CLASSIFIER_FLAGS = ("method", "class_weight", *WINDOW_FLAGS, *LAYOUT_FLAGS)


def add_classifier_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="labelled series or texts: a file or a Hub data set")
    add("--eval", metavar="SOURCE", help="validation data (default: leave-one-out, or a tenth for gradient descent)")
    add("--method", choices=("ridge", "gradient"), help="default: ridge, unless --model or a Trainer option is given")
    add("--class-weight", choices=("balanced",), help="make rare classes count as much as common ones")
    add_windows(parser, "each series has one label")
    add_text_column(parser)
    add_layout(parser)
