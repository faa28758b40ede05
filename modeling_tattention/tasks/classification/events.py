"""The finder of events, for checkpoints and for data in memory too."""

import os
from typing import Any

from modeling_tattention.tasks.classification.classifier import load_labeller
from tattention_runtime.classification import events
from tattention_runtime.classification.labeller import Labeller
from tattention_runtime.data.sources import as_source
from tattention_runtime.exported.folder import is_exported


class EventFinder(events.EventFinder):
    __doc__ = events.EventFinder.__doc__

    def _load(self, model: str, device: str) -> Labeller:
        return super()._load(model, device) if is_exported(model) else load_labeller(model, device)

    def _source(self, data: Any) -> str:
        if isinstance(data, str | os.PathLike):
            return os.fspath(data)
        import datasets
        import pandas as pd

        if isinstance(data, pd.DataFrame):  # an index of times is the time column; row numbers are no column
            is_timed = isinstance(data.index, pd.DatetimeIndex | pd.TimedeltaIndex)
            if is_timed and data.index.name is None:
                data = data.rename_axis((self.schema.time or ["time"])[0])
            data = datasets.Dataset.from_pandas(data, preserve_index=any(data.index.names))
        return as_source(data, "table")
