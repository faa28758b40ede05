"""The error that the command prints as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in the user's files or options. The message is one line that names the cause."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error message that offers the nearest known name, or nothing if none is near."""
    matches = get_close_matches(name, list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
