"""What a language model learns in a given time, with one thing changed at a time. `--max-time` sizes runs by it.

    python scripts/studies/ladder.py TRAIN VALIDATION --runs default:135 3x192:600 [--json FILE]

A run is a change to the default recipe and its seconds. Its steps are those that fit, by a short trial, unless it names
them. "counts:0" is the Kneser-Ney model of `compare`. Run it on one thread, where the clock counts the process's own
time. A rerun keeps the runs that the file has.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import Any

from runs import table
from transformers import set_seed

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.tokenizer import train_tokenizer
from modeling_tattention.tasks.comparison.counts import score_counts
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.lm.trial import HeldOut, Timing, timed_run
from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.devices import choose_device, clock, describe_device
from modeling_tattention.training.run import complete_recipe
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.encoding import encode_corpus, separator_id
from tattention_runtime.data.text.windows import TrainingWindows

TRIAL_STEPS = 60  # of which the second half is timed, since the optimizer does more in the first


def shape(layers: int, width: int, inner: int) -> list[str]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    return [f"model.{name}={size}" for name, size in (sizes | {"num_attention_heads": width // 64}).items()]


# Changes are joined by a +.
CHANGES = {
    "default": [],
    "no-memory": ["model.sliding_window=null", "model.match_reach=null"],
    "no-ngrams": ["model.ngram_length=1"],
    "control": ["model.mixers=dot_product", "model.temporal_kernel=3"],
    "hybrid": ["model.mixers=[selective_ssm, t_attention]"],
    "2x64": shape(2, 64, 128),
    "3x128": shape(3, 128, 256),
    "3x192": shape(3, 192, 384),
    "4x192": shape(4, 192, 512),
}
NUMBERED = {
    "vocabulary": "model.vocab_size",
    "window": "model.max_position_embeddings",
    "followers": "model.num_followers",
    "reach": "model.match_reach",
    "batch": "training.per_device_train_batch_size",
    "rate": "training.learning_rate",
    "dropout": "model.hidden_dropout",
    "steps": "training.max_steps",
}


def recipe_of(name: str) -> Recipe:
    changes = [change.partition("=") for change in name.split("+")]
    settings = [[f"{NUMBERED[change]}={value}"] if value else CHANGES[change] for change, _, value in changes]
    return complete_recipe("lm", Recipe().with_settings(*settings))


@cache
def tokenized(train: str, validation: str, vocab_size: int) -> tuple[Any, HeldOut, dict[str, Any]]:
    text, held_out = read_corpus(train), read_corpus(validation)
    tokenizer = train_tokenizer(text, "bpe", vocab_size)
    scored = HeldOut(encode_corpus(held_out, tokenizer), held_out.num_bytes, separator_id(tokenizer))
    return encode_corpus(text, tokenizer), scored, setup.text_fields(tokenizer, {})


def count(args: argparse.Namespace) -> dict[str, Any]:
    tokens, held_out, fields = tokenized(args.train, args.validation, setup.DEFAULT_VOCAB_SIZE)
    return {"steps": 0} | score_counts(tokens, held_out, fields["vocab_size"])


def measure(args: argparse.Namespace, name: str, seconds: float) -> dict[str, Any]:
    recipe, data, device = recipe_of(name), TextData(), choose_device()
    config = setup.lm_config(recipe, data)
    tokens, held_out, fields = tokenized(args.train, args.validation, config.vocab_size)
    length, batch = setup.window_length(recipe, data), recipe.training["per_device_train_batch_size"]
    windows = TrainingWindows(tokens, length, batch, memory=config.remembered_tokens)

    def trained(steps: int) -> tuple[Any, float, Timing]:
        options, started = {**recipe.training, "max_steps": steps, "seed": args.seed, "bf16": False}, clock(device)
        set_seed(args.seed)
        model = setup.new_model(recipe, data, fields, training_arguments(options, "runs", device), windows, steps)
        building = clock(device) - started
        return model, building, timed_run(model, options | {"disable_tqdm": True}, windows, device, float, 2)

    if (steps := recipe.training.get("max_steps")) is None:
        _, building, trial = trained(TRIAL_STEPS)
        steps = round((seconds - building) / (trial.seconds - trial.curve[0][1]) * TRIAL_STEPS / 2)
    model, building, timing = trained(steps)
    result = {
        "steps": steps,
        "passes": round(steps * batch * length / len(tokens), 2),
        "seconds": round(building + timing.seconds, 1),
        "bits_per_byte": round(held_out.score(model, length)["bits_per_byte"], 4),
    }
    if name.startswith("no-memory"):  # the same weights, read in two other ways
        result["in_separate_windows"] = round(held_out.bits_per_byte(held_out.loss(model, length)), 4)
        model.config.sliding_window = length
        result["sliding"] = round(held_out.score(model, length)["bits_per_byte"], 4)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--runs", metavar="CHANGES:SECONDS", nargs="+", default=[])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=Path("runs/ladder.json"))
    args = parser.parse_args()
    runs = json.loads(args.json.read_text())["runs"] if args.json.exists() else []
    for name, _, seconds in (run.partition(":") for run in args.runs):
        key = {"name": name, "budget": int(seconds), "seed": args.seed}
        if not any(key.items() <= run.items() for run in runs):
            runs.append(key | (count(args) if name == "counts" else measure(args, name, int(seconds))))
            head, lines = json.dumps(describe_device(choose_device())), ",\n".join(map(json.dumps, runs))
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(f'{{"hardware": {head},\n"runs": [\n{lines}\n]}}\n')
    rows = [[run["name"], f"{run['steps']:,}", f"{run['seconds']:.0f}", f"{run['bits_per_byte']:.3f}"] for run in runs]
    print(table(["Change", "Steps", "Seconds", "Bits per byte"], rows))
