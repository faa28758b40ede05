"""An exported classifier, as `classify` and `evaluate` need it."""

from types import SimpleNamespace
from typing import Any

from tattention_runtime.classification.labeller import Labeller
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.results import Outputs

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

    def raw_outputs(self, examples: Examples) -> Outputs:
        return self.model._label_outputs(examples)
