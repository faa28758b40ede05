"""What the configs of all our models share: a format version, one-line errors, and source that travels with them."""

import math
import shutil
import warnings
from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files


class VersionedConfig(PreTrainedConfig):
    """A subclass declares a `format_version` field and implements `validate_architecture`."""

    newest_format: ClassVar[int]
    # Auto class → "file.Class", for people who load a checkpoint with `trust_remote_code` instead of this package.
    auto_classes: ClassVar[dict[str, str]]
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache"]

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_format(self.format_version)
        self._warn_of_misspellings(kwargs)
        # Strict validation would call this too, but it wraps the message in a second line and another exception type.
        self.validate_architecture()
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Before anything else: in a newer format, fields may have types that this release rejects.
        cls._check_format(config_dict.get("format_version", cls.newest_format))
        return super().from_dict(config_dict, **kwargs)

    def save_pretrained(self, save_directory: str | PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also saves the model's source. The stock way follows the saved object's class, so it lists only one head,
        and saves the wrong file for a subclass."""
        modules = {target.split(".")[0] for target in self.auto_classes.values()}
        entry_points = [Path(__file__).with_name(f"{module}.py") for module in modules]
        # A config loaded alone as remote code has no modeling file beside it.
        if all(path.is_file() for path in entry_points) and not Path(save_directory).is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            imported = {Path(name) for path in entry_points for name in get_relative_import_files(path)}
            for source in {*entry_points, *imported}:
                shutil.copyfile(source, Path(save_directory, source.name))
            self.auto_map = {**(getattr(self, "auto_map", None) or {}), **self.auto_classes}
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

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
