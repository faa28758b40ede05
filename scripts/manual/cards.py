"""Writes the measured results from docs/results/ into the model cards: into the Hub's metadata, and as a table.

    python scripts/manual/cards.py

The rest of a card is written by hand, including the names of its metrics.
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

ROOT = Path(__file__).parents[2]


def saved(name: str) -> Any:
    return json.loads((ROOT / "docs" / "results" / f"{name}.json").read_bytes())


def mean_of(name: str, metric: str, **fields: Any) -> float:
    return statistics.mean(run[metric] for run in saved(name)["runs"] if fields.items() <= run.items())


def vowels() -> float:
    seeds = saved("reservoir_archive")["others"]["JapaneseVowels"]["Reservoir"]
    return statistics.mean(percent for percent, _ in seeds) / 100


# For each card, the values of its metrics, in their order.
MEASURED: dict[str, Callable[[], list[float]]] = {
    "t-attention": lambda: [round(mean_of("default_lm", metric), 3) for metric in ("bits_per_byte", "loss")],
    "chat": lambda: [round(mean_of("chat", metric), 3) for metric in ("bits_per_byte", "perplexity")],
    "wiener": lambda: [round(mean_of("multi30k", metric, contender="Wiener"), 1) for metric in ("bleu", "chrf")],
    "wiener-t5": lambda: [
        round(saved("pretrained_wiener")["news"]["Wiener"][metric], 1) for metric in ("bleu", "chrf")
    ],
    "reservoir": lambda: [round(vowels(), 3)],
}


def with_results(text: str, values: list[float]) -> str:
    metadata: Any = ModelCard(text).data
    names = [result.metric_name for result in metadata.eval_results]
    rows = "".join(f"| {name} | {value} |\n" for name, value in zip(names, values, strict=True))
    remaining = iter(values)
    text = re.sub(r"(?m)(?<=^      value: ).*", lambda _: str(next(remaining)), text)
    return re.sub(r"(\| Measure \| Value \|\n\|---\|---\|\n)(\|.*\n)*", lambda found: found[1] + rows, text)


def pages() -> dict[Path, str]:
    paths = {ROOT / "model_cards" / f"{name}.md": values for name, values in MEASURED.items()}
    return {path: with_results(path.read_text(encoding="utf-8"), values()) for path, values in paths.items()}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
