"""`tattention convert`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from .arguments import add_assignments, add_device, add_splits, add_texts, check_text, keywords, number
from .printing import is_first_rank, print_metrics

ABOUT = """A T5, Flan-T5 or mT5 becomes a WienerSeq2Seq in fp32, with Wiener scores in every layer and no training. It
takes only --prefix. Refused are its relatives, such as UMT5 and LongT5, a model without the decoder or its head, and an
MLP but relu, gated-gelu or gated-silu.

A Llama, without --layers or --cheapest, keeps the weights, their dtype, the tokenizer, the chat template and the
generation config. What cannot be converted exactly is refused: any other architecture, code of its own,
scaled, partial or interleaved rotations (as in Llama 3.1), biases, an activation but SiLU, a head_dim of its own,
sliding windows, bidirectional attention, an unmerged adapter, and quantised or mismatched weights. A swap is trained
and saved in fp32, on windows of 512 tokens, and only its last stage, the distillation, can be resumed. On a CPU with
bf16 instructions, set training.bf16=true. The original's folder is never the output."""


def add_command(commands: Any) -> None:
    summary = "give a pretrained T5 Wiener scores, or load a Llama and swap some of its mixers"
    parser = commands.add_parser("convert", help=summary, description=ABOUT)
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="DIR|HUB_ID")
    parser.add_argument("--output", metavar="DIR", required=True, help="for the converted model")
    example = '"translate English to French: "'
    parser.add_argument("--prefix", metavar="TEXT", help=f"for a T5: its task, kept with the model, such as {example}")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add_device(parser)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on distilling from the last checkpoint in --output")
    existing.add_argument("--overwrite", action="store_true", help="replace the model and checkpoints in --output")

    swapping = parser.add_argument_group("swapping a Llama's layers")
    add = swapping.add_argument
    add("--layers", metavar="I", type=number(int, 0), action="extend", nargs="+", help="swap these, counted from 0")
    add("--cheapest", metavar="N", type=number(int, 1), help="swap the N layers whose attention is missed least")
    add("--mixer", metavar="NAME", help="what to swap in: t_attention (default), wiener, ssm or selective_ssm")
    add_texts(swapping, "to choose layers and distil on")
    add_splits(swapping)
    add("--max-steps", metavar="N", type=number(int, 1), help="default: 200, or fewer for little text")
    add_assignments(swapping, "a config field of the new mixer")


def run(args: Namespace) -> None:
    check_text("--prefix", args.prefix or "")
    from modeling_tattention.tasks.conversion.convert import convert_model

    with redirect_stdout(sys.stderr):  # as in training
        result = convert_model(**keywords(args))
    if is_first_rank():
        print_metrics(result, args.json)
