"""Chooses between the library, which runs a checkpoint, and the runtime, which runs an exported folder."""

from argparse import Namespace
from importlib import import_module
from typing import Any


def runs_exported(args: Namespace) -> bool:
    from tattention_runtime.exported.folder import is_exported

    return is_exported(args.model)


def task_module(args: Namespace, name: str) -> Any:
    """The module of that name in `tasks`, or the one that has the same functions for exported models."""
    is_exported = runs_exported(args)
    return import_module("tattention_runtime.exported.commands" if is_exported else f"modeling_tattention.tasks.{name}")
