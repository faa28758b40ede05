"""Runs the stock Trainer with our progress bar, interruption and loss plot."""

import logging
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from modeling_tattention.training.callbacks import Progress, StopOnDivergence, StopOnSignal, TendFolder
from modeling_tattention.training.folder import PLOT_FILE, RunFolder
from modeling_tattention.training.ranks import Agreement
from modeling_tattention.training.stopping import UNLIMITED_STEPS, Deadline, Stopping, WatchValidation
from tattention_runtime.errors import InputError, Interrupted
from tattention_runtime.plot import save_loss_plot


def run_trainer(
    trainer: Trainer, folder: RunFolder, checkpoint: Path | None, stopping: Stopping, on_first_step: Callable[[], None]
) -> None:
    """Trains to the end, or raises Interrupted after saving a checkpoint."""
    ranks = Agreement(trainer.accelerator)
    stop = StopOnSignal(ranks)
    if stopping.max_time:
        trainer.add_callback(Deadline(stopping.max_time, ranks))
    tend = TendFolder(folder, trainer.args, on_first_step)  # last, since a run that diverges at once writes nothing
    for callback in (WatchValidation(stopping), stop, StopOnDivergence(), tend):
        trainer.add_callback(callback)
    if checkpoint and not [*checkpoint.glob("optimizer*"), *checkpoint.glob("global_step*")]:  # or DeepSpeed's
        raise InputError(f"{checkpoint} has no optimizer state to go on with: start a new run from it with --model")
    logging.getLogger(Trainer.__module__).addFilter(_is_not_about_tied_weights)
    try:
        with Progress().shown_by(trainer), stop.listening():
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    finally:
        logging.getLogger(Trainer.__module__).removeFilter(_is_not_about_tied_weights)
    state = trainer.state
    if trainer.is_world_process_zero():
        save_loss_plot(state.log_history, folder.path / PLOT_FILE)
    if stop.received is not None:
        total = "" if state.max_steps == UNLIMITED_STEPS else f" of {state.max_steps}"
        message = f"stopped at step {state.global_step}{total}; to go on, {folder.how_to_go_on()}"
        raise Interrupted(message, stop.received)


def _is_not_about_tied_weights(record: logging.LogRecord) -> bool:
    """On resuming, Trainer calls a tied head missing. The checkpoint has been loaded and found whole by then."""
    return "missing keys in the checkpoint" not in record.getMessage()
