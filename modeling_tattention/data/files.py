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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from modeling_tattention.errors import InputError, did_you_mean, one_line

logger = logging.getLogger(__name__)

BLOCK_SIZE = 1 << 16
MAX_CHARACTERS = 1 << 30  # in what must be held as one piece: a line, or a JSON file that is not a record per line

_GZIP_SIGNATURE = b"\x1f\x8b"
# Formats that are not text, although they need not hold a telltale control character.
_BINARY_SIGNATURE = re.compile(
    rb"%PDF-\d|\{\\rtf\d|PK\x03\x04|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x89PNG|\xff\xd8\xff"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x19]")
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What other encodings look like when they are read as Windows-1252.
_MISREAD_UTF8 = re.compile(r"[ÂÃ][\xa0-\xbf]|â€|ðŸ")
_MISREAD_SCRIPT = re.compile(
    r"[À-ÿ]{4,}"  # Cyrillic, Greek, Arabic, Hebrew
    r"|(?:[^\x00-\x7f][@-~]?)?(?:[¢-¥§-ª¬¯±³µ¶¸-º¼-¾ƒ†‡ˆ‰‚][^\x00-\x3f]){2,}"  # Chinese, Japanese, Korean
    r"|(?<=[a-z])[¢-¥§¨¬¯±³¶¸¹¼-¿¡ƒ†‡ˆ‰‚„ŠŽŸÕ](?=[a-z])"  # Central European, Mac Roman, DOS
)
_FILE_SUFFIX = re.compile(
    r"\.(txt|text|md|rst|csv|tsv|tab|json|jsonl|ndjson|parquet|pq|arrow|gz|bz2|xz|zst|zip|tar|xlsx?|docx?|pdf|model)$",
    re.IGNORECASE,
)


class BinaryFileError(InputError):
    """The file is not text in any encoding."""


class BoundedText(io.TextIOWrapper):
    """Refuses an endless line, or a huge whole, before it fills the memory."""

    def __init__(self, path: Path, stream: BinaryIO, encoding: str, **options: Any) -> None:
        super().__init__(stream, encoding, **options)
        self.path, self.line_number = path, 0

    def __next__(self) -> str:  # type: ignore[override]
        self.line_number += 1
        if not (line := self.readline(MAX_CHARACTERS + 1)):
            raise StopIteration
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{self.path}, line {self.line_number}: over the limit of {MAX_CHARACTERS:,} characters")
        return line

    def read(self, size: int | None = -1) -> str:
        if size is not None and size >= 0:
            return super().read(size)
        blocks, total = [], 0
        while block := super().read(BLOCK_SIZE):
            blocks.append(block)
            if (total := total + len(block)) > MAX_CHARACTERS:
                raise InputError(f"{self.path}: over the limit of {MAX_CHARACTERS:,} characters; save a record a line")
        return "".join(blocks)


@dataclass(frozen=True)
class TextFile:
    """A text file, perhaps gzipped, whose encoding has been found and checked from end to end."""

    path: Path
    encoding: str

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[TextIO]:
        """CRLF and CR arrive as LF. Unlike `str.splitlines`, iteration does not break lines at U+2028."""
        with open_bytes(self.path) as stream, BoundedText(self.path, stream, self.encoding, errors=errors) as text:
            yield text

    def blocks(self, errors: str = "strict") -> Iterator[str]:
        with self.open(errors) as text:
            while block := text.read(BLOCK_SIZE):
                yield block


def format_suffix(path: Path) -> str:
    """The extension that names the format: ".csv" for "Data.CSV.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, decompressed if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as stream:
            signature = stream.read(len(_GZIP_SIGNATURE))
            stream.seek(0)
            if signature == _GZIP_SIGNATURE:
                with gzip.GzipFile(fileobj=stream) as decompressed:
                    yield cast(BinaryIO, decompressed)
            elif signature and path.suffix.lower() == ".gz":
                raise InputError(f"{path}: not a gzip file; if it is already unpacked, remove .gz from its name")
            else:
                yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({one_line(error)})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or one_line(error)})") from error


def detect_text(path: Path) -> TextFile:
    """Finds the encoding of a file, and refuses one that is binary or that would be misread."""
    with open_bytes(path) as stream:
        head = stream.read(BLOCK_SIZE)
    file = TextFile(path, _unicode_encoding(head))
    sample = head.decode(file.encoding, "replace")
    if _BINARY_SIGNATURE.match(head) or len(_CONTROL_CHARACTER.findall(sample)) > len(sample) / 50:
        raise BinaryFileError(f"{path}: a binary file, not text; unpack it, or export it as text, CSV or JSON Lines")

    line = _first_undecodable_line(file)
    if line is None:
        return file
    western = TextFile(path, "cp1252")
    if file.encoding == "utf-8" and _first_undecodable_line(western) is None and _reads_as_western(western):
        logger.warning("%s, line %d: not UTF-8, so the file is read as Windows-1252 (Western European)", path, line)
        return western
    name = file.encoding.removesuffix("-sig").upper()
    raise InputError(f"{path}, line {line}: not valid {name}: damaged, or in another encoding; save it as UTF-8")


def _unicode_encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and line ends, whose zero bytes all stand on the same side.
    num_blanks = max(head.count(b" ") + head.count(b"\n"), len(head) / 200)
    for encoding, blanks in (("utf-16-le", (b" \0", b"\n\0")), ("utf-16-be", (b"\0 ", b"\0\n"))):
        if b"\0" in head and sum(head[i : i + 2] in blanks for i in range(0, len(head), 2)) > num_blanks / 2:
            return encoding
    return "utf-8"


def _first_undecodable_line(file: TextFile) -> int | None:
    line = 1
    for block in file.blocks("tattention.mark"):
        if _UNDECODABLE in block:
            return line + block.count("\n", 0, block.index(_UNDECODABLE))
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise InputError(f"{file.path}, line {line}: holds a NUL byte, so it is damaged or partly binary")
        line += block.count("\n")
    return None


# A lone surrogate cannot come from valid input, whereas U+FFFD can.
_UNDECODABLE = "\udc80"
codecs.register_error("tattention.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


def _reads_as_western(file: TextFile) -> bool:
    non_ascii = implausible = 0
    for block in file.blocks():
        if _MISREAD_UTF8.search(block):
            return False
        non_ascii += len(block) - len(block.encode("ascii", "ignore"))
        implausible += sum(map(len, _MISREAD_SCRIPT.findall(block)))
    return implausible <= non_ascii / 20


def find_local(source: str, *, allow_bare_name: bool = False) -> Path | None:
    """The file or folder that `source` names, or None if it is to be looked up on the Hub.

    A missing path that cannot be a Hub id fails here, before anything waits for the network.
    `allow_bare_name` admits Hub ids without an owner, such as "gpt2".
    """
    if not source.strip():
        raise InputError("the path is empty; give a file, a folder or a Hub id")
    # Unlike pathlib's, these functions do not raise on an unknown user, an over-long name or a closed folder.
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
        return path
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{source}: a pipe or device, which cannot be read twice; save it to a file first")

    has_owner = "/" in source
    could_be_id = re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", source, re.ASCII) and not _FILE_SUFFIX.search(
        source
    )
    if could_be_id and (not path.parent.is_dir() if has_owner else allow_bare_name):
        return None
    try:
        hint = did_you_mean(path.name, sorted(entry.name for entry in path.parent.iterdir()))
    except (OSError, ValueError):
        hint = ""
    if could_be_id and not has_owner and not hint:
        hint = "; a Hub id has the form OWNER/NAME"
    raise InputError(f"{one_line(source)}: no such file or folder{hint}")
