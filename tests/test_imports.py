"""Imports point one way: cli → tasks → training → runtime → (data, configuration, kernels) → models."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT, PACKAGE = Path(__file__).parents[1], "modeling_tattention"
RANKS = {
    "cli": 6,
    "tasks": 5,
    "training": 4,
    "runtime": 3,
    "data": 2,
    "configuration": 2,
    "kernels": 2,
    "errors": 1,
    "models": 0,
}
TRAVELLING_MAY_IMPORT = {"torch", "numpy", "transformers", "huggingface_hub", "safetensors", *sys.stdlib_module_names}


def modules_of(layer):
    """Each module's name, and its syntax tree."""
    folder = ROOT / layer if layer == "configuration" else ROOT / PACKAGE / layer
    paths = list(folder.rglob("*.py")) or [folder.with_suffix(".py")]
    for path in paths:
        steps = path.relative_to(folder.parent).with_suffix("").parts
        yield ".".join((PACKAGE, *steps)), ast.parse(path.read_text(encoding="utf-8"))


def imported_by(module, nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imports_of(layer):
    return [(module, name) for module, tree in modules_of(layer) for name in imported_by(module, ast.walk(tree))]


def test_every_part_of_the_package_has_a_rank():
    parts = {path.relative_to(ROOT / PACKAGE).parts[0].removesuffix(".py") for path in (ROOT / PACKAGE).rglob("*.py")}
    assert parts - {"__init__", "__main__", "legacy"} == set(RANKS) - {"configuration"}


@pytest.mark.parametrize("layer", RANKS)
def test_a_layer_imports_only_those_below_it(layer):
    ours = [(module, name.split(".")[1]) for module, name in imports_of(layer) if name.startswith(f"{PACKAGE}.")]
    assert ours or layer == "errors"
    assert not [(module, part) for module, part in ours if part != layer and RANKS.get(part, 9) >= RANKS[layer]]


def test_source_that_travels_needs_only_what_transformers_does():
    allowed = {PACKAGE, *TRAVELLING_MAY_IMPORT}
    assert not [(module, name) for module, name in imports_of("models") if name.split(".")[0] not in allowed]


def test_no_family_imports_anothers_modeling():
    pairs = [(module.split("."), name.split(".")) for module, name in imports_of("models")]
    pairs = [(module, name) for module, name in pairs if {"modeling", "backbone"} & set(name)]
    assert not [(module, name) for module, name in pairs if name[0] == PACKAGE and name[2] != module[2]]


def test_the_command_loads_nothing_heavy_before_it_has_parsed_its_flags():
    for module, tree in modules_of("cli"):
        for name in imported_by(module, tree.body):
            assert name.startswith(f"{PACKAGE}.cli.") or name.split(".")[0] in sys.stdlib_module_names, (module, name)


def test_the_readers_load_under_another_name_without_torch():
    program = f"""
import sys, types
sys.modules["alias"] = types.ModuleType("alias")
sys.modules["alias"].__path__ = [{str(ROOT / PACKAGE)!r}]
import alias.data.parallel.pairs
import alias.data.series.labelled, alias.data.series.labels, alias.data.series.stream
print(sorted({{"torch", "transformers", "pandas", {PACKAGE!r}}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
