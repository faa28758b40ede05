"""Puts numbers, dates and times of day in order."""

import math
import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import parse_number, plain_numbers

CLOCK = r"\d\d?(?::\d\d){1,2}(?:[.,]\d+)?(?: ?[ap]m|z|[+-]\d\d:\d\d)?|\d\d? ?[ap]m(?![a-z])"
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[ t]\d\d:\d\d(?::\d\d(?:\.\d{1,6}(\d{0,3}))?)?(?:z|[+-]\d\d:\d\d)?)?", re.ASCII)
_STOPWATCH = re.compile(r"\d{1,4}:[0-5]\d:[0-5]\d(\.\d{1,9})?")
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_DURATION = re.compile(r"(-?\d+ days?,? \+?)?\d+(:\d\d){1,2}(\.\d+)?")
_SHORT_DATE = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_WHOLE_DATE = re.compile(r"\d{4}|\w\W+\w+\W+\d")  # pandas would make up the year of "Jan-24"
_ZONE = r"(?<=:\d\d)(?: ?[ap]m)?( (?!sat|oct|sept|gmt)[a-z]{2,3}t)(?= \d{4}$|$)"
_RARE_SPELLINGS = {
    r"^\[(.*)\]$|(?<=\d) ?(?:\[[a-z_/]+\]|uhr)$": r"\1",
    r"gmt([+-]\d{4}) \([^()]*\)$": r"\1",  # as JavaScript prints it
    r"^(\d{4})[-:](\d\d)[-:](\d\d)[ _t](\d\d)[-:_](\d\d)[-:_](\d\d)$": r"\1-\2-\3 \4:\5:\6",
    r"((?<!:\d)\d[ _]\d\d?)\.(\d\d)\.(\d\d)\b": r"\1:\2:\3",
    r"(\d\d:\d\d:\d\d):(\d{3})$": r"\1.\2",
}
_RESPELLINGS = {
    r"^(\d{4})(?:-?w|[ -]?q)(\d\d?)-?(\d?)$": r"\1.\2\3",  # weeks and quarters, as numbers
    r"^q(\d)[ /-]?(\d{4})$": r"\2.\1",
    r"^(\d{8})_(\d{4,6})$": r"\1\2",
    r"^(\d{4})年(\d\d?)月(\d\d?)日": r"\1-\2-\3 ",
    r"^(\d{4})[年m](\d\d?)月?$": r"\1-\2",
    r"([a-z]/?\d{4}):": r"\1 ",  # as in SAS and in servers' logs
}
# These pass for plain numbers, and are dates only if all are so.
_DATES_AS_NUMBERS = {
    r"^(0[1-9]|1[0-2])\.?((?:19|20)\d\d)$": r"\2\1",
    r"^([0-3]\d)([0-3]\d)((?:19|20)\d\d)$": r"\1/\2/\3",
}


def time_orders(cells: Sequence[Any], takes_rare: bool = True) -> list[np.ndarray]:
    """The rank of each cell, or NaN if it is no time: once for each way in which dates such as 01/02/03 can be read."""
    codes, unique = factorized([str(cell).strip().lower() for cell in cells])
    if (keys := _common_keys(unique)) is None:
        return [order[codes] for order in _other_orders(unique, takes_rare)]
    ranks = {key: rank for rank, key in enumerate(sorted({key for key in keys if key == key}), 1)}
    return [np.array([ranks.get(key, math.nan) for key in keys], float)[codes]]


def factorized(texts: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Returns each text's number among the different texts, and those in the order in which they first come."""
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(text, len(codes)) for text in texts], int), list(codes)


def _common_keys(texts: list[str]) -> list[Any] | None:
    """Returns sort keys for the usual forms of time. They need no pandas, which the light install lacks."""
    if all(map(_ISO.fullmatch, texts)):
        return list(map(_nanoseconds, texts))
    if all(map(_STOPWATCH.fullmatch, texts)):
        return [tuple(map(float, text.split(":"))) for text in texts]
    if not any(re.search(r"\d", text) for text in texts):
        return [math.nan] * len(texts)
    may_be_dates = any(all(re.match(pattern, text) for text in texts) for pattern in _DATES_AS_NUMBERS)
    if may_be_dates or plain_numbers(texts) is None:
        return None
    return [math.nan if (number := _exact_number(text)) is None else number for text in texts]


def _nanoseconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        return math.nan
    last_digits = match[1] if (match := _ISO.fullmatch(text)) and match[1] else "0"  # datetime drops them
    elapsed = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
    return elapsed // _MICROSECOND * 1000 + int(last_digits.ljust(3, "0"))


def _other_orders(unique: list[str], takes_rare: bool) -> list[np.ndarray]:
    import pandas as pd

    texts = pd.Series(unique, dtype=object)
    if plain_numbers(list(texts)) is None:
        texts = texts.replace(_RARE_SPELLINGS | _RESPELLINGS if takes_rare else _RESPELLINGS, regex=True)
        if takes_rare and len(zones := texts.str.extract(_ZONE)[0].unique()) == 1 and isinstance(zones[0], str):
            texts = texts.str.replace(zones[0], "")  # pandas does not know PST, but one zone cannot change the order
    for old, new in _DATES_AS_NUMBERS.items():
        texts = texts.replace(old, new, regex=True) if all(re.match(old, text) for text in texts) else texts
    numbers = pd.Series(list(map(_exact_number, texts)), dtype=object)
    words = texts[numbers.isna()]
    if words.str.fullmatch(_DURATION).all() and words.str.count(":").nunique() < 2:
        readings = [pd.to_timedelta(words.replace(r"^(\d+:[\d.]+)$", r"0:\1", regex=True), errors="coerce")]
    else:
        words = words.str.replace(f"^({CLOCK})$", r"2000-01-01 \1", regex=True).str.upper()
        words = words.where(words.str.contains(_WHOLE_DATE), "no date")
        spellings = [words.str.replace(_SHORT_DATE, order, regex=True) for order in _month_first(words)]
        readings = [pd.to_datetime(one, format="mixed", utc=True, errors="coerce") for one in spellings]
    ranks = numbers.dropna().rank(method="dense").reindex(texts.index)
    return [ranks.fillna(one.rank(method="dense") + len(ranks)).to_numpy(float) for one in readings]


def _exact_number(text: str) -> float | None:
    return int(text) if text.isdecimal() and len(text) < 30 else parse_number(text)  # nanoseconds do not fit a float


def _month_first(texts: Collection[str]) -> list[str]:
    """How to rewrite the dates, for each order of their parts that fits them all. pandas would choose date by date."""
    dates = [match for match in map(_SHORT_DATE.search, texts) if match]
    first_is_month, second_is_month = (all(int(date[part]) <= 12 for date in dates) for part in (1, 3))
    has_points = any(date[2] == "." for date in dates)  # there the day comes first
    variety = [len({date[part] for date in dates}) for part in (1, 3, 4)]
    is_last_fastest = variety[2] > max(variety[:2])
    may_end_in_day = all((date[2] == "-" or is_last_fastest) and 0 < int(date[4]) <= 31 for date in dates)
    fits = {
        r"\3/\1/\4": second_is_month,
        r"\1/\3/\4": first_is_month and dates and not (has_points and second_is_month),
        r"\3/\4/\1": second_is_month and dates and may_end_in_day,
    }
    return [order for order in fits if fits[order]] or ["no date"]
