"""Runs exported models on ONNX Runtime. Nothing here imports torch or transformers.

Importing `modeling_tattention` does, so `tattention_runtime` loads these files under its own name. That is why they,
and all that they import, use relative imports.
"""

from .model import ExportedModel

__all__ = ["ExportedModel"]
