"""Turns a prompt into streamed text, around any way of choosing tokens. Checkpoints and exported models share it."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tattention_runtime.errors import InputError

if TYPE_CHECKING:  # It is imported for conversations only, so that `generate` starts at once.
    from tattention_runtime.data.text.chat import ChatTemplate

logger = logging.getLogger(__name__)

REPLY_SHARE = 0.25  # A long history leaves this share of the context free.

Messages = Sequence[dict[str, str]]
Writer = Callable[[str | Messages, Callable[[str], object]], None]  # It passes on each piece of a prompt's answer.


class Continuation:
    """Up to `count` tokens after `opening + ids`. A caller continues each of `windows`, and `add`s the tokens."""

    def __init__(
        self, tokenizer: Any, opening: list[int], ids: list[int], context: int, count: int, stops: Collection[int]
    ) -> None:
        self.tokenizer, self.opening, self.count, self.stops = tokenizer, opening, count, stops
        self.room = context - len(opening)
        if len(ids) > self.room:
            logger.warning("the prompt has %d tokens, and the model sees only the last %d", len(ids), self.room)
        self.window = ids[-self.room :]
        self.written, self.unwritten = opening + ids, list[int]()

    def windows(self) -> Iterator[tuple[list[int], int]]:
        """Yields an input, and how many tokens to make from it. A full context is followed by its later half."""
        while self.count > 0:
            steps = min(self.count, self.room + 1 - len(self.window))  # The last token made is never an input.
            remaining = self.count - steps
            yield self.opening + self.window, steps
            if self.count > remaining:  # The caller stopped for a reason of its own, such as a stop string.
                return
            self.window = self.window[-max(1, self.room // 2) :]

    def add(self, token: int) -> str:
        """Returns the new text, which is empty until the tokens make whole characters."""
        self.count = 0 if token in self.stops else self.count - 1
        self.window.append(token)
        self.unwritten.append(token)
        # Tokens are decoded behind the last piece, since many tokenizers drop the space at the start of a text.
        old, new = self._decode(self.written), self._decode(self.written + self.unwritten)
        if new.endswith("\ufffd") or new == old:
            return ""
        # A stray byte spoils its whole run of byte tokens, the written ones too.
        text = new[len(old) :] if new.startswith(old) else self._decode(self.unwritten)
        self.written, self.unwritten = self.unwritten, []
        return text

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Prompter:
    """Begins continuations. The `opening` precedes a text, and the `separator` stands for an empty one and ends any."""

    def __init__(
        self, tokenizer: Any, context: int, opening: list[int], separator: int, stops: Collection[int]
    ) -> None:
        self.tokenizer, self.context, self.separator, self.stops = tokenizer, context, separator, {separator, *stops}
        self.opening = opening if context > 1 else []

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            advice = "fine-tune it on conversations, or use `tattention generate`"
            raise InputError(f"{self.tokenizer.name_or_path}: has no chat template; {advice}")

    @cached_property
    def template(self) -> "ChatTemplate":
        from tattention_runtime.data.text.chat import ChatTemplate

        self.require_template()
        return ChatTemplate.of(self.tokenizer)

    def begin(self, prompt: str | Messages, count: int) -> Continuation:
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True, verbose=False)
            ids = ids if ids or self.opening else [self.separator]
            return Continuation(self.tokenizer, self.opening, ids, self.context, count, self.stops)
        from tattention_runtime.data.text.encoding import opening_id

        ids = self._recent_turns(prompt)
        opening, stops = ids[: ids[0] == opening_id(self.tokenizer)], self.stops | self.template.stops
        return Continuation(self.tokenizer, opening, ids[len(opening) :], self.context, count, stops)

    def _recent_turns(self, messages: Messages) -> list[int]:
        """Encodes the system message and as many of the latest exchanges as leave room for a reply."""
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
