"""The corpora that need no download, since they ship with Python."""

import re
import sysconfig
import tokenize
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

# A shorter paragraph, such as "For example:", recurs naturally and is no sign of copied text.
_MIN_REPEAT_CHARACTERS = 30


def default_corpus(choice: str) -> tuple[str, Iterable[str]]:
    """Returns the name and documents of the "library" or the "reference". A module is read when its turn comes."""
    modules = [] if choice == "reference" else sorted(Path(sysconfig.get_path("stdlib")).glob("[!_]*.py"))
    if not modules:  # some builds have no source
        return "Python's language reference", reference_documents()
    return "Python's standard library", map(_source_of, modules)


def _source_of(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def reference_documents() -> list[str]:
    """Returns one document for each topic, in the order of their names.

    Many topics are also sections of larger ones. The repeats are dropped, or held-out text would be trained on.
    """
    seen: set[str] = set()
    # The longest topics come first, so that a chapter stays whole and the excerpts from it disappear.
    by_length = sorted(topics, key=lambda name: (-len(topics[name]), name))
    documents = {name: _without_repeats(topics[name], seen) for name in by_length}
    return [documents[name] for name in sorted(documents) if documents[name]]


def _without_repeats(topic: str, seen: set[str]) -> str:
    paragraphs = topic.strip("\n").split("\n\n")
    # Only the words are compared: a copy may be wrapped, indented or underlined differently.
    keys = [" ".join(re.findall(r"\w+", paragraph)) for paragraph in paragraphs]
    is_repeat = []
    for key in keys:
        is_repeat.append(key in seen)
        seen.add(key)
    kept = [
        paragraph
        for index, paragraph in enumerate(paragraphs)
        # A short repeat stays where it leads into new text.
        if not is_repeat[index] or (len(keys[index]) < _MIN_REPEAT_CHARACTERS and not all(is_repeat[index : index + 2]))
    ]
    return "\n\n".join(kept) + "\n" if kept else ""
