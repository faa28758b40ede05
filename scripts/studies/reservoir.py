"""The reservoir's results beyond the closed form on series. Each study prints one JSON object.

    python scripts/studies/reservoir.py cross-situational --seeds 3 4 5
    python scripts/studies/reservoir.py gradient --train JapaneseVowels_TRAIN.ts --test JapaneseVowels_TEST.ts
    python scripts/studies/reservoir.py text --train train.tsv --test dev.tsv --seeds 0
    python scripts/studies/reservoir.py stream --seeds 0

Settings were chosen on parts of the training files, and on the cross-situational sets of seeds 0 to 2 and 100.

All use the poster's wiring. In cross-situational learning, a sentence is valid if all that it states is found, and
exact if nothing is added.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cross_situational import GROUP_SIZES, VOCABULARY, cross_situational, meaning_errors
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed

from modeling_tattention import ReservoirAttentionClassifier, ReservoirAttentionConfig
from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.reservoir.feature_extractor import pad_sequences
from modeling_tattention.tasks.classification.train import train_classifier
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.schema import Expected, Layout

READOUT_SHRINKAGE = 0.9  # takes what is left of the scenes' noise below the threshold for asserting an attribute
ONLY_AT_THE_END: dict[str, Any] = {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}


def trained(model: Any, examples: Any, optimizer: Any = None, **options: Any) -> Any:
    """A stock Trainer that has trained `model` on `examples`, which are pairs of a sequence and its label."""

    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        sequences, labels = zip(*rows, strict=True)
        batch = pad_sequences(sequences, model.main_input_name) | {"labels": np.stack(labels)}
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    options |= {"warmup_steps": 0.05, "per_device_eval_batch_size": 250, "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, **options | ONLY_AT_THE_END)
        trainer = Trainer(model, arguments, collate, examples, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


def learn_meanings(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    set_seed(seed)
    train, test = cross_situational(seed=seed)
    sizes: dict[str, Any] = {"vocab_size": len(VOCABULARY), "input_size": 20, "num_labels": sum(GROUP_SIZES)}
    sizes |= {"num_units": 4, "unit_size": 16, "input_fraction": 0.4, "min_leak": 0.03, "max_leak": 0.5}
    model = ReservoirAttentionClassifier(ReservoirAttentionConfig(pooling="last", problem_type="regression", **sizes))

    # Weight decay keeps the model from learning the scenes' noise by heart.
    groups: list[dict[str, Any]] = [
        {"params": [w for name, w in model.model.named_parameters() if "bias" not in name], "weight_decay": 0.55},
        {"params": [model.score.weight], "weight_decay": 1.5},
        {"params": [w for name, w in model.named_parameters() if "bias" in name]},
    ]
    optimizer = torch.optim.AdamW(groups, 1e-2, weight_decay=0, fused=True)
    examples, held_out = (list(zip(map(np.array, part.input_ids), part.targets, strict=True)) for part in (train, test))
    options = {"max_steps": 1600, "per_device_train_batch_size": 64, "seed": seed, "use_cpu": True}
    outputs = trained(model, examples, optimizer, **options).predict(held_out).predictions
    shrunk = meaning_errors(READOUT_SHRINKAGE * outputs, test.meanings)
    return {"as_trained": meaning_errors(outputs, test.meanings), "shrunk": shrunk}


def accuracy(args: argparse.Namespace, model: dict[str, Any], training: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe(data={"train": args.train, "eval": args.test}, model=model, training=training)
        return train_classifier(recipe, Path(folder))["accuracy"]


def descend(args: argparse.Namespace, seed: int) -> dict[str, float]:
    model = {"num_units": 64, "unit_size": 10, "input_fraction": 0.7}
    training = {"max_steps": 200, "label_smoothing_factor": 0.3, "seed": seed}
    return {"accuracy": accuracy(args, model, training | ONLY_AT_THE_END)}


def read_text(args: argparse.Namespace, seed: int) -> dict[str, float]:
    train, test = (read_examples(path, Layout(), Expected()) for path in (args.train, args.test))
    words = make_pipeline(CountVectorizer(), LogisticRegression(max_iter=1000)).fit(train.inputs, train.labels)
    training = {"max_steps": 800, "per_device_train_batch_size": 128, "learning_rate": 2e-2, "seed": seed}
    return {
        "bag_of_words": words.score(test.inputs, test.labels),
        "ridge": accuracy(args, {}, {"seed": seed}),
        "gradient": accuracy(args, {"num_units": 4, "input_size": 32}, training | ONLY_AT_THE_END),
    }


@torch.no_grad()
def stream(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """One stream of a million steps, in chunks of 1,000. Memory is the process's peak, which Linux counts in KiB."""
    set_seed(seed)
    model = ReservoirAttentionClassifier(ReservoirAttentionConfig(num_units=4, pooling="stats")).eval()
    cache, is_finite, peaks, start = None, True, [], time.process_time()
    for _ in range(1000):
        result = model(torch.randn(1, 1000, 1), cache=cache)
        cache, is_finite = result.cache, is_finite and bool(result.logits.isfinite().all())
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    memory = {"mib_after_10_000": peaks[9], "mib_at_the_end": peaks[-1]}
    return {"steps": int(result.cache.steps), "is_finite": is_finite, "seconds": time.process_time() - start} | memory


if __name__ == "__main__":
    studies = {"cross-situational": learn_meanings, "gradient": descend, "text": read_text, "stream": stream}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--train")
    parser.add_argument("--test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    print(json.dumps({f"seed {seed}": studies[args.study](args, seed) for seed in args.seeds}))
