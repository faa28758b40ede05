"""SST-2: a language model fine-tuned by `train classifier --model`, beside a bag of words.

    python scripts/studies/sst2.py FOLDER LM_DIR

FOLDER holds GLUE's train.tsv, which may be gzipped, and dev.tsv. The learning rate and the regression's C are chosen on
held-out training sentences; the dev set is reported. The final models are saved beside the results.
"""

import argparse
import csv
import random
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
from runs import Runs, spread, table
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sweep import Trial, sweep_parser, tuned_runs

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.tasks.classification.train import train_classifier
from modeling_tattention.training.devices import clock

FINE_TUNED = "Fine-tuned language model"
BAGS = {"Bag of words": 1, "Bag of words and word pairs": 2}  # the longest n-gram
STRENGTHS = [3.0, 10.0]
HELD_OUT, LEAST_WORDS = 1000, 10


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)


@cache
def held_out_split(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Most training rows are parts of others, so a random split would leak. Here, whole sentences are held out, and the
    rows that are part of no other sentence go with them."""
    phrases = read(path)
    rows = [tuple(text.split()) for text in phrases["sentence"]]
    within: dict[tuple[str, ...], list[int]] = {}  # for each run of words, the whole sentences that hold it
    wholes = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        if (words := rows[index]) not in within:
            wholes += [index] * (len(words) >= LEAST_WORDS)
            for end in range(1, len(words) + 1):
                for start in range(end):
                    within.setdefault(words[start:end], []).append(index)
    held = set(random.Random(0).sample(wholes, HELD_OUT))
    return phrases[[not held.issuperset(within[words]) for words in rows]], phrases.iloc[sorted(held)]


def run(args: argparse.Namespace, trial: Trial) -> dict[str, Any]:
    files = {"train": min(args.folder.glob("train.tsv*")), "eval": args.folder / "dev.tsv"}
    train, scored = held_out_split(files["train"]) if trial.searching else map(read, files.values())
    start = clock()
    if trial.contender in BAGS:
        words = TfidfVectorizer(ngram_range=(1, BAGS[trial.contender]), token_pattern=r"\S+")
        bag = make_pipeline(words, LogisticRegression(C=trial.rate, solver="liblinear", random_state=trial.seed))
        accuracy = bag.fit(train["sentence"], train["label"]).score(scored["sentence"], scored["label"])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            output = args.json.with_suffix("") / f"seed-{trial.seed}"
            if trial.searching:
                files, output = {name: Path(scratch, f"{name}.parquet") for name in files}, Path(scratch, "model")
                train.to_parquet(files["train"], index=False)
                scored.to_parquet(files["eval"], index=False)
            training: dict[str, Any] = {"learning_rate": trial.rate, "seed": trial.seed, "max_steps": args.steps}
            training |= {"eval_strategy": "no", "save_strategy": "no"}
            recipe = Recipe(pretrained=args.model, data={name: str(files[name]) for name in files}, training=training)
            accuracy = train_classifier(recipe, output, overwrite=True)["accuracy"]
    return {"loss": 1 - accuracy, "accuracy": accuracy, "seconds": clock() - start}


def main() -> None:
    parser = sweep_parser(__doc__, "sst2", [1e-3, 3e-3], steps=2000)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", help="the language model")
    args = parser.parse_args()
    runs, one = Runs(args, steps=args.steps), partial(run, args)
    final = tuned_runs(runs, one, BAGS, STRENGTHS, seeds=1, extra_rates=1)
    final |= tuned_runs(runs, one, [FINE_TUNED], args.rates, args.seeds, extra_rates=1)
    rows = [
        (name, f"{own[0]['rate']:g}", spread((100 * run["accuracy"] for run in own), 1), f"{own[0]['seconds']:.0f}")
        for name, own in final.items()
    ]
    print(table(("Model", "C or rate", "Accuracy, %", "Seconds"), rows))


if __name__ == "__main__":
    main()
