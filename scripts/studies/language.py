"""Trains a language model as `tattention train lm` does, and keeps its validation curve against tokens and time."""

import math
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from runs import Result, clock
from transformers import PrinterCallback, Trainer, TrainerCallback, default_data_collator, set_seed

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import load_recipe
from modeling_tattention.data.text.corpus import read_corpus
from modeling_tattention.data.text.tokenizer import encode_corpus, separator_id, train_tokenizer
from modeling_tattention.data.text.windows import EvaluationWindows, TrainingWindows
from modeling_tattention.training.arguments import training_arguments
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.folder import RunFolder

CURVE_TOKENS = 8192


class Budget(NamedTuple):
    steps: int | None  # None: `epochs` of them
    batch: int = 8
    length: int = 128
    vocab_size: int = 1024
    scored_tokens: int = 65_536  # evenly spaced windows of the held-out text; 0: all of it
    epochs: int = 1


class Text(NamedTuple):
    tokens: np.ndarray
    num_bytes: int


@cache
def wikitext(folder: Path, vocab_size: int) -> tuple[dict[str, Text], int]:
    """The train, valid and test files of `folder` in BPE tokens learned from the first, and the separator's id."""
    corpora = {}
    for split in ("train", "valid", "test"):
        if not (files := sorted(folder.glob(f"*{split}*"))):
            raise SystemExit(f"{folder} has no file with '{split}' in its name")
        corpora[split] = read_corpus(str(files[0]))
    tokenizer = train_tokenizer(corpora["train"], "bpe", vocab_size)
    texts = {split: Text(encode_corpus(corpus, tokenizer), corpus.num_bytes) for split, corpus in corpora.items()}
    return texts, separator_id(tokenizer)


@torch.no_grad()
def held_out_loss(model: TAttentionForCausalLM, text: Text, separator: int, length: int, tokens: int) -> float:
    windows = EvaluationWindows(text.tokens, length, separator, math.ceil(tokens / length) or None)
    model.eval()
    nats, count = 0.0, 0
    for batch in torch.utils.data.DataLoader(windows, batch_size=max(1, 2048 // length), generator=torch.Generator()):
        targets = int((batch["shift_labels"] >= 0).sum())
        nats += targets * model(**{name: ids.to(model.device) for name, ids in batch.items()}).loss.item()
        count += targets
    return nats / count


def bits_per_byte(loss: float, text: Text) -> float:
    return loss / math.log(2) * len(text.tokens) / text.num_bytes


class _Curve(TrainerCallback):
    """Scores the model at evenly spaced steps, with the clock stopped."""

    def __init__(self, score: Any, points: int) -> None:
        self.score, self.points = score, points
        self.seconds, self.started = 0.0, 0.0
        self.entries: list[tuple[int, float, float]] = []  # step, seconds, score

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = clock()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step * self.points // state.max_steps > len(self.entries):
            self.seconds += clock() - self.started
            self.entries.append((state.global_step, self.seconds, self.score()))
            self.started = clock()


def train(
    folder: Path, fields: dict[str, Any], budget: Budget, rate: float, seed: int, split: str, points: int = 1
) -> Result:
    """Trains a `TAttentionConfig(**fields)` eagerly in fp32, and scores it on `split`."""
    texts, separator = wikitext(folder, budget.vocab_size)
    set_seed(seed)
    model = TAttentionForCausalLM(TAttentionConfig(**fields, vocab_size=budget.vocab_size, use_cache=False))
    windows = TrainingWindows(texts["train"].tokens, budget.length, budget.batch)
    steps = budget.steps or budget.epochs * len(windows) // budget.batch

    def validate() -> float:
        loss = held_out_loss(model, texts["valid"], separator, budget.length, CURVE_TOKENS)
        return bits_per_byte(loss, texts["valid"])

    options = {**load_recipe("lm").training, "max_steps": steps, "per_device_train_batch_size": budget.batch}
    options |= {"learning_rate": rate, "seed": seed, "bf16": False}
    options |= {"eval_strategy": "no", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    curve = _Curve(validate, points)
    with tempfile.TemporaryDirectory() as output:
        args = training_arguments(options, RunFolder(Path(output)), choose_device(), steps)
        trainer = Trainer(model, args, default_data_collator, windows)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(curve)
        trainer.add_callback(OnEpochBegin(windows.cut_for_epoch))
        trainer.train()
    loss = held_out_loss(model, texts[split], separator, budget.length, budget.scored_tokens)
    return {
        "loss": loss,
        "bits_per_byte": bits_per_byte(loss, texts[split]),
        "weights": model.num_parameters(),
        "seconds": curve.seconds,
        "curve": [(step * budget.batch * budget.length, seconds, score) for step, seconds, score in curve.entries],
    }
