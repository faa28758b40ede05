"""The module paths of earlier releases, which users' programs import and their pickled estimators name."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "modeling_tattention"
MOVED = {
    # What a new mixer or basis builds on.
    "layer_context": "models.common.context",
    "layer_dot_product": "models.mixers.dot_product",
    "layer_mixer": "models.mixers.interface",
    "layer_registry": "models.mixers.registry",
    "ops_basis": "models.t_attention.bases",
    # Where the public names were defined, and the classes inside a fitted estimator.
    "configuration_reservoir": "models.reservoir.configuration",
    "configuration_t_attention": "models.t_attention.configuration",
    "configuration_wiener": "models.wiener.configuration",
    "feature_extraction_reservoir": "models.reservoir.feature_extractor",
    "layer_curves": "models.curves.embedding",
    "layer_reservoir": "models.reservoir.units",
    "layer_wiener_loss": "models.wiener.loss",
    "modeling_reservoir": "models.reservoir.modeling",
    "modeling_t_attention": "models.t_attention.modeling",
    "modeling_wiener": "models.wiener.modeling",
    "ops_wiener_features": "models.wiener.features",
    "pipeline_reservoir": "models.reservoir.pipeline",
    "pipeline_translation": "models.wiener.pipeline",
    "tasks.adapters": "training.adapters",
    "tasks.convert": "tasks.conversion.convert",
    "tasks.estimator": "tasks.classification.estimator",
    "tasks.readout": "tasks.classification.readout",
}


class _Aliases(MetaPathFinder, Loader):
    """Gives today's module itself under the old path, so that both share their classes and registries."""

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, path = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == PACKAGE and path in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{PACKAGE}.{MOVED[module.__name__.partition('.')[2]]}")


def serve_released_paths() -> None:
    sys.meta_path.insert(0, _Aliases())
