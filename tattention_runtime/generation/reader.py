"""What generation needs of a model, be it a checkpoint or an export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

UNSETTLED_TOKENS = 16  # at the end of a prompt, which a longer one may split in another way


class State(NamedTuple):
    memory: Any  # the model's own
    length: int  # the tokens that it has read
    logits: np.ndarray  # [vocabulary], for the next one


class Reader(ABC):
    """Reads prompts, `piece` tokens at a time. It keeps a bookmark near the end of the last one, so a prompt that goes
    on from there, as in a conversation, costs only its new tokens.

    The bookmark lies between two pieces, so the logits do not depend on earlier prompts even in their rounding.
    """

    def __init__(self, piece: int) -> None:
        self.piece = piece
        self.bookmark: tuple[list[int], State | None] = [], None

    @abstractmethod
    def advance(self, state: State | None, ids: Sequence[int]) -> State:
        """Returns the state after `ids`, and leaves the given one as it is. None stands for the start."""

    @abstractmethod
    def stepper(self, state: State, steps: int) -> Callable[[int], np.ndarray]:
        """Returns a function that takes up to `steps` tokens one by one, and gives the logits. It uses `state` up."""

    def read(self, ids: list[int]) -> State:
        known, state = self.bookmark  # It is read once, since threads may share it.
        if len(known) >= len(ids) or ids[: len(known)] != known:
            known, state = [], None
        if (settled := (len(ids) - UNSETTLED_TOKENS) // self.piece * self.piece) > len(known):
            self.bookmark = known, state = ids[:settled], self.advance(state, ids[len(known) : settled])
        return self.advance(state, ids[len(known) :])
