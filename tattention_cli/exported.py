"""Chooses between the library, which runs a checkpoint, and the runtime, which runs an exported folder."""

from argparse import Namespace
from importlib import import_module
from typing import Any


def task_module(args: Namespace, name: str) -> Any:
    """Returns the module of that name in `tasks`, or the one that has the same functions for exported models."""
    from tattention_runtime.exported.folder import is_exported

    exported = is_exported(args.model)
    return import_module("tattention_runtime.exported.commands" if exported else f"modeling_tattention.tasks.{name}")
