"""`train`: all that `tattention train` does, as a function."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from modeling_tattention.configuration.recipe import Recipe, Settings, load_recipe
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.classification.train import train_classifier, train_detector
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.lm.train import train_lm
from modeling_tattention.tasks.translation.data import TranslationData
from modeling_tattention.tasks.translation.train import train_translation
from modeling_tattention.training.hub import check_access, push_folder
from modeling_tattention.training.options import data_settings, path_or_name
from tattention_runtime.errors import InputError, did_you_mean

TASKS: dict[str, tuple[Any, type]] = {
    "lm": (train_lm, TextData),
    "translation": (train_translation, TranslationData),
    "classifier": (train_classifier, ClassificationData),
    "detector": (train_detector, ClassificationData),
}
OF_THE_SOURCE = {
    "train": ("train_target", "dataset_config", "train_split", "eval_split", "strict", "holdout_with_copies"),
    "eval": ("eval_config", "keep_copies"),
}
_ONE_AT_A_TIME = threading.RLock()  # runs share the process's random generators, and accelerate's state


def train(
    task: str,
    *,
    output: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    model: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    max_time: str | float | timedelta | None = None,
    patience: int | None = None,
    settings: Settings | None = None,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    **data: Any,
) -> dict[str, Any]:
    """Trains and saves a model as `tattention train` does, and returns its validation scores.

    Every flag of the command is a keyword, and the same seed gives the same model. A mistake raises a ValueError that
    names its cause. Ctrl-C finishes the step, saves a checkpoint and raises KeyboardInterrupt. Calls from several
    threads run one after another.

    Args:
        task: "lm", "translation", "classifier" or "detector".
        output: The folder for the model and its checkpoints. None: runs/TASK.
        recipe: A recipe of the package, or a YAML file. The other arguments override it.
        preset: The size of a new model.
        model: A folder or Hub id to fine-tune, in place of a new model.
        max_steps: None: the recipe's, or fewer for little data.
        max_time: Seconds, a `timedelta`, or text such as "1h30m".
        patience: Stop after so many validations that beat no earlier one.
        settings: As `--set`, whose name also works: {"model.basis": "fourier"}, or {"training": {"seed": 1}}.
        device: Such as "cpu" or "cuda". "auto" takes the one that is faster for this run.
        resume: Go on from the last checkpoint in `output`. A data set in memory has to be passed again.
        overwrite: Replace the model in `output`, once the new one is complete.
        push_to_hub: The repository, as OWNER/NAME, to upload the finished model to.
        private: If that repository is new, make it private.
        **data: The fields of a recipe's `data` section, such as `train`, `eval`, `column` and `tokenizer`. `train` and
            `eval` each take a path, a Hub id or a `datasets.Dataset`.
    """
    if task not in TASKS:
        raise InputError(f"the task must be one of {', '.join(TASKS)}, not {task!r}{did_you_mean(str(task), TASKS)}")
    train_task, data_class = TASKS[task]
    assignments = data.pop("set", None)
    limits = {"max_steps": max_steps, "max_time": _seconds(max_time), "patience": patience}
    flags = Recipe(preset=preset, pretrained=None if model is None else path_or_name("model", model)).with_settings(
        data_settings(train, _as_fields(data) if data_class is ClassificationData else data, data_class),
        {f"training.{name}": value for name, value in limits.items() if value is not None},
        settings,
        assignments,
    )
    kind = "classifier" if task == "detector" else task  # a detector's recipe is a classifier's, with its own method
    requested = flags if recipe is None else _overridden(load_recipe(path_or_name("recipe", recipe), kind), flags)
    output = f"runs/{task}" if output is None else path_or_name("output", output)

    if private and not push_to_hub:
        raise InputError("--private needs --push-to-hub")
    if push_to_hub and (ignored := [name for name in requested.training if str(name).startswith("hub_")]):
        raise InputError(f"training.{ignored[0]} does not reach --push-to-hub, which uses --private and your login")
    repository = push_to_hub if os.environ.get("RANK", "0") == "0" else None
    if repository is not None:
        check_access(repository, private)
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.enable_grad():  # a notebook may have switched gradients off
        scores = train_task(requested, output, resume=resume, overwrite=overwrite, device=str(device))
    if repository:
        push_folder(output, repository, private)
    return scores


def _seconds(time: str | float | timedelta | None) -> float | None:
    """Text without a unit is refused, since people mean different units by it."""
    if not isinstance(time, str):
        return time.total_seconds() if isinstance(time, timedelta) else time
    match = re.fullmatch("".join(rf"(?:(\d+\.?\d*|\.\d+){unit})?" for unit in ("h", "m(?:in)?", "s")), time.lower())
    if not (match and time):
        raise InputError(f"--max-time must be a time with its unit, such as 90s, 10m or 1h30m, not {time!r}")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _as_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Renames the classifier's flags that set a field of another name, and takes Python's own forms for them."""
    if isinstance(pairs := data.get("rename_column"), Mapping):
        data["rename_column"] = [f"{old}={new}" for old, new in pairs.items()]
    if isinstance(names := data.get("column_names"), list | tuple):
        data["column_names"] = ",".join(names)
    for verb, field in (("ignore", "ignored_columns"), ("keep", "kept_columns"), ("rename", "renamed_columns")):
        if (names := data.pop(f"{verb}_column", None)) is not None:
            data[field] = list(names) if isinstance(names, Sequence) and not isinstance(names, str) else [names]
    if (is_last := data.pop("channels_last", None)) is not None:
        data["channels_first"] = not is_last
    return data


def _overridden(recipe: Recipe, flags: Recipe) -> Recipe:
    """With another source, the options that describe the recipe's own data go too."""
    dropped = set()
    for source, options in OF_THE_SOURCE.items():
        if source in recipe.data and flags.data.get(source, recipe.data[source]) != recipe.data[source]:
            dropped |= {*options, *(("source_column", "target_column") if "train_target" in flags.data else ())}
    kept = {name: value for name, value in recipe.data.items() if name not in dropped}
    return replace(recipe, data=kept).overridden_by(flags)
