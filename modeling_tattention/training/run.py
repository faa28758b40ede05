"""One training run of any task: its recipe, its folder, and the way from a Trainer to a saved model."""

import json
import logging
import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, Trainer, TrainingArguments, set_seed

from modeling_tattention.configuration.recipe import Recipe, load_recipe
from modeling_tattention.errors import InputError
from modeling_tattention.training.arguments import complete_schedule, training_arguments
from modeling_tattention.training.card import write_card
from modeling_tattention.training.folder import METRICS_FILE, PLOT_FILE, Preprocessor, RunFolder
from modeling_tattention.training.trainer import run_trainer

logger = logging.getLogger(__name__)

MIN_DEFAULT_STEPS = 50
RUN_LENGTH = ("max_steps", "num_train_epochs")
# Trainer restores these from a checkpoint, whatever its arguments say.
RESTORED = ("learning_rate", "weight_decay", "adam_", "optim", "logging_steps", "eval_steps", "save_steps")
# Data options that say where the data is. On resuming they may change, since the fingerprint vouches for the content.
SOURCES = ("train", "eval", "train_target", "eval_target")
OF_THE_SOURCE = ("train_target", "dataset_config", "train_split", "eval_split")


class Run:
    """Nothing is written before the first step has succeeded, so a mistake costs nothing."""

    def __init__(
        self,
        task: str,
        requested: Recipe,
        output: str | Path,
        resume: bool,
        overwrite: bool,
        arguments_class: type[TrainingArguments] = TrainingArguments,
    ) -> None:
        self.folder = RunFolder(output)
        self.checkpoint: Path | None
        self.checkpoint, self.done_steps = self.folder.last_checkpoint() if resume else (None, 0)
        self.resumed = self.folder.saved_recipe() if resume else None
        if not (resume or overwrite):
            self.folder.refuse_if_used()
        self.recipe = complete_recipe(task, requested, self.resumed)
        if self.resumed is not None:
            _check_same_run(self.recipe, self.resumed)
        elif self.recipe.pretrained:
            self.folder.refuse_own_checkpoint(self.recipe.pretrained)
        self.has_default_length = not resume and not any(name in requested.training for name in RUN_LENGTH)
        self.args = training_arguments(self.recipe.training, self.folder, arguments_class)
        set_seed(self.args.seed)

    @property
    def starting_model(self) -> str | None:
        """Where the weights come from, unless the model is new."""
        return str(self.checkpoint) if self.checkpoint else self.recipe.pretrained

    def record_data(self, fingerprint: str, content: str = "the text") -> None:
        if self.resumed is not None and fingerprint != self.resumed.data_fingerprint:
            raise _cannot_resume(content)
        self.recipe.data_fingerprint = fingerprint

    def plan(self, num_examples: int | None, max_default_epochs: int) -> int:
        """Settles the number of steps and the schedule. `num_examples` is None for a stream."""
        args = self.args
        if num_examples is not None:
            batches = math.ceil(num_examples / (args.train_batch_size * args.world_size))
            steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
            if self.has_default_length:  # with more passes over little data, the model only learns it by heart
                enough = max(MIN_DEFAULT_STEPS, max_default_epochs * steps_per_epoch)
                args.max_steps = self.recipe.training["max_steps"] = min(args.max_steps, enough)
        elif args.max_steps < 0:
            raise InputError("a stream has no known length, so it needs --max-steps in place of a number of epochs")
        self.steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
        if self.resumed is not None and self.done_steps >= self.steps and self.recipe.training != self.resumed.training:
            raise InputError(f"the run is already at step {self.done_steps}: raise --max-steps to train on")
        complete_schedule(args, self.steps)
        return self.steps

    def train(
        self, trainer: Trainer, preprocessor: Preprocessor, around: AbstractContextManager | None = None
    ) -> PreTrainedModel:
        """Trains inside the context `around`, then saves the model and returns it."""
        if self.done_steps < self.steps:  # Trainer would take one step more from a checkpoint at the end
            with around or nullcontext():
                run_trainer(trainer, self.folder, self.checkpoint, on_first_step=self._claim_folder)
        else:
            logger.info("the run is already at step %d; raise --max-steps to train on", self.done_steps)
        model: Any = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False, keep_torch_compile=False)
        model.config.use_cache = True  # Trainer switched it off
        if model.can_generate():
            model.generation_config.use_cache = True
        self._save_model(model, preprocessor)
        return model

    def save_without_trainer(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        """For a model that was fitted in closed form."""
        self._claim_folder()
        self._save_model(model, preprocessor)
        (self.folder.path / PLOT_FILE).unlink(missing_ok=True)

    def _save_model(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        if self.args.should_save:
            self.folder.save_model(model, preprocessor)
            logger.info("saved the model in %s", self.folder.path)

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        if self.args.should_save:
            (self.folder.path / METRICS_FILE).write_text(json.dumps(metrics, indent=2) + "\n")
            write_card(self.folder, self.recipe, metrics)

    def _claim_folder(self) -> None:
        with self.args.main_process_first():
            if self.args.should_save:
                self.folder.begin(self.recipe, after_step=self.done_steps)


def complete_recipe(task: str, requested: Recipe, resumed: Recipe | None) -> Recipe:
    """What the user asked for, on top of the resumed run's recipe or else the task's defaults."""
    for recipe in (requested, resumed):
        if recipe is not None and recipe.task not in (None, task):
            raise InputError(f"the recipe is for the task {recipe.task!r}, not {task!r}")
    if requested.pretrained and requested.preset:
        raise InputError(f"the preset {requested.preset!r} sizes a new model, so it cannot be used with --model")
    base = resumed or load_recipe(task)
    if requested.pretrained and not resumed:
        base = base.overridden_by(load_recipe(f"{task}-finetune"))
        base.preset = None
    if "num_train_epochs" in requested.training:  # Trainer would let the default number of steps win
        base = base.overridden_by(Recipe(training={"max_steps": -1}))

    # Absolute paths let the run be resumed from any working directory.
    recipe = base.overridden_by(requested)
    recipe.pretrained = _absolute(recipe.pretrained)
    for name, value in recipe.data.items():
        if name in SOURCES or (name == "tokenizer" and value not in ("bpe", "char")):
            recipe.data[name] = _absolute(value)
    return recipe


def with_flags(recipe: Recipe, flags: Recipe) -> Recipe:
    """Flags override a recipe. With another --train, the config and splits of the recipe's own data set go too."""
    if "train" in recipe.data and flags.data.get("train", recipe.data["train"]) != recipe.data["train"]:
        dropped = OF_THE_SOURCE + (("source_column", "target_column") if "train_target" in flags.data else ())
        recipe = replace(recipe, data={name: value for name, value in recipe.data.items() if name not in dropped})
    return recipe.overridden_by(flags)


def _absolute(source: Any) -> Any:
    is_local = isinstance(source, str) and os.path.exists(source)  # noqa: PTH110  (pathlib raises on odd names)
    return str(Path(source).absolute()) if is_local else source


def _check_same_run(recipe: Recipe, resumed: Recipe) -> None:
    def fixed(run: Recipe) -> dict[str, object]:
        return {
            "the preset": run.preset,
            "--model": run.pretrained,
            **{f"data.{name}": run.data.get(name) for name in recipe.data if name not in SOURCES},
            **{f"model.{name}": run.model.get(name) for name in recipe.model},
            **{f"training.{name}": run.training.get(name) for name in recipe.training if name.startswith(RESTORED)},
        }

    for name, value in fixed(recipe).items():
        if value != fixed(resumed)[name]:
            raise _cannot_resume(name)


def _cannot_resume(changed: str) -> InputError:
    return InputError(f"cannot resume: {changed} is not what the run began with; start a new run from it with --model")
