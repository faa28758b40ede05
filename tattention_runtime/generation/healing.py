"""Token healing: a prompt may end within a token, so its last tokens are chosen again, together with what follows.

Taking one token back is not enough. A line break and four spaces are one token at the end of a text, but two if a word
follows: the break with three spaces, and the word with one. And " retur" may be " re" and "tur", though " return" is
one token. So each place is tried from which one token can reach the prompt's end. The text before that place is encoded
as usual, and the model gives each such ending, as a whole, its probability.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from .reader import Reader, State
from .sampling import Sampler, log_softmax

BROKEN = "\ufffd"  # what a part of a character decodes to
CONTEXT_CHARACTERS = 64  # are encoded again before the last token
NEGLIGIBLE = 12.0  # nats below the best ending so far, at which a head is not worth a call of the model

Head = tuple[int, ...]


def plain_text(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Endings:
    """What can stand for a prompt's last `removed` tokens: a head, and then any of the tokens listed for it."""

    def __init__(self, removed: int, tokens: dict[Head, np.ndarray], separator: int) -> None:
        self.removed, self.tokens, self.separator = removed, tokens, separator
        self.longest = max(map(len, tokens)) + 1

    def choose(self, reader: Reader, start: State, choose: Sampler) -> tuple[Head, int, State]:
        """Samples an ending by its probability after `start`. Returns its head, its last token and the head's state."""
        reached: dict[Head, tuple[State, np.ndarray]] = {(): (start, log_softmax(start.logits))}
        scores: dict[Head, np.ndarray] = {}
        best = -np.inf
        for head, tokens in self.tokens.items():
            for size in range(len(head)):
                state, chances = reached[head[:size]]
                if (chance := chances[head[size]]) < best - NEGLIGIBLE:
                    break
                if head[: size + 1] not in reached:
                    state = reader.advance(state, head[size : size + 1])
                    reached[head[: size + 1]] = state, chance + log_softmax(state.logits)
            else:
                chances = reached[head][1]  # A tokenizer may have tokens that its model lacks.
                scores[head] = np.where(tokens < len(chances), chances.take(tokens, mode="clip"), -np.inf)
                best = max(best, scores[head].max())
        index = choose(np.concatenate(list(scores.values())))
        for head in scores:
            if index < len(tokens := self.tokens[head]):
                break
            index -= len(tokens)
        return head, int(tokens[index]), reached[head][0]


class Spellings:
    """The text of each token within a document. It needs only `encode` and `decode`, so any tokenizer fits."""

    def __init__(self, tokenizer: Any, separator: int) -> None:
        self.tokenizer, self.separator = tokenizer, separator
        self.lead = self._encode("a")  # It takes the place at which some tokenizers drop a space.
        self.lead_length = len(plain_text(tokenizer, self.lead))
        pairs = sorted((self._spell([token]), token) for token in tokenizer.get_vocab().values())
        self.texts, self.ids = [text for text, _ in pairs], np.array([token for _, token in pairs])
        self.longest = max(map(len, self.texts))

    def endings(self, prompt: str, ids: list[int]) -> Endings | None:
        """Returns None if the prompt's own tokens, `ids`, are the only way to end it."""
        own = np.union1d(self._starting_with(self._rest(prompt, ids[-1:])), ids[-1:])
        found: list[tuple[int, Head, np.ndarray]] = [(1, (), own)]
        found += [ending for ending in self._other_splits(prompt, ids) if len(ending[2])]
        if len(found) == len(own) == 1:
            return None
        removed = max(back for back, _, _ in found)
        tokens = {(*ids[len(ids) - removed : len(ids) - back], *head): last for back, head, last in found}
        return Endings(removed, tokens, self.separator)

    def _other_splits(self, prompt: str, ids: list[int]) -> Iterator[tuple[int, Head, np.ndarray]]:
        """Yields how many tokens to take back, the head that comes in their place, and the tokens that may follow."""
        tried = {len(self._rest(prompt, ids[-1:]))}
        for back in range(2, min(len(ids), self.longest) + 1):  # where the prompt's own tokens meet
            if len(rest := self._rest(prompt, ids[-back:])) > self.longest:
                break
            if len(rest) not in tried:
                tried.add(len(rest))
                yield back, (), self._starting_with(rest)
        text = prompt[-(self.longest + CONTEXT_CHARACTERS) :]
        whole = self._encode(text)
        for size in range(1, min(len(text), self.longest) + 1):  # within them
            if size in tried or not len(tokens := self._starting_with(text[-size:])):
                continue
            shorter = self._encode(text[:-size])
            shared = len(list(takewhile(bool, map(eq, whole, shorter))))
            is_same_text = self._spell(shorter) + text[-size:] == self._spell(whole)
            if is_same_text and (back := len(whole) - shared) and whole[shared:] == ids[-back:]:
                yield back, tuple(shorter[shared:]), tokens

    def _rest(self, prompt: str, ids: list[int]) -> str:
        """Returns the end of the prompt that `ids` spell, or "" if the tokenizer has changed or dropped some of it."""
        rest = self._spell(ids)
        return rest if prompt.endswith(rest) or rest == f" {prompt}" else ""

    def _starting_with(self, text: str) -> np.ndarray:
        if not text or BROKEN in text:
            return self.ids[:0]
        return self.ids[bisect_left(self.texts, text) : bisect_left(self.texts, text + "\U0010ffff")]

    def _spell(self, ids: list[int]) -> str:
        return plain_text(self.tokenizer, self.lead + ids)[self.lead_length :]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
