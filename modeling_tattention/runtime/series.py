"""Series, or a text's tokens, through an exported reservoir."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.tables.number_cells import LARGEST_VALUE
from ..errors import InputError
from .graph import Graph

BATCH, CHUNK_STEPS = 16, 256  # which bound the memory


def checked_series(series: Any, channels: int, channel_names: list[str] | None, where: str) -> np.ndarray:
    """[time, channels], as the feature extractor reads it: last steps without any value are padding."""
    try:
        values = np.asarray(series, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: not an array of numbers ({error})") from error
    values = values[:, None] if values.ndim == channels == 1 else values
    if values.shape[1:] != (channels,):
        raise InputError(f"{where}: a series must be [time, {channels}], not {list(values.shape)}")
    names = [str(name) for name in getattr(series, "columns", ())]
    if channel_names and sorted(names) == sorted(channel_names):
        values = values[:, [names.index(name) for name in channel_names]]
    if (abs(values) > LARGEST_VALUE).any():
        raise InputError(f"{where}: holds an infinite or absurdly large value")
    if not len(present := np.flatnonzero(~np.isnan(values).all(1))):
        raise InputError(f"{where}: every value is missing")
    return values[: present[-1] + 1]


def reservoir_logits(graph: Graph, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """In batches of similar length, a chunk of steps at a time."""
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
