"""Imports point one way: from the command to the library to the runtime, and downwards inside the library."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT, PACKAGE = Path(__file__).parents[1], "modeling_tattention"
RANKS = {"tasks": 3, "training": 2, "data": 1, "configuration": 1, "kernels": 1, "models": 0}
TRAVELLING_MAY_IMPORT = {"torch", "numpy", "transformers", "huggingface_hub", "safetensors", *sys.stdlib_module_names}


def modules_of(folder):
    """Each module's name, and its syntax tree."""
    for path in (ROOT / folder).rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        yield f"{PACKAGE}.{name}" if folder == "configuration" else name, ast.parse(path.read_text(encoding="utf-8"))


def imported_by(module, nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imports_of(folder):
    return [(module, name) for module, tree in modules_of(folder) for name in imported_by(module, ast.walk(tree))]


def test_every_part_of_the_library_has_a_rank():
    parts = {path.relative_to(ROOT / PACKAGE).parts[0].removesuffix(".py") for path in (ROOT / PACKAGE).rglob("*.py")}
    assert parts - {"__init__", "__main__"} == set(RANKS) - {"configuration"}


@pytest.mark.parametrize("layer", RANKS)
def test_a_layer_imports_only_those_below_it(layer):
    imports = imports_of(layer if layer == "configuration" else f"{PACKAGE}/{layer}")
    assert imports
    assert not [(module, name) for module, name in imports if name.startswith("tattention_cli")]
    ours = [(module, name.split(".")[1]) for module, name in imports if name.startswith(f"{PACKAGE}.")]
    assert not [(module, part) for module, part in ours if part != layer and RANKS.get(part, 9) >= RANKS[layer]]


def test_the_runtime_imports_neither_the_library_nor_torch():
    heavy = {PACKAGE, "tattention_cli", "torch", "transformers"}
    assert not [(module, name) for module, name in imports_of("tattention_runtime") if name.split(".")[0] in heavy]


def test_source_that_travels_needs_only_what_transformers_does():
    from modeling_tattention.models.common.source import flat_source

    for family in ("t_attention", "wiener", "reservoir"):
        for file, text in flat_source(family).items():
            imported = {name.split(".")[0] for name in imported_by("saved.file", ast.walk(ast.parse(text)))}
            assert imported <= {"saved", *TRAVELLING_MAY_IMPORT}, file


def test_no_family_imports_anothers_modeling():
    pairs = [(module.split("."), name.split(".")) for module, name in imports_of(f"{PACKAGE}/models")]
    pairs = [(module, name) for module, name in pairs if {"modeling", "backbone"} & set(name)]
    assert not [(module, name) for module, name in pairs if name[0] == PACKAGE and name[2] != module[2]]


def test_the_command_loads_nothing_heavy_before_it_has_parsed_its_flags():
    for module, tree in modules_of("tattention_cli"):
        for name in imported_by(module, tree.body):
            assert name.split(".")[0] in {"tattention_cli", *sys.stdlib_module_names}, (module, name)


def test_the_readers_load_without_torch_or_pandas():
    program = f"""
import sys
import tattention_runtime.data.parallel.pairs
import tattention_runtime.classification.predict
print(sorted({{"torch", "transformers", "pandas", {PACKAGE!r}}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_only_the_gpus_kernels_import_triton_and_only_their_switch_loads_them():
    cuda = f"{PACKAGE}.kernels.cuda"
    importers = {module for module, name in imports_of(PACKAGE) if name.startswith(("triton", cuda))}
    assert importers
    assert not [module for module in importers if not module.startswith(cuda)]
