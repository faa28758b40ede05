"""Series, or a text's tokens, through an exported reservoir."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tattention_runtime.arrays import as_steps, frame_schema, without_padding
from tattention_runtime.data.series.results import Outputs
from tattention_runtime.errors import InputError

from .graph import Graph

BATCH, CHUNK_STEPS = 16, 256  # which bound the memory


def checked_series(series: Any, channels: int, settings: dict[str, Any], where: str) -> np.ndarray:
    """Returns [time, channels], as the feature extractor reads it. `settings` is the export's description."""
    schema = frame_schema(settings["reading"].get("data_layout"))
    try:
        return without_padding(as_steps(series, where, channels, settings["channel_names"], schema), where)
    except ValueError as error:
        raise InputError(str(error)) from error


def reservoir_outputs(graph: Graph, inputs: Sequence[np.ndarray]) -> Outputs:
    """Runs batches of similar length, a chunk of steps at a time."""
    (name,), order = graph.inputs.keys() - {"lengths"}, np.argsort([-len(one) for one in inputs], kind="stable")
    logits = np.empty((len(inputs), graph.outputs["logits"]["shape"][-1]))
    novelty = np.empty(len(inputs)) if "novelty" in graph.outputs else None
    for first in range(0, len(order), BATCH):
        rows = order[first : first + BATCH]
        state = graph.first_state(len(rows))
        for start in range(0, len(inputs[rows[0]]), CHUNK_STEPS):
            chunks = [inputs[row][start : start + CHUNK_STEPS] for row in rows if len(inputs[row]) > start]
            lengths = np.array(list(map(len, chunks)), np.int64)
            padded = np.zeros((len(chunks), *chunks[0].shape), chunks[0].dtype)
            padded[np.arange(lengths[0]) < lengths[:, None]] = np.concatenate(chunks)
            state = {part: values[: len(chunks)] for part, values in state.items()}
            outputs, state = graph.run(state, lengths=lengths, **{name: padded})
            logits[rows[: len(chunks)]] = outputs["logits"]
            if novelty is not None:
                novelty[rows[: len(chunks)]] = outputs["novelty"]
    return logits, novelty
