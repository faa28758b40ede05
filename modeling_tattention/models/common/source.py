"""The source that travels in a checkpoint, for those who load it with `trust_remote_code` instead of this package.

transformers loads such source only if it lies flat. So `wiener/scores.py` is saved as `wiener_scores.py`, with its
imports rewritten to match, and a checkpoint holds what its family's `modeling.py` imports.
"""

import re
import sys
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

HERE = Path(__file__)
IS_PACKAGED = HERE.name == "source.py"  # or else this is a checkpoint's own copy
MARK = "# Saved by tattention, and replaced whenever a model is saved in this folder.\n"
# It opens the file that a config names, since under an older release the imports below it would fail obscurely.
REQUIREMENT = (
    "from transformers.utils.versions import require_version\n\n"
    'require_version("transformers>=5.27", "This checkpoint needs it: pip install --upgrade transformers")\n\n'
)
# An older release copies only the files that this one names itself, and would miss the others before it got that far.
LISTING = "\n\nif False:  # This lists every file of the source.\n"
OWN_IMPORT = re.compile(r"^( *from )((?:tattention_runtime)?\.[\w.]+)(?= import )", re.MULTILINE)


class SavesOwnSource:
    """Stops transformers from saving the source of our classes itself. List it before the transformers base class.

    transformers cannot follow imports across folders, and would point a config at a second file.
    """

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        if not is_our_class(cls):
            super().register_for_auto_class(*args, **kwargs)  # type: ignore[misc]


def is_our_class(kind: type) -> bool:
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return file.is_relative_to(HERE.parents[1]) if IS_PACKAGED else is_saved_source(file)


def entry_module(family: str) -> str:
    """Returns the one module that a saved config names, so that all of a family's classes are loaded together."""
    return f"{family}_modeling"


def save_source(family: str, folder: str | PathLike) -> None:
    """Writes the family's source, and removes what an earlier save wrote. A file of the user's is never touched."""
    folder, files = Path(folder), flat_source(family)
    for name in files:
        if (folder / name).exists() and not is_saved_source(folder / name):
            raise FileExistsError(f"{folder / name} would be replaced by the model's source: save in another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    for stale in [path for path in folder.glob("*.py") if path.name not in files and is_saved_source(path)]:
        # A model and its feature extractor are saved one by one, and the other may still name the old file.
        old, new = (f'"{module}.'.encode() for module in (stale.stem, entry_module(family)))
        for settings in (folder / "config.json", folder / "preprocessor_config.json"):
            if settings.is_file() and old in (content := settings.read_bytes()):
                settings.write_bytes(content.replace(old, new))
        stale.unlink()


def is_saved_source(path: Path) -> bool:
    """Whether `save_source` wrote the file."""
    if path.suffix != ".py" or not path.is_file():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    return text.startswith(MARK)


@cache
def flat_source(family: str) -> dict[str, str]:
    """Returns the text of each file that a checkpoint of the family holds, by its name there."""
    files: dict[str, str] = {}
    pending = [HERE.parents[1] / family / "modeling.py" if IS_PACKAGED else HERE.with_stem(entry_module(family))]

    def flattened(statement: re.Match) -> str:
        steps = statement[2].replace(".", "/")
        if not steps.startswith("/"):  # tattention_runtime lies beside this package
            pending.append(HERE.parents[3] / f"{steps}.py")
        else:  # "//common/norm" leaves the folder, and "/scores" does not
            pending.append(path.parents[steps.startswith("//")] / f"{steps.lstrip('/')}.py")
        return f"{statement[1]}.{_flat_name(pending[-1])}"

    while pending:
        path = pending.pop()
        if (name := f"{_flat_name(path)}.py") not in files:
            opening = MARK if files else MARK + REQUIREMENT
            text = path.read_text(encoding="utf-8").removeprefix(opening).partition(LISTING)[0]
            files[name] = opening + OWN_IMPORT.sub(flattened, text)
    entry, *others = files
    files[entry] += LISTING + "".join(f"    from .{Path(name).stem} import __doc__\n" for name in sorted(others))
    return files


def _flat_name(path: Path) -> str:
    return f"{path.parent.name.removeprefix('tattention_')}_{path.stem}" if IS_PACKAGED else path.stem
