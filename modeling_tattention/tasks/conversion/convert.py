"""From a pretrained Llama or T5 checkpoint to a folder that holds one of our models."""

import logging
import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from modeling_tattention.configuration.recipe import Recipe, Settings
from modeling_tattention.data.tokenizer import ensure_pad_token, load_tokenizer, pad_on_the_left
from modeling_tattention.models.common.configuration import without_numpy
from modeling_tattention.tasks.conversion.llama import load_llama, read_llama_config
from modeling_tattention.tasks.conversion.original import read_fields
from modeling_tattention.tasks.conversion.t5 import convert_t5, is_t5, t5_card
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.options import checked_options, data_settings, path_or_name
from tattention_runtime.data.files import find_local
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)


def convert_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    prefix: str | None = None,
    layers: Iterable[int] | None = None,
    cheapest: int | None = None,
    mixer: str | None = None,
    max_steps: int | None = None,
    settings: Settings | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    **data: Any,
) -> dict[str, Any]:
    """Saves a Llama as a `TAttentionForCausalLM`, or a T5 as a `WienerSeq2Seq`, with its tokenizer.

    Without `layers` or `cheapest`, a Llama computes the same function as before. A T5 gets Wiener scores in every
    layer, which nearly do. What cannot be converted, and any other mistake, raises a ValueError that names the cause.

    Args:
        model: A folder or a Hub id.
        output: The folder to save in.
        prefix: For a T5: the text that the new model puts before each source, such as "translate English to French: ".
        layers: The layers, counted from 0, whose attention is swapped for `mixer` and distilled from the original.
        cheapest: In place of `layers`: how many to swap. Those whose attention is missed least on `train` are chosen.
        mixer: The name of the new mixer. None: "t_attention".
        max_steps: The length of the distillation.
        settings: As the command's `--set`, such as {"model.basis": "fourier", "data.eval": "valid.txt"}.
        resume: Go on distilling from the last checkpoint in `output`, with that run's own settings.
        overwrite: Replace a model that `output` holds.
        device: Where to choose layers and distil, such as "cpu" or "cuda". "auto" takes a GPU if there is one.
        **data: As for `train("lm")`. `train` is the text to choose layers and distil on.

    Returns:
        The swapped `layers` and the number of `weights`. After a swap also, on a sample of the validation text:
        `perplexity`, `original_perplexity`, the `divergence` between the two in nats a token, and `tokens`.
        For a T5: `weights`, the number of `wiener_layers`, the `query_gain` and `key_gain`, and the `divergence` from
        the original on a few built-in sentences.
    """
    steps = {} if max_steps is None else {"training.max_steps": max_steps}
    requested = Recipe().with_settings(settings, data_settings(convert_model, data, TextData), steps)
    source, (layers, cheapest) = path_or_name("model", model), without_numpy((layers, cheapest))
    folder = RunFolder(path_or_name("output", output))
    if (path := find_local(source, allow_bare_name=True)) is not None:
        source = str(path.resolve())
    if folder.path.resolve() == Path(source):
        raise InputError(f"{folder.path}: the output would replace the original; use another --output")
    folder.refuse_own_checkpoint(source)

    swaps = layers is not None or cheapest is not None
    if prefix is not None and not isinstance(prefix, str):
        raise InputError(f"prefix must be text, not {prefix!r}")
    if is_t5(read_fields(source)):
        if swaps or resume or mixer is not None or requested != Recipe():
            raise InputError(f"{source}: a T5 is converted whole and without training: give only --output and --prefix")
        choose_device(device)
        return _convert_t5(source, folder, overwrite, prefix)
    if prefix is not None:
        read_llama_config(source)  # which names another architecture
        raise InputError(f"{source}: --prefix is for a T5, but this is a Llama")
    if not swaps and not resume:
        if mixer is not None or requested != Recipe():
            raise InputError("a mixer, a text and settings apply only to swapped layers: add --layers or --cheapest")
        choose_device(device)  # nothing is computed, but a mistake is still one
        return _convert_exactly(source, folder, overwrite)

    # Trainer and matplotlib take seconds to import.
    from modeling_tattention.tasks.conversion.swap import swap_layers
    from modeling_tattention.training.run import open_run

    swap = {"original": source, "mixer": mixer, "layers": _checked_layers(layers, cheapest), "cheapest": cheapest}
    checked_options("data", requested.data, TextData)
    requested = requested.with_settings({"data": {name: value for name, value in swap.items() if value is not None}})
    with open_run("convert", requested, folder.path, resume, overwrite, device) as run:
        return swap_layers(run)


def _convert_exactly(source: str, output: RunFolder, overwrite: bool) -> dict[str, Any]:
    with (folder := output.for_run(resume=False)).locked():
        output.check_new_run(overwrite)
        config = read_llama_config(source)
        tokenizer = load_tokenizer(source)
        model = load_llama(source, config)
        pad_on_the_left(tokenizer)
        ensure_pad_token(tokenizer, model)
        folder.rehearse(model, tokenizer)
        folder.save_model(model, tokenizer)
    logger.info("saved the model in %s", output.path)
    return {"layers": [], "weights": model.num_parameters()}


def _convert_t5(source: str, output: RunFolder, overwrite: bool, prefix: str | None) -> dict[str, Any]:
    with (folder := output.for_run(resume=False)).locked():
        output.check_new_run(overwrite)
        model, tokenizer, report = convert_t5(source, prefix)
        folder.rehearse(model, tokenizer)
        folder.save_model(model, tokenizer)
        folder.save_card(t5_card(output.path.resolve().name, model.config, report))
    logger.info("saved the model in %s", output.path)
    return report


def _checked_layers(layers: Iterable[int] | None, cheapest: int | None) -> list[int] | None:
    if cheapest is not None and (type(cheapest) is not int or cheapest < 1):
        raise InputError(f"cheapest must be a whole number from 1, not {cheapest!r}")
    if layers is None:
        return None
    if cheapest is not None:
        raise InputError("--layers and --cheapest cannot be used together")
    indices = list(layers) if isinstance(layers, Iterable) else []
    if not indices or not all(isinstance(index, Integral) for index in indices):
        raise InputError(f"layers must list the indices of one or more layers, not {layers!r}")
    if repeated := [index for index in indices if indices.count(index) > 1]:
        raise InputError(f"--layers names layer {repeated[0]} twice")
    return sorted(map(int, indices))
