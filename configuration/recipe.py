"""A recipe: everything that defines a training run. It is read from and saved as YAML."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from modeling_tattention.configuration.migration import FORMAT_VERSION, migrated
from tattention_runtime.data.files import InMemory, user_path
from tattention_runtime.errors import InputError, did_you_mean

SECTIONS = ("data", "model", "training")
_FOLDER = Path(__file__).parent

# {"model.basis": "fourier"}, {"model": {"basis": "fourier"}}, or as on the command line, ["model.basis=fourier"].
Settings = Mapping[str, Any] | Sequence[str]


@dataclass(frozen=True)
class Recipe:
    """`model` holds config fields, `training` holds `TrainingArguments` fields, and `data` the task's own settings."""

    task: str | None = None
    base: str | None = None  # the package's recipe that gives what this one leaves out; None: the task's defaults
    preset: str | None = None  # the sizes that `model` starts from
    pretrained: str | None = None  # a checkpoint to fine-tune, in place of a preset
    data: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    data_fingerprint: str | None = None  # written by a run, so that resuming can tell whether the data changed

    def overridden_by(self, other: "Recipe") -> "Recipe":
        sections: dict[str, Any] = {name: {**getattr(self, name), **getattr(other, name)} for name in SECTIONS}
        if "num_train_epochs" in other.training and "max_steps" not in other.training:
            sections["training"].pop("max_steps", None)  # Trainer would let it win
        return Recipe(**self._entries() | other._entries() | sections)

    def with_settings(self, *settings: Settings | None) -> "Recipe":
        """Returns the recipe overridden by each of `settings` in turn."""
        sections: dict[str, Any] = {name: {} for name in SECTIONS}
        for key, value in (entry for each in settings for entry in _settings_in(each or {})):
            section, _, name = str(key).partition(".")
            if section not in SECTIONS or not name:
                choices = ", ".join(SECTIONS)
                raise InputError(f"{key}: unknown section {section!r}; a setting is section.field, from {choices}")
            sections[section][name] = value
        return self.overridden_by(Recipe(**sections))

    def save(self, path: Path) -> None:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION} | self._entries()
        content["training"].pop("hub_token", None)  # output folders get shared
        path.write_text(yaml.dump(content, Dumper=_Dumper, sort_keys=False), encoding="utf-8")

    def _entries(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {name: dict(given[name]) for name in SECTIONS}


def load_recipe(name_or_path: str | Path, task: str | None = None) -> Recipe:
    """Reads a YAML or JSON file of any format so far, or a recipe of the package. `task` serves if it names none."""
    path = user_path(name_or_path)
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
    content = {name: {} for name in SECTIONS} | content
    return Recipe(**migrated(content, version, content.get("task", task)))


def default_recipe(name: str) -> Recipe:
    """Returns a recipe of the package on top of its base."""
    recipe = load_recipe(_bundled("recipes", name))
    if recipe.base not in (None, name):
        recipe = default_recipe(recipe.base).overridden_by(recipe)
    return replace(recipe, base=name)


def load_preset(name: str, model_type: str) -> dict[str, Any]:
    """The config fields of a model size."""
    preset = _read_mapping(_bundled("presets", name))
    if (found := preset.pop("model_type")) != model_type:
        raise InputError(f"the preset {name!r} is for {found} models, and this task trains {model_type} models")
    return preset


def _settings_in(settings: Settings) -> Iterator[tuple[str, Any]]:
    """Yields each "section.field" with a value that YAML can hold."""
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            if key in SECTIONS and isinstance(value, Mapping):
                yield from _settings_in({f"{key}.{name}": one for name, one in value.items()})
            else:
                yield key, value if isinstance(value, InMemory) else _plain(key, value)
        return
    for text in [settings] if isinstance(settings, str) else settings:
        if not (match := re.fullmatch(r"(\w+\.\w+)=(.*)", str(text), re.DOTALL)):
            raise InputError(f"--set {text!r} must have the form section.field=value, as in model.basis=fourier")
        yield match[1], _parse_yaml(match[2], f"--set {match[1]}")


def _plain(key: str, value: Any) -> Any:
    """Turns paths, tuples, enums and NumPy's values into Python's own."""
    try:
        return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else os.fspath(x)))
    except TypeError:
        raise InputError(f"{key} must be text, a number, a list or a mapping, not a {type(value).__name__}") from None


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


_Dumper.add_representer(InMemory, lambda dumper, name: dumper.represent_str(str(name)))
