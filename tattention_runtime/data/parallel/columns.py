"""Finds the two sides of a pair in a table: two columns, or two languages in its `translation` column."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tattention_runtime.data.tables.delimited import looks_like_data
from tattention_runtime.data.tables.table import Record, Table, fold_name, list_names, matching_names, shown
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

TRANSLATION_COLUMN = "translation"
COLUMN_FLAGS = "--source-column and --target-column"
_BOOKKEEPING_NAME = re.compile(r"(.*[ _])?(id|idx|index|key|label|split|url)|unnamed: \d+|")
_SOURCE = re.compile(r"(source|src)([ _-]?(text|sentence|segment))?s?")
_TARGET = re.compile(r"(target|tgt|trg)([ _-]?(text|sentence|segment))?s?")
_LANGUAGE = re.compile(
    # ISO 639-1, then the three-letter codes and the names of widely translated languages.
    "a[abfkmrsyz]|b[aegimnors]|c[aeosvy]|d[aevz]|e[elnostu]|f[afijory]|g[adlnuv]|h[aeirtuy]|i[adgostu]|j[apv]"
    "|k[agiklmnouwy]|l[abginotuv]|m[giklnrsty]|n[bdelnoy]|o[cmrs]|p[alst]|qu|r[mnouw]|s[acdegiklmnoqrstuvw]"
    "|t[aeghiklnorstwy]|u[gkrz]|vi|wo|xh|y[io]|z[hu]"
    "|ara|ben|bul|ces|cmn|dan|deu|ell|eng|est|fas|fin|fra|fre|ger|heb|hin|hrv|hun|ind|ita|jpn|kor|lav|lit|nld|nor"
    "|pol|por|ron|rus|slk|slv|spa|srp|swa|swe|tam|tha|tur|ukr|urd|vie|zho"
    "|arabic|bengali|bulgarian|catalan|chinese|croatian|czech|danish|dutch|english|estonian|finnish|french|german"
    "|greek|hebrew|hindi|hungarian|indonesian|italian|japanese|korean|latin|norwegian|persian|polish|portuguese"
    "|romanian|russian|serbian|slovak|spanish|swahili|swedish|tamil|thai|turkish|ukrainian|urdu|vietnamese|welsh"
    "|anglais|français|francais|allemand|deutsch|englisch|französisch|español|inglés|italiano|português"
)
_LABEL_WORDS = re.compile(
    f"{_LANGUAGE.pattern}|source|src|target|tgt|trg|cible|input|output|original|translation|translated|reference|ref"
    "|texts?|sentences?|segment|words?|lang|language|column|col"
)
_LOCALE_ENDING = re.compile(r"(?<=^[a-z]{2})[_-][a-z]{2,4}$")  # "pt-br", "zh_hans"
_IDENTIFIER = re.compile(r"[a-z0-9]+(_[a-z0-9]+)+")  # "eng_latn", "text_a"


def is_header(cells: list[str], wanted: Collection[str]) -> bool:
    """Whether a first row names the columns. `wanted` are the user's names for them, or their numbers."""
    if any(matching_names(name, cells) for name in wanted if not name.isdigit()):
        return True
    has_sentence = any(" " in cell and looks_like_data(cell) for cell in cells)
    if len({fold_name(cell) for cell in cells if _is_label(cell)}) > 1 and not has_sentence:
        return True
    # Two unknown words are more likely a pair than a header.
    has_only_names = len(cells) > 2 and not any(map(str.isdigit, wanted)) and not any(map(looks_like_data, cells))
    return has_only_names or cells in (["0", "1"], ["", "0", "1"])  # pandas' names for columns that have none


def _is_language(text: str) -> bool:
    return bool(_LANGUAGE.fullmatch(_LOCALE_ENDING.sub("", fold_name(text))))


def _is_label(cell: str) -> bool:
    """Whether the cell reads as a column name: "en", "pt-BR", "French", "Source text", "sentence1"."""
    name = _LOCALE_ENDING.sub("", fold_name(cell))
    words = re.findall(r"[^\d\s()/-]+", name)
    # Many short words are also language codes, so a phrase of them ("to be") is no name.
    is_phrase = len(words) > 1 and max(map(len, words)) < 4
    has_known_words = 0 < len(words) < 4 and not is_phrase and all(map(_LABEL_WORDS.fullmatch, words))
    return has_known_words or any(pattern.fullmatch(name) for pattern in (_SOURCE, _TARGET, _IDENTIFIER))


def find_sides(table: Table, source: str | None, target: str | None) -> tuple[Table, list[str]]:
    """Returns the table that holds the pair, and the names of its source and target columns."""
    if not any(table.sample.values()):
        raise InputError(f"{table.name}: holds no sentence pairs")
    wanted = [name for name in (source, target) if name is not None]
    column = next(iter(matching_names(TRANSLATION_COLUMN, table.columns)), TRANSLATION_COLUMN)
    languages = list({key: None for cell in table.sample.get(column, ()) if isinstance(cell, dict) for key in cell})
    is_flat = all(matching_names(name, table.columns) and not matching_names(name, languages) for name in wanted)
    if languages and not (is_flat if wanted else _named_pair(table.columns)):
        table, pair = _unnest(table, column, languages), languages
    else:
        pair = [name for name in table.sample if _holds_text(table, name)]
        varied = [name for name in pair if len(set(map(str, table.sample[name]))) > 1 and not _holds_tags(table, name)]
        pair = varied if len(varied) == 2 else pair
    spoken = [name for name in pair if _is_language(name)]
    pair = spoken if len(spoken) == 2 and not any(map(_is_label, {*pair} - {*spoken})) else pair  # beside a remark
    if len(pair) > 2 and table.columns[0] == "1":  # without a header, the pair comes before a licence or a remark
        pair = [name for name in pair if name in pair[:2] or not _recurs(table.sample[name])]
    source, target = (None if name is None else table.find_column(name) for name in (source, target))
    if source is None or target is None:
        given = source if target is None else target
        named = _named_pair([name for name in table.columns if not _holds_tags(table, name)])
        pair = named if named and given in (None, *named) else pair
        if len(pair) != 2 or given not in (None, *pair):
            cause = "cannot tell which two columns or languages are the pair"
            raise InputError(f"{table.name}: {cause}; pass {COLUMN_FLAGS} with two of {list_names(table.columns)}")
        source, target = pair[::-1] if pair[1] == source or pair[0] == target else pair
        if given is None and not named:
            example = next(filter(all, zip(table.sample[source], table.sample[target], strict=True)), ("...", "..."))
            message = "%s: translating from %r to %r, as in %s -> %s; %s choose otherwise"
            logger.warning(message, table.name, source, target, *map(shown, example), COLUMN_FLAGS)
    if source == target:
        raise InputError(f"{table.name}: {COLUMN_FLAGS} both name {source!r}")
    return table, [table.find_column(source), table.find_column(target)]  # refuses a name that two columns share


def _recurs(cells: list[str]) -> bool:
    """Whether most cells open with the same word."""
    return 2 * max(Counter(str(cell).partition(" ")[0] for cell in cells).values()) > max(len(cells), 2)


def _named_pair(names: list[str]) -> list[str]:
    sources, targets = ([name for name in names if side.fullmatch(fold_name(name))] for side in (_SOURCE, _TARGET))
    return sources + targets if len(sources) == len(targets) == 1 else []


def _holds_tags(table: Table, name: str) -> bool:
    """Whether a column holds language codes or URLs. Such a column may well be called `source` or `target`."""
    tags = [fold_name(str(cell)) for cell in table.sample[name]]
    are_tags = all(_is_language(tag) or re.fullmatch(r"https?://\S+", tag) for tag in tags)
    return are_tags and len(tags) > 2 and len(table.columns) > 2


def _holds_text(table: Table, name: str) -> bool:
    texts = [cell.strip() for cell in table.sample[name] if isinstance(cell, str)]
    if _BOOKKEEPING_NAME.fullmatch(fold_name(name)) and not any(" " in text for text in texts):
        return False  # the values have a say, because "id" is also Indonesian
    # Strings of digits count only where there is nothing else to choose, and if they are not bare numbers.
    return any(any(map(str.isalpha, text)) or (len(table.columns) == 2 and " " in text) for text in texts)


def _unnest(table: Table, column: str, languages: list[str]) -> Table:
    """Returns a table with a column for each language. Of more than two, a row may lack some, which are null."""

    def records(wanted: Sequence[str]) -> Iterator[Record]:
        for place, (cell,) in table.rows([column]):
            where = f"{table.name}, {place}"
            if not isinstance(cell, dict | None):
                raise InputError(f"{where}: column {column!r} holds {shown(cell)}, not a text for each language")
            if cell and len(languages) == 2 and (missing := [name for name in wanted if name not in cell]):
                raise InputError(f"{where}: no language {missing[0]!r}; this row has {list_names(cell)}")
            yield place, dict.fromkeys(languages) | (cell or {})

    return Table(table.name, languages, records, shuffled=lambda seed: _unnest(table.in_order(seed), column, languages))
