"""Runs the stock Trainer with our progress bar, interruption and loss plot."""

import logging
from collections.abc import Callable
from pathlib import Path

from transformers import PrinterCallback, ProgressCallback, Trainer

from modeling_tattention.errors import Interrupted
from modeling_tattention.training.callbacks import (
    AfterFirstStep,
    Progress,
    SoundCheckpoints,
    StopOnDivergence,
    StopOnSignal,
)
from modeling_tattention.training.folder import PLOT_FILE, RunFolder
from modeling_tattention.training.plot import save_loss_plot

logger = logging.getLogger(__name__)


def run_trainer(
    trainer: Trainer, folder: RunFolder, checkpoint: Path | None, on_first_step: Callable[[], None]
) -> None:
    """Trains to the end, or raises Interrupted after saving a checkpoint."""
    progress, stop = Progress(), StopOnSignal(trainer.accelerator)
    for stock in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(stock)
    for callback in (progress, stop, SoundCheckpoints(), StopOnDivergence(), AfterFirstStep(on_first_step)):
        trainer.add_callback(callback)
    if checkpoint and not any(checkpoint.glob("optimizer*")):  # Trainer would say nothing
        logger.warning("%s has no optimizer state, so the optimizer and the schedule start anew", checkpoint)
    logging.getLogger(Trainer.__module__).addFilter(_is_not_about_tied_weights)
    try:
        with stop.listening(), folder.writing():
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
            "use more data, fewer steps or dropout",
            min(losses)[1],
            min(losses)[0],
            losses[-1][0],
        )
