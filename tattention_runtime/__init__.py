"""`ExportedModel`, without the seconds that `modeling_tattention` takes to load torch and transformers."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

# The package's files, but not its __init__.py.
__path__ = list(cast(Any, find_spec("modeling_tattention")).submodule_search_locations)
__all__ = ["ExportedModel"]

if TYPE_CHECKING:
    from modeling_tattention.runtime import ExportedModel
else:
    ExportedModel = import_module(f"{__name__}.runtime").ExportedModel
