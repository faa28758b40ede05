"""The exported runtime's way into `sentences.translate_lines`."""

from typing import Any

from tattention_runtime import sentences


def translate_lines(*arguments: Any) -> list[str]:
    return sentences.translate_lines(*arguments[:5], whole_lines=not arguments[6])
