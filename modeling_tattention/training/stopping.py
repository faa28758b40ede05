"""When a run ends, and which of its models it keeps."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modeling_tattention.training.options import checked_options
from modeling_tattention.training.ranks import Agreement
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

UNLIMITED_STEPS = 100_000_000  # the `max_steps` of a run that only its time limits


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """The fields of a recipe's `training` section that are ours, not Trainer's."""

    default_steps: int | None = None  # the length of a run that names none, unless it has little data
    max_time: float | None = None  # seconds
    patience: int | None = None  # validations in a row that may be no better than the best
    keep_best: bool | None = None  # None: if there is a `patience`

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Stopping":
        own = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        for name, value in (own := checked_options("training", own, cls)).items():
            if name != "keep_best" and value is not None and not value > 0:
                raise InputError(f"training.{name} must be positive, not {value}")
        if own.get("keep_best") is None:
            own["keep_best"] = bool(own.get("patience"))
        return cls(**own)

    def limit_reached(self, state: TrainerState) -> str | None:
        """Returns the flag of the limit that has ended the run, if one has."""
        if _record(state).get("seconds", 0.0) >= (self.max_time or math.inf):
            return "--max-time"
        return "--patience" if _validations_since_best(state) >= (self.patience or math.inf) else None


class Deadline(TrainerCallback):
    """Takes a run through all of its `max_steps` within `seconds`, by passing over steps: the schedule, and whatever
    is due after a share of the run, follow the clock. The time used is saved in checkpoints."""

    def __init__(self, seconds: float, ranks: Agreement) -> None:
        self.seconds, self.ranks = seconds, ranks
        self.position, self.began = 0, 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **given: Any) -> None:
        schedule = getattr(given["lr_scheduler"], "scheduler", given["lr_scheduler"])
        if not isinstance(schedule, LambdaLR):
            raise InputError(
                "--max-time needs a schedule that is a function of the step: choose another lr_scheduler_type"
            )
        used = _record(state).setdefault("seconds", 0.0)
        self.began, self.position = time.monotonic() - used, self._position(used, state.global_step, state)
        schedule.lr_lambdas = [
            lambda step, shape=shape: shape(max(step, self.position))  # type: ignore[misc]
            for shape in schedule.lr_lambdas
        ]

    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        _record(state)["seconds"] = agreed = self.ranks.largest(time.monotonic() - self.began)  # all take one rate
        self.before, self.position = self.position, self._position(agreed, state.global_step + 1, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_over = self.position >= state.max_steps
        for action, name in (("log", "logging"), ("evaluate", "eval"), ("save", "save")):
            strategy, every = getattr(args, f"{name}_strategy"), getattr(state, f"{name}_steps")
            is_due = strategy == "steps" and self.position // every > self.before // every
            if (is_due and getattr(args, f"{name}_steps") < 1) or (is_over and strategy != "no"):
                setattr(control, f"should_{action}", True)
        control.should_training_stop |= is_over

    def _position(self, used: float, steps: int, state: TrainerState) -> int:
        return min(state.max_steps, max(steps, int(state.max_steps * used / self.seconds)))


def _record(state: Any) -> dict[str, float]:
    return state.stateful_callbacks.setdefault("Deadline", {})


class WatchValidation(TrainerCallback):
    """Saves a checkpoint at each best validation loss, which Trainer then keeps; and stops when patience runs out."""

    def __init__(self, stopping: Stopping) -> None:
        self.stopping = stopping

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.best_model_checkpoint:  # the folder may have moved
            state.best_model_checkpoint = str(Path(str(args.output_dir), Path(state.best_model_checkpoint).name))
        # Trainer restores the intervals of a run that may have been far longer, as one limited only by its time is.
        restored = {name: getattr(state, name) for name in ("logging_steps", "eval_steps", "save_steps")}
        state.compute_steps(args, state.max_steps)
        for name, steps in restored.items():
            setattr(state, name, min(steps, getattr(state, name)))

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        since_best = _validations_since_best(state)
        if since_best == 0 and self.stopping.keep_best and args.save_strategy != "no" and state.global_step > 0:
            control.should_save = True
        if since_best >= (self.stopping.patience or math.inf) and not control.should_training_stop:
            logger.info("stopping early at step %d: the validation loss has stopped falling", state.global_step)
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"


def _validations_since_best(state: TrainerState) -> int:
    """As in Trainer, a validation before the first step cannot be the best."""
    losses = [loss for step, loss in validation_losses(state).items() if step > 0]
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0


def validation_losses(state: TrainerState) -> dict[int, float]:
    """Returns the validation loss at each step that has one."""
    return {int(entry["step"]): entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry}
