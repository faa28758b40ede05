"""What the configs of all our models share: a format version, one-line errors, and source that travels with them."""

import copy
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import fields
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .private_tables import offer_lora_targets
from .source import IS_PACKAGED, SavesOwnSource, entry_module, save_source

Config = TypeVar("Config", bound=PreTrainedConfig)


def checked(config_class: type[Config]) -> type[Config]:
    """Checks the type of each field as it is set. NumPy's values, as a parameter grid gives them, become Python's."""
    assign = strict(config_class).__setattr__
    config_class.__setattr__ = lambda self, name, value: assign(self, name, without_numpy(value))  # type: ignore
    return config_class


def without_numpy(value: Any) -> Any:
    """Replaces NumPy's numbers and arrays, which overflow, fail checks of type and cannot be saved, by Python's."""
    if isinstance(value, (np.generic, np.ndarray)):  # a union of these cannot be traced
        return value.tolist()
    if type(value) not in (list, tuple, dict):
        return value
    items = list(value.items() if isinstance(value, dict) else value)
    converted = [without_numpy(item) for item in items]
    return value if all(map(operator.is_, items, converted)) else type(value)(converted)


class VersionedConfig(SavesOwnSource, PreTrainedConfig):
    """A subclass implements `validate_architecture`, and raises `format_version` for what older releases misread."""

    newest_format: ClassVar[int] = 1
    # For those who load a checkpoint with `trust_remote_code`: the folder whose source travels, and the names in its
    # `modeling.py` of the class for each Auto class, and of the pipeline and the Auto class for each task.
    family: ClassVar[str]
    auto_classes: ClassVar[dict[str, str]]
    pipelines: ClassVar[dict[str, tuple[str, str]]] = {}
    lora_targets: ClassVar[list[str]] = []
    preset_defaults: ClassVar[dict[str, Any]] = {}  # what the command gives a model whose preset leaves it open
    load_preset: ClassVar[Callable[[str, str], dict[str, Any]] | None] = None  # set by the package
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_format(self.format_version)
        if "model_type" not in kwargs:  # a stored config has it, and must load with whatever its user added
            self._refuse_misspellings(kwargs, cutoff=0.85)
        if IS_PACKAGED and "custom_pipelines" in kwargs:
            # The package registers its pipelines itself. Listed here, they would demand `trust_remote_code`.
            listed = kwargs.pop("custom_pipelines").items()
            if others := {task: entry for task, entry in listed if not self._is_our_pipeline(task, entry)}:
                kwargs["custom_pipelines"] = others
        # Strict validation would call this too, but it wraps the message in a second line and another exception type.
        self.validate_architecture()
        super().__post_init__(**kwargs)

    @classmethod
    def from_preset(cls, name: str, **fields: Any) -> Self:
        """Returns the config that the command builds from a preset, with `fields` in place of the preset's own.

        The family's name may be left out, so "quick" is what the command trains by default in each family.
        """
        if VersionedConfig.load_preset is None:
            raise ImportError("a checkpoint's source has no presets: import the config from modeling_tattention")
        cls._refuse_misspellings(fields, cutoff=0)
        try:
            preset = VersionedConfig.load_preset(f"{cls.family}-{name}", cls.model_type)
        except ValueError:
            preset = None
        return cls(**cls.preset_defaults | (preset or VersionedConfig.load_preset(name, cls.model_type)) | fields)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Before anything else: in a newer format, fields may have types that this release rejects.
        cls._check_format(config_dict.get("format_version", cls.newest_format))
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        offer_lora_targets(self.model_type, self.lora_targets)  # PEFT calls this just before it looks them up
        return super().to_dict()

    def save_pretrained(self, save_directory: str | PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also saves the model's source. The stock way follows the saved object's class, so it lists only one head,
        and saves the wrong file for a subclass."""
        saved, module = self, entry_module(self.family)
        if not Path(save_directory).is_file():
            save_source(self.family, save_directory)
            classes = {auto: f"{module}.{name}" for auto, name in self.auto_classes.items()}
            self.auto_map = {**(getattr(self, "auto_map", None) or {}), **classes}
            if self.pipelines:
                ours = {
                    task: {"impl": f"{module}.{name}", "pt": [auto]} for task, (name, auto) in self.pipelines.items()
                }
                saved = copy.copy(self)
                saved.custom_pipelines = ours | getattr(self, "custom_pipelines", {})
        PreTrainedConfig.save_pretrained(saved, save_directory, push_to_hub=push_to_hub, **kwargs)

    def _is_our_pipeline(self, task: str, entry: dict[str, Any]) -> bool:
        """Recognises our pipeline by its task and class, since its file's name differs between releases."""
        return task in self.pipelines and entry.get("impl", "").endswith(f".{self.pipelines[task][0]}")

    @classmethod
    def _check_format(cls, version: object) -> None:
        if not isinstance(version, int | np.integer) or version < 1:
            raise ValueError(f"format_version must be a whole number from 1, not {version!r}")
        if version > cls.newest_format:
            raise ValueError(
                f"this {cls.model_type} config has format version {version}, but this release of tattention reads "
                f"versions up to {cls.newest_format}: upgrade tattention"
            )

    @classmethod
    def _refuse_misspellings(cls, keywords: Collection[str], cutoff: float) -> None:
        """Refuses an unknown keyword that is at least `cutoff` alike a field. transformers would only store it."""
        known = [field.name for field in fields(cls)]
        for keyword in keywords:
            is_known = hasattr(cls, keyword) or keyword in (*known, *cls.attribute_map, "attn_implementation")
            if not is_known and (near := get_close_matches(keyword, known, n=1, cutoff=cutoff)):
                raise ValueError(
                    f"{cls.__name__} has no field {keyword!r}; did you mean {near[0]!r}? "
                    "Set an attribute of your own after building the config"
                )

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, not {value}")

    def _require_probability(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}")

    @staticmethod
    def _require_choice(name: str, value: object, choices: Collection[str]) -> None:
        if value not in choices:
            raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
