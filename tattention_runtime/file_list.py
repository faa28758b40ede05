"""The list of what the commands have written in a folder. They replace, remove and upload only what it names."""

from collections.abc import Iterable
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
