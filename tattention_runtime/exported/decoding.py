"""Sampling and beam search, by the rules of transformers' `generate`."""

import math
import sys
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tattention_runtime.errors import InputError
from tattention_runtime.generation import Continuation

from .graph import Graph, TokenStream

COLDEST = 1e-6  # a lower temperature is as good as greedy, and would overflow the logits


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def whole_number(name: str, value: Any) -> int:
    """Accepts 3.0 for 3, and infinity for no limit."""
    if not (isinstance(value, Real) and (value == math.inf or value % 1 == 0)):
        raise InputError(f"{name} must be a whole number, not {value!r:.60}")
    return int(min(float(value), sys.maxsize))


class Sampler:
    def __init__(self, temperature: float, top_k: int, top_p: float, seed: int | None) -> None:
        if None in (temperature, top_k, top_p) or not (temperature >= 0 and top_k >= 0 and 0 <= top_p <= 1):
            raise InputError(
                f"need temperature >= 0, top_k >= 0 and top_p from 0 to 1, not {temperature, top_k, top_p}"
            )
        self.temperature, self.top_k, self.top_p = temperature, whole_number("top_k", top_k), top_p
        try:
            self.random = np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise InputError(f"seed must be a whole number from 0, not {seed!r:.60}") from error

    def __call__(self, logits: np.ndarray) -> int:
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise InputError("the model's output is not finite; are its weights damaged?")
        if self.temperature <= COLDEST:
            return best
        ids = _largest(logits, self.top_k or len(logits))
        running = np.exp((logits[ids] - logits[best]).astype(np.float64) / self.temperature).cumsum()
        running = running[: 1 + running.searchsorted(self.top_p * running[-1])]
        return int(ids[running.searchsorted(self.random.random() * running[-1])])


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest scores, the best first."""
    indices = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return indices[np.argsort(-scores[indices], kind="stable")]


def pieces(graph: Graph, text: Continuation, choose: Sampler) -> Iterator[str]:
    """Yields the continuation's text as it is made."""
    for ids, steps in text.windows():
        stream, token = TokenStream(graph, len(ids) + steps), 0
        for step in range(steps):
            token = choose(stream.step(token) if step else stream.feed(ids))
            if piece := text.add(token):
                yield piece
            if token in text.stops:
                return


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
        for rank, index in enumerate(_largest(scores, max(2, 1 + len(stops)) * num_beams).tolist()):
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
