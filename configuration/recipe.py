"""A recipe: everything that defines a training run. It is read from and saved as YAML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import yaml

from tattention_runtime.errors import InputError, did_you_mean

FORMAT_VERSION = 2
SECTIONS = ("data", "model", "training")
_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Recipe:
    """`model` holds config fields, `training` holds `TrainingArguments` fields, and `data` the task's own settings."""

    task: str | None = None
    preset: str | None = None  # the sizes that `model` starts from
    pretrained: str | None = None  # a checkpoint to fine-tune, in place of a preset
    data: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    data_fingerprint: str | None = None  # written by a run, so that resuming can tell whether the data changed
    format_version: int | None = None  # says which defaults lie under the recipe; None, as for flags: the newest

    def __post_init__(self) -> None:
        for section in SECTIONS:
            object.__setattr__(self, section, MappingProxyType(dict(getattr(self, section))))

    def __reduce__(self) -> tuple[Any, ...]:  # a read-only view cannot be pickled or copied
        return partial(Recipe, **self._entries()), ()

    def overridden_by(self, other: "Recipe") -> "Recipe":
        sections: dict[str, Any] = {name: {**getattr(self, name), **getattr(other, name)} for name in SECTIONS}
        return Recipe(**self._entries() | other._entries() | sections)

    def with_assignments(self, assignments: list[str]) -> "Recipe":
        """Overridden by each "section.field=value", whose value is YAML."""
        sections: dict[str, Any] = {name: {} for name in SECTIONS}
        for text in assignments:
            match = re.fullmatch(r"(\w+)\.(\w+)=(.*)", text, re.DOTALL)
            if not match:
                raise InputError(f"--set {text!r} must have the form section.field=value, as in model.basis=fourier")
            section, name, value = match.groups()
            if section not in SECTIONS:
                raise InputError(f"--set {text!r}: unknown section {section!r}; choose from {', '.join(SECTIONS)}")
            sections[section][name] = _parse_yaml(value, f"--set {section}.{name}")
        return self.overridden_by(Recipe(**sections))

    def save(self, path: Path) -> None:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION} | self._entries()
        content["training"].pop("hub_token", None)  # output folders get shared
        path.write_text(yaml.dump(content, Dumper=_Dumper, sort_keys=False), encoding="utf-8")

    def _entries(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {name: dict(given[name]) for name in SECTIONS}


def load_recipe(name_or_path: str | Path) -> Recipe:
    """A YAML or JSON file, or one of the recipes that come with the package."""
    path = Path(name_or_path)
    content = _read_mapping(path if path.is_file() else _bundled("recipes", str(name_or_path)))
    version = content.pop("format_version", 1)
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{name_or_path}: format_version must be a whole number from 1, not {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name_or_path}: has recipe format version {version!r}, but this release of tattention reads versions "
            f"up to {FORMAT_VERSION}: upgrade tattention"
        )
    known = [entry.name for entry in fields(Recipe)]
    content = {name: value for name, value in content.items() if value is not None}
    for name, value in content.items():
        if name not in known:
            raise InputError(f"{name_or_path}: unknown entry {name!r}{did_you_mean(str(name), known)}")
        if not isinstance(value, dict if name in SECTIONS else str):
            expected = "a mapping of fields" if name in SECTIONS else "text"
            raise InputError(f"{name_or_path}: {name} must be {expected}, not {value!r}")
    return Recipe(**content, format_version=version)


def default_recipe(task: str, version: int | None = None) -> Recipe:
    """The task's defaults as they are in that format version, or in the newest."""
    newest = load_recipe(_bundled("recipes", task))
    if newest.format_version == 1:
        return newest
    first = load_recipe(_bundled("recipes", f"{task}-v1"))
    return first if version == 1 else first.overridden_by(newest)


def load_preset(name: str, model_type: str) -> dict[str, Any]:
    """The config fields of a model size."""
    preset = _read_mapping(_bundled("presets", name))
    if (found := preset.pop("model_type")) != model_type:
        raise InputError(f"the preset {name!r} is for {found} models, and this task trains {model_type} models")
    return preset


def _bundled(kind: str, name: str) -> Path:
    available = {path.stem: path for path in sorted((_FOLDER / kind).glob("*.yaml"))}
    if name not in available:
        raise InputError(
            f"{name}: no such {'file or recipe' if kind == 'recipes' else 'preset'}; "
            f"the {kind} are {', '.join(available)}"
        )
    return available[name]


def _read_mapping(path: Path) -> dict[str, Any]:
    content = _parse_yaml(path.read_bytes(), str(path))  # as bytes, so that a byte-order mark picks the encoding
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a mapping with the sections {', '.join(SECTIONS)}")
    return content


def _parse_yaml(source: str | bytes, where: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from error


class _Scalars(yaml.resolver.BaseResolver):
    """Plain values as YAML 1.2 has them. PyYAML's own rules take 3e-4 for text, `no` for false and 010 for 8."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}.items():
    _Scalars.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _Scalars.yaml_implicit_resolvers

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:  # PyYAML would keep the last and drop the first without a word
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Scalars.yaml_implicit_resolvers
