"""Chooses a token from its logits, by the rules of transformers' `generate`."""

import math
import sys
from itertools import takewhile
from numbers import Real
from typing import Any

import numpy as np

from tattention_runtime.errors import InputError

COLDEST = 1e-6  # a lower temperature is as good as greedy, and would overflow the logits
PENALISED_TOKENS = 64  # Over a long text, the repetition penalty would fall on the whole of a small vocabulary alike.
LONGEST_PERIOD, FREE_REPEATS = 24, 16  # in tokens; rules and indentation repeat a little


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
        self.is_greedy = temperature <= COLDEST
        try:
            self.random = np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise InputError(f"seed must be a whole number from 0, not {seed!r:.60}") from error

    def __call__(self, logits: np.ndarray) -> int:
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise InputError("the model's output is not finite; are its weights damaged?")
        if self.is_greedy:
            return best
        ids = largest(logits, self.top_k or len(logits))
        running = np.exp((logits[ids] - logits[best]).astype(np.float64) / self.temperature).cumsum()
        running = running[: 1 + running.searchsorted(self.top_p * running[-1])]
        return int(ids[running.searchsorted(self.random.random() * running[-1])])


def penalised(logits: np.ndarray, ids: list[int], penalty: float) -> np.ndarray:
    """Lowers the logits of `ids` as transformers does: a positive one is divided, and a negative one multiplied."""
    logits, scores = logits.copy(), logits[ids]
    logits[ids] = np.where(scores > 0, scores / penalty, scores * penalty)
    return logits


def looping(latest: list[int]) -> tuple[int, int]:
    """Returns the token that would go on with a loop at the end of `latest`, and by how many tokens it is too long."""

    def repeated(period: int) -> int:
        pairs = zip(reversed(latest), reversed(latest[:-period]), strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    period = max(range(1, min(len(latest), LONGEST_PERIOD) + 1), key=repeated)
    return latest[-period], max(0, repeated(period) - FREE_REPEATS)


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest scores, the best first."""
    indices = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
    return indices[np.argsort(-scores[indices], kind="stable")]
