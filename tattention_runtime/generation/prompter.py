"""Begins the continuation of a text, or the reply in a conversation."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

from tattention_runtime.errors import InputError

from .continuation import Continuation
from .healing import Spellings

if TYPE_CHECKING:  # It is imported for conversations only, so that `generate` starts at once.
    from tattention_runtime.data.text.chat import ChatTemplate

REPLY_SHARE = 0.25  # A long history leaves this share of the context free.
COPYING_PENALTY = 1.1  # It ends most of the loops that matches lead a sampled text into.

Messages = Sequence[dict[str, str]]
Writer = Callable[[str | Messages, Callable[[str], object]], None]  # It passes on each piece of a prompt's answer.


class Prompter:
    """The `opening` precedes a text, and the `separator` stands for an empty one and ends any.

    A `context` of None is that of a model that reads any length. One that `copies` has matches.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: int | None,
        opening: list[int],
        separator: int,
        stops: Collection[int],
        copies: bool = False,
    ) -> None:
        self.tokenizer, self.context, self.separator, self.stops = tokenizer, context, separator, {separator, *stops}
        self.opening, self.copies = [] if context == 1 else opening, copies

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            advice = "fine-tune it on conversations, or use `tattention generate`"
            raise InputError(f"{self.tokenizer.name_or_path}: has no chat template; {advice}")

    @cached_property
    def template(self) -> "ChatTemplate":
        from tattention_runtime.data.text.chat import ChatTemplate

        self.require_template()
        return ChatTemplate.of(self.tokenizer)

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.tokenizer, self.separator)

    def begin(
        self,
        prompt: str | Messages,
        count: int,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float | None = None,
        heal: bool = True,
        is_greedy: bool = True,
    ) -> Continuation:
        """A conversation is never healed, since its template ends where a token does.

        Unless it is asked for, a greedy text gets no penalty, which would cost it exact completions.
        """
        if repetition_penalty is None and self.copies and isinstance(prompt, str) and not is_greedy:
            repetition_penalty = COPYING_PENALTY
        options = _checked_stop(stop), _checked_penalty(repetition_penalty)
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True, verbose=False)
            given = ids if ids or self.opening else [self.separator]
            text = Continuation(self.tokenizer, self.opening, given, self.context, count, self.stops, *options)
            if heal and ids and count > 0:
                text.endings = self.spellings.endings(prompt, ids)
            return text
        from tattention_runtime.data.text.encoding import opening_id

        ids = self._recent_turns(prompt)
        opening, stops = ids[: ids[0] == opening_id(self.tokenizer)], self.stops | self.template.stops
        return Continuation(self.tokenizer, opening, ids[len(opening) :], self.context, count, stops, *options)

    def _recent_turns(self, messages: Messages) -> list[int]:
        """Encodes the system message and as many of the latest exchanges as leave room for a reply."""
        if self.context is None:
            return self.template.prompt(messages)
        first = int(messages[0]["role"] == "system")
        starts = [first, *(index for index in range(first + 1, len(messages)) if messages[index]["role"] == "user")]

        def encode(start: int) -> list[int]:
            return self.template.prompt([*messages[:first], *messages[start:]])

        room = self.context * (1 - REPLY_SHARE)
        ids = encode(starts[bisect_left(starts[:-1], True, key=lambda start: len(encode(start)) <= room)])
        if len(ids) > self.context:
            raise InputError(
                f"the last message takes {len(ids)} tokens with its template and any system message, "
                f"but the model reads only {self.context}: shorten it"
            )
        return ids


def _checked_stop(stop: Any) -> list[str]:
    texts = [] if stop is None else list(stop) if isinstance(stop, list | tuple | set) else [stop]
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"stop must be a text or a list of texts, and none may be empty, not {stop!r:.60}")
    return texts


def _checked_penalty(penalty: Any) -> float:
    if penalty is not None and not (isinstance(penalty, Real) and 0 < float(penalty) < math.inf):
        raise InputError(f"repetition_penalty must be a number above 0, not {penalty!r:.60}")
    return 1.0 if penalty is None else float(penalty)
