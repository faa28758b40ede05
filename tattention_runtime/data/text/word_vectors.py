"""Reads word vectors: the text format of word2vec, GloVe and fastText, and .npz."""

import logging
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.data.files import detect_text, format_suffix, read_arrays
from tattention_runtime.data.tables.table import list_names, shown
from tattention_runtime.errors import InputError, one_line

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?(\d*+\.)?\d++([eE][-+]?\d+)?")
_FIELD = re.compile(r"[^ \t\n]+")  # published vectors have words that hold, or are, other blanks

Entry = tuple[str, str, Any]  # its place in the file, the word, its values


def read_word_vectors(path: Path, limit: int | None = None) -> tuple[list[str], np.ndarray]:
    """Returns the first `limit` words, and their vectors in fp32. A repeated word keeps its first vector."""
    if format_suffix(path) == ".bin":
        raise InputError(f"{path}: binary vectors are not read; use their text form (.vec or .txt)")
    vectors: dict[str, np.ndarray] = {}
    repeated = []
    for place, word, values in _npz_entries(path) if format_suffix(path) == ".npz" else _text_entries(path):
        try:
            vector = np.array(values, np.float64)
        except ValueError as error:
            raise InputError(f"{path}, {place}: {one_line(error, 100)}") from error
        if len(faults := vector[~(abs(vector) <= np.finfo(np.float32).max)]):
            raise InputError(f"{path}, {place}: {shown(word)} has the value {faults[0]}, not a finite one")
        if word in vectors:
            repeated.append(word)
        vectors.setdefault(word, vector.astype(np.float32))
        if len(vectors) == limit:
            break
    if not vectors:
        raise InputError(f"{path}: holds no word vectors")
    # Numbers may be words, as the ids of nodes are, but then none is a negative fraction.
    if all(map(_NUMBER.fullmatch, vectors)) and any(word.startswith("-") and "." in word for word in vectors):
        raise InputError(f"{path}: holds only numbers; each vector needs its word before it")
    if repeated:
        logger.warning("%s: a repeated word keeps its first vector: %s", path, list_names(repeated))
    return list(vectors), np.stack(list(vectors.values()))


def _text_entries(path: Path) -> Iterator[Entry]:
    """Reads a word and its numbers from each line, after an optional line with the number of words and their width."""
    lines = ((place, fields) for place, line in detect_text(path).lines() if (fields := _FIELD.findall(line)))
    start, first = next(lines, ("", []))
    if not first:
        return
    has_header = len(first) == 2 and all(field.isdecimal() and len(field) < 20 for field in first)
    width, count = int(first[1]) if has_header else len(first) - 1, 0
    if width == 0:
        raise InputError(f"{path}, {start}: need a word and its numbers, separated by spaces or tabs")
    if len(first) > 3 and first[1:] == [str(column) for column in range(width)]:  # as pandas names them
        raise InputError(f"{path}, {start}: names the columns, and is no vector; delete that line")
    for place, fields in lines if has_header else chain([(start, first)], lines):
        # A word may hold spaces, as ". . ." does in GloVe.
        if len(fields) <= width or any(map(_NUMBER.fullmatch, fields[1:-width])):
            model = f"{start} {'announces' if has_header else 'has'} {width}"
            raise InputError(f"{path}, {place}: {shown(fields[0])} has {len(fields) - 1} values, but {model}")
        count += 1
        yield place, " ".join(fields[:-width]), fields[-width:]
    if has_header and count != int(first[0]):
        advice = "if the file was changed on purpose, delete that line"
        raise InputError(f"{path}, {start}: announces {int(first[0])} words, but {count} follow; {advice}")


def _npz_entries(path: Path) -> Iterator[Entry]:
    """Reads one array of strings and one matrix, under any names."""
    arrays = read_arrays(path)
    words = [array for array in arrays.values() if array.dtype.kind in "US" and array.ndim == 1]
    matrices = [array for array in arrays.values() if array.dtype.kind in "fiu" and array.ndim == 2 and array.size]
    if len(words) != 1 or len(matrices) != 1 or len(words[0]) != len(matrices[0]):
        found = ", ".join(f"{name} {array.dtype.name} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"{path}: need one array of N words and one matrix of N rows, but it has {found or 'nothing'}")
    for number, (word, vector) in enumerate(zip(words[0].tolist(), matrices[0], strict=True), 1):
        yield f"row {number}", word if isinstance(word, str) else word.decode(errors="backslashreplace"), vector
