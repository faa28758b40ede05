"""An exported folder's description, and the checksums that tie its files together."""

import json
import logging
import os
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

DESCRIPTION_FILE, TOKENIZER_FILE = "export.json", "tokenizer.json"
FORMAT_VERSION = 1
LANGUAGE, TRANSLATION, RESERVOIR, TEXT_CLASSIFIER = "language", "translation", "reservoir", "text classification"
_COMMON: dict[str, Any] = {"graphs": dict, "tokenizer": dict | None, "checksums": dict}
_COMMON |= {"context_length": int | None, "max_length": int | None}
_GENERATOR = _COMMON | {"tokenizer": dict, "context_length": int, "stop_ids": list}
_SEARCH = {"num_beams": int, "length_penalty": int | float, "early_stopping": bool | str}
_CLASSIFIER = _COMMON | {"labels": list, "problem_type": str, "channel_names": list | None, "reading": dict}
FIELDS: dict[str, dict[str, Any]] = {  # For each kind of model, the types of its description's fields.
    LANGUAGE: _GENERATOR | {"opening_ids": list, "separator_id": int, "any_length": bool, "has_matches": bool},
    TRANSLATION: _GENERATOR | _SEARCH | {"start_id": int, "prefix": str | None},
    RESERVOIR: _CLASSIFIER,
    TEXT_CLASSIFIER: _CLASSIFIER,
}
ADDED_FIELDS = {
    "checksums": {},
    "prefix": "",
    "any_length": False,
    "has_matches": False,
}  # The first exports lack these.


def is_exported(source: str | PathLike) -> bool:
    """Beside a checkpoint's config, a file of the description's name is the user's own."""
    return _holds(source, DESCRIPTION_FILE) and not _holds(source, "config.json")


def _holds(folder: str | PathLike, name: str) -> bool:
    return os.path.isfile(Path(os.path.expanduser(folder), name))  # noqa: PTH111, PTH113  (they never raise)


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path}: damaged, or not part of this export ({cause}); copy or export the folder again")


def read_description(folder: str | PathLike, verify: bool = False) -> dict[str, Any]:
    """With `verify`, every file must also be as `tattention export` wrote it."""
    if not _holds(folder, DESCRIPTION_FILE):
        raise InputError(f"{folder}: not an exported model (it has no {DESCRIPTION_FILE}); see tattention export")
    path = Path(folder, DESCRIPTION_FILE).expanduser()
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        version, fields = stored["format_version"], FIELDS.get(stored.get("kind"))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, repr(error)) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, but this release of tattention reads versions up to "
            f"{FORMAT_VERSION}: upgrade tattention"
        )
    if fields is None:
        raise damaged(path, "its kind is unknown")
    description = stored | {name: value for name, value in ADDED_FIELDS.items() if name in fields.keys() - stored}
    for name, expected in fields.items():
        if not isinstance(description.get(name, ...), expected):
            raise damaged(path, f"{name} is missing or wrong")
    if verify and (recorded := description["checksums"]):
        for name in (DESCRIPTION_FILE, *recorded):
            if _checksum(path.parent / name, stored) != recorded.get(name):
                raise damaged(path.parent / name, f"its checksum is not the one in {DESCRIPTION_FILE}")
    elif verify and description.get("precision") == "int8":
        logger.warning("%s has an earlier release's int8, which can be far less accurate: export it again", folder)
    return description


def write_description(folder: Path, description: dict[str, Any]) -> None:
    """Adds the checksums of the description itself and of the files that the folder holds."""
    description = json.loads(json.dumps(description))  # Keys become text, as a reader will find them.
    names = [DESCRIPTION_FILE, *sorted(path.name for path in folder.iterdir())]
    description["checksums"] = {name: _checksum(folder / name, description) for name in names}
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _checksum(path: Path, description: dict[str, Any]) -> str:
    """Returns a CRC-32, which finds damage at gigabytes a second. Line endings do not count, since git changes them."""
    if path.name == DESCRIPTION_FILE:
        return f"{zlib.crc32(json.dumps(description | {'checksums': None}, sort_keys=True).encode()):08x}"
    if not path.is_file():
        raise damaged(path, "the file is missing")
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            value = zlib.crc32(chunk.translate(None, b"\r\n") if path.suffix == ".json" else chunk, value)
    return f"{value:08x}"
