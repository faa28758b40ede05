"""Runs the stock Trainer for any task: arguments from a recipe, checkpoints, interruption and the loss plot."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError, Interrupted
from modeling_tattention.tasks.callbacks import Progress, StopOnDivergence, StopOnSignal
from modeling_tattention.tasks.options import checked_options, reported_as
from modeling_tattention.tasks.plot import save_loss_plot
from modeling_tattention.tasks.run_folder import PLOT_FILE, RunFolder

logger = logging.getLogger(__name__)

SET_BY_FLAG = {"output_dir": "--output", "resume_from_checkpoint": "--resume"}
AT_LEAST_ONE = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
NOT_NEGATIVE = ("learning_rate", "weight_decay", "adam_epsilon", "dataloader_num_workers")
BELOW_ONE = ("adam_beta1", "adam_beta2", "label_smoothing_factor")


def complete_recipe(task: str, requested: Recipe, resumed: Recipe | None) -> Recipe:
    """What the user asked for, on top of the resumed run's recipe or else the task's defaults."""
    if requested.task not in (None, task):
        raise InputError(f"the recipe is for the task {requested.task!r}, not {task!r}")
    if requested.pretrained and requested.preset:
        raise InputError(f"the preset {requested.preset!r} sizes a new model, so it cannot be used with --model")
    base = resumed or load_recipe(task)
    if requested.pretrained and not resumed:
        base = base.overridden_by(load_recipe(f"{task}-finetune"))
        base.preset = None
    if "num_train_epochs" in requested.training:  # Trainer would let the default number of steps win
        base = base.overridden_by(Recipe(training={"max_steps": -1}))
    return base.overridden_by(requested)


def training_arguments(options: dict[str, Any], folder: RunFolder) -> TrainingArguments:
    options = checked_options("training", options, TrainingArguments)
    for name, flag in SET_BY_FLAG.items():
        if name in options:
            raise InputError(f"training.{name} is set by {flag}")
    for names, low, high, rule in (
        (AT_LEAST_ONE, 1, math.inf, "at least 1"),
        (NOT_NEGATIVE, 0, math.inf, "at least 0"),
        (BELOW_ONE, 0, 1, "at least 0 and below 1"),
        (("seed",), 0, 2**32, "at least 0 and below 2**32"),
    ):
        for name in names:
            if not low <= options.get(name, low) < high:
                raise InputError(f"training.{name} must be {rule}, not {options[name]}")
    steps = options.get("max_steps", -1)
    if steps == 0 or steps < -1 or options.get("num_train_epochs", 1) <= 0:
        raise InputError("training.max_steps and training.num_train_epochs must be positive")

    on_gpu = torch.cuda.is_available() and not options.get("use_cpu")
    defaults: dict[str, Any] = {
        "bf16": on_gpu and not options.get("fp16") and torch.cuda.is_bf16_supported(including_emulation=False),
        "dataloader_pin_memory": on_gpu,
        "remove_unused_columns": False,
        "disable_tqdm": False,
    }
    options.pop("torch_compile", None)  # see compilation.py
    with reported_as("training"):
        return TrainingArguments(output_dir=str(folder.path), **(defaults | options))


def steps_per_epoch(args: TrainingArguments, num_examples: int) -> int:
    batches = math.ceil(num_examples / (args.train_batch_size * args.world_size))
    return math.ceil(batches / args.gradient_accumulation_steps)


def fit_schedule(args: TrainingArguments, num_examples: int) -> int:
    """Completes the default schedule, which needs the length of the run; returns that length in steps."""
    steps = args.max_steps
    if steps < 0:
        steps = math.ceil(args.num_train_epochs * steps_per_epoch(args, num_examples))
    if args.lr_scheduler_type == "warmup_stable_decay" and not args.lr_scheduler_kwargs:
        decay_steps = max(1, min(steps // 2, steps - args.get_warmup_steps(steps)))
        args.lr_scheduler_kwargs = {"num_decay_steps": decay_steps, "decay_type": "linear"}
    return steps


def run_trainer(trainer: Trainer, folder: RunFolder, checkpoint: Path | None) -> None:
    """Trains to the end, or raises Interrupted after saving a checkpoint."""
    progress, stop = Progress(), StopOnSignal(trainer.accelerator)
    for stock in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(stock)
    for callback in (progress, stop, StopOnDivergence()):
        trainer.add_callback(callback)
    logging.getLogger(Trainer.__module__).addFilter(_is_not_about_tied_weights)
    try:
        with stop.listening():
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    finally:
        progress.close()
        logging.getLogger(Trainer.__module__).removeFilter(_is_not_about_tied_weights)
    state = trainer.state
    if trainer.is_world_process_zero():
        save_loss_plot(state.log_history, folder.path / PLOT_FILE)
    if stop.received is not None:
        message = f"stopped at step {state.global_step} of {state.max_steps}; to go on, run again with --resume"
        raise Interrupted(message, stop.received)
    _warn_of_overfitting(state.log_history)


def _is_not_about_tied_weights(record: logging.LogRecord) -> bool:
    """On resuming, Trainer calls a tied head missing. The checkpoint has been loaded and found whole by then."""
    return "missing keys in the checkpoint" not in record.getMessage()


def _warn_of_overfitting(log_history: list[dict[str, float]]) -> None:
    losses = [(entry["eval_loss"], entry["step"]) for entry in log_history if "eval_loss" in entry]
    if losses and losses[-1][0] > 1.02 * min(losses)[0]:
        logger.warning(
            "the validation loss was lowest at step %d (%.3f, against %.3f at the end): the model has overfitted; "
            "use more text, fewer steps or model.hidden_dropout",
            min(losses)[1],
            min(losses)[0],
            losses[-1][0],
        )
