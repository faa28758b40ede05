"""The list of what the commands have written in a folder. They replace, remove and upload only what it names."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tattention_runtime.data.sources import RUN_LIST

DRAFT = ".saving-"  # opens the name of whatever is still being written


def listed_in(folder: Path) -> set[str]:
    path = folder / RUN_LIST
    return set(path.read_text(encoding="utf-8").splitlines()) if path.is_file() else set()


def add_to_list(folder: Path, names: Iterable[str]) -> None:
    draft = folder / f"{DRAFT}list"
    draft.write_text("".join(f"{name}\n" for name in sorted({*listed_in(folder), *names})), encoding="utf-8")
    draft.replace(folder / RUN_LIST)


@contextmanager
def moving() -> Iterator[Callable[[Path, Path], None]]:
    """Yields a function that renames a file or folder, if it exists. If the block fails, all are moved back."""
    moved = []

    def move(source: Path, target: Path) -> None:
        if source.is_dir() and target.is_dir():  # the target keeps its other files
            for path in list(source.iterdir()):
                move(path, target / path.name)
        elif os.path.lexists(source):
            moved.append((source, target))
            source.replace(target)

    try:
        yield move
    except BaseException:
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                target.replace(source)
        raise
