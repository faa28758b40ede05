"""Maps words to the rows of an embedding and back, by a list of words or by a tokenizer."""

import json
import re
import unicodedata
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from tattention_runtime.data.files import detect_text
from tattention_runtime.errors import InputError, one_line


class WordList:
    def __init__(self, words: list[str]) -> None:
        self.words, self.ids = words, {word: index for index, word in enumerate(words)}

    def ids_of(self, word: str) -> list[int]:
        """Looks up the word as written, then with composed accents, then in lower case. An unknown word has no id."""
        composed = unicodedata.normalize("NFC", word)
        return [self.ids[form] for form in (word, composed, word.lower(), composed.lower()) if form in self.ids][:1]

    def name_of(self, index: int) -> str:
        return self.words[index]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self.words, ensure_ascii=False, indent=0), encoding="utf-8")


class TokenList:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def ids_of(self, word: str) -> list[int]:
        """Returns the word's tokens as it stands inside a sentence, or none if one of them is unknown."""
        ids = self.tokenizer.encode(" " + word, add_special_tokens=False)
        if len(ids) > 1 and not str(self.tokenizer.decode(ids[:1])).strip():
            del ids[0]  # the space alone, which SentencePiece decodes to nothing
        # GPT-2's unknown token is its end of text, which no word is split into.
        return [] if self.tokenizer.unk_token_id in ids else ids

    def name_of(self, index: int) -> str:
        return str(self.tokenizer.decode([index])) or f"[{index}]"

    def save(self, path: Path) -> None:
        self.tokenizer.save_pretrained(path)


Vocabulary = WordList | TokenList


def only_id(vocabulary: Vocabulary, word: str, place: str) -> int:
    """Returns the one row that stands for `word`. A token may also be given as its tokenizer spells it."""
    ids = vocabulary.ids_of(word)
    if len(ids) != 1 and isinstance(vocabulary, TokenList):
        ids = [index] if (index := vocabulary.tokenizer.get_vocab().get(word)) is not None else ids
    if len(ids) != 1:
        pieces = ", ".join(repr(vocabulary.name_of(index)) for index in ids)
        cause = f"is not one token but {len(ids)}: {pieces}" if ids else "is not in the vocabulary"
        raise InputError(f"{place}: {one_line(repr(word), 60)} {one_line(cause)}")
    return ids[0]


def read_groups(path: Path, vocabulary: Vocabulary, max_size: int) -> list[list[int]]:
    """Reads a group from each line, whose words are separated by spaces, tabs, commas or semicolons."""
    groups: list[list[int]] = []
    places: dict[int, str] = {}
    for place, line in detect_text(path).lines():
        words = [re.sub(r'^"(.*)"$', r"\1", word) for word in re.split(r"[ \t\n,;]+", line)]
        # A table of inflections repeats words: walk, walked, walked.
        group = {only_id(vocabulary, word, f"{path}, {place}"): word for word in words if word}
        if len(group) > max_size:
            cause = f"{len(group)} words, but a curve holds {max_size}"
            raise InputError(f"{path}, {place}: {cause}; raise --words-per-curve")
        for index, word in group.items():
            if places.setdefault(index, place) != place:
                raise InputError(f"{path}, {place}: {word!r} is already in the group on {places[index]}")
        groups += [list(group)] if group else []
    if not groups:
        raise InputError(f"{path}: holds no group of words")
    return groups
