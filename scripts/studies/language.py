"""Trains a language model with AdamW as `tattention compare` does, and keeps its curve against tokens and time."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from runs import Result
from transformers import set_seed

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import default_recipe
from modeling_tattention.data.tokenizer import train_tokenizer
from modeling_tattention.tasks.lm.trial import HeldOut, timed_run
from modeling_tattention.training.devices import choose_device
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.encoding import encode_corpus, separator_id
from tattention_runtime.data.text.windows import TrainingWindows

CURVE_TOKENS = 8192


class Budget(NamedTuple):
    steps: int | None  # None: `epochs` of them
    batch: int = 8
    length: int = 128
    vocab_size: int = 1024
    scored_tokens: int = 65_536  # evenly spaced windows of the held-out text; 0: all of it
    epochs: int = 1


@cache
def wikitext(folder: Path, vocab_size: int) -> dict[str, HeldOut]:
    """The train, valid and test files of `folder` in BPE tokens learned from the first."""
    corpora = {}
    for split in ("train", "valid", "test"):
        if not (files := sorted(folder.glob(f"*{split}*"))):
            raise SystemExit(f"{folder} has no file with '{split}' in its name")
        corpora[split] = read_corpus(str(files[0]))
    tokenizer = train_tokenizer(corpora["train"], "bpe", vocab_size)
    separator = separator_id(tokenizer)
    return {
        split: HeldOut(encode_corpus(text, tokenizer), text.num_bytes, separator) for split, text in corpora.items()
    }


def train(
    folder: Path, fields: dict[str, Any], budget: Budget, rate: float, seed: int, split: str, points: int = 1
) -> Result:
    """Trains a `TAttentionConfig(**fields)` eagerly in fp32, and scores it on `split`."""
    texts = wikitext(folder, budget.vocab_size)
    set_seed(seed)
    model = TAttentionForCausalLM(TAttentionConfig(**fields, vocab_size=budget.vocab_size, use_cache=False))
    windows = TrainingWindows(texts["train"].tokens, budget.length, budget.batch)
    steps = budget.steps or budget.epochs * len(windows) // budget.batch

    def validate() -> float:
        return texts["valid"].bits_per_byte(texts["valid"].loss(model, budget.length, CURVE_TOKENS))

    options = {**default_recipe("lm-adamw").training, "max_steps": steps, "per_device_train_batch_size": budget.batch}
    options |= {"learning_rate": rate, "seed": seed, "bf16": False, "disable_tqdm": True}
    timing = timed_run(model, options, windows, choose_device(), validate, points)
    loss = texts[split].loss(model, budget.length, budget.scored_tokens)
    return {
        "loss": loss,
        "bits_per_byte": texts[split].bits_per_byte(loss),
        "weights": model.num_parameters(),
        "seconds": timing.seconds,
        "curve": [(step * budget.batch * budget.length, seconds, score) for step, seconds, score in timing.curve],
    }
