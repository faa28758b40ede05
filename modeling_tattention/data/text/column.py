"""Chooses the column of a table that holds the text, and reads it."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from modeling_tattention.data.tables.table import SAMPLE_ROWS, Table, fold_name, list_names, matching_names
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "content", "body", "document", "article", "sentence", "review", "story")


def read_texts(table: Table, column: str | None = None) -> Iterator[str]:
    """The text of every row that has some."""
    if not table.columns:
        return
    column = guess_text_column(table) if column is None else table.find_column(column)
    num_blank = num_texts = 0
    for place, (value,) in table.rows([column]):
        where = f"{table.name}, {place}: column {column!r}"
        if not isinstance(value, str | None):
            raise InputError(
                f"{where} holds {one_line(repr(value), 40)} ({type(value).__name__}), not text; "
                f"--column can choose among {list_names(table.columns)}"
            )
        if value is None or not value.strip():
            num_blank += 1
            continue
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} holds {value[error.start]!r}, half of a Unicode surrogate pair") from error
        num_texts += 1
        yield value
    if num_blank and not num_texts:
        raise InputError(f"{table.name}: holds no text: column {column!r} is empty in every row")
    if num_blank:
        logger.warning("%s: skipped %d row(s) with no text in column %r", table.name, num_blank, column)


def guess_text_column(table: Table) -> str:
    if matching_names("text", table.columns):
        return table.find_column("text")

    rows = [row.values for row in islice(table.rows(table.columns), SAMPLE_ROWS)]
    samples = {name: [row[index] for row in rows] for index, name in enumerate(table.columns)}
    if len(table.columns) == 1:
        (only,) = table.columns
        if samples[only] and not any(char.isalpha() for value in samples[only] for char in str(value)):
            raise InputError(f"{table.name}: its one column has no words; pass --column {only!r} to read it anyway")
        return only

    # A nested column may hold the real text, as in a chat, so it rules out a guess just as a second prose column does.
    rivals = [name for name, values in samples.items() if _is_prose(values) or _is_nested(values)]
    named = [name for name in table.columns if fold_name(name) in TEXT_COLUMNS]
    if len(named) == 1 and (not rivals or named[0] in rivals):
        guess = named[0]
    elif len(rivals) == 1 and _is_prose(samples[rivals[0]]):
        guess = rivals[0]
    else:
        raise InputError(
            f"{table.name}: cannot tell which column holds the text; pass --column with one of "
            f"{list_names(table.columns)}"
        )
    if guess not in named or len(rivals) > 1:
        logger.warning("%s: reading the text from column %r; --column chooses another", table.name, guess)
    return table.find_column(guess)


def _is_prose(values: list[Any]) -> bool:
    """Whether most values are several words, or a longer run in a script without spaces, unlike ids and labels."""
    texts = [value for value in values if isinstance(value, str) and value.strip()]
    wordy = sum(
        (len(text.split(maxsplit=2)) > 2 or (len(text) > 5 and not text.isascii())) and any(map(str.isalpha, text))
        for text in texts
    )
    return wordy > len(texts) / 2


def _is_nested(values: list[Any]) -> bool:
    return any(isinstance(value, list | dict) for value in values)
