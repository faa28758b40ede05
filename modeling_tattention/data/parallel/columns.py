"""Finds the two sides of a pair in a table: two columns, or two languages in its `translation` column."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from modeling_tattention.data.parallel.names import is_label, is_source_name, is_target_name
from modeling_tattention.data.tables.delimited import looks_like_data
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Row, Table, fold_name, list_names, matching_names
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

TRANSLATION_COLUMN = "translation"
COLUMN_FLAGS = "--source-column and --target-column"
_BOOKKEEPING_NAME = re.compile(r"(.*[ _])?(id|idx|index|key|label|split|url)|unnamed: \d+|")


def is_header(cells: list[str], wanted: Collection[str]) -> bool:
    """Whether a first row names the columns. `wanted` are the user's names for them, or their numbers."""
    if any(matching_names(name, cells) for name in wanted if not name.isdigit()):
        return True
    has_sentence = any(" " in cell and looks_like_data(cell) for cell in cells)
    if len({fold_name(cell) for cell in cells if is_label(cell)}) > 1 and not has_sentence:
        return True
    if cells in (["0", "1"], ["", "0", "1"]):  # pandas' names for columns that have none
        return True
    # Two unknown words are more likely a pair than a header.
    return len(cells) > 2 and not any(map(str.isdigit, wanted)) and not any(map(looks_like_data, cells))


def find_sides(table: Table, source: str | None, target: str | None) -> tuple[Table, list[str]]:
    """The table that holds the pair, and the names of its source and target columns."""
    wanted = [name for name in (source, target) if name is not None]
    samples = _sample(table)
    nested = [name for name in matching_names(TRANSLATION_COLUMN, samples) if _languages(samples[name])]
    languages = _languages(samples[nested[0]]) if nested else []
    if wanted:
        is_flat = all(matching_names(name, table.columns) and not matching_names(name, languages) for name in wanted)
    else:
        is_flat = bool(_named_pair(table.columns))
    if nested and not is_flat:
        table = _unnest(table, nested[0], languages)
        samples = _sample(table)
        candidates = table.columns
    else:
        candidates = [name for name, values in samples.items() if _holds_text(name, values, len(samples))]

    source, target = (None if name is None else table.find_column(name) for name in (source, target))
    if source is None or target is None:
        source, target = _guess(table, samples, candidates, source, target)
    if source == target:
        raise InputError(f"{table.name}: {COLUMN_FLAGS} both name {source!r}")
    return table, [table.find_column(source), table.find_column(target)]  # refuses a name that two columns share


def _guess(
    table: Table, samples: dict[str, list[Any]], candidates: list[str], source: str | None, target: str | None
) -> tuple[str, str]:
    given = source if target is None else target
    named = _named_pair(table.columns)
    pair = named if named and given in (None, *named) else candidates
    if len(pair) != 2 or given not in (None, *pair):
        raise InputError(
            f"{table.name}: cannot tell which two columns or languages are the pair; "
            f"pass {COLUMN_FLAGS} with two of {list_names(table.columns)}"
        )
    first, second = pair[::-1] if pair[1] == source or pair[0] == target else pair
    if given is None and not named:
        rows = zip(samples[first], samples[second], strict=True)
        example = next((row for row in rows if all(str(value or "").strip() for value in row)), ("...", "..."))
        logger.warning(
            "%s: translating from %r to %r, as in %r -> %r; %s choose otherwise",
            table.name,
            first,
            second,
            *(one_line(value, 40) for value in example),
            COLUMN_FLAGS,
        )
    return first, second


def _named_pair(names: list[str]) -> list[str]:
    sources, targets = list(filter(is_source_name, names)), list(filter(is_target_name, names))
    return sources + targets if len(sources) == len(targets) == 1 else []


def _sample(table: Table) -> dict[str, list[Any]]:
    if table.first_records:
        return {name: [record.get(name) for record in table.first_records] for name in table.columns}
    rows = [row.values for row in islice(table.rows(table.columns), SAMPLE_ROWS)] if table.columns else []
    if not rows:
        raise InputError(f"{table.name}: holds no sentence pairs")
    return {name: [row[index] for row in rows] for index, name in enumerate(table.columns)}


def _holds_text(name: str, values: list[Any], num_columns: int) -> bool:
    texts = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    if _BOOKKEEPING_NAME.fullmatch(fold_name(name)) and not any(" " in text for text in texts):
        return False  # the values have a say, because "id" is also Indonesian
    # Strings of digits count only where there is nothing else to choose, and if they are not bare numbers.
    return any(any(map(str.isalpha, text)) or (num_columns == 2 and " " in text) for text in texts)


def _languages(values: list[Any]) -> list[str]:
    return list(dict.fromkeys(key for value in values if isinstance(value, dict) for key in value))


def _unnest(table: Table, column: str, languages: list[str]) -> Table:
    """A table with a column for each language. Among more than two, a row may lack some, which are then null."""

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        for place, (value,) in table.rows([column]):
            if not isinstance(value, dict | None):
                raise InputError(
                    f"{table.name}, {place}: column {column!r} holds {one_line(repr(value), 40)}, "
                    "not a text for each language"
                )
            if value and len(languages) == 2 and (missing := [name for name in columns if name not in value]):
                raise InputError(f"{table.name}, {place}: no language {missing[0]!r}; this row has {list_names(value)}")
            yield Row(place, [value.get(name) if value else None for name in columns])

    shuffled = table.shuffled
    return Table(table.name, languages, rows, shuffled and (lambda seed: _unnest(shuffled(seed), column, languages)))
