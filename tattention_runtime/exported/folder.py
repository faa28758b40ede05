"""An exported folder's description."""

import json
import os
from os import PathLike
from pathlib import Path
from typing import Any

from tattention_runtime.errors import InputError

DESCRIPTION_FILE, TOKENIZER_FILE = "export.json", "tokenizer.json"
FORMAT_VERSION = 1
LANGUAGE, TRANSLATION, RESERVOIR, TEXT_CLASSIFIER = "language", "translation", "reservoir", "text classification"
COMMON_FIELDS = {"graphs", "tokenizer", "context_length", "max_length"}
_OF_CLASSIFIERS = {"labels", "problem_type", "channel_names", "reading"}
FIELDS = {
    LANGUAGE: {"opening_ids", "separator_id", "stop_ids"},
    TRANSLATION: {"start_id", "stop_ids", "num_beams", "length_penalty", "early_stopping"},
    RESERVOIR: _OF_CLASSIFIERS,
    TEXT_CLASSIFIER: _OF_CLASSIFIERS,
}


def is_exported(source: str | PathLike) -> bool:
    """Beside a checkpoint's config, a file of the description's name is the user's own."""
    return _holds(source, DESCRIPTION_FILE) and not _holds(source, "config.json")


def _holds(folder: str | PathLike, name: str) -> bool:
    return os.path.isfile(Path(os.path.expanduser(folder), name))  # noqa: PTH111, PTH113  (they never raise)


def read_description(folder: str | PathLike) -> dict[str, Any]:
    if not _holds(folder, DESCRIPTION_FILE):
        raise InputError(f"{folder}: not an exported model (it has no {DESCRIPTION_FILE}); see tattention export")
    path = Path(folder, DESCRIPTION_FILE).expanduser()
    try:
        description = json.loads(path.read_text(encoding="utf-8-sig"))
        version = description["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: damaged, or not written by tattention export ({error!r})") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, but this release of tattention reads versions up to "
            f"{FORMAT_VERSION}: upgrade tattention"
        )
    if (kind := description.get("kind")) not in list(FIELDS) or not FIELDS[kind] | COMMON_FIELDS <= description.keys():
        raise InputError(f"{path}: damaged: it lacks fields, or its kind is unknown; export into a new folder")
    return description
