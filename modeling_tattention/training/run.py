"""One training run of any task: its recipe, its folder, and the way from a Trainer to a saved model."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, Trainer, TrainerState, TrainingArguments, set_seed

from modeling_tattention.configuration.recipe import Recipe, default_recipe
from modeling_tattention.data.tokenizer import ensure_pad_token
from modeling_tattention.training import optimizer, placement
from modeling_tattention.training.arguments import optimizer_of, training_arguments
from modeling_tattention.training.callbacks import accept_generation_settings
from modeling_tattention.training.card import write_card
from modeling_tattention.training.devices import CPU, choose_device, tell_of_idle_gpus
from modeling_tattention.training.folder import PLOT_FILE, Preprocessor, RunFolder
from modeling_tattention.training.loading import load_config, reading_model
from modeling_tattention.training.options import SOURCES
from modeling_tattention.training.shapes import collate_in_usual_lengths
from modeling_tattention.training.stopping import UNLIMITED_STEPS, Stopping, validation_losses
from modeling_tattention.training.trainer import run_trainer
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MIN_DEFAULT_STEPS = 50
SHORT_TIME = 15  # seconds; a run that is limited to fewer would spend them starting a GPU
LEAST_GAIN = 0.005  # in nats: an earlier model that is no better than this is not preferred to the last
RUN_LENGTH = ("max_steps", "num_train_epochs", "max_time")
SETTLED_BY_THE_TASK = ("learning_rate", "weight_decay", "label_smoothing_factor")  # where a recipe has null for them
# Trainer restores these from a checkpoint, whatever its arguments say.
RESTORED = ("learning_rate", "weight_decay", "adam_", "optim", "logging_steps", "eval_steps", "save_steps")
# On resuming, these options of the data may change, since the fingerprint vouches for what they select.
SELECTING = (*SOURCES, "column", "train_split", "eval_split", "holdout_from", "sample_from", "default_corpus")


@dataclass(frozen=True)
class Run:
    """A task gets its run from `open_run`, and settles the rest of the recipe with `on_data`, `planned` and
    `on_faster_device`. It then calls `train` and `report`. Nothing is written before the first step has succeeded."""

    recipe: Recipe
    resumed: bool
    folder: RunFolder
    checkpoint: Path | None
    done_steps: int
    device: torch.device
    args: TrainingArguments  # made from the recipe, and fit for a Trainer once the run is planned
    may_move: bool = False  # from the GPU to the CPU, if that is faster
    steps: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # those that `planned` was given

    @property
    def starting_model(self) -> str | None:
        """Where the weights come from, unless the model is new."""
        return str(self.checkpoint) if self.checkpoint else self.recipe.pretrained

    def amended(self, **entries: Any) -> "Run":
        return replace(self, recipe=self.recipe.overridden_by(Recipe(**entries)))

    def with_arguments(self) -> "Run":
        """Returns the run with Trainer's arguments made anew from its recipe."""
        options = {**self.recipe.training, **self.options}
        args = training_arguments(options, self.folder.path, self.device, self.steps or None, type(self.args))
        return replace(self, args=args)

    def on_device(self, device: torch.device) -> "Run":
        """Returns the run with the choice in its recipe, so that it is resumed and repeated where it began."""
        moved = replace(self, device=device, may_move=False)
        return moved.amended(training={"use_cpu": device == CPU}).with_arguments()

    def on_faster_device(self, model: PreTrainedModel, examples: Any, **inputs: Any) -> "Run":
        """Settles `--device auto` for a planned run. An example has `input_ids`, and further rows for the model."""
        if not self.may_move:
            return self
        some = sorted((examples[index] for index in range(min(32, len(examples)))), key=lambda x: len(x["input_ids"]))
        rows = {name: torch.tensor(np.asarray(row)) for name, row in some[len(some) // 2].items()}
        batch = {name: row.repeat(self.args.train_batch_size, 1) for name, row in rows.items()} | inputs
        is_short = (self.recipe.training.get("max_time") or math.inf) < SHORT_TIME
        batches = 0 if is_short else self.steps * self.args.gradient_accumulation_steps
        return self.on_device(placement.for_training(model, batch, batches, self.device).announced())

    def with_defaults(self, **training: Any) -> "Run":
        """Settles those options that the recipe has left open, since they depend on the model or the data."""
        return self.amended(training=training | dict(self.recipe.training))

    def on_data(self, fingerprint: str, content: str = "the text") -> "Run":
        if self.resumed and fingerprint != self.recipe.data_fingerprint:
            raise _cannot_resume(content)
        return self.amended(data_fingerprint=fingerprint)

    def planned(self, num_examples: int | None, max_default_epochs: int, **options: Any) -> "Run":
        """Returns the run with its number of steps and its schedule. `num_examples` is None for a stream. `options`
        are Trainer's arguments that follow from the data, and so are not saved in the recipe."""
        args, training = self.args, dict(self.recipe.training)
        if most := training.pop("default_steps", None):
            training["max_steps"] = (
                most if num_examples is None else min(most, self.steps_for(num_examples, max_default_epochs))
            )
        if (steps := int(training.get("max_steps", -1))) < 0:
            if num_examples is None:
                raise InputError("a stream has no known length, so it needs --max-steps in place of a number of epochs")
            steps = math.ceil(args.num_train_epochs * self._steps_per_epoch(num_examples))
        if self.done_steps > steps:
            raise InputError(f"the run is already at step {self.done_steps}: raise --max-steps to train on")
        return replace(
            self, recipe=replace(self.recipe, training=training), steps=steps, options=options
        ).with_arguments()

    def steps_for(self, num_examples: int, epochs: int) -> int:
        """Returns the most steps that a run takes unasked. More would learn the data by heart."""
        return max(MIN_DEFAULT_STEPS, epochs * self._steps_per_epoch(num_examples))

    def _steps_per_epoch(self, num_examples: int) -> int:
        batches = math.ceil(num_examples / (self.args.train_batch_size * self.args.world_size))
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def train(
        self, trainer: Trainer, preprocessor: Preprocessor, around: AbstractContextManager | None = None
    ) -> PreTrainedModel:
        """Trains inside the context `around`, then saves the model and returns it."""
        model: Any = trainer.model
        stopping = Stopping.among(self.recipe.training)
        trainer.optimizer_cls_and_kwargs = optimizer_of(self.recipe.training, self.args)
        # Examples are read in order where they have been sorted into batches, because their lengths vary.
        if self.device.type == "mps" and self.args.train_sampling_strategy == "sequential":
            trainer.data_collator = partial(collate_in_usual_lengths, trainer.data_collator, model.config)
        if self.args.world_size == 1:
            tell_of_idle_gpus(self.device)
        if self.checkpoint:
            trainer.state = TrainerState.load_from_json(str(self.checkpoint / "trainer_state.json"))
        accept_generation_settings(model)
        claim = self._rehearsed(model, preprocessor, (PLOT_FILE,))
        limit = "--max-steps" if self.done_steps >= self.steps else stopping.limit_reached(trainer.state)
        if limit is None:  # Trainer would take one step more from a checkpoint at the end
            with around or nullcontext():
                run_trainer(trainer, self.folder, self.checkpoint, stopping, on_first_step=claim)
        else:
            logger.info("the run is already at step %d; raise %s to train on", self.done_steps, limit)
            claim()
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False, keep_torch_compile=False)
        if step := self.earlier_best(trainer.state):
            # As a model, since many are saved under other names and shapes than they have in memory.
            with reading_model(str(self.folder.path / f"checkpoint-{step}")) as best:
                model.load_state_dict(type(model).from_pretrained(best, use_safetensors=True).state_dict())
            trainer.accelerator.wait_for_everyone()  # the first rank is about to move that checkpoint
        self._tell_of_overfitting(trainer.state)
        model.config.use_cache = True  # Trainer switched it off
        if model.can_generate():
            model.generation_config.use_cache = True
            ensure_pad_token(preprocessor, model)
        accept_generation_settings(model)
        self._save_model(model, preprocessor)
        return model

    def earlier_best(self, state: TrainerState) -> int | None:
        """Returns the step whose model the run keeps, if that is not the last."""
        step, losses = state.best_global_step, validation_losses(state)
        if not (Stopping.among(self.recipe.training).keep_best and step in losses):
            return None
        is_saved = any((self.folder.path / f"checkpoint-{step}").glob("*.safetensors"))
        return step if is_saved and losses[step] < losses[max(losses)] - LEAST_GAIN else None

    def choice_of_model(self, state: TrainerState) -> dict[str, Any]:
        """Returns the entries that say so if the validation data chose the model, since the scores then flatter it."""
        step = self.earlier_best(state)
        return {"step": step, "scored_on": "validation data that also chose this model, so no test"} if step else {}

    def _tell_of_overfitting(self, state: TrainerState) -> None:
        losses = validation_losses(state)
        kept, last = self.earlier_best(state), max(losses, default=0)
        best = kept or min(losses, key=losses.__getitem__, default=0)
        if losses and (kept or losses[last] > 1.02 * losses[best]):
            logger.warning(
                "the validation loss was lowest at step %d (%.3f, against %.3f at the end)%s. If the model has "
                "overfitted, use more data, fewer steps or dropout",
                *(best, losses[best], losses[last], ", so that step's model is kept" * bool(kept)),
            )

    def save_without_trainer(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        """Saves a model that was fitted in closed form."""
        self._rehearsed(model, preprocessor, ())()
        self._save_model(model, preprocessor)

    def report(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Saves the scores and the card, and returns the scores."""
        if self.args.should_save:
            self.folder.save_metrics(metrics)
            write_card(self.folder, self.recipe, metrics)
        return metrics

    def _save_model(self, model: PreTrainedModel, preprocessor: Preprocessor) -> None:
        if self.args.should_save:
            self.folder.save_model(model, preprocessor)

    def _rehearsed(self, model: PreTrainedModel, preprocessor: Preprocessor, records: tuple[str, ...]) -> Callable:
        """Tries saving, and returns the function with which the run takes over its folder."""
        names = self.folder.rehearse(model, preprocessor) if self.args.should_save else set()

        def claim() -> None:
            with self.args.main_process_first():
                if self.args.should_save:
                    self.folder.begin(self.recipe, self.done_steps, {*names, *records})

        return claim


@contextmanager
def open_run(
    task: str,
    requested: Recipe,
    output: str | Path,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    arguments_class: type[TrainingArguments] = TrainingArguments,
) -> Iterator[Run]:
    """Resolves the recipe and locks the folder. A run may resume on another device, if `device` names it."""
    if resume and overwrite:
        raise InputError("--resume and --overwrite cannot be used together")
    folder = RunFolder(output).for_run(resume)
    resumed = folder.saved_recipe() if resume else None
    recipe = complete_recipe(task, requested, resumed)
    chosen = choose_device("cpu" if device == "auto" and recipe.training.get("use_cpu") else device)
    args = training_arguments(recipe.training, folder.path, chosen, kind=arguments_class)
    with folder.locked() if args.process_index == 0 else nullcontext():
        checkpoint, done_steps = folder.last_checkpoint() if resume else (None, 0)
        if resumed is not None:
            _check_same_run(recipe, resumed)
        else:
            folder.output.check_new_run(overwrite)
            if recipe.pretrained:
                folder.output.refuse_own_checkpoint(recipe.pretrained)
            for name in recipe.data.keys() & SOURCES:
                folder.output.refuse_among_data(str(recipe.data[name]))
        set_seed(args.seed)
        yield _placed(Run(recipe, resume, folder, checkpoint, done_steps, chosen, args), device)
    logger.info("saved the model in %s", folder.output.path)


def _placed(run: Run, name: str) -> Run:
    """Settles the device, unless that takes the model's sizes. Without a GPU, there is no choice to record."""
    if run.args.world_size > 1 or (run.device == CPU and (name == "auto" or choose_device() == CPU)):
        return run
    if name != "auto" or "use_cpu" in run.recipe.training:
        return run.on_device(run.device)
    source = run.starting_model
    if run.recipe.task == "classifier" and (source is None or placement.is_reservoir(load_config(source))):
        return run.on_device(placement.Verdict(CPU, placement.RESERVOIR).announced())
    return replace(run, may_move=not run.resumed)


def complete_recipe(task: str, requested: Recipe, resumed: Recipe | None = None) -> Recipe:
    """Returns what the user asked for, on top of the resumed run's recipe or else the defaults."""
    under = resumed or default_recipe(_base_of(task, requested))
    for recipe in (requested, under):
        if recipe.task not in (None, task):
            raise InputError(f"the recipe is for the task {recipe.task!r}, not {task!r}")
    if requested.pretrained and requested.preset:
        raise InputError(f"the preset {requested.preset!r} sizes a new model, so it cannot be used with --model")
    recipe = under.overridden_by(requested)

    training = dict(recipe.training)
    for name in SETTLED_BY_THE_TASK:
        if training.get(name) is None and resumed and name in resumed.training:
            training[name] = resumed.training[name]
        elif training.get(name) is None:
            training.pop(name, None)
    if lengths := [name for name in RUN_LENGTH if training.get(name) is not None]:
        training.pop("default_steps", None)
        training |= {"max_steps": UNLIMITED_STEPS} if lengths == ["max_time"] else {}
    # Absolute paths let the run be resumed from any working directory.
    paths = SOURCES if recipe.data.get("tokenizer") in ("bpe", "char") else (*SOURCES, "tokenizer")
    data = {name: _absolute(value) if name in paths else value for name, value in recipe.data.items()}
    preset, pretrained = (None, _absolute(recipe.pretrained)) if recipe.pretrained else (recipe.preset, None)
    return Recipe(task, under.base, preset, pretrained, data, recipe.model, training, under.data_fingerprint)


def _base_of(task: str, requested: Recipe) -> str:
    """A task's own defaults are tuned for a new model under our optimizer."""
    if requested.pretrained:
        return f"{task}-finetune"
    has_another = task in ("lm", "translation") and requested.training.get("optim") not in (None, optimizer.NAME)
    return requested.base or (f"{task}-adamw" if has_another else task)


def _absolute(source: Any) -> Any:
    is_local = isinstance(source, str) and os.path.exists(source)  # noqa: PTH110  (pathlib raises on odd names)
    return str(Path(source).absolute()) if is_local else source


def _check_same_run(recipe: Recipe, resumed: Recipe) -> None:
    def fixed(run: Recipe) -> dict[str, object]:
        return {
            "the preset": run.preset,
            "--model": run.pretrained,
            **{f"data.{name}": run.data.get(name) for name in recipe.data if name not in SELECTING},
            **{f"model.{name}": run.model.get(name) for name in recipe.model},
            **{f"training.{name}": run.training.get(name) for name in recipe.training if name.startswith(RESTORED)},
        }

    for name, value in fixed(recipe).items():
        if value != fixed(resumed)[name]:
            raise _cannot_resume(name)


def _cannot_resume(changed: str) -> InputError:
    return InputError(f"cannot resume: {changed} is not what the run began with; start a new run from it with --model")
