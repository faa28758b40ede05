"""All of tattention that needs neither torch nor transformers: errors, reading files, and running exported models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .classification.events import EventFinder
    from .exported.model import ExportedModel

__all__ = ["EventFinder", "ExportedModel"]
_MODULES = {"EventFinder": "classification.events", "ExportedModel": "exported.model"}


def __getattr__(name: str) -> Any:
    """Imports each class on first use, so that the package's other modules load without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
