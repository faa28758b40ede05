"""Finds the recordings in a folder, and what their paths say of them."""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from tattention_runtime.data.files import format_suffix
from tattention_runtime.data.sources import TABLE_SUFFIXES, files_of_split
from tattention_runtime.data.tables.arrow import SPLIT_NAME
from tattention_runtime.data.tables.delimited import EXCEL_SUFFIXES
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError, did_you_mean

from .frame import FILE
from .roles import RECORDING, SUBFOLDER

logger = logging.getLogger(__name__)

FIELDS = ("label", "subject", "recording", "sensor")
_SUFFIXES = ("", ".txt", ".dat", ".data", ".log", ".arff", *TABLE_SUFFIXES, *EXCEL_SUFFIXES)
_NOTES = re.compile(
    r"(read_?me|licen[cs]e|source|notes|citation|changelog|info|meta(data)?)(\.\w+)?$|~\$", re.IGNORECASE
)
_SUBJECT = re.compile(r"(sub(j|ject)?|participant|patient|person|user|volunteer)[-_ ]?\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"(session|day|take|trial|run|recording|batch|part)?[-_ ]?\d+", re.IGNORECASE)
_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}


def path_fields(pattern: str, path: str) -> dict[str, str] | None:
    """Returns the fields of a path, or None if it does not fit. Without a slash, the pattern is for the file's name."""
    regex = "" if "/" in pattern else "(?:.*/)?"
    for part in re.split(r"(\{\w*\}|\*\*/|\*|\?)", pattern.removeprefix("./")):
        if (name := part[1:-1].lower() if re.fullmatch(r"\{\w*\}", part) else None) in FIELDS:
            regex += f"(?P={name})" if f"<{name}>" in regex else f"(?P<{name}>[^/]+?)"
        elif name is not None and (hint := did_you_mean(name, FIELDS)):
            raise InputError(f"--path-pattern: {part} would be ignored{hint} Write * for what you do not need")
        else:
            regex += _WILDCARDS.get(part, re.escape(part)) if name is None else "[^/]*?"
    if not (match := re.fullmatch(rf"{regex}(?:\.gz)?", path, re.IGNORECASE)):
        return None
    fields = match.groupdict()
    if "recording" in fields:  # recordings are often numbered anew for each subject and label
        fields["recording"] = "/".join(fields[name] for name in ("subject", "label", "recording") if name in fields)
    elif "sensor" in fields:
        fields["recording"] = f"{path[: match.start('sensor')]}*{path[match.end('sensor') :]}"
    return {f"{{{name}}}": value for name, value in fields.items()}


def _usual_fields(names: list[str], split: str | None) -> dict[str, dict[str, str]]:
    """A folder like subject3 names the subject. The first other one is the label, unless the next could be as well."""
    fields: dict[str, dict[str, str]] = {}
    levels = []
    for name in names:
        folders = [part for part in name.split("/")[:-1] if not (split and SPLIT_NAME.fullmatch(part.lower()))]
        fields[name] = {"{subject}": one} if (one := next(filter(_SUBJECT.fullmatch, folders), None)) else {}
        levels.append([part for part in folders if not _SUBJECT.fullmatch(part)])
    while all(len(own) > 1 and own[0] == levels[0][0] for own in levels):  # an archive's own folder
        levels = [own[1:] for own in levels]
    pairs = {(own[0], own[1]) for own in levels if len(own) > 1 and not _NUMBERED.fullmatch(own[1])}
    if 2 * len({second for _, second in pairs}) > len(pairs) or not pairs:
        for name, own in zip(names, levels, strict=True):
            fields[name] |= {SUBFOLDER: own[0]} if own else {}
    return fields


def recordings_in(
    folder: Path, split: str | None, pattern: str | None, is_optional: bool
) -> Iterator[tuple[Path, dict]]:
    """Yields each file with its fields. A model's own pattern `is_optional`: it counts only if a file fits it."""
    paths = {path.relative_to(folder).as_posix(): path for path in files_of_split(folder, split, True)}
    found = {name: one for name in paths if pattern and (one := path_fields(pattern, name)) is not None}
    if pattern and not found and not is_optional:
        raise InputError(f"{folder}: no file fits --path-pattern {pattern!r}; it has {list_names(list(paths)[:3])}")
    if not found:
        names = [
            name for name, path in paths.items() if format_suffix(path) in _SUFFIXES and not _NOTES.match(path.name)
        ]
        found = {name: {} for name in [name for name in names if "/" in name] or names}
    if not found:
        raise InputError(f"{folder}: none of its {len(paths)} file(s) is a table or text")
    if skipped := [name for name in paths if name not in found and not _NOTES.match(paths[name].name)]:
        logger.warning("%s: skipped %d other file(s), such as %s", folder, len(skipped), list_names(skipped[:3]))
    seen, copies, usual = set(), [], _usual_fields(list(found), split)
    for name, fields in found.items():
        if fields:  # two downloads of one recording would count as two
            roles = (value for field, value in fields.items() if field != RECORDING)
            if (key := (hashlib.sha256(paths[name].read_bytes()).digest(), *roles)) in seen:
                copies.append(name)
                continue
            seen.add(key)
        yield paths[name], {FILE: name, RECORDING: name} | usual[name] | fields
    if copies:
        logger.warning("%s: skipped %d file(s) that repeat another, such as %r", folder, len(copies), copies[0])
