"""Recognises what people call the columns of parallel text, to tell a header from a pair of words."""

import re

from modeling_tattention.data.tables.table import fold_name

_SOURCE = re.compile(r"(source|src)([ _-]?(text|sentence|segment))?s?")
_TARGET = re.compile(r"(target|tgt|trg)([ _-]?(text|sentence|segment))?s?")
_LABEL_WORDS = re.compile(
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
    "|source|src|target|tgt|trg|cible|input|output|original|translation|translated|reference|ref"
    "|text|sentence|segment|word|lang|language|column|col"
)
_LOCALE_ENDING = re.compile(r"(?<=^[a-z]{2})[_-][a-z]{2,4}$")  # "pt-br", "zh_hans"
_IDENTIFIER = re.compile(r"[a-z0-9]+(_[a-z0-9]+)+")  # "eng_latn", "text_a"


def is_source_name(name: str) -> bool:
    return bool(_SOURCE.fullmatch(fold_name(name)))


def is_target_name(name: str) -> bool:
    return bool(_TARGET.fullmatch(fold_name(name)))


def is_label(cell: str) -> bool:
    """Whether the cell reads as a column name: "en", "pt-BR", "French", "Source text", "sentence1"."""
    name = _LOCALE_ENDING.sub("", fold_name(cell))
    if is_source_name(name) or is_target_name(name) or _IDENTIFIER.fullmatch(name):
        return True
    words = re.findall(r"[^\d\s()/-]+", name)
    # Many short words are also language codes, so a phrase of them ("to be") is no name.
    is_phrase = len(words) > 1 and max(map(len, words)) < 4
    return 0 < len(words) < 4 and not is_phrase and all(map(_LABEL_WORDS.fullmatch, words))
