"""A conversation as token ids, by a tokenizer's chat template. Exported models use it too, so it needs no torch."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tattention_runtime.errors import InputError, one_line

from .conversations import Message, is_learned

# Marks that pass through a template with the text. No valid text holds half of a surrogate pair.
_START, _END, _BREAK = "\ud800", "\ud801", "\ud802"
_PROBE = [{"role": role, "content": "Lorem\t"} for role in ("user", "assistant") * 2]
# transformers keeps a typed special token as text only when no assistant mask is wanted, and servers not at all.
# So the template itself breaks up each one with an invisible character, which our tokenizers drop again.
WORD_JOINER = "\u2060"
_TEXT = r"""
    {%- set text = message.content if message.content is string else message.content | map(attribute="text") | join %}
"""
_ESCAPE = r"""    {%- set typed = namespace(text=text) %}
    {%- for token in TOKENS %}
        {%- set typed.text = typed.text | replace(token, token[0] + JOINER + token[1:]) %}
    {%- endfor %}
    {%- set text = typed.text %}
"""
_LOOP = "{{- OPENING }}\n{%- for message in messages %}"
_TURN = r"""    {{- message.role + "\n" }}
    {%- if message.role == "assistant" and message.weight != 0 %}
        {%- generation %}{{ text + END_OF_TURN }}{% endgeneration %}
    {%- else %}
        {{- text + END_OF_TURN }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "assistant\n" }}
{%- endif %}
"""


def new_template(end_of_turn: str, opening: str = "") -> str:
    """Returns a template that fits any tokenizer: a turn is its role, a line break, its text and one token."""
    return _filled(_LOOP + _TEXT + _TURN, OPENING=opening, END_OF_TURN=end_of_turn)


def with_escapes(template: str, tokens: Sequence[str]) -> str:
    """Makes a template of ours break up these tokens where a message holds them. Any other template stays as it is."""
    escape = _filled(_ESCAPE, TOKENS=tokens, JOINER=WORD_JOINER)
    return template if WORD_JOINER in template else template.replace(_TEXT, _TEXT + escape)


def _filled(template: str, **values: object) -> str:
    return re.sub("|".join(values), lambda name: json.dumps(values[name[0]], ensure_ascii=False), template)


class ChatTemplate:
    """Encodes conversations as `apply_chat_template` does. A special token within a message always stays text.

    The assistant's words are found by marking them, since few templates have generation marks of their own.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, special_tokens: Mapping[str, Any]) -> None:
        """`special_tokens` has "eos_token" and the like, for the template to use."""
        self.tokenizer = Tokenizer.from_str(tokenizer.to_str())  # free of the options of its owner's last call
        if hasattr(self.tokenizer, "compile"):  # tokenizers 1.0, which only exported models meet
            self.tokenizer = self.tokenizer.compile()
        else:
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
        self._render = _renderer(source, special_tokens)
        added = self.tokenizer.get_added_tokens_decoder()
        markers = [token.content for token in added.values() if token.special or token.content in source]
        markers = sorted((marker for marker in markers if len(marker.strip()) > 1), key=len, reverse=True)
        any_marker = "|".join(map(re.escape, markers)) or "(?!)"
        self._typed_marker, self._closing = re.compile(f"(?={any_marker})(.)"), re.compile(rf"\s*({any_marker})")
        after_words = self._render(_PROBE, False).split("Lorem")[2::2]
        self._trims = not all(text.startswith("\t") for text in after_words)
        ids = {token.content: token_id for token_id, token in added.items()}
        self.stops = {ids[end[1]] for end in map(self._closing.match, after_words) if end}
        self._ends = {token_id: added[token_id].content for token_id in self.stops}
        self._last: tuple[str, int, list[int]] = "", 0, []  # a prompt's text, and a place in it with the ids before

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatTemplate":
        """Returns the template of a transformers tokenizer."""
        if not tokenizer.is_fast:
            raise InputError(f"{tokenizer.name_or_path}: conversations need a tokenizer with a tokenizer.json")
        return cls(tokenizer.get_chat_template(), tokenizer.backend_tokenizer, tokenizer.special_tokens_map)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Returns the ids up to where the assistant's next words begin.

        The last prompt's ids are kept up to its last end of a turn, so a long conversation is not encoded again.
        """
        text = self._render_prompt(messages)
        known, start, ids = self._last
        ids = ids + self._tokens(text[start:])[0] if text.startswith(known) else self._tokens(text)[0]
        if last := next((index for index in reversed(range(len(ids))) if ids[index] in self._ends), 0):
            start = text.rfind(end := self._ends[ids[last]])
            if start > 0 and self._tokens(text[start:])[0] == ids[last:]:
                self._last = text[: start + len(end)], start, ids[:last]
        return ids

    def example(self, messages: Sequence[Message]) -> tuple[list[int], list[bool]]:
        """Returns the ids, and which of them are the assistant's words or end its turn."""
        marked = self._render([self._marked(message) for message in messages], False)
        if re.findall(f"[{_START}{_END}]", marked) != [_START, _END] * sum(map(is_learned, messages)):
            raise InputError("the chat template drops or rewrites the assistant's words, so they cannot be told apart")
        marked = re.sub(f"{_END}({self._closing.pattern})", rf"\1{_END}", marked)
        pieces = re.split(f"[{_START}{_END}]", marked)
        edges = list(accumulate(len(piece) - piece.count(_BREAK) for piece in pieces))
        is_learned_at = bytearray(edges[-1])
        for start, end in zip(edges[::2], edges[1::2], strict=False):
            is_learned_at[start:end] = b"\1" * (end - start)
        ids, places = self._tokens("".join(pieces))
        if len(places) != len(ids):
            raise InputError("tokenizers 1.0 cannot locate a reply's tokens: pip install 'tokenizers<1'")
        # A tokenizer may leave white space out of a token's place, which can leave that empty.
        return ids, [1 in is_learned_at[max(0, min(start, end - 1)) : end] for start, end in places]

    def _render_prompt(self, messages: Sequence[Message]) -> str:
        return self._render([self._as_text(message) for message in messages], True)

    def _as_text(self, message: Message) -> Message:
        return {"role": message["role"], "content": self._typed_marker.sub(rf"\1{_BREAK}", message["content"])}

    def _marked(self, message: Message) -> Message:
        plain = self._as_text(message)
        words = plain["content"].strip() if self._trims else plain["content"]
        return plain | {"content": _START + words + _END} if is_learned(message) else plain

    def _tokens(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids and their character offsets in the text. No token spans a break."""
        ids, places, position = [], [], 0
        for piece in text.split(_BREAK):
            lead = "\n" if position else ""  # takes the space that some tokenizers put before a text
            encoding = self.tokenizer.encode(lead + piece, add_special_tokens=False)
            lead_ids = self.tokenizer.encode(lead, add_special_tokens=False).ids
            skipped = len(list(takewhile(bool, map(eq, lead_ids, encoding.ids))))
            ids += encoding.ids[skipped:]
            shift = position - len(lead)
            places += [(start + shift, end + shift) for start, end in getattr(encoding, "offsets", [])[skipped:]]
            position += len(piece)
        return ids, places


def _renderer(source: str, variables: Mapping[str, Any]) -> Callable[[Sequence[Message], bool], str]:
    """Compiles a template with the names that transformers offers it, in a sandbox, since it is untrusted code."""

    def refuse(cause: object) -> NoReturn:
        raise InputError(f"the chat template fails: {one_line(cause)}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime, **variables}
    sandbox.globals |= {"tools": None, "documents": None}
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    try:  # a generation mark becomes a block that does nothing
        template = sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
    except TemplateError as error:
        refuse(error)

    def render(messages: Sequence[Message], awaits_reply: bool) -> str:
        try:
            return template.render(messages=messages, add_generation_prompt=awaits_reply)
        except (TemplateError, TypeError) as error:
            refuse(error)

    return render
