"""What the command reports as one line, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in the user's files or options. The message is one line that names the cause."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def one_line(message: object, limit: int = 300) -> str:
    """Makes a library's error, or a user's text, fit for a one-line message."""
    text = " ".join(line.strip() for line in str(message).splitlines()).strip() or type(message).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns the end of an error message that offers the nearest known name, or "" if none is near."""
    matches = get_close_matches(name, list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
