"""An exported classifier, as `classify` and `evaluate` need it."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from tattention_runtime.classification.labeller import Labeller
from tattention_runtime.data.series.examples import Examples

from .model import ExportedModel


class ExportedLabeller(Labeller):
    def __init__(self, model: ExportedModel) -> None:
        self.model = model

    @property
    def config(self) -> Any:
        labels, problem_type, reading = (self.model.description[name] for name in ("labels", "problem_type", "reading"))
        return SimpleNamespace(id2label=labels, num_labels=len(labels), problem_type=problem_type, **reading)

    @property
    def channel_names(self) -> list[str] | None:
        return self.model.description["channel_names"]

    def raw_logits(self, examples: Examples) -> np.ndarray:
        return self.model._label_logits(examples)
