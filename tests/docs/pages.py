"""The manual's pages, and the blocks of code in them."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("model_cards/*.md"))]
WRITTEN = [page for page in PAGES if page.parent.name != "reference"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def generator(name):
    """What a script in scripts/manual/ defines."""
    return runpy.run_path(str(ROOT / "scripts" / "manual" / f"{name}.py"))


def assert_current(name):
    stale = [path.name for path, text in generator(name)["pages"]().items() if text_of(path) != text]
    assert not stale, f"run: python scripts/manual/{name}.py"


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def examples_of(page):
    """In order: Python source as a string, and each command of a shell or console block as a list of words."""
    for language, body in FENCED.findall(text_of(page)):
        if language == "python":
            yield body
            continue
        for line in body.replace("\\\n", " ").splitlines():
            is_command = language == "sh" or line.startswith(("$ ", "tattention ", "python "))
            if is_command and (words := shlex.split(line.removeprefix("$ "), comments=True)):
                yield words
