"""Reads text in which the number of a line matters, so that nothing inside a sentence may start a new one."""

import io
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from modeling_tattention.data.files import BLOCK_SIZE, BoundedText, TextFile, detect_text, find_local, open_bytes
from modeling_tattention.data.sources import has_table_suffix
from modeling_tattention.errors import InputError

logger = logging.getLogger(__name__)

_LONE_CR = re.compile(r"\r++(?!\n)")


def open_line_file(name: str, advice: str) -> TextFile:
    """`advice` ends the message that refuses a table or a folder."""
    path = find_local(name)
    if path is None:
        raise InputError(f"{name}: no such file; if it is a Hub data set, {advice}")
    if path.is_dir() or has_table_suffix(path):
        raise InputError(f"{path}: a {'folder' if path.is_dir() else 'table'}, not a plain text file; {advice}")
    return detect_text(path)


def open_standard_input() -> TextFile:
    if sys.stdin is None:
        raise InputError("standard input is closed; name a file instead")
    return detect_text(cast(Path, _StandardInput(sys.stdin.buffer.read())))


@dataclass(frozen=True)
class _StandardInput:
    """As much of a `Path` as it takes to be decoded like a file, and to be named in messages."""

    content: bytes
    suffix: str = ""

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return "standard input"


def iterate_lines(file: TextFile, *, warn: bool = False) -> Iterator[str]:
    """Lines without their ends. Crawled corpora have stray CRs, so CR ends a line only where it is the usual end."""
    with open_bytes(file.path) as stream:
        head = stream.read(BLOCK_SIZE).decode(file.encoding, "replace")
    newline = None if len(_LONE_CR.findall(head)) > head.count("\n") else "\n"
    with open_bytes(file.path) as stream, BoundedText(file.path, stream, file.encoding, newline=newline) as text:
        for number, line in enumerate(text, 1):
            line = line.rstrip("\r\n").lstrip("\ufeff")  # files that were joined end to end keep their marks
            if warn and "\r" in line:
                logger.warning("%s, line %d: a carriage return inside a line is read as a space", file.path, number)
                warn = False
            yield line.replace("\r", " ")


def count_aligned_lines(source: TextFile, target: TextFile) -> int:
    """How many lines the two files share. Only blank ones may be left over."""
    (num_source, last_source), (num_target, last_target) = _count_lines(source), _count_lines(target)
    if max(last_source, last_target) > min(num_source, num_target):
        raise InputError(
            f"{source.path} has {num_source} line(s), but {target.path} has {num_target}; "
            "each line of one must translate the same line of the other"
        )
    return min(num_source, num_target)


def _count_lines(file: TextFile) -> tuple[int, int]:
    """The number of lines, and that of the last one with text."""
    number = last_text = 0
    for number, line in enumerate(iterate_lines(file, warn=True), 1):
        if line.strip():
            last_text = number
    return number, last_text
