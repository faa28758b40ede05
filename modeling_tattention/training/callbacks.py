"""What the command adds to the stock Trainer."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers.trainer
from tqdm import tqdm
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modeling_tattention.models.common.pretrained import share_weights
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.ranks import Agreement
from modeling_tattention.training.stopping import UNLIMITED_STEPS
from tattention_runtime.errors import InputError


class Progress(TrainerCallback):
    """A bar with the latest loss, and a line for each validation. All on standard error, unlike the stock callbacks."""

    def __init__(self, leave: bool = True) -> None:
        self.leave = leave
        self.bar: tqdm | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            self.bar = tqdm(
                total=None if state.max_steps == UNLIMITED_STEPS else state.max_steps,
                initial=state.global_step,
                unit="step",
                leave=self.leave,
                dynamic_ncols=True,
                disable=args.disable_tqdm,
                mininterval=0.2 if sys.stderr.isatty() else 10,  # a log file keeps every refresh
            )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, **given: Any) -> None:
        logs = given["logs"]
        if self.bar is not None and "loss" in logs:
            self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
        if self.bar is not None and "eval_loss" in logs:
            self.bar.write(f"step {state.global_step}: validation loss {logs['eval_loss']:.3f}", file=sys.stderr)

    @contextmanager
    def shown_by(self, trainer: transformers.Trainer) -> Iterator[None]:
        """Takes the place of the stock callbacks, of which a notebook has its own."""
        for stock in (transformers.PrinterCallback, transformers.trainer.DEFAULT_PROGRESS_CALLBACK):
            trainer.remove_callback(stock)
        trainer.add_callback(self)
        try:
            yield
        finally:
            if self.bar is not None:
                self.bar.close()


class OnEpochBegin(TrainerCallback):
    """Tells a data set the epoch. accelerate skips a data set's `set_epoch` after resuming and on several devices."""

    def __init__(self, notify: Callable[[int], None]) -> None:
        self.notify = notify

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.notify(int(state.epoch or 0))


class SparseRows(TrainerCallback):
    """Gives a table a sparse gradient, of which a step touches a few rows. The gradient is kept aside until the
    optimizer's step, since Trainer could not take its norm."""

    def __init__(self, table: torch.nn.Embedding) -> None:
        self.table = table
        self.gradient: torch.Tensor | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.table.sparse = True
        self.hook = self.table.weight.register_post_accumulate_grad_hook(self._put_aside)

    def _put_aside(self, weight: Any) -> None:
        self.gradient, weight.grad = weight.grad if self.gradient is None else self.gradient + weight.grad, None

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.table.weight.grad, self.gradient = self.gradient, None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.table.sparse = False
        self.hook.remove()


class TendFolder(TrainerCallback):
    """Calls `begin` once the first step has succeeded, and makes checkpoints readable to whoever can read their folder.

    It also takes over `save_total_limit`, since Trainer would remove a user's copy, such as checkpoint-500-good.
    """

    def __init__(self, folder: RunFolder, args: TrainingArguments, begin: Callable[[], None]) -> None:
        self.folder, self.pending = folder, [begin]
        self.limit, args.save_total_limit = args.save_total_limit or 0, None

    def on_train_begin(self, *_: Any, **given: Any) -> None:
        accept_generation_settings(given["model"])  # Trainer has just put the tokenizer's ids in them

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.pending:
            self.pending.pop()()

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        share_weights(f"{args.output_dir}/checkpoint-{state.global_step}")
        if self.limit > 0 and args.should_save:
            best = int(state.best_model_checkpoint.rpartition("-")[2]) if state.best_model_checkpoint else None
            self.folder.thin_checkpoints(self.limit, state.global_step, best)


def accept_generation_settings(model: PreTrainedModel) -> None:
    """Many published models have settings that contradict each other, such as a temperature without sampling.
    transformers saves those only while they count as unchanged, and has no public way to say so."""
    if settings := getattr(model, "generation_config", None):
        settings._original_object_hash = hash(settings)


class StopOnSignal(TrainerCallback):
    """After Ctrl-C or SIGTERM, finishes the step, saves a checkpoint and stops. A second signal acts at once."""

    def __init__(self, ranks: Agreement) -> None:
        self.ranks = ranks
        self.received: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
        handlers = {number: handler for number, handler in found.items() if handler is not None}  # else not Python's

        def restore() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)

        def receive(number: int, frame: object) -> None:
            self.received = number
            restore()

        for number in handlers:
            signal.signal(number, receive)
        try:
            yield
        finally:
            restore()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if number := int(self.ranks.largest(self.received or 0)):  # every rank must stop at the same step
            self.received = number
            control.should_save = control.should_training_stop = True


class StopOnDivergence(TrainerCallback):
    """Keeps weights that are not finite out of the checkpoints. It looks only in steps whose loss is read anyway."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if not (state.global_step == 1 or control.should_log or control.should_save or control.should_training_stop):
            return
        if not torch.stack([weight.isfinite().all() for weight in given["model"].parameters()]).all():
            raise InputError(
                f"training diverged: the weights are not finite at step {state.global_step}; "
                f"try a training.learning_rate below {args.learning_rate:g}"
            )
