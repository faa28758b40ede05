"""One training run of any task: its recipe, its folder, and the way from a Trainer to a saved model."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainerState, TrainingArguments, set_seed

from modeling_tattention.configuration.recipe import Recipe, default_recipe, load_recipe
from modeling_tattention.data.tokenizer import ensure_pad_token
from modeling_tattention.models.common.private_tables import save_every_trained_weight
from modeling_tattention.training import optimizer
from modeling_tattention.training.arguments import optimizer_of, training_arguments
from modeling_tattention.training.callbacks import accept_generation_settings
from modeling_tattention.training.card import write_card
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.folder import PLOT_FILE, Preprocessor, RunFolder
from modeling_tattention.training.loading import reading_model
from modeling_tattention.training.stopping import UNLIMITED_STEPS, Stopping, validation_losses
from modeling_tattention.training.trainer import run_trainer
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MIN_DEFAULT_STEPS = 50
LEAST_GAIN = 0.005  # in nats: an earlier model that is no better than this is not preferred to the last
RUN_LENGTH = ("max_steps", "num_train_epochs", "max_time")
# Trainer restores these from a checkpoint, whatever its arguments say.
RESTORED = ("learning_rate", "weight_decay", "adam_", "optim", "logging_steps", "eval_steps", "save_steps")
# Data options that say where the data is. On resuming they may change, since the fingerprint vouches for the content.
SOURCES = ("train", "eval", "train_target", "eval_target")
OF_THE_SOURCE = {"train": ("train_target", "dataset_config", "train_split", "eval_split"), "eval": ("eval_config",)}


@dataclass(frozen=True)
class Run:
    """A task takes it from `open_run`, through `on_data` and `planned`, which return it with more of its recipe
    settled, to `train` and `report`. Nothing is written before the first step has succeeded."""

    recipe: Recipe  # complete: the defaults or the resumed run's, under what was requested
    requested: Recipe
    resumed: Recipe | None
    folder: RunFolder
    checkpoint: Path | None
    done_steps: int
    device: torch.device
    args: TrainingArguments  # made from the recipe, and fit for a Trainer once the run is planned
    steps: int = 0

    @property
    def starting_model(self) -> str | None:
        """Where the weights come from, unless the model is new."""
        return str(self.checkpoint) if self.checkpoint else self.recipe.pretrained

    def amended(self, **entries: Any) -> "Run":
        return replace(self, recipe=self.recipe.overridden_by(Recipe(**entries)))

    def on_data(self, fingerprint: str, content: str = "the text") -> "Run":
        if self.resumed is not None and fingerprint != self.resumed.data_fingerprint:
            raise _cannot_resume(content)
        return self.amended(data_fingerprint=fingerprint)

    def planned(self, num_examples: int | None, max_default_epochs: int, **options: Any) -> "Run":
        """With its number of steps and its schedule. `num_examples` is None for a stream. `options` are Trainer's
        arguments that follow from the data, and so are not saved in the recipe."""
        run, args, steps = self, self.args, self.args.max_steps
        if num_examples is not None:
            batches = math.ceil(num_examples / (args.train_batch_size * args.world_size))
            steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
            if self.resumed is None and self.requested.training.keys().isdisjoint(RUN_LENGTH):
                # With more passes over little data, the model only learns it by heart.
                steps = min(steps, max(MIN_DEFAULT_STEPS, max_default_epochs * steps_per_epoch))
                run = self.amended(training={"max_steps": steps})
            elif steps < 0:
                steps = math.ceil(args.num_train_epochs * steps_per_epoch)
        elif steps < 0:
            raise InputError("a stream has no known length, so it needs --max-steps in place of a number of epochs")
        if self.resumed is not None and self.done_steps >= steps and run.recipe.training != self.resumed.training:
            raise InputError(f"the run is already at step {self.done_steps}: raise --max-steps to train on")
        args = training_arguments({**run.recipe.training, **options}, self.folder, self.device, steps, type(args))
        return replace(run, args=args, steps=steps)

    def train(
        self, trainer: Trainer, preprocessor: Preprocessor, around: AbstractContextManager | None = None
    ) -> PreTrainedModel:
        """Trains inside the context `around`, then saves the model and returns it."""
        model: Any = trainer.model
        save_every_trained_weight(model)
        stopping = Stopping.among(self.recipe.training)
        trainer.optimizer_cls_and_kwargs = optimizer_of(self.recipe.training, self.args)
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
        """The step whose model the run keeps, if that is not the last."""
        step, losses = state.best_global_step, validation_losses(state)
        if not (self.recipe.training.get("keep_best") and step in losses):
            return None
        is_saved = any((self.folder.path / f"checkpoint-{step}").glob("*.safetensors"))
        return step if is_saved and losses[step] < losses[max(losses)] - LEAST_GAIN else None

    def choice_of_model(self, state: TrainerState) -> dict[str, Any]:
        """For the scores, which flatter a model that was chosen by them."""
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
        """For a model that was fitted in closed form."""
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
    """The device is no part of the recipe, so a run may be resumed on another."""
    folder = RunFolder(output).for_run(resume)
    resumed = folder.saved_recipe() if resume else None
    recipe = complete_recipe(task, requested, resumed)
    chosen = choose_device("cpu" if device == "auto" and recipe.training.get("use_cpu") else device)
    args = training_arguments(recipe.training, folder, chosen, kind=arguments_class)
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
        yield Run(recipe, requested, resumed, folder, checkpoint, done_steps, chosen, args)
    logger.info("saved the model in %s", folder.output.path)


def complete_recipe(task: str, requested: Recipe, resumed: Recipe | None) -> Recipe:
    """What the user asked for, on top of the resumed run's recipe or else the task's defaults."""
    for recipe in (requested, resumed):
        if recipe is not None and recipe.task not in (None, task):
            raise InputError(f"the recipe is for the task {recipe.task!r}, not {task!r}")
    if requested.pretrained and requested.preset:
        raise InputError(f"the preset {requested.preset!r} sizes a new model, so it cannot be used with --model")
    base = resumed or _defaults(task, requested)
    if "num_train_epochs" in requested.training:  # Trainer would let the default number of steps win
        base = base.overridden_by(Recipe(training={"max_steps": -1}))
    elif requested.training.get("max_time") and not resumed:
        base = base.overridden_by(Recipe(training={"max_steps": UNLIMITED_STEPS}))

    # Absolute paths let the run be resumed from any working directory.
    recipe = base.overridden_by(requested)
    paths = SOURCES if recipe.data.get("tokenizer") in ("bpe", "char") else (*SOURCES, "tokenizer")
    data = {name: _absolute(value) if name in paths else value for name, value in recipe.data.items()}
    return replace(recipe, pretrained=_absolute(recipe.pretrained), data=data, format_version=base.format_version)


def _defaults(task: str, requested: Recipe) -> Recipe:
    """The newest defaults are made for a new model under our optimizer. Without those, the first version's stand."""
    names_another = requested.format_version is None and requested.training.get("optim") not in (None, optimizer.NAME)
    base = default_recipe(task, 1 if requested.pretrained or names_another else requested.format_version)
    if requested.pretrained:
        base = replace(base.overridden_by(load_recipe(f"{task}-finetune")), preset=None)
    if "lr_scheduler_kwargs" in requested.training:  # they are options of the first version's schedule
        first = default_recipe(task, 1).training
        base = base.overridden_by(Recipe(training={name: first[name] for name in first.keys() & {"lr_scheduler_type"}}))
    stops_early = task != "classifier" and requested.training.get("patience")
    keeps_best = stops_early or (task == "lm" and requested.format_version != 1)
    return base.overridden_by(Recipe(training={"keep_best": True})) if keeps_best else base


def with_flags(recipe: Recipe, flags: Recipe) -> Recipe:
    """Flags override a recipe. With another source, the config and splits of the recipe's own data set go too."""
    dropped = set()
    for source, options in OF_THE_SOURCE.items():
        if source in recipe.data and flags.data.get(source, recipe.data[source]) != recipe.data[source]:
            dropped |= {*options, *(("source_column", "target_column") if "train_target" in flags.data else ())}
    kept = {name: value for name, value in recipe.data.items() if name not in dropped}
    return replace(recipe, data=kept).overridden_by(flags)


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
