"""`tattention curves`: fit, score, plot and travel."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from .arguments import add_device, check_text, number

ANY_SOURCE = "a word2vec, GloVe or fastText text file, an .npz, fitted curves, or a model's folder or Hub id"
ABOUT = """Vectors as text have a word and its numbers on each line, perhaps after a line with the counts, and may be
gzipped; binary word2vec files are not read. An .npz holds one array of strings and one matrix, under any names. A
repeated word keeps its first vector. Ratings and groups are separated by tabs, commas, semicolons or spaces; ratings
may be a workbook, and with more columns, a header names word1, word2 and score. A score is Spearman's correlation of
cosines with ratings. A word is looked up as written and then in lower case; for a model, it is the mean of its tokens
after a space. `travel` follows the last token of the word's last occurrence, and prints how far its phases have moved,
in radians, and the nearest word."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("curves", help="fit, score and draw time-aware embeddings", description=ABOUT)
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, run: Any, summary: str, source: str) -> ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        parser.add_argument("source", metavar="SOURCE", help=source)
        parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return parser

    fitting = action("fit", fit, "fit curves to word vectors or to a model's embeddings", ANY_SOURCE)
    add = fitting.add_argument
    add("--output", metavar="DIR", required=True, help="for the curves and their words")
    add("--overwrite", action="store_true", help="replace the curves in --output")
    add("--words-per-curve", metavar="M", type=number(int, 1, 1024), default=8, help="default: %(default)s")
    add("--num-harmonics", metavar="K", type=number(int, 0), help="keep 2K + 1 of M coefficients (default: all, exact)")
    add("--groups", metavar="FILE", help="words that are to share a curve, a group on each line")

    scoring = action("score", score, "score embeddings against ratings of word similarity", ANY_SOURCE)
    for parser in (fitting, scoring):
        add, required = parser.add_argument, parser is scoring
        ratings = "ratings: two words and a score on each line"
        add("--similarity", metavar="FILE", action="extend", nargs="+", default=[], required=required, help=ratings)
        add("--limit", metavar="N", type=number(int, 1), help="read only the first N words of a vector file")

    plotting = action("plot", plot, "draw a word's curve with its words", "fitted curves, or a model that has curves")
    travelling = action("travel", travel, "draw how a word moves, layer by layer", "a model with the time update")
    travelling.add_argument("--sentence", metavar="TEXT", action="append", required=True, help="once for each sentence")
    add_device(travelling)
    for parser in (plotting, travelling):
        parser.add_argument("--word", required=True, help="the word to draw")
        parser.add_argument("--output", metavar="FILE", required=True, help="the picture: .png, .svg or .pdf")


def fit(args: Namespace) -> None:
    from modeling_tattention.tasks.curves.fit import fit_curves

    names = ("source", "output", "words_per_curve", "num_harmonics", "groups", "similarity", "limit", "overwrite")
    result = fit_curves(**{name: getattr(args, name) for name in names})
    summary = "{words:,} words on {curves:,} curves: {weights:,} weights in place of {source_weights:,}, "
    summary += "relative error {relative_error:.3g}"
    _print(args, result, [summary.format(**result), *map(_score_line, result["similarity"])])


def score(args: Namespace) -> None:
    from modeling_tattention.tasks.curves.fit import score_embeddings

    result = score_embeddings(args.source, args.similarity, args.limit)
    _print(args, result, list(map(_score_line, result["similarity"])))


def plot(args: Namespace) -> None:
    from modeling_tattention.tasks.curves.pictures import plot_curve

    check_text("--word", args.word)
    result = plot_curve(args.source, args.word, args.output)
    _print(args, result, [f"{phase:.2f}  {word!r}" for word, phase in zip(*result.values(), strict=True)])


def travel(args: Namespace) -> None:
    from modeling_tattention.tasks.curves.pictures import plot_travel

    check_text("--word", args.word)
    check_text("--sentence", "".join(args.sentence))
    result, lines = plot_travel(args.source, args.word, args.sentence, args.output, args.device), []
    for way in result["sentences"]:
        stops = (f"{moved:.2f} {word!r}" for moved, word in zip(way["moved"], way["nearest"], strict=True))
        lines += [way["sentence"], "  " + " → ".join(stops)]
    _print(args, result, lines)


def _score_line(entry: dict[str, Any]) -> str:
    def shown(name: str) -> str:
        return "undefined" if entry[name] is None else f"{entry[name]:.3f}"

    source = f" (source: {shown('source_spearman')})" if "source_spearman" in entry else ""
    return f"{entry['file']}: Spearman {shown('spearman')}{source}, on {entry['covered']:,} of {entry['pairs']:,} pairs"


def _print(args: Namespace, result: dict[str, Any], lines: list[str]) -> None:
    print(json.dumps(result) if args.json else "\n".join(lines))
