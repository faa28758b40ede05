"""Compiles a model's blocks for a training run, if the run is long enough to repay it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from modeling_tattention.models.t_attention.modeling import TAttentionBlock
from tattention_runtime.errors import one_line

logger = logging.getLogger(__name__)

# The rule uses sizes, never a clock, so that the same command makes the same choice every time.
# On an H100, compiling took 16 s and saved the control 1.25 ms for each block (docs/results.md). With its own kernels,
# T-Attention has no more launches than the control, so it has no more to gain.
COMPILE_SECONDS = 20.0
GPU_SECONDS_SAVED_PER_BLOCK = 1.25e-3


@contextmanager
def compiled_if_worthwhile(trainer: Trainer, steps: int, forced: bool | None) -> Iterator[None]:
    """Inside, training steps run compiled blocks and all else runs eagerly. `forced` overrides the estimate.

    Blocks share their compiled code, which trains as fast as a graph of the whole model and is ready in half the time.
    """
    assert trainer.model is not None
    blocks = [module for module in trainer.model.modules() if isinstance(module, TAttentionBlock)]
    if trainer.args.torch_compile:  # a backend or a mode was named, and Trainer compiles the whole model with it
        yield
        return
    if reason := _reason_not_to_compile(trainer, blocks, steps, forced):
        logger.info("running eagerly: %s", reason)
        yield
        return

    logger.info("compiling the model, so the first step takes up to a minute")
    for block in blocks:
        block.compile(fullgraph=True)
    trainer.add_callback(_EagerBetweenSteps)
    try:
        yield
    finally:
        torch.compiler.set_stance("default")
        for block in blocks:
            block._compiled_call_impl = None


def _reason_not_to_compile(
    trainer: Trainer, blocks: list[TAttentionBlock], steps: int, forced: bool | None
) -> str | None:
    args = trainer.args
    if forced is False:
        return "training.torch_compile is false"
    if args.device.type == "mps":
        return "nothing is compiled for Apple's MPS"
    if not blocks:
        return "only tattention's own models are compiled, unless training.torch_compile_backend is set"
    if not forced and args.device.type == "cpu":
        return "on a CPU, the hot operations are compiled already"
    saved = steps * args.gradient_accumulation_steps * len(blocks) * GPU_SECONDS_SAVED_PER_BLOCK
    if not forced and saved < COMPILE_SECONDS:
        return "the run is too short to repay compiling"
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=args.device))
    except Exception as error:  # each missing piece (compiler, headers, Triton) raises a type of its own
        return f"no working compiler was found ({one_line(str(error).partition(chr(10))[0], 160)})"
    return None


class _EagerBetweenSteps(TrainerCallback):
    """Validation has other shapes and no gradients, and is too short to repay graphs of its own."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        torch.compiler.set_stance("force_eager")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        torch.compiler.set_stance("default")

    on_step_end = on_train_begin
