"""A training step of the tiny preset, eager and with compiled blocks, against the dot_product control.

    python scripts/benchmarks/training_step.py [--device cuda] [--json FILE]

The command's choice to compile rests on this. A GPU runs under bf16 autocast, as the command does.
"""

import argparse

import torch
from measure import add_run_options, report, timed_rows
from model_vs_llama import our_model, training_step

MIXERS = {"ours": "t_attention", "peer": "dot_product"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"batch": 8, "length": 128, "rounds": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--preset", default="tiny")
    add_run_options(parser)
    args = parser.parse_args()

    rows, autocast = [], torch.device(args.device).type == "cuda"
    for compiled in (False, True):
        calls = {
            side: training_step(our_model(args, mixers=mixer), args.batch, args.length, compiled, autocast)
            for side, mixer in MIXERS.items()
        }
        work = f"Training step of `{args.preset}`, {args.batch} × {args.length} tokens"
        rows += timed_rows(work, "`dot_product`", calls, args, compiled=compiled)
    report(rows, args)


if __name__ == "__main__":
    main()
