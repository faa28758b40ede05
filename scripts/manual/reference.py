"""Writes docs/reference/ from the code: the command's help, the configs, the recipes and the public names.

    python scripts/manual/reference.py

The pages are committed, so that they can be read as plain files, and a test holds them to the code.
"""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

import modeling_tattention
from modeling_tattention.models.wiener.scores import WienerScoresConfig
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.tasks.translation.data import TranslationData
from tattention_cli.main import build_parser
from tattention_runtime import ExportedModel

ROOT = Path(__file__).parents[2]
PACKAGES = "modeling_tattention", "tattention_runtime"
NOTICE = "<!-- Written by scripts/manual/reference.py. Edit the code, and run that again. -->"
PUBLIC = {name: getattr(modeling_tattention, name) for name in modeling_tattention.__all__}
CONFIGS = [value for name, value in PUBLIC.items() if name.endswith("Config")]
DATA = {"train lm": TextData, "train translation": TranslationData, "train classifier": ClassificationData}
STOCK_FIELDS = re.compile(r"\w+_token_id|use_cache|is_encoder_decoder")
# Methods that only a library or the package itself calls.
INTERNAL = re.compile(
    r"post_init|register_for_auto_class|prepare_\w+|extra_repr|reset_parameters|set_\w+_request"
    r"|features|problem_type|routed_inputs|unpooled|as_batch|standardize|sizes"
)
FLAG_OR_SETTING = re.compile(r"(?<![\w-])--[a-z][\w-]*|\b(?:model|training|data)\.\w+(?:=\w+)?")


def as_text(text: str) -> str:
    """Outside code, keeps Markdown from acting on what help and docstrings mean literally."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [FLAG_OR_SETTING.sub(r"`\g<0>`", part.replace("*", r"\*").replace("<", "&lt;")) for part in parts[::2]]
    return "".join(parts)


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()) for cell in cells) + " |"

    return "\n".join([line(heading), "|---" * len(heading) + "|", *map(line, rows)]) if rows else ""


def parts_of(documented: Any) -> tuple[str, dict[tuple[str, ...], str]]:
    """A docstring as Markdown without its `Args`, and what those say of each group of names."""
    text = inspect.cleandoc(documented.__doc__ or "")
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", text, re.MULTILINE)
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", section[1], re.MULTILINE) if section else []
    rest = re.sub(r"Returns:\n((?: {4}.*\n?)+)", lambda found: "Returns: " + " ".join(found[1].split()), text)
    paragraphs = (rest.replace(section[0], "") if section else rest).strip().split("\n\n")
    prose = "\n\n".join(paragraph if paragraph.startswith("    ") else as_text(paragraph) for paragraph in paragraphs)
    return prose, {tuple(names.split(", ")): as_text(meaning) for names, meaning in entries}


def as_code(values: Sequence[Any]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def fields_table(owner: Any) -> str:
    defaults = {field.name: field.default for field in dataclasses.fields(owner)}
    rows = [
        (as_code(names), as_code([repr(defaults[name]) for name in names]), meaning)
        for names, meaning in parts_of(owner)[1].items()
    ]
    return table(("Field", "Default", "Meaning"), rows)


def undocumented_fields(config: Any) -> list[str]:
    known = {name for owner in (config, WienerScoresConfig) for names in parts_of(owner)[1] for name in names}
    known |= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    names = [field.name for field in dataclasses.fields(config)]
    return [name for name in names if name not in known and not STOCK_FIELDS.fullmatch(name)]


def command_sections(parser: argparse.ArgumentParser, summary: str = "") -> Iterator[str]:
    """argparse has no public way to list a parser's arguments."""
    rows, commands, operands = [], [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands += [(action.choices[choice.dest], choice.help or "") for choice in action._choices_actions]
        elif action.dest != "help":
            value = " or ".join(action.choices) if action.choices else action.metavar or action.dest.upper()
            value = str(value).replace("|", " or ") + " ..." * (action.nargs == "+")
            written = " ".join([*action.option_strings, *([] if action.nargs == 0 else [value])])
            meaning = as_text((action.help or "") % vars(action)).replace("|", r"\|")
            if action.option_strings:
                rows.append((f"`{written}`", meaning + " (required)" * action.required))
            else:
                operands.append((f"`{written}`", meaning or "the model's folder, or its id on the Hub"))
    yield f"{'#' * len(parser.prog.split())} {parser.prog}"
    yield f"{summary[:1].upper()}{summary[1:]}." if summary else ""
    yield as_text(" ".join(parser.description.split())) if parser.description not in (None, summary) else ""
    yield table(("Argument", "Meaning"), operands + rows)
    for command in commands:
        yield from command_sections(*command)


def config_sections() -> Iterator[str]:
    yield "# Config fields"
    yield (
        "The config classes, `--set model.FIELD=VALUE` and a recipe's `model` section take the same fields, and those "
        "of transformers besides. The defaults here are the classes'; the command lays [its recipes](recipes.md) over "
        "them. `Config.from_preset(name, **fields)` starts from [a preset](recipes.md#presets)."
    )
    for config in (*CONFIGS, WienerScoresConfig):
        yield from (f"## {config.__name__}", parts_of(config)[0], fields_table(config))


def recipe_sections() -> Iterator[str]:
    yield "# Recipes and presets"
    yield "## Data fields"
    yield "Each flag that names or describes the data is a field of a recipe's `data` section. These have no flag."
    for command, data in DATA.items():
        yield from (f"### {command}", fields_table(data))
    for kind in ("recipes", "presets"):
        yield f"## {kind.capitalize()}"
        for path in sorted((ROOT / "configuration" / kind).glob("*.yaml"), key=lambda path: path.stem):
            yield from (f"### {path.stem}", f"```yaml\n{path.read_text(encoding='utf-8')}```")


def call_of(name: str, function: Any) -> str:
    """Without annotations, which each release of Python prints in its own way."""
    given = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def methods_of(owner: type) -> list[str]:
    ours = [base for base in owner.__mro__ if base.__module__.startswith(PACKAGES)]
    names = dict.fromkeys(name for base in ours for name in vars(base) if name == "__call__" or name[0] != "_")
    methods = [name for name in names if inspect.isroutine(getattr(owner, name)) and not INTERNAL.fullmatch(name)]
    # An override that wraps a method of transformers has that one's docstring, which transformers documents.
    return [name for name in methods if not getattr(owner, name).__module__.startswith("transformers.")]


def api_sections() -> Iterator[str]:
    yield "# Python API"
    yield (
        "All but the last are imported from `modeling_tattention`, as are [the configs](config.md) and the tables "
        "`MIXERS` and `BASES` of [the extensions](../extending.md). What a class inherits "
        "from transformers, torch or scikit-learn is not listed."
    )
    for name, value in [*PUBLIC.items(), ("tattention_runtime.ExportedModel", ExportedModel)]:
        if value in CONFIGS or isinstance(value, dict):
            continue
        prose, arguments = parts_of(value)
        yield from (f"## {name}", f"`{call_of(name, value)}`", prose)
        yield table(("Argument", "Meaning"), [(as_code(names), meaning) for names, meaning in arguments.items()])
        methods = {method: getattr(value, method) for method in methods_of(value)} if inspect.isclass(value) else {}
        items = (f"- `{call_of(*method)}` {' '.join(parts_of(method[1])[0].split())}" for method in methods.items())
        yield "\n".join(map(str.rstrip, items))


def pages() -> dict[Path, str]:
    sections = {
        "command": command_sections(build_parser()),
        "config": config_sections(),
        "recipes": recipe_sections(),
        "api": api_sections(),
    }
    return {
        ROOT / "docs" / "reference" / f"{name}.md": "\n\n".join(filter(None, [*parts, NOTICE])) + "\n"
        for name, parts in sections.items()
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
