"""`evaluate --per-document`: a line of JSON for each document, with its scores and its text."""

import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.data.files import find_local, user_path
from tattention_runtime.data.text.conversations import is_learned
from tattention_runtime.data.text.corpus import Conversations, Corpus
from tattention_runtime.data.text.windows import DocumentWindows
from tattention_runtime.errors import InputError
from tattention_runtime.file_list import DRAFT

_OWN_START = re.compile(rb'\{"document": \d+, "loss": |\Z')
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers, though not to JSON


def place_for_scores(name: str | None, data: str) -> Path | None:
    """Returns the file to write, having made sure before the long work that it replaces nothing but earlier scores."""
    if name is None:
        return None
    path, source = user_path(name).resolve(), find_local(data)
    if source is not None and any(one.resolve() in (path, *path.parents) for one in (source, *source.rglob("*"))):
        raise InputError(f"--per-document {name} is or lies within the data, {data}: name a file elsewhere")
    if path.exists() and not (path.is_file() and _holds_scores(path)):
        raise InputError(f"--per-document {name} exists, and is no earlier file of scores: name a new file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"--per-document {name} cannot be written ({error.strerror})") from error
    return path


def write_document_scores(
    path: Path, corpus: Corpus, windows: DocumentWindows, nats: np.ndarray, counts: np.ndarray
) -> None:
    """`nats` and `counts` are those of each of `windows`. The file appears only when it is complete."""
    owners, size = windows.spans[windows.order, 3], len(windows.starts) - 1
    if size != sum(passage.ends_document for passage in corpus.passages()):
        raise InputError(f"{corpus.name}: the tokenizer puts its separator within documents, so they have no own score")
    sums = zip(corpus.documents(), *(np.bincount(owners, x, size).tolist() for x in (nats, counts)), strict=True)
    draft = path.with_name(f"{DRAFT}{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            for number, (text, total, count) in enumerate(sums, 1):
                record = {"document": number} | _record(text, isinstance(corpus, Conversations), total, int(count))
                file.write(json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _record(text: str, is_conversation: bool, nats: float, count: int) -> dict[str, Any]:
    content: dict[str, Any] = {"messages": json.loads(text)} if is_conversation else {"text": text}
    if is_conversation:
        text = "".join(message["content"] for message in content["messages"] if is_learned(message))
    size = len(text.encode())
    loss, bits = (nats / count, nats / math.log(2) / size) if count else (None, None)
    return {"loss": loss, "bits_per_byte": bits, "tokens": count, "bytes": size} | content


def _holds_scores(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OWN_START.match(file.read(64)))
