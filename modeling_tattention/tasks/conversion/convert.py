"""From a pretrained Llama checkpoint to a folder that holds one of our models."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from modeling_tattention.configuration.recipe import SECTIONS, Recipe
from modeling_tattention.data.tokenizer import ensure_pad_token, load_tokenizer, pad_on_the_left
from modeling_tattention.models.common.configuration import without_numpy
from modeling_tattention.tasks.conversion.llama import load_llama, read_llama_config
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.options import checked_options
from tattention_runtime.data.files import find_local
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)


def convert_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layers: Iterable[int] | None = None,
    cheapest: int | None = None,
    mixer: str | None = None,
    train: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Saves a Llama-architecture checkpoint as a `TAttentionForCausalLM`, with its tokenizer and generation config.

    Without `layers` or `cheapest`, the new model computes the same function. What cannot be converted exactly, and any
    other mistake, raises a ValueError that names the cause.

    Args:
        model: A folder or a Hub id.
        output: The folder to save in.
        layers: The layers, counted from 0, whose attention is swapped for `mixer` and distilled from the original.
        cheapest: In place of `layers`: how many to swap. Those whose attention is missed least on `train` are chosen.
        mixer: The name of the new mixer. None: "t_attention".
        train: The text to choose layers and distil on: a file, a folder or a Hub data set.
        max_steps: The length of the distillation.
        settings: As the command's `--set`, such as {"model.basis": "fourier", "data.eval": "valid.txt"}.
        resume: Go on distilling from the last checkpoint in `output`, with that run's own settings.
        overwrite: Replace a model that `output` holds.
        device: Where to choose layers and distil, such as "cpu" or "cuda". "auto" takes a GPU if there is one.

    Returns:
        The swapped `layers` and the number of `weights`. After a swap also, on a sample of the validation text:
        `perplexity`, `original_perplexity`, the `divergence` between the two in nats a token, and `tokens`.
    """
    sections: dict[str, Any] = {name: {} for name in SECTIONS}
    given = {"data.train": train, "training.max_steps": max_steps}
    for key, value in {**(settings or {}), **{key: value for key, value in given.items() if value is not None}}.items():
        section, _, name = key.partition(".")
        if section not in SECTIONS or not name:
            raise InputError(f"the setting {key!r} must be section.field, with a section from {', '.join(SECTIONS)}")
        sections[section][name] = os.fspath(value) if isinstance(value, os.PathLike) else without_numpy(value)
    requested, (layers, cheapest) = Recipe(**sections), without_numpy((layers, cheapest))
    return convert(os.fspath(model), Path(output), requested, layers, cheapest, mixer, resume, overwrite, device)


def convert(
    source: str,
    output: Path,
    requested: Recipe,
    layers: Iterable[int] | None,
    cheapest: int | None,
    mixer: str | None,
    resume: bool,
    overwrite: bool,
    device: str,
) -> dict[str, Any]:
    if resume and overwrite:
        raise InputError("--resume and --overwrite cannot be used together")
    folder = RunFolder(output)
    if (path := find_local(source, allow_bare_name=True)) is not None:
        source = str(path.resolve())
    if folder.path.resolve() == Path(source):
        raise InputError(f"{folder.path}: the output would replace the original; use another --output")
    folder.refuse_own_checkpoint(source)

    if layers is None and cheapest is None and not resume:
        if mixer is not None or requested != Recipe():
            raise InputError("a mixer, a text and settings apply only to swapped layers: add --layers or --cheapest")
        choose_device(device)  # nothing is computed, but a mistake is still one
        return _convert_exactly(source, folder, overwrite)

    # Trainer and matplotlib take seconds to import.
    from modeling_tattention.tasks.conversion.swap import swap_layers
    from modeling_tattention.tasks.lm.data import TextData
    from modeling_tattention.training.run import open_run

    swap = {"original": source, "mixer": mixer, "layers": _checked_layers(layers, cheapest), "cheapest": cheapest}
    data = checked_options("data", requested.data, TextData)
    data |= {name: value for name, value in swap.items() if value is not None}
    with open_run("convert", replace(requested, task="convert", data=data), output, resume, overwrite, device) as run:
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
