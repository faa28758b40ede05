"""Chooses the column of a table that holds the text, and reads it."""

import logging
from collections.abc import Iterator
from typing import Any

from tattention_runtime.data.tables.table import Table, fold_name, list_names, matching_names
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "content", "body", "document", "article", "sentence", "review", "story")


def read_texts(table: Table, column: str | None = None) -> Iterator[str]:
    """Yields the text of every row that has some."""
    if not table.columns:
        return
    column = guess_text_column(table, table.columns) if column is None else table.find_column(column)
    advice, num_rows, num_blank = f"; --column can choose among {list_names(table.columns)}", 0, 0
    for place, (cell,) in table.rows([column]):
        num_rows += 1
        if table.text(place, column, cell, advice).strip():
            yield cell
        else:
            num_blank += 1
    if num_blank == num_rows > 0:
        raise InputError(f"{table.name}: holds no text: column {column!r} is empty in every row")
    if num_blank:
        logger.warning("%s: skipped %d row(s) with no text in column %r", table.name, num_blank, column)


def guess_text_column(table: Table, names: list[str]) -> str:
    if matching_names("text", names):
        return table.find_column("text")
    if len(names) == 1:
        if table.sample[names[0]] and not any(map(str.isalpha, "".join(map(str, table.sample[names[0]])))):
            raise InputError(f"{table.name}: its one column has no words; pass --column {names[0]!r} to read it anyway")
        return names[0]
    prose = [name for name in names if is_prose(table.sample[name])]
    # A nested column may hold the real text, as in a chat, so it rules out a guess just as a second prose column does.
    rivals = {*prose, *(name for name in names if any(isinstance(cell, list | dict) for cell in table.sample[name]))}
    named = [name for name in names if fold_name(name) in TEXT_COLUMNS]
    guesses = named if len(named) == 1 and (not rivals or named[0] in rivals) else prose if len(rivals) == 1 else []
    if not guesses:
        cause = "cannot tell which column holds the text"
        raise InputError(f"{table.name}: {cause}; pass --column with one of {list_names(names)}")
    if guesses[0] not in named or len(rivals) > 1:
        logger.warning("%s: reading the text from column %r; --column chooses another", table.name, guesses[0])
    return table.find_column(guesses[0])


def is_prose(cells: list[Any]) -> bool:
    """Whether most cells are several words, or a longer run in a script without spaces, unlike ids and labels."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    long = [text for text in texts if len(text.split(maxsplit=2)) > 2 or (len(text) > 5 and not text.isascii())]
    return sum(any(map(str.isalpha, text)) for text in long) > len(texts) / 2
