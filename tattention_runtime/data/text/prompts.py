"""Reads a file of prompts."""

from tattention_runtime.data.files import TextFile
from tattention_runtime.data.parallel.lines import iterate_lines, open_standard_input
from tattention_runtime.data.sources import open_parts
from tattention_runtime.errors import InputError

from .column import TEXT_COLUMNS, read_texts

PROMPT = "prompt"


def read_prompts(source: str, column: str | None = None) -> list[str]:
    """Returns the lines of a text file, or of standard input for "-", or a table's column. Blank ones are left out."""
    names, prompts = [column] if column else [PROMPT, *TEXT_COLUMNS], list[str]()
    for part in [open_standard_input()] if source == "-" else open_parts(source, names, None, None):
        if not isinstance(part, TextFile):
            prompts += read_texts(part, column or (PROMPT if part.matches(PROMPT) else None))
        elif column is None:
            prompts += filter(str.strip, iterate_lines(part, warn=True))
        else:
            raise InputError(f"{part.path}: plain text, which has no column {column!r}; a table ends in .csv or .jsonl")
    if not prompts:
        raise InputError(f"{source}: holds no prompts")
    return prompts
