"""The options of training that a recipe leaves open, since they depend on the model and the processor."""

import math
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from modeling_tattention.data.pair_batches import Example
from modeling_tattention.training import precision, relative_rates
from modeling_tattention.training.run import Run
from tattention_runtime.errors import InputError

ADAMW = {"learning_rate": 3e-4, "weight_decay": 0.1}
# As T5 learned, under Adafactor: steps that follow the size of each weight, no momentum and no decay.
RELATIVE = {"learning_rate": 3e-3, "weight_decay": 0.0, "adam_beta1": 0.0}
LEAST_TIME = 60  # seconds; the trial of bf16 takes about ten for a model of 60M weights


def with_defaults_for(model: PreTrainedModel, run: Run) -> Run:
    if "t5" in model.config.model_type or hasattr(model.config, "converted_from"):
        # T5 learned without smoothing, and is large enough to learn a small corpus by heart.
        run = run.with_defaults(label_smoothing_factor=0.0, keep_best=True)
        if "learning_rate" not in run.recipe.training:  # A rate that names no optimizer is AdamW's.
            run = run.amended(training={"optim": run.recipe.training.get("optim") or relative_rates.NAME})
    is_relative = run.recipe.training.get("optim") == relative_rates.NAME
    run = run.with_defaults(**(RELATIVE if is_relative else ADAMW))

    # With label smoothing, Trainer keeps the labels from the model and computes cross-entropy by itself. M2M100 and
    # NLLB need the labels to make their decoder's input.
    objective = getattr(model.config, "objective", "cross_entropy")
    smooths = objective == "cross_entropy" and hasattr(model, "prepare_decoder_input_ids_from_labels")
    run = run.with_defaults(label_smoothing_factor=0.1 if smooths else 0.0)
    if run.recipe.training["label_smoothing_factor"] and not smooths:
        raise InputError(f"training.label_smoothing_factor would replace the objective {objective!r} of this model")
    return run


def in_faster_precision(
    model: PreTrainedModel, run: Run, collate: Callable[[list[Example]], Any], examples: list[Example]
) -> Run:
    """Tries bf16 for a planned run that fine-tunes on a CPU, on a batch of the examples of middling length."""
    training, size = run.recipe.training, run.args.train_batch_size
    is_short = (training.get("max_time") or math.inf) < LEAST_TIME
    if run.resumed or not run.recipe.pretrained or training.keys() & {"bf16", "fp16"} or is_short:
        return run
    by_length = sorted(examples, key=lambda example: len(example["input_ids"]) + len(example["labels"]))
    batch = collate(by_length[max(0, len(by_length) - size) // 2 :][:size])
    work = run.steps * batch["labels"].numel() * model.num_parameters(exclude_embeddings=True)
    if not precision.is_worth_a_trial(run.args, work):
        return run
    return run.amended(training={"bf16": precision.gains_from_bf16(model, dict(batch))}).with_arguments()
