"""A corpus of documents for language modelling, from any source that the package reads."""

import codecs
import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from tattention_runtime.data.files import BLOCK_SIZE, TextFile, refuse_if
from tattention_runtime.data.sources import open_parts, refuse_hub_options
from tattention_runtime.errors import InputError

from .column import TEXT_COLUMNS, read_texts
from .conversations import PAIR, Message, conversation_columns, read_conversations
from .default_corpus import default_corpus

MAX_PASSAGE_CHARACTERS = 1 << 21

_JSON_LINES = re.compile(r'\{(?=.*"(text|messages|conversations|prompt|instruction)": ?["\[]).*\}\n\{ ?"')
END = b"\xff"  # closes each document; UTF-8 never uses this byte
_DECODED_END = END.decode("utf-8", "surrogateescape")
# Places where a token ends, the surest first. Each pattern matches up to the last such place.
_TOKEN_BOUNDARIES = (
    re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL),  # before the space between two words
    re.compile(r".*[^\W_](?=[\n\t ,.;:!?、。，])", re.DOTALL),  # after a word, in text without such spaces
)


class Passage(NamedTuple):
    text: str
    ends_document: bool


class Corpus:
    """Documents, kept as UTF-8 in a mapped temporary file.

    The file has no name and goes when the process ends, so memory stays flat and no cache can become stale.
    """

    strict = True  # whether encoding refuses a tokenizer that does not know the text

    def __init__(self, name: str, content: np.ndarray) -> None:
        """`content` is the documents' bytes with an end mark between them. See `read_corpus` and `from_texts`."""
        self.name = name
        self.content = content

    @classmethod
    def from_texts(cls, name: str, texts: Iterable[str]) -> Self:
        return cls.from_pieces(name, ([text] for text in texts))

    @classmethod
    def from_pieces(cls, name: str, documents: Iterable[Iterable[str]]) -> Self:
        """Each document arrives in pieces, so that none need fit in memory. Blank documents are left out."""
        content = spill_to_disk(_document_bytes(documents), np.uint8, name)
        if not len(content):
            raise InputError(f"{name}: holds no text (it is empty, or only white space)")
        return cls(name, content[: -len(END)])

    @cached_property
    def num_bytes(self) -> int:
        return sum(len(block) - block.count(END) for block in self._blocks())

    def fingerprint(self) -> str:
        """Returns a SHA-256 of the documents and their boundaries, whatever file format they came in."""
        digest = hashlib.sha256()
        for block in self._blocks():
            digest.update(block)
        return digest.hexdigest()

    def passages(self) -> Iterator[Passage]:
        """Yields the documents in order, the long ones cut into parts at places where a token ends."""
        pending = ""
        for block in codecs.iterdecode(self._blocks(), "utf-8", "surrogateescape"):
            *documents, pending = (pending + block).split(_DECODED_END)
            yield from (Passage(text, ends_document=True) for text in documents)
            if len(pending) > len(block) and (cut := _last_token_boundary(pending, len(pending) - len(block))):
                yield Passage(pending[:cut], ends_document=False)
                pending = pending[cut:]
        yield Passage(pending, ends_document=True)

    def documents(self) -> Iterator[str]:
        """Yields whole documents, each of which must fit in memory."""
        parts = []
        for passage in self.passages():
            parts.append(passage.text)
            if passage.ends_document:
                yield "".join(parts)
                parts = []

    def _blocks(self) -> Iterator[bytes]:
        for start in range(0, len(self.content), BLOCK_SIZE):
            yield self.content[start : start + BLOCK_SIZE].tobytes()


class Conversations(Corpus):
    """Each document is a list of messages, as JSON."""

    def __iter__(self) -> Iterator[list[Message]]:
        return map(json.loads, self.documents())


def read_corpus(
    source: str | None,
    *,
    column: str | None = None,
    config_name: str | None = None,
    split: str | None = None,
    default: str = "reference",
    takes_conversations: bool = False,
    strict: bool = True,
) -> Corpus:
    """Reads a file, a folder or a data set. Without a source, it reads the `default` corpus."""
    if source is None:
        name, texts = default_corpus(default)
        refuse_hub_options(f"the default corpus ({name})", config_name, split)
        return Corpus.from_texts(name, texts)

    def documents() -> Iterator[tuple[type[Corpus], Iterable[str]]]:
        names = (*TEXT_COLUMNS, *PAIR, "role") if column is None else [column, *column.split(",")]
        for part in open_parts(source, names, config_name, split, strict):
            if isinstance(part, TextFile):
                if _JSON_LINES.match(next(part.blocks(), "")):
                    refuse_if(strict, f"{part.path}: holds JSON records, not plain text; end its name in .jsonl")
                yield Corpus, part.blocks()
            elif not (columns := conversation_columns(part, column, strict)):
                yield from ((Corpus, [text]) for text in read_texts(part, column))
            elif takes_conversations:
                chats = read_conversations(part, columns)
                yield from ((Conversations, [json.dumps(chat, ensure_ascii=False)]) for chat in chats)
            else:
                advice = "which only `train lm` and `evaluate` read; --column can name a column of plain text"
                raise InputError(f"{part.name}: holds conversations, {advice}")

    def alike(kind: type[Corpus], pieces: Iterable[str]) -> Iterable[str]:
        if kind is not first[0]:
            raise InputError(f"{source}: holds both conversations and plain text; keep them in separate folders")
        return pieces

    found = documents()
    first = next(found, (Corpus, [""]))
    return first[0].from_pieces(source, (alike(*document) for document in chain([first], found)))


def spill_to_disk(chunks: Iterable[bytes | memoryview], dtype: type[np.unsignedinteger], name: str) -> np.ndarray:
    """Returns the chunks as one array, mapped from a temporary file that lives as long as the array does."""
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(chunks)
            file.flush()
            # Read-only, since a system may reserve memory for all of a map that could be written.
            return np.memmap(file, dtype, mode="r") if file.tell() else np.empty(0, dtype)
    except OSError as error:
        raise InputError(
            f"{name}: cannot keep a working copy in {tempfile.gettempdir()} ({error.strerror}); "
            "set TMPDIR to a folder with more room"
        ) from error


def _document_bytes(documents: Iterable[Iterable[str]]) -> Iterator[bytes]:
    for pieces in documents:
        held_back, has_text = [], False
        for piece in pieces:
            held_back.append(piece)
            has_text = has_text or bool(piece.strip())
            if has_text:
                yield "".join(held_back).encode()
                held_back = []
        if has_text:
            yield END


def _last_token_boundary(text: str, start: int) -> int | None:
    for pattern in _TOKEN_BOUNDARIES:
        if match := pattern.match(text, start):
            return match.end()
    return len(text) - 1 if len(text) > MAX_PASSAGE_CHARACTERS else None
