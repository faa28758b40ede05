"""Runs the graphs that make text: a language model's for a `Reader`, and a translator's in a beam search."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tattention_runtime.generation.reader import Reader, State
from tattention_runtime.generation.sampling import largest, log_softmax

from .graph import LONGEST_PIECE, Graph, TokenStream

SLIDING_PIECE = 128  # tokens; attention scores all pairs of a piece, also those outside its window


class GraphReader(Reader):
    def __init__(self, graph: Graph, any_length: bool) -> None:
        super().__init__(SLIDING_PIECE if any_length else LONGEST_PIECE)
        self.graph = graph

    def advance(self, state: State | None, ids: Sequence[int]) -> State:
        memory, length = (self.graph.first_state(), 0) if state is None else state[:2]
        for start in range(0, len(ids), self.piece):
            tokens = np.array([ids[start : start + self.piece]], np.int64)
            counts = {"position": np.array(length + start, np.int64), "num_logits": np.ones((), np.int64)}
            outputs, memory = self.graph.run(memory, input_ids=tokens, **counts)
        return State(memory, length + len(ids), outputs["logits"][0, -1])

    def stepper(self, state: State, steps: int) -> Callable[[int], np.ndarray]:
        return TokenStream(self.graph, state.length + steps, state.memory, state.length).step


def beam_search(
    encoder: Graph, decoder: Graph, source: Sequence[int], limit: int, num_beams: int, settings: dict[str, Any]
) -> list[int]:
    """Returns the best translation, of at most `limit` tokens with its end. One beam is greedy."""
    attended, _ = encoder.run({}, input_ids=np.array([source], np.int64))
    stops, penalty = settings["stop_ids"], settings["length_penalty"]
    early_stopping = num_beams == 1 or settings["early_stopping"]
    state, beams, totals = decoder.first_state(), [[settings["start_id"]]], np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, limit + 1):
        last = np.array([beam[-1:] for beam in beams], np.int64)
        outputs, state = decoder.run(state, input_ids=last, position=np.array(length - 1, np.int64), **attended)
        scores = (totals[:, None] + log_softmax(outputs["logits"][:, -1])).ravel()
        going_on: list[tuple[int, int, int]] = []
        for rank, index in enumerate(largest(scores, max(2, 1 + len(stops)) * num_beams).tolist()):
            row, token = divmod(index, len(scores) // len(beams))
            if token not in stops and length < limit:
                going_on.append((index, row, token))
            elif rank < num_beams:
                finished.append((scores[index] / length**penalty, [*beams[row][1:], token]))
        finished = sorted(finished, key=lambda entry: -entry[0])[:num_beams]
        if not going_on:
            break
        indices, rows, tokens = map(list, zip(*going_on[:num_beams], strict=True))
        beams, totals = [[*beams[row], token] for row, token in zip(rows, tokens, strict=True)], scores[indices]
        hope = totals[0] / (limit if early_stopping == "never" and penalty > 0 else length) ** penalty
        if len(finished) == num_beams and (early_stopping is True or hope <= finished[-1][0]):
            break
        state = {name: values[rows] for name, values in state.items()}
    return finished[0][1]
