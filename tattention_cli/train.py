"""`tattention train`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from .arguments import (
    add_assignments,
    add_device,
    add_pair_columns,
    add_splits,
    add_text_column,
    add_texts,
    add_tokenizer,
    keywords,
    number,
)
from .printing import is_first_rank, print_metrics
from .table_flags import add_layout
from .translate import add_prefix

ABOUT = """Trains with the stock Trainer, and prints the validation scores. Ctrl-C or SIGTERM finishes the step, saves a
checkpoint and exits with 130 or 143; a second one stops at once. --resume goes on from the last whole checkpoint, also
after a kill, a full disk or a damaged file, and on any --device. Only --max-steps, --max-time and --patience may change
then: to change more, start a new run with --model DIR/checkpoint-N. --overwrite leaves the old model and its
checkpoints as they are until the new one is complete. It removes only what a run wrote: if a file of yours is in the
way, or another run is working there, it does not start. A checkpoint that you copy, rename or add a file to is never
cleared to keep training.save_total_limit."""
ABOUT_LM = """A new model trains for at most 6 passes over the text, but at least 50 steps, unless --max-steps or
--max-time is given. --max-time counts training and validation, and the schedule follows the clock, so the weights
differ from run to run. Without --preset or --max-steps, it also chooses the model's size, vocabulary, batch and rate,
except those that you name, and ends after those 6 passes if they come first. The run gives its best model by validation
loss; if that beats the last by 0.005, the scores have `step` and `scored_on`. training.keep_best=false
keeps the last. The best is kept as a checkpoint, so saving must
be on; training.save_total_limit spares it. bf16 is used on a GPU that has it, and on a CPU if a trial finds it
a tenth faster; training.bf16 overrides that. On a GPU, the blocks are compiled if that would save 20 s, unless
training.torch_compile says otherwise; naming a backend or mode leaves compilation to Trainer.
Conversations come as `messages`, or as `prompt` and `completion`, and only the assistant's words are learned, except in
a message with `weight` 0. Their windows hold up to 512 tokens and vary in length, so compiling must be asked for."""
ABOUT_TRANSLATION = """Trains for at most 20 passes over the pairs, unless a length is given, and ends by translating
and scoring the validation pairs. Without --eval those are evenly spaced, and their repeats are held out too.
No pair of --eval is trained on."""
ABOUT_CLASSIFIER = """The method ridge sizes a reservoir to the data, fits only its readout, and has no steps to resume.
Without --eval it fits all examples, and scores held-out subjects, held-out recordings or leave-one-out; `scored_on`
says which, and `subjects` has the score of each. Held-out subjects or recordings also choose the penalty, the
calibration, the threshold of `unknown` and the `variation` of a motion sensor's axes; `chosen_on` then says so. The
method gradient trains every weight, of 16 units of 16 or of --model, for at most 60 passes, and holds out a tenth, at
most 2,000, evenly from all classes. With --model, other labels get a new readout. Labels may be one-hot rows, lists or
rows of 0 and 1. For cells like a;b, set model.problem_type=multi_label_classification; for numbers,
model.problem_type=regression.
If --model is a language model, it is fine-tuned on labelled text for at most 4 passes, at a rate of 0.128 divided by
its width; a table of n-grams stays as it is. A text that is too long to be read at once is read in pieces."""
ABOUT_DETECTOR = """Fits a reservoir's novelty score to normal data, in closed form. `classify` then answers `normal` or
`unknown`. The data needs no labels; if it has several, --normal says which to train on. The threshold is set on
held-out subjects, recordings or series. In --eval, and for `evaluate`, every other label is an anomaly."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a model", description=ABOUT)
    parser.set_defaults(run=run)
    tasks = parser.add_subparsers(dest="task", required=True)
    _add_train_lm(
        tasks.add_parser("lm", help="a causal language model, on text or conversations", description=ABOUT_LM)
    )
    summary = "a translation model with Wiener attention"
    _add_train_translation(tasks.add_parser("translation", help=summary, description=ABOUT_TRANSLATION))
    summary = "a classifier of series or text"
    _add_train_classifier(tasks.add_parser("classifier", help=summary, description=ABOUT_CLASSIFIER))
    summary = "an anomaly detector, from normal series or recordings alone"
    _add_train_detector(tasks.add_parser("detector", help=summary, description=ABOUT_DETECTOR))


def _add_train_lm(parser: ArgumentParser) -> None:
    add_texts(parser)
    _add_training(parser, "lm", presets="quick (default), tiny, paper, base, hybrid-tiny and others", steps=2000)


def _add_train_translation(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="a file of source sentences, a table of pairs or a Hub data set")
    add("--train-target", metavar="FILE", help="the translations of --train, line by line")
    add("--eval", metavar="SOURCE", help="validation pairs (default: a tenth of --train, at most 1,000)")
    add("--eval-target", metavar="FILE", help="the translations of --eval, line by line")
    add_pair_columns(parser)
    add_prefix(parser)
    _add_training(parser, "translation", presets="wiener-quick (default), wiener-tiny and others", steps=5000)


def _add_train_classifier(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="labelled series or texts: a file, a folder or a Hub data set")
    add("--eval", metavar="SOURCE", help="validation data (default: held-out subjects, recordings or series)")
    add("--method", choices=("ridge", "gradient"), help="default: ridge, unless --model or a Trainer option is given")
    add("--class-weight", choices=("balanced",), help="make rare classes count as much as common ones")
    _add_false_alarms(parser, "windows to call unknown; 0 for none")
    add_text_column(parser)
    add_layout(parser, "each series has one label")
    presets = "reservoir, reservoir-gradient or reservoir-poster (default: by the method)"
    _add_training(parser, "classifier", presets, steps=2000)


def _add_train_detector(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", metavar="SOURCE", help="series or recordings: a file, a folder or a Hub data set")
    add("--eval", metavar="SOURCE", help="labelled data to score, with or without anomalies")
    add("--normal", metavar="LABELS", help="the labels to train on, with commas between them, or all")
    _add_false_alarms(parser, "normal examples to call unknown")
    add_text_column(parser)
    add_layout(parser, "each series is one example")
    add_splits(parser)
    add("--output", metavar="DIR", default="runs/detector", help="for the model (default: %(default)s)")
    add("--recipe", metavar="NAME|FILE", help="settings for the run, as for a classifier")
    add_assignments(parser)
    add_device(parser)
    add("--overwrite", action="store_true", help="replace the model in --output")
    _add_results(parser)


def _add_false_alarms(parser: ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--false-alarm-rate", metavar="SHARE", type=number(float, 0), help=f"of held-out {what} (default: 0.02)"
    )


def _add_training(parser: ArgumentParser, task: str, presets: str, steps: int) -> None:
    add = parser.add_argument
    add_splits(parser)
    add("--output", metavar="DIR", default=f"runs/{task}", help="for model and checkpoints (default: %(default)s)")
    add("--recipe", metavar="NAME|FILE", help="settings for the run, from the package or a YAML file")
    add("--preset", metavar="NAME", help=f"the size of a new model: {presets}")
    add("--model", metavar="DIR|HUB_ID", help="fine-tune this checkpoint instead of starting a new model")
    add_tokenizer(parser)
    add("--max-steps", metavar="N", type=number(int, 1), help=f"default: {steps}, or fewer for little data")
    if task != "classifier":
        add("--max-time", metavar="TIME", help="train for this long, such as 90s, 10m or 1h30m")
        add("--patience", metavar="N", type=number(int, 1), help="stop after N validations that beat no earlier one")
    add_assignments(parser)
    add_device(parser)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    existing.add_argument("--overwrite", action="store_true", help="replace the model and checkpoints in --output")
    _add_results(parser)


def _add_results(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the validation scores as one JSON object")
    add("--push-to-hub", metavar="OWNER/NAME", help="upload the finished model and its card to this repository")
    add("--private", action="store_true", help="if that repository is new, make it private")


def run(args: Namespace) -> None:
    from modeling_tattention.tasks.train import train

    with redirect_stdout(sys.stderr):  # what a tracker prints is no result, and a run must outlive its reader
        scores = train(**keywords(args))
    if is_first_rank():
        print_metrics(scores, args.json)
