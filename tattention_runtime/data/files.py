"""Opens users' files: decompression, text encodings, and telling a path from a Hub id."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import charset_normalizer
import numpy as np

from tattention_runtime.errors import InputError, did_you_mean, one_line

logger = logging.getLogger(__name__)

BLOCK_SIZE = 1 << 16
MAX_CHARACTERS = 1 << 30  # the limit for a line, and for a JSON file that has to be parsed whole

_ENCODINGS = ["utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]  # the first that fits is taken
_UNDECODABLE = "\udc80"  # a lone surrogate cannot come from valid input, whereas U+FFFD can
codecs.register_error("tattention.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))
_NOT_TEXT = f"[\0{_UNDECODABLE}]"
_NOT_WESTERN = "[ÂÃ][\xa0-\xbf]|â€|ðŸ|ï»¿|(?:[À-ÿ][^\0-\x7f]){3}"  # UTF-8 or another script, read as Windows-1252
_CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19]")
_BINARY_SIGNATURE = re.compile(r"%PDF-\d|\{\\rtf\d|PK\x03\x04|BZh\d1AY&SY")  # these may start with no control character
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIX = re.compile(
    r"\.(txt|text|md|rst|csv|tsv|tab|json|jsonl|ndjson|parquet|pq|arrow|gz|bz2|xz|zst|zip|tar|xlsx?|docx?|pdf|model)$"
)


class BinaryFileError(InputError):
    """The file is not text in any encoding."""


class InMemory(str):
    """A data set of the `datasets` library, which goes wherever a path goes. As text, it is its name: "<train data>".

    Messages and recipes hold only that name, which can be neither a Hub id nor, by accident, a file.
    """

    dataset: Any


@dataclass(frozen=True)
class TextFile:
    """A text file, perhaps gzipped. With `content`, it is in memory, and `path` only names it."""

    path: Path
    encoding: str = "utf-8-sig"
    content: bytes | None = None

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        """Opens the file as text. By default, CRLF and CR arrive as LF."""
        with open_bytes(self.path, self.content) as stream:
            yield io.TextIOWrapper(stream, self.encoding, "tattention.mark", newline)

    def blocks(self, newline: str | None = None) -> Iterator[str]:
        with self.open(newline) as text:
            yield from iter(lambda: text.read(BLOCK_SIZE), "")

    def lines(self, newline: str | None = None) -> Iterator[tuple[str, str]]:
        """Yields each line's place ("line 7") and text. An endless line is refused before it fills the memory."""
        with self.open(newline) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise InputError(f"{self.path}, line {number}: over the limit of {MAX_CHARACTERS:,} characters")
                yield f"line {number}", line

    def read(self) -> str:
        text = io.StringIO()
        for _, line in self.lines():
            if text.tell() + text.write(line) > MAX_CHARACTERS:
                raise InputError(f"{self.path}: over the limit of {MAX_CHARACTERS:,} characters; save a record a line")
        return text.getvalue()

    def find(self, pattern: str) -> tuple[int, str] | None:
        """Returns the line number and the text of the first match."""
        line = 1
        for block in self.blocks():
            if match := re.search(pattern, block):
                return line + block.count("\n", 0, match.start()), match[0]
            line += block.count("\n")
        return None


def format_suffix(path: Path) -> str:
    """Returns the extension that names the format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path, content: bytes | None = None) -> Iterator[BinaryIO]:
    """Opens the file's bytes, decompressed if it is gzipped, whatever its name."""
    try:
        with path.open("rb") if content is None else io.BytesIO(content) as stream:
            signature = stream.read(2)
            stream.seek(0)
            if signature not in (b"", b"\x1f\x8b") and path.suffix.lower() == ".gz" and content is None:
                raise InputError(f"{path}: not a gzip file; if it is already unpacked, remove .gz from its name")
            yield cast(BinaryIO, gzip.GzipFile(fileobj=stream)) if signature == b"\x1f\x8b" else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({one_line(error)})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or one_line(error)})") from error


@contextmanager
def library_errors(message: str) -> Iterator[None]:
    """Turns any error into an InputError, since libraries raise almost any type on a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{message} ({one_line(error)})") from error


def refuse_if(strict: bool, message: str) -> None:
    """Refuses data that is probably being misread. A run that has begun on such data must go on, and only warns."""
    if strict:
        raise InputError(message)
    logger.warning("%s (read all the same, since data.strict is false)", message)


def detect_text(path: Path, content: bytes | None = None) -> TextFile:
    """Finds the encoding of a file, and refuses one that is binary or damaged anywhere."""
    file = TextFile(path, content=content)
    fault = file.find(_NOT_TEXT)
    if fault:  # valid UTF-8 is not put to the library, which turns down text that is full of symbols
        other = replace(file, encoding=_other_encoding(file))
        if other.encoding != "cp1252":
            file, fault = other, other.find(_NOT_TEXT)
        elif not other.find(f"{_NOT_TEXT}|{_NOT_WESTERN}"):
            logger.warning("%s, line %d: not UTF-8, so it is read as Windows-1252 (Western European)", path, fault[0])
            file, fault = other, None
    start = next(file.blocks(), "")
    if _BINARY_SIGNATURE.match(start) or len(_CONTROL_CHARACTER.findall(start)) > len(start) / 50:
        raise BinaryFileError(f"{path}: a binary file, not text; unpack it, or export it as text, CSV or JSON Lines")
    if fault and fault[1] == "\0":
        raise InputError(f"{path}, line {fault[0]}: holds a NUL byte, so it is damaged or partly binary")
    if fault:
        cause = f"not valid {codecs.lookup(file.encoding).name.removesuffix('-sig').upper()}"
        raise InputError(f"{path}, line {fault[0]}: {cause}: damaged, or in another encoding; save it as UTF-8")
    return file


def _other_encoding(file: TextFile) -> str:
    with open_bytes(file.path, file.content) as stream:
        head = stream.read(16 * BLOCK_SIZE)
    matches = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, preemptive_behaviour=False, threshold=1.0)
    found = {name for match in matches for name in match.could_be_from_charset}
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        found.add("utf_16")  # also if it is damaged
    if not re.search(b"[\n ]\0|\0[\n ]", head):  # almost any bytes are valid UTF-16
        found -= {"utf_16_le", "utf_16_be"}
    return next((name for name in _ENCODINGS if name in found), file.encoding)


def read_arrays(path: Path) -> dict[str, Any]:
    """Reads the arrays of an .npz file, without pickle."""
    with open_bytes(path) as stream, library_errors(f"{path}: the file is damaged"):
        if stream.read(2) != b"PK":
            raise InputError(f"{path}: not an .npz file; write it with numpy.savez")
        stream.seek(0)
        try:
            return {name: np.asarray(array) for name, array in np.load(stream, allow_pickle=False).items()}
        except ValueError as error:
            objects = "holds Python objects, which could run code; pad series with NaN, and save text with dtype=str"
            raise InputError(f"{path}: {objects}") if "allow_pickle" in str(error) else error from None


def user_path(name: str | os.PathLike) -> Path:
    """Expands ~ in a path. pathlib's own method raises on a name such as ~old, which is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_local(source: str, *, allow_bare_name: bool = False) -> Path | None:
    """Returns the file or folder that `source` names, or None if it is in memory or may be on the Hub.

    A missing path that cannot be a Hub id fails here, before anything waits for the network.
    `allow_bare_name` admits Hub ids without an owner, such as "gpt2".
    """
    if isinstance(source, InMemory):
        return None
    if re.fullmatch(r"<\w+ data>", source):
        raise InputError(f"{source} was a data set in memory, which no recipe holds; pass it again, or name a file")
    if not source.strip():
        raise InputError("the path is empty; give a file, a folder or a Hub id")
    path = user_path(source)
    # Unlike pathlib's, these functions do not raise on an over-long name or a closed folder.
    if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
        return path
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{source}: a pipe or device, which cannot be read twice; save it to a file first")
    could_be_id = _HUB_ID.fullmatch(source) and not _FILE_SUFFIX.search(source.lower())
    if could_be_id and (not path.parent.is_dir() if "/" in source else allow_bare_name):
        return None
    try:
        hint = did_you_mean(path.name, sorted(entry.name for entry in path.parent.iterdir()))
    except (OSError, ValueError):
        hint = ""
    if could_be_id and "/" not in source and not hint:
        hint = "; a Hub id has the form OWNER/NAME"
    raise InputError(f"{one_line(source)}: no such file or folder{hint}")
