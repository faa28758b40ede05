"""All of tattention that needs neither torch nor transformers: errors, reading files, and running exported models."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .exported.model import ExportedModel

__all__ = ["ExportedModel"]


def __getattr__(name: str) -> Any:
    """Imports the model on first use, so that the package's other modules load without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .exported.model import ExportedModel

    return ExportedModel
