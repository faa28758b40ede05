"""One timed run of a language model, from its first step to its score, with nothing saved."""

import math
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, TrainerCallback

from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.evaluate import memory_of, score_windows, windows_for
from modeling_tattention.training.arguments import optimizer_of, training_arguments
from modeling_tattention.training.callbacks import Progress, StopOnDivergence
from modeling_tattention.training.devices import clock
from modeling_tattention.training.precision import try_step
from tattention_runtime.data.text.encoding import EncodedDocuments, split_documents
from tattention_runtime.data.text.windows import EvaluationWindows, TrainingWindows

UNOBSERVED = {"eval_strategy": "no", "save_strategy": "no", "logging_strategy": "no", "patience": None}


class HeldOut(NamedTuple):
    tokens: np.ndarray
    num_bytes: int
    separator: int
    opener: int | None = None

    def loss(self, model: PreTrainedModel, length: int, sample: int = 0) -> float:
        """Returns the loss in separate windows: evenly spaced ones of about `sample` tokens in all, or with 0 all."""
        at_most = math.ceil(sample / length) or None
        windows = EvaluationWindows(self.tokens, length, self.separator, at_most, self.opener, memory_of(model.config))
        return score_windows(model, windows, self.num_bytes)["loss"]

    def score(self, model: PreTrainedModel, length: int) -> dict[str, float]:
        """Scores the whole text as `evaluate` does, for a model that was trained on windows of `length`."""
        return score_windows(model, windows_for(model.config, self.documents(), self.opener, length), self.num_bytes)

    def documents(self) -> EncodedDocuments:
        return split_documents(self.tokens, self.num_bytes, self.separator, self.opener)

    def bits_per_byte(self, loss: float) -> float:
        return loss / math.log(2) * int(self.documents().is_target.sum()) / self.num_bytes


class Timing(NamedTuple):
    seconds: float
    curve: list[tuple[int, float, float]]  # step, seconds, score
    bf16: bool


def timed_run(
    model: PreTrainedModel,
    options: Mapping[str, Any],
    windows: TrainingWindows,
    device: torch.device,
    validate: Callable[[], float],
    points: int,
) -> Timing:
    """Trains eagerly by a recipe's `training` section, and validates `points` times with the clock stopped."""
    options, steps, curve = {**options, **UNOBSERVED}, options["max_steps"], _Curve(validate, points)
    with tempfile.TemporaryDirectory() as output:
        args = training_arguments(options, output, device, steps)
        if "bf16" not in options and setup.takes_bf16(model, args, windows, steps):
            args = training_arguments(options | {"bf16": True}, output, device, steps)
        trainer = setup.lm_trainer(model, options, args, windows)
        trainer.optimizer_cls_and_kwargs = optimizer_of(options, args)
        try_step(model, setup.first_batch(model, args, windows), args.bf16)  # loads or compiles the kernels
        for callback in (StopOnDivergence(), curve):
            trainer.add_callback(callback)
        with Progress(leave=False).shown_by(trainer):
            trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # every model is scored in fp32
    return Timing(curve.seconds, curve.entries, args.bf16)


class _Curve(TrainerCallback):
    def __init__(self, score: Callable[[], float], points: int) -> None:
        self.score, self.points = score, points
        self.seconds, self.started = 0.0, 0.0
        self.entries: list[tuple[int, float, float]] = []

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.started = clock(args.device)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step * self.points // state.max_steps > len(self.entries):
            self.seconds += clock(args.device) - self.started
            self.entries.append((state.global_step, self.seconds, self.score()))
            self.started = clock(args.device)
