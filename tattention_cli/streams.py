"""Standard output and error that may be closed, or lose their reader."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class ReaderLeft(BaseException):
    """Nobody reads the results any more, as when they are piped into `head`. That is no failure."""


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Progress that cannot be shown is dropped, so that a run goes on without it."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # this also takes its descriptor, which the next file opened would get
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or pipe on Windows would get a legacy code page
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # for a file's undecodable name
    streams: Any = _Guarded(sys.stdout, holds_results=True), _Guarded(sys.stderr, holds_results=False)
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield


class _Guarded:
    def __init__(self, stream: Any, holds_results: bool) -> None:
        self.stream, self.holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())  # or the flush at exit would fail too
            if self.holds_results:
                raise ReaderLeft if isinstance(error, BrokenPipeError) else error from None
