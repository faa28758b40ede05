"""Characters that a vocabulary lacks, as T5's lacks ñ, braces and emoji. They all become one unknown token.

A model that copies such a character writes that token, which decoding would drop. So it is filled in from the source.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


def unknown_id(tokenizer: Any) -> int | None:
    """Returns None also if that token is the end of a text, as in a vocabulary of bytes, which lacks nothing."""
    found = getattr(tokenizer, "unk_token_id", None)
    return None if found == getattr(tokenizer, "eos_token_id", None) else found


def unknown_characters(tokenizer: Any, characters: Iterable[str]) -> list[str]:
    unknown = unknown_id(tokenizer)
    return [one for one in dict.fromkeys(characters) if unknown in tokenizer.encode(one, add_special_tokens=False)]


def decode_with_source(tokenizer: Any, ids: Sequence[int], source: str, source_ids: Sequence[int]) -> tuple[str, bool]:
    """Returns the text of a translation, and whether an unknown character of either side is missing from it."""
    unknown = unknown_id(tokenizer)
    if unknown not in ids:
        return tokenizer.decode(ids, skip_special_tokens=True), unknown in source_ids
    hidden = set(tokenizer.all_special_ids) - {unknown}
    text = tokenizer.decode([token for token in ids if token not in hidden], skip_special_tokens=False)
    parts = text.split(tokenizer.convert_ids_to_tokens([unknown])[0])
    source = unicodedata.normalize("NFC", source)  # as the tokenizer joins a letter and its accent
    lacking = re.escape("".join(unknown_characters(tokenizer, source)))
    cut = re.split(f"([{lacking}]+)", source) if lacking else [source]
    runs = list(zip(cut[1::2], _neighbours(cut[::2]), strict=True))

    # First by the letters on both sides, since words change their order; then in order, if the rest pair up.
    filled: dict[int, str] = {}
    for place, around in enumerate(_neighbours(parts)):
        if any(around) and (run := next((run for run in runs if run[1] == around), None)):
            filled[place] = run[0]
            runs.remove(run)
    open_places = [place for place in range(len(parts) - 1) if place not in filled]
    if pair_up := len(open_places) == len(runs):
        filled |= {place: run[0] for place, run in zip(open_places, runs, strict=True)}
    return "".join(part + filled.get(place, "") for place, part in enumerate(parts)), not pair_up


def _neighbours(parts: list[str]) -> list[tuple[str, str]]:
    """Returns the letters and digits that touch each gap between two parts."""
    words = [re.split(r"\W", part) for part in parts]
    return [(words[gap][-1], words[gap + 1][0]) for gap in range(len(parts) - 1)]
