"""`tattention evaluate`."""

from argparse import Namespace
from typing import Any

from .arguments import add_dataset_config, add_device, add_pair_columns, add_text_column, given, number
from .exported import task_module
from .printing import print_metrics
from .table_flags import LAYOUT_FLAGS, add_layout, layout_of
from .translate import add_search, search_options

PAIR_FLAGS = ("data_target", "source_column", "target_column", "num_beams", "prefix", "whole_lines")
ABOUT = """For a language model, prints `loss` in nats a token, `perplexity`, `bits_per_byte`, `tokens` and `bytes`.
Each document is read alone, and each of its tokens is scored once, with all the context that the model can use: the
whole document for a model that reads any length, and otherwise overlapping windows. To bound the memory, such a window
is by default at most 2^24 divided by the model's width, or 8,192 tokens under another library's sliding window or eager
attention, with a warning. Of conversations, only the assistant's words and the tokens that end its turns are scored.
For a translation model, prints sacreBLEU's `bleu` and `chrf` with their signatures, of what `translate` prints;
BLEU splits Chinese references by `zh`, and those in other scripts without spaces by `char`.
For a classifier, prints `accuracy` (with several labels, all must be right), `macro_f1`, `loss`,
`examples`, and each class's `precision` and `recall` under `classes`; or for regression `rmse`, `mae` and `r2`.
If the data names subjects, each has its `accuracy` or `mae` under `subjects`. The accuracy is that of the best class;
for a model that answers `unknown`, `false_alarms` is the share of the examples that would get that answer. For a
detector, each label that it was not trained on is an anomaly, but for `normal`, or a 0 in a column such as `anomaly`:
`detected` is the share of the anomalies that it found, and `roc_auc` the area under the ROC curve.
Without --plot, a confusion_matrix.png of your own in the model's folder is kept."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("evaluate", help="score a model on held-out data", description=ABOUT)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="DIR|HUB_ID")
    add("--data", metavar="SOURCE", required=True, help="a file, folder or Hub data set")
    add("--data-target", metavar="FILE", help="the reference translations of --data, line by line")
    add_text_column(parser)
    add_pair_columns(parser)
    add_layout(parser)
    add("--plot", metavar="FILE", help="for a classifier's confusion matrix (default: DIR/confusion_matrix.png)")
    add_dataset_config(parser)
    add_search(parser)
    add("--split", metavar="NAME", help="the split of a Hub data set")
    add("--context-length", metavar="N", type=number(int, 1), help="tokens in a window (default: all that fit)")
    add("--per-document", metavar="FILE", help="also write a language model's scores for each document, as JSON lines")
    add_device(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    hub = {"config_name": args.dataset_config, "split": args.split}
    common = {"device": args.device, **hub}
    kind = _kind(args)
    if kind in ("reservoir", "text classification"):
        from tattention_runtime.classification.predict import evaluate_classifier

        _refuse_flags(args, kind, "context_length", "per_document", *PAIR_FLAGS)
        classifier = task_module(args, "classification.classifier").load_labeller(args.model, args.device)
        metrics = evaluate_classifier(classifier, args.model, args.data, layout_of(args), args.plot, **hub)
    elif kind == "translation":
        _refuse_flags(args, kind, "column", "context_length", "per_document", "plot", *LAYOUT_FLAGS)
        options = given(args, "source_column", "target_column") | search_options(args)
        evaluate_translation = task_module(args, "translation.predict").evaluate_translation
        metrics = evaluate_translation(args.model, args.data, args.data_target, args.num_beams, **options, **common)
    else:
        _refuse_flags(args, kind, "plot", *PAIR_FLAGS, *LAYOUT_FLAGS)
        evaluate_lm = task_module(args, "lm.evaluate").evaluate_lm
        options = given(args, "column", "per_document")
        metrics = evaluate_lm(args.model, args.data, args.context_length, **options, **common)
    print_metrics(metrics, args.json)


def _kind(args: Namespace) -> str:
    from tattention_runtime.exported.folder import is_exported, read_description

    if is_exported(args.model):
        return read_description(args.model)["kind"]
    from modeling_tattention.training.loading import load_config, model_kind

    return model_kind(load_config(args.model))


def _refuse_flags(args: Namespace, kind: str, *names: str) -> None:
    from tattention_runtime.data.series.schema import flag_of
    from tattention_runtime.errors import InputError

    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"{flag_of(name)} does not apply to {args.model}, a {kind} model")
