"""How a command runs an exported folder in place of a checkpoint, without loading torch."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

PACKAGE = "modeling_tattention"
COMMANDS = ("generate", "chat", "translate", "classify", "evaluate")


def runs_exported(args: Namespace) -> bool:
    """As `runtime.folder.is_exported`, which cannot be imported before this is known."""

    def holds(name: str) -> bool:
        return os.path.isfile(os.path.expanduser(f"{args.model}/{name}"))  # noqa: PTH111, PTH113

    return args.command in COMMANDS and holds("export.json") and not holds("config.json")


def skip_registration() -> None:
    """Lets this process import the package's modules without its __init__.py, which loads torch and transformers."""
    if PACKAGE not in sys.modules and (spec := find_spec(PACKAGE)):
        sys.modules[PACKAGE] = module_from_spec(spec)


def task_module(args: Namespace, name: str) -> Any:
    """The module of that name in `tasks`, or the one that has the same functions for exported models."""
    return import_module(f"{PACKAGE}.tasks.{'export.running' if runs_exported(args) else name}")
