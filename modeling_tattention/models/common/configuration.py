"""What the configs of all our models share: a format version, one-line errors, and source that travels with them."""

import copy
import math
import shutil
import sys
import warnings
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_imports


class VersionedConfig(PreTrainedConfig):
    """A subclass declares a `format_version` field and implements `validate_architecture`."""

    newest_format: ClassVar[int]
    # Auto class → "file.Class", for people who load a checkpoint with `trust_remote_code` instead of this package.
    auto_classes: ClassVar[dict[str, str]]
    pipelines: ClassVar[dict[str, dict[str, Any]]] = {}  # for the same people, as transformers' `custom_pipelines`
    # A model sets this to its own folder: as remote code, a config may lie in one without the model's files.
    source_folder: ClassVar[Path] = Path(__file__).parent
    lora_targets: ClassVar[list[str]] = []
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_format(self.format_version)
        self._warn_of_misspellings(kwargs)
        if __package__ == "modeling_tattention" and "custom_pipelines" in kwargs:
            # The package registers its pipelines itself. Listed here, they would demand `trust_remote_code`.
            listed = kwargs.pop("custom_pipelines").items()
            if others := {task: entry for task, entry in listed if entry != self.pipelines.get(task)}:
                kwargs["custom_pipelines"] = others
        # Strict validation would call this too, but it wraps the message in a second line and another exception type.
        self.validate_architecture()
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Before anything else: in a newer format, fields may have types that this release rejects.
        cls._check_format(config_dict.get("format_version", cls.newest_format))
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        # PEFT reads this just before it looks up its default targets, and may have been imported after us.
        if self.lora_targets and (peft := sys.modules.get("peft.utils.constants")):
            peft.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(self.model_type, self.lora_targets)
        return super().to_dict()

    def save_pretrained(self, save_directory: str | PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also saves the model's source. The stock way follows the saved object's class, so it lists only one head,
        and saves the wrong file for a subclass."""
        entry_point = self.source_folder / f"{self.auto_classes['AutoModel'].split('.')[0]}.py"
        saved = self
        if entry_point.is_file() and not Path(save_directory).is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            for source in _with_imports(entry_point):
                shutil.copyfile(source, Path(save_directory, source.name))
            self.auto_map = {**(getattr(self, "auto_map", None) or {}), **self.auto_classes}
            if self.pipelines:
                saved = copy.copy(self)
                saved.custom_pipelines = self.pipelines | getattr(self, "custom_pipelines", {})
        PreTrainedConfig.save_pretrained(saved, save_directory, push_to_hub=push_to_hub, **kwargs)

    @classmethod
    def _check_format(cls, version: object) -> None:
        if not isinstance(version, int) or version < 1:
            raise ValueError(f"format_version must be a whole number from 1, not {version!r}")
        if version > cls.newest_format:
            raise ValueError(
                f"this {cls.model_type} config has format version {version}, but this release of tattention reads "
                f"versions up to {cls.newest_format}: upgrade tattention"
            )

    def _warn_of_misspellings(self, extra_keywords: Collection[str]) -> None:
        """Only a warning: users may store their own attributes in a config, and what they saved must always load."""
        known = [field.name for field in fields(self)]
        for keyword in extra_keywords:
            if not hasattr(type(self), keyword) and (near := get_close_matches(keyword, known, n=1, cutoff=0.85)):
                warnings.warn(
                    f"{type(self).__name__} has no field {keyword!r}; did you mean {near[0]!r}?", stacklevel=5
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


@cache
def _with_imports(source: Path) -> frozenset[Path]:
    imported = (_with_imports(source.with_name(f"{name}.py")) for name in get_relative_imports(source))
    return frozenset({source}).union(*imported)
