"""Reads word vectors: the text format of word2vec, GloVe and fastText, and .npz."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from modeling_tattention.data.files import TextFile, detect_text, format_suffix
from modeling_tattention.errors import InputError, one_line

_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")

Entry = tuple[str, str, np.ndarray]  # its place in the file, the word, its vector


def read_word_vectors(path: Path, limit: int | None = None) -> tuple[list[str], np.ndarray]:
    """The first `limit` words, and their vectors in fp32."""
    if format_suffix(path) == ".bin":
        raise InputError(f"{path}: binary vectors are not read; use their text form (.vec or .txt)")
    entries = _npz_entries(path) if format_suffix(path) == ".npz" else _text_entries(detect_text(path))
    places: dict[str, str] = {}
    rows = []
    with np.errstate(over="ignore"):  # what overflows fp32 is reported below
        for place, word, vector in islice(entries, limit):
            if word in places:
                raise InputError(f"{path}, {place}: the word {one_line(repr(word), 60)} is also on {places[word]}")
            places[word] = place
            rows.append(vector.astype(np.float32))
            if not np.isfinite(rows[-1]).all():
                value = vector[~np.isfinite(rows[-1])][0]
                raise InputError(f"{path}, {place}: {one_line(repr(word), 60)} has the value {value}, not a finite one")
    if not rows:
        raise InputError(f"{path}: holds no word vectors")
    # Numbers may be words, as the ids of nodes are, but then none is a negative fraction.
    if all(map(_NUMBER.fullmatch, places)) and any(word.startswith("-") and "." in word for word in places):
        raise InputError(f"{path}: holds only numbers; each vector needs its word before it")
    return list(places), np.stack(rows)


def _text_entries(file: TextFile) -> Iterator[Entry]:
    """A word and its numbers on each line, after an optional line with the number of words and their width."""
    lines = _fields(file)
    if (first := next(lines, None)) is None:
        return
    first_number, fields = first
    has_header = len(fields) == 2 and all(map(str.isdecimal, fields))
    width, count = int(fields[1]) if has_header else len(fields) - 1, 0
    if width == 0:
        raise InputError(f"{file.path}, line {first_number}: need a word and its numbers, separated by spaces or tabs")
    if width > 2 and fields[1:] == [str(column) for column in range(width)]:  # as pandas names them
        raise InputError(f"{file.path}, line {first_number}: names the columns, and is no vector; delete that line")
    for number, (word, *values) in lines if has_header else chain([first], lines):
        if len(values) != width:
            raise InputError(
                f"{file.path}, line {number}: {one_line(repr(word), 60)} has {len(values)} values, but line "
                f"{first_number} {'announces' if has_header else 'has'} {width}"
            )
        try:
            vector = np.array(values, dtype=np.float64)
        except ValueError as error:
            raise InputError(f"{file.path}, line {number}: {one_line(error, 100)}") from error
        count += 1
        yield f"line {number}", word, vector
    if has_header and count != int(fields[0]):
        raise InputError(
            f"{file.path}, line {first_number}: announces {int(fields[0])} words, but {count} follow; "
            "if the file was changed on purpose, delete that line"
        )


def _fields(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Only spaces and tabs separate: published vectors have words that hold, or are, other blanks."""
    with file.open() as text:
        for number, line in enumerate(text, 1):
            if fields := list(filter(None, line.removesuffix("\n").replace("\t", " ").split(" "))):
                yield number, fields


def _npz_entries(path: Path) -> Iterator[Entry]:
    """One array of strings and one matrix, under any names."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: not an .npz file, or cut short")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        words = [
            array.astype(str) if array.dtype.kind == "U" else np.char.decode(array, "utf-8")
            for array in arrays.values()
            if array.dtype.kind in "US" and array.ndim == 1
        ]
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        hint = "; save the words as np.array(words, dtype=str)" if "pickle" in str(error) else ""
        raise InputError(f"{path}: cannot be read ({one_line(error)}){hint}") from error
    matrices = [array for array in arrays.values() if array.dtype.kind in "fiu" and array.ndim == 2 and array.size]
    if len(words) != 1 or len(matrices) != 1 or len(words[0]) != len(matrices[0]):
        found = ", ".join(f"{name} {array.dtype.name} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"{path}: need one array of N words and one matrix of N rows, but it has {found or 'nothing'}")
    for number, (word, vector) in enumerate(zip(words[0].tolist(), matrices[0], strict=True), 1):
        yield f"row {number}", word, vector
