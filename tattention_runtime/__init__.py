"""All of tattention that needs neither torch nor transformers: errors, reading files, and running exported models."""

from .exported.model import ExportedModel

__all__ = ["ExportedModel"]
