"""What each part of Wiener attention is worth on Multi30k English to French, against dot-product and uniform attention.

    python scripts/studies/wiener.py FOLDER [--jobs N] [--json FILE]
    python scripts/studies/wiener.py FOLDER --hidden-size 128 --heads 4 --layers 3 3 --vocab-size 4000 --dropout 0.1 \\
        --batch-size 64 --beams 4 --steps 3000 --rates 1.5e-3 3e-3 6e-3 --repeat-all     # the preset wiener-tiny

FOLDER holds the raw train, val and test_2016_flickr files. Each row is trained with seed 1 at every rate, and beyond
while the best lies at an end. It reports the test scores of the run with the best BLEU on val. The default and dot
product repeat that run with more seeds, which shows the noise. The plot is written beside the JSON file.

By default a model has 1 encoder and 2 decoder layers of 64, 2 heads and 2,000 BPE tokens. It takes 700 steps of 32
pairs, without dropout or label smoothing, and decodes greedily. The dot product has the same normalisation and learned
scale, and uniform attention selects nothing. It takes about an hour on one core.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from multi30k import TEST_SPLIT, scores_on_test, sides, train
from runs import Result, Runs, spread, table
from sweep import best_rates, sweep_parser
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq

from modeling_tattention.configuration.recipe import Recipe, load_preset
from modeling_tattention.data.pair_batches import encode_pairs
from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.wiener.block import SIMILARITIES
from modeling_tattention.models.wiener.scores import DotScores
from modeling_tattention.training.devices import clock
from tattention_runtime.data.parallel.pairs import read_parallel

CONTROL, DEFAULT = "dot product", "Wiener, default"
EXTRA_RATES = 3
SIZES = ("hidden_size", "heads", "layers", "vocab_size", "dropout", "batch_size", "beams", "steps")


class UniformScores(DotScores):
    """With a zero query, every visible token gets the same weight."""

    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        return super().forward(torch.zeros_like(query), *args, **kwargs)


SIMILARITIES["uniform"] = UniformScores


class Trial(NamedTuple):
    contender: str
    rate: float
    seed: int


def contenders(head_width: int) -> dict[str, dict[str, Any]]:
    """Config fields of the controls, the default, one change to it at a time, and the paper's formula."""
    literal = {name: value for name, value in load_preset("wiener-literal", "wiener").items() if "wiener_" in name}
    return {
        CONTROL: {"similarity": "dot_product"},
        "uniform attention": {"similarity": "uniform"},
        DEFAULT: {},
        "eps 1e-4": {"wiener_eps": 1e-4},
        "eps 10d": {"wiener_eps": 10 * head_width},
        "scale 1": {"wiener_scale": 1},
        "plain metric": {"wiener_metric": "plain"},
        "cosine penalty": {"wiener_penalty": "cosine"},
        "Gaussian penalty": {"wiener_penalty": "gaussian"},
        "Wiener loss added": {"objective": "both"},
        "Wiener loss alone": {"objective": "wiener"},
        "the paper's formula": literal,
    }


def recipe_for(contender: str, args: argparse.Namespace) -> Recipe:
    model = {"hidden_size": args.hidden_size, "num_attention_heads": args.heads, "vocab_size": args.vocab_size}
    model |= {"encoder_layers": args.layers[0], "decoder_layers": args.layers[1], "hidden_dropout": args.dropout}
    training = {"per_device_train_batch_size": args.batch_size, "generation_num_beams": args.beams}
    training["label_smoothing_factor"] = 0  # the Wiener loss cannot have any, so no row has
    model |= contenders(args.hidden_size // args.heads)[contender]
    return Recipe(base="translation-adamw", model=model, training=training)


@torch.no_grad()
def cross_entropy_on_test(folder: Path, output: str) -> float | None:
    """Nats for each target token. None under the Wiener loss alone, whose logits are not probabilities."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(output), load_tokenizer(output)
    if model.config.objective == "wiener":
        return None
    pairs = read_parallel(*sides(folder, TEST_SPLIT))
    examples = encode_pairs(TEST_SPLIT, pairs, tokenizer, model.config.max_position_embeddings)
    collate, total = DataCollatorForSeq2Seq(tokenizer, model), 0.0
    for start in range(0, len(examples), 64):
        batch = collate(examples[start : start + 64])
        labels = batch.pop("labels")
        total += F.cross_entropy(model(**batch).logits.flatten(0, 1), labels.flatten(), reduction="sum").item()
    return total / sum(len(example["labels"]) for example in examples)


def run(args: argparse.Namespace, trial: Trial) -> Result:
    with tempfile.TemporaryDirectory() as output:
        start = clock()
        validation = train(recipe_for(trial.contender, args), args.folder, args.steps, trial.rate, trial.seed, output)
        result: Result = {"validation_bleu": validation["bleu"]} | scores_on_test(args.folder, output)
        return result | {"cross_entropy": cross_entropy_on_test(args.folder, output), "seconds": clock() - start}


def chosen_runs(args: argparse.Namespace, names: list[str]) -> dict[str, list[Result]]:
    """Each contender's runs at the rate that did best on val."""
    runs, run_trial = Runs(args, **{name: getattr(args, name) for name in SIZES}), partial(run, args)

    def search(pairs: list[tuple[str, float]]) -> list[Result]:
        return runs.complete(run_trial, [Trial(name, rate, 1) for name, rate in pairs])

    trials = []
    for name, rate in best_rates(search, lambda run: -run["validation_bleu"], names, args.rates, EXTRA_RATES).items():
        seeds = args.seeds if args.repeat_all or name in (CONTROL, DEFAULT) else 1
        trials += [Trial(name, rate, seed) for seed in range(1, seeds + 1)]
    final = runs.complete(run_trial, trials)
    return {name: [result for result in final if result["contender"] == name] for name in names}


def results_table(final: dict[str, list[Result]]) -> str:
    def cell(own: list[Result], metric: str, digits: int) -> str:
        return "" if own[0][metric] is None else spread((result[metric] for result in own), digits)

    metrics = (("validation_bleu", 1), ("bleu", 1), ("chrf", 1), ("cross_entropy", 2))
    rows = [
        (name, f"{own[0]['rate']:g}", len(own), *(cell(own, *metric) for metric in metrics))
        for name, own in final.items()
    ]
    return table(("Model", "Rate", "Seeds", "BLEU, val", "BLEU, test", "chrF, test", "Cross-entropy, test"), rows)


def save_plot(final: dict[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(7, 1 + 0.3 * len(final)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": f"BLEU on {TEST_SPLIT} (bars: mean; dots: seeds)"})
    for name, own in final.items():
        scores = [result["bleu"] for result in own]
        axes.barh(name, statistics.mean(scores), color="0.7" if name in (CONTROL, "uniform attention") else "C0")
        axes.plot(scores, [name] * len(scores), "k.")
    axes.invert_yaxis()
    axes.set_axisbelow(True)
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = sweep_parser(__doc__, "wiener", rates=[5e-3, 1e-2], steps=700)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contenders", nargs="+", choices=contenders(1), default=list(contenders(1)))
    parser.add_argument("--repeat-all", action="store_true", help="give every row --seeds seeds")
    parser.add_argument("--hidden-size", type=int, default=64)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--layers", type=int, nargs=2, default=[1, 2], metavar=("ENCODER", "DECODER"))
    parser.add_argument("--vocab-size", type=int, default=2000)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--beams", type=int, default=1)
    args = parser.parse_args()
    final = chosen_runs(args, args.contenders)
    save_plot(final, args.json.with_suffix(".png"))
    print(results_table(final))


if __name__ == "__main__":
    main()
