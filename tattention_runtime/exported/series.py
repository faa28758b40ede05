"""Series, or a text's tokens, through an exported reservoir."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tattention_runtime.arrays import as_steps, without_padding
from tattention_runtime.errors import InputError

from .graph import Graph

BATCH, CHUNK_STEPS = 16, 256  # which bound the memory


def checked_series(series: Any, channels: int, channel_names: list[str] | None, where: str) -> np.ndarray:
    """[time, channels], as the feature extractor reads it: last steps without any value are padding."""
    try:
        return without_padding(as_steps(series, where, channels, channel_names), where)
    except ValueError as error:
        raise InputError(str(error)) from error


def reservoir_logits(graph: Graph, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [inputs, labels]. It runs batches of similar length, a chunk of steps at a time."""
    (name,), order = graph.inputs.keys() - {"lengths"}, np.argsort([-len(one) for one in inputs], kind="stable")
    logits = np.empty((len(inputs), graph.outputs["logits"]["shape"][-1]))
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
    return logits
