"""A text that is being continued: which tokens the model reads, which characters are shown, and when it ends."""

import logging
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from .healing import BROKEN, Endings, plain_text
from .reader import Reader, State
from .sampling import PENALISED_TOKENS, Sampler, looping, penalised

logger = logging.getLogger(__name__)

DECODED_TOKENS = 8  # of the prompt, behind which the first new token is decoded


class Continuation:
    """Up to `count` tokens after `opening + ids`, until a token of `stops` or a text of `stop_texts`.

    A caller calls `heal`, continues each of `windows`, `add`s the tokens, and takes the rest from `finish`.
    `pieces` does all of that.
    """

    window: list[int]  # what the model is to read, after the opening
    written: list[int]  # the tokens of the last piece, whose text is `shown`
    shown: str
    unwritten: list[int]

    def __init__(
        self,
        tokenizer: Any,
        opening: list[int],
        ids: list[int],
        context: int | None,
        count: int,
        stops: Collection[int],
        stop_texts: Sequence[str] = (),
        penalty: float = 1.0,
    ) -> None:
        self.tokenizer, self.opening, self.count, self.stops = tokenizer, opening, count, stops
        self.stop_texts, self.penalty, self.is_limited = stop_texts, penalty, context is not None
        self.room = sys.maxsize if context is None else context - len(opening)
        if len(ids) > self.room:
            logger.warning("the prompt has %d tokens, and the model sees only the last %d", len(ids), self.room)
        self.endings: Endings | None = None
        self.held = ""  # text that may turn out to begin a stop text
        self._start_after(ids[-self.room :])

    def pieces(self, reader: Reader, choose: Sampler) -> Iterator[str]:
        """Yields the text as it is made."""
        state = self.heal(reader, choose)
        for ids, steps in self.windows():
            state = reader.read(ids) if state is None else reader.advance(state, ids[-1:])
            step, logits, state = reader.stepper(state, steps), state.logits, None
            for left in reversed(range(steps)):
                if piece := self.add(token := choose(self.penalised(logits))):
                    yield piece
                if not (left and self.count):
                    break
                logits = step(token)
        if rest := self.finish():
            yield rest

    def heal(self, reader: Reader, choose: Sampler) -> State | None:
        """Replaces the prompt's last tokens by one of its `endings`. Returns the state before the last of them."""
        if self.endings is None or (room := self.room - self.endings.longest) <= self.endings.removed:
            return None
        stem, removed = self.window[: -self.endings.removed][-room:], self.window[-self.endings.removed :]
        stem = stem if stem or self.opening else [self.endings.separator]
        head, token, state = self.endings.choose(reader, reader.read(self.opening + stem), choose)
        self._start_after(stem, removed, head)
        if self._decode([*self.written, token]) == self.shown:  # A token that adds nothing is not new.
            self.count += 1
        piece = self.add(token)
        self.held, self.window = piece + self.held, [*stem, *head, token]
        return state

    def windows(self) -> Iterator[tuple[list[int], int]]:
        """Yields an input, and how many tokens to make from it. A full context is followed by its later half."""
        while self.count > 0:
            steps = min(self.count, self.room + 1 - len(self.window))  # The last token made is never an input.
            remaining = self.count - steps
            yield self.opening + self.window, steps
            if self.count > remaining or not self.is_limited:  # The caller may stop for a reason of its own.
                return
            self.window = self.window[-max(1, self.room // 2) :]

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        """Applies the repetition penalty. It spares the tokens that end a text, of which a conversation has many."""
        if self.penalty == 1:
            return logits
        latest = [token for token in self.latest if token not in self.stops]
        if latest and self.penalty > 1:  # In a loop, each match makes the model surer, so the penalty has to grow too.
            token, excess = looping(latest)
            logits = penalised(logits, [token], min(self.penalty, 2) ** excess)
        return penalised(logits, latest, self.penalty)

    def add(self, token: int) -> str:
        """Returns the new text, which is empty until the tokens make whole characters that begin no stop text."""
        self.count = 0 if token in self.stops else self.count - 1
        if self.is_limited:
            self.window.append(token)
        self.latest.append(token)
        self.unwritten.append(token)
        # Tokens are decoded behind the last piece, since many tokenizers drop the space at the start of a text.
        new = self._decode(self.written + self.unwritten)
        if new.endswith(BROKEN) or new == self.shown:
            return ""
        # A stray byte spoils its whole run of byte tokens, the written ones too.
        text = new[len(self.shown) :] if new.startswith(self.shown) else self._decode(self.unwritten)
        self.written, self.unwritten, self.shown = self.unwritten, [], self._decode(self.unwritten)
        return self._before_any_stop(self.held + text) if self.stop_texts else self.finish() + text

    def finish(self) -> str:
        """Returns the text that was held back."""
        rest, self.held = self.held, ""
        return rest

    def _before_any_stop(self, text: str) -> str:
        """The stop text that is complete first counts, so that the result does not depend on where tokens end."""
        if found := [(start + len(stop), start) for stop in self.stop_texts if (start := text.find(stop)) >= 0]:
            self.count, self.held = 0, ""
            return text[: min(found)[1]]
        end = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self.stop_texts))
        self.held = text[end:]
        return text[:end]

    def _start_after(self, stem: list[int], shown: Sequence[int] = (), read: Sequence[int] = ()) -> None:
        """The user has seen `stem` and `shown`, whereas the model reads `stem` and `read`."""
        self.window = [*stem, *read]
        self.latest = deque(self.window[-PENALISED_TOKENS:], PENALISED_TOKENS)
        tails = [stem[-size:] for size in range(DECODED_TOKENS, DECODED_TOKENS + 4)]  # A character has up to 4 bytes.
        tail = next((ids for ids in tails if not self._decode(ids).startswith(BROKEN)), tails[0])
        self.written, self.unwritten, self.shown = [*tail, *read], [], self._decode([*tail, *shown])

    def _decode(self, ids: list[int]) -> str:
        return plain_text(self.tokenizer, ids)
