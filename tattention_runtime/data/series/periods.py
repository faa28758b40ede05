"""Respells months, quarters and spans of time, so that what reads numbers can put them in order.

One name says little: Jan-24 may be a day, and "set" a channel. So each form must fit most of the names.
"""

import re
from collections.abc import Callable

import numpy as np

from .times import CLOCK, time_orders

ENGLISH_MONTHS = "january february march april may june july august september october november december"
_OTHER_MONTHS = (
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
    "januari februari maart april mei juni juli augustus september oktober november december",
)
_SHORT_MONTHS = [name[:3] for name in ENGLISH_MONTHS.split()]
_IN_ENGLISH = {"jän": "jan", "mrz": "mar", "mrt": "mar"} | {
    name[:end]: short
    for language in (*_OTHER_MONTHS, ENGLISH_MONTHS)
    for name, short in zip(language.split(), _SHORT_MONTHS, strict=True)
    for end in range(3, 10)
}
_WORD = re.compile(r"([^\W\d_]+)\.?")
_MONTH = "|".join(_SHORT_MONTHS)
_WEEKDAY_BEFORE_DATE = rf"^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\W+(?=(\d+\W)?({_MONTH}))"

# The month in which each part of a year begins, from 0.
_STARTS = {name: at for at, name in enumerate(_SHORT_MONTHS)} | {
    name: 3 * at
    for at, roman in enumerate(("i", "ii", "iii", "iv"))
    for name in (f"q{at + 1}", f"{at + 1}q", f"k{at + 1}", roman)
}
_PART_BY_YEAR = {r"(?:19|20)\d\d": "|".join(_STARTS), r"\d\d": f"{_MONTH}|q[1-4](?!\\d)|[1-4]q"}
_GAP = r"(?:[ '’/-]|_(?=(?:1[5-9]|2\d)(?!\d)))?"  # q1_22 has a year, and q1_02 the number of a step
_PERIODS = [
    re.compile(rf"(?P<before>\D*?)(?<![a-z]){first}{_GAP}{second}(?![a-z])(?P<after>\D*)")
    for years, parts in _PART_BY_YEAR.items()
    for year, part in [(rf"(?:fy ?)?(?P<year>{years})", f"(?P<part>{parts})")]
    for first, second in [(part, year), (year, part)]
]
_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "hr": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400, "w": 604800, "wk": 604800, "week": 604800}
_SPAN = re.compile(
    rf"(?P<before>[^\d-]*)(?P<size>\d{{1,9}}(\.\d+)?) ?(?P<unit>{'|'.join(_SECONDS)})s?(?![a-z])(?P<after>\D*)"
)
_COUNTS_DOWN = re.compile(r"(?<![a-z])(ago|before|prior|left)(?![a-z])")
_COUNTED = re.compile(r"([^\d-]*?)((?:(?<![^ ])-)?\d+(?:\.\d+)?)(\D*)")


def respelled(texts: list[str]) -> list[str]:
    """Takes lower case. "Q1'22", "Dez 23", "30 min" beside "1 h", and "Dec 4, 2023" become t and a number."""
    texts = [re.sub(rf"^# |(?<=\d)(st|nd|rd|th)\b|(?<=\d:\d\d) ?[-–] ?(?:{CLOCK})$", "", text) for text in texts]
    months = [[_IN_ENGLISH[word] for word in _WORD.findall(text) if word in _IN_ENGLISH] for text in texts]
    has_months = are_most(months)
    if has_months and are_most([re.search(r"fy ?\d", text) for text in texts]):
        return [re.sub(r"fy ?20(?=\d\d)", "fy", text) for text in texts]  # no calendar year, so it is not sorted by
    if has_months and len(set().union(*months)) > 3 and max(map(len, months)) == 1:  # "out" in jan_out is none
        texts = [_WORD.sub(lambda word: _IN_ENGLISH.get(word[1], word[0]), text) for text in texts]
    texts = [re.sub(_WEEKDAY_BEFORE_DATE, "", text) for text in texts]
    for pattern in _PERIODS:
        # As days, these would hardly be evenly spaced: Jan-31, Feb-28, Mar-31.
        found = _matches(pattern, texts, "year")
        if len(steps := np.diff(sorted(set(map(_months, found.values()))))) > 1 and len(set(steps)) == 1:
            return _numbered(texts, found, _months)
    found = _matches(_SPAN, texts, "unit")
    spans = {span.group("size", "unit") for span in found.values()}
    sizes, units = ({span[part] for span in spans} for part in (0, 1))
    are_channels = len(sizes) > 1 and len(spans) == len(sizes) * len(units)  # 1 w, 1 h, 2 w, 2 h
    if found and not (are_channels or any(map(_COUNTS_DOWN.search, found))):
        return _numbered(texts, found, lambda span: round(1000 * float(span["size"]) * _SECONDS[span["unit"]]))
    if has_months and are_most([re.search(r"\d\W++(\w++\W++)?\d{4}$", text) for text in texts]):
        ranks = time_orders(texts)[0]
        return [text if np.isnan(rank) else f"t{rank:.0f}" for text, rank in zip(texts, ranks, strict=True)]
    return texts


def bare_numbers(texts: list[str]) -> list[str]:
    """If the same words stand around each number, as in "day 3" or "10 s". The dash of "t-1" has two meanings."""
    found = [match for match in map(_COUNTED.fullmatch, texts) if match]
    are_alike = len(found) == len(texts) and len({(match[1].strip(), match[3]) for match in found}) == 1
    return [match[2] for match in found] if are_alike and not _COUNTS_DOWN.search(texts[0]) else texts


def are_most(found: list) -> bool:
    return sum(map(bool, found)) > len(found) * 2 / 3


def _matches(pattern: re.Pattern[str], texts: list[str], varied: str) -> dict[str, re.Match[str]]:
    """None, unless most texts match and the group `varied` differs among them."""
    found = {text: match for text in texts if (match := pattern.fullmatch(text))}
    is_sure = are_most(list(map(found.get, texts))) and len({match[varied] for match in found.values()}) > 1
    return found if is_sure else {}


def _months(period: re.Match[str]) -> int:
    year = int(period["year"])
    return 12 * (year + (0 if year > 99 else 2000 if year < 50 else 1900)) + _STARTS[period["part"]]


def _numbered(texts: list[str], found: dict[str, re.Match[str]], number: Callable[[re.Match[str]], int]) -> list[str]:
    return [f"{one['before']} t{number(one)}{one['after']}" if (one := found.get(text)) else text for text in texts]
