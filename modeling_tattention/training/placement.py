"""Which device is faster for a piece of work: what `--device auto` means where there is a GPU.

A GPU takes seconds to start, and then waits for each operator call, so a CPU finishes small work first. Work is counted
as weights × tokens. The limits are estimates from a CPU's speed, and have not been measured against a GPU.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from huggingface_hub import cached_assets_path
from torch import nn

from modeling_tattention.training.devices import CPU, choose_device, describe_device, trains_in_bf16
from modeling_tattention.training.precision import try_step

logger = logging.getLogger(__name__)

LARGE_MODEL = 30e6  # weights; a CPU takes as long to read them for one token as a GPU takes to launch their layers
LONG_WORK = 2e11  # about 15 s of training on one core, or 5 s of scoring
LARGE_STEP = 1e10  # most of a second on one core, where a GPU needs a few hundredths
RESERVOIR = "a reservoir's fast kernel is for the CPU"
SHORT = "this is too little work to repay starting the GPU"

Place = Callable[..., Any]


class Verdict(NamedTuple):
    device: torch.device
    reason: str

    def announced(self) -> torch.device:
        logger.info("running on %s, since %s; --device overrides that", self.device.type, self.reason)
        return self.device


def placement(name: str) -> Place:
    """Checks `--device`, and returns a function that moves a model to where it answers faster, and returns the model.

    That function also takes the number of `tokens` that will be read in batches, if it is known.
    """
    device = choose_device(name)

    def place(model: Any, tokens: int = 0) -> Any:
        has_choice = name == "auto" and device != CPU
        return model.to(for_inference(model, tokens, device).announced() if has_choice else device)

    return place


def for_inference(model: Any, tokens: int, gpu: torch.device) -> Verdict:
    """Goes by sizes alone, so that a command always gives the same answer."""
    if is_reservoir(model.config):
        return Verdict(CPU, RESERVOIR)
    if (weights := multiplied_weights(model)) >= LARGE_MODEL:
        return Verdict(gpu, "the model is large")
    if weights * tokens >= LONG_WORK:
        return Verdict(gpu, "there is much to read")
    return Verdict(CPU, SHORT if tokens else "a GPU would wait for the calls of so small a model")


def for_training(model: Any, batch: dict[str, Any], batches: float, gpu: torch.device) -> Verdict:
    """Goes by sizes where those leave no doubt, and otherwise times a step on each device."""
    work = multiplied_weights(model) * batch["input_ids"].numel()
    if work >= LARGE_STEP:
        return Verdict(gpu, "the steps are large")
    if work * batches < LONG_WORK:
        return Verdict(CPU, SHORT)
    # A second trial might end otherwise, and the same command should give the same model.
    sizes = type(model).__name__, getattr(model.config, "layer_mixers", None), work, batch["input_ids"].shape
    share = _remembered(
        repr((sizes, describe_device(CPU), describe_device(gpu), torch.__version__)),
        lambda: _seconds_on(gpu, model, batch) / _seconds_on(CPU, model, batch),
    )
    return Verdict(gpu if share < 1 else CPU, f"in a trial, a step on {gpu.type} took {share:.2f} of the CPU's time")


def _seconds_on(device: torch.device, model: Any, batch: dict[str, Any]) -> float:
    """Leaves the model on the CPU. A step that does not fit takes for ever."""
    try:
        inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
        return try_step(model.to(device), inputs, trains_in_bf16(device))[0]
    except RuntimeError as error:
        if device == CPU or not is_out_of_memory(error):
            raise
        return float("inf")
    finally:
        model.to(CPU)


def _remembered(question: str, measure: Callable[[], float]) -> float:
    """Measures once, and keeps the figure in Hugging Face's cache if that can be written."""
    path = None
    with suppress(OSError, ValueError):
        path = cached_assets_path("tattention", "trials") / hashlib.sha256(question.encode()).hexdigest()[:16]
        return float(path.read_text())
    figure = measure()
    if path and figure < float("inf"):  # memory may be free the next time
        with suppress(OSError):
            path.write_text(repr(figure))
    return figure


def is_out_of_memory(error: RuntimeError) -> bool:
    """MPS has no type of error for it."""
    return "out of memory" in str(error).lower()


def is_reservoir(config: Any) -> bool:
    """Off the CPU, its loop makes 35 operator calls for each time step."""
    return config.model_type == "reservoir_attention"


def multiplied_weights(model: Any) -> int:
    """Counts the weights that each token passes: a table's rows are only looked up, unless the head shares them."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tables -= {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    return sum(weight.numel() for weight in model.parameters() if weight not in tables)
