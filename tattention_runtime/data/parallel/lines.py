"""Reads text in which the number of a line matters, so that nothing inside a sentence may start a new one."""

import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tattention_runtime.data.files import TextFile, detect_text, find_local, format_suffix
from tattention_runtime.data.sources import TABLE_SUFFIXES, refuse_unread
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

_LONE_CR = re.compile(r"\r++(?!\n)")


def open_line_file(name: str, advice: str) -> TextFile:
    """Opens a plain text file. `advice` ends the message that refuses a table or a folder."""
    path = find_local(name)
    if path is None:
        raise InputError(f"{name}: no such file; if it is a Hub data set, {advice}")
    if path.is_dir() or format_suffix(path) in TABLE_SUFFIXES:
        raise InputError(f"{path}: a {'folder' if path.is_dir() else 'table'}, not a plain text file; {advice}")
    refuse_unread(path)
    return detect_text(path)


def open_standard_input() -> TextFile:
    if sys.stdin is None:
        raise InputError("standard input is closed; name a file instead")
    return detect_text(Path("standard input"), sys.stdin.buffer.read())


def iterate_lines(file: TextFile, *, warn: bool = False) -> Iterator[str]:
    """Yields lines without their ends. Crawled corpora have stray CRs, so CR ends a line only if it mostly does."""
    head = next(file.blocks(newline=""), "")
    for place, line in file.lines(None if len(_LONE_CR.findall(head)) > head.count("\n") else "\n"):
        line = line.rstrip("\r\n").lstrip("\ufeff")  # files that were joined end to end keep their marks
        if warn and "\r" in line:
            logger.warning("%s, %s: a carriage return inside a line is read as a space", file.path, place)
            warn = False
        yield line.replace("\r", " ")


def count_aligned_lines(source: TextFile, target: TextFile) -> int:
    """Returns the number of lines that the two files share. Only blank lines may be left over."""
    counts, last_text = [0, 0], 0
    for side, file in enumerate((source, target)):
        for line in iterate_lines(file, warn=True):
            counts[side] += 1
            last_text = max(last_text, counts[side]) if line.strip() else last_text
    if last_text > min(counts):
        raise InputError(
            f"{source.path} has {counts[0]} line(s), but {target.path} has {counts[1]}; "
            "each line of one must translate the same line of the other"
        )
    return min(counts)
