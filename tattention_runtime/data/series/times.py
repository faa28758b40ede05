"""Reads times as numbers: seconds for dates and times of day, and any other number as it is."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from tattention_runtime.arrays import SECONDS
from tattention_runtime.data.tables.number_cells import parse_value, read_numbers
from tattention_runtime.data.tables.table import shown
from tattention_runtime.errors import InputError

DAY = 86400
NUMBER, CLOCK, ISO, DATE = "number", "clock", "iso", "date"
IN_FILE_ORDER = "--time-column none takes the rows in the file's order"
CLOCK_TIME = re.compile(r"(\d+)(?::(\d\d))?(?::(\d\d))?([.,:]\d+)? ?(?:([ap])\.?m\.?)?(?<=[\dm.])", re.IGNORECASE)
# A number with a word or a unit, as in Day 3 or 10 s.
_COUNTED = re.compile(rf"((?:[^\W\d]+ ?)?)((?<![^\W\d])-?\d+(?:[.,]\d+)?|\d+) ?({'|'.join(SECONDS)})?", re.I)
_DIGITS_OF_A_DATE = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(_?\d{6})?|((0[1-9]|1[0-2])\.|(0[1-9]|[12]\d|3[01]){2})(19|20)\d\d"
)
_SHORT_DATE = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_WHOLE_DATE = re.compile(r"\d{4}|\w[ /.-]+\w+[ /.,-]+\d")  # pandas would make up the year of "Jan-24"
_RESPELLINGS = {
    r"^\[(.*)\]$|(?<=\d) ?(?:\[[A-Z_/]+\]|UHR)$": r"\1",
    r"GMT([+-]\d{4}) \([^()]*\)$": r"\1",  # as JavaScript prints it
    r"^(\d{4})[-:]?(\d\d)[-:]?(\d\d)[ _T]?(\d\d)[-:_]?(\d\d)[-:_]?(\d\d)$": r"\1-\2-\3 \4:\5:\6",
    r"((?<!:\d)\d[ _]\d\d?)\.(\d\d)\.(\d\d)\b": r"\1:\2:\3",
    r"(\d\d:\d\d:\d\d):(\d{3})$": r"\1.\2",
    **{rf"^(?:Q{n + 1}[ /-]?(\d{{4}})|(\d{{4}})[ -]?Q{n + 1})$": rf"\1\2-{3 * n + 1}" for n in range(4)},
    r"^(?!(?:19|20)\d\d[01])(\d\d)(\d\d)((?:19|20)\d\d)$": r"\1/\2/\3",
    r"^(\d\d)\.(\d{4})$": r"\2-\1",
    r"^(\d{4})[年M](\d\d?)月?$": r"\1-\2",
    r"^(\d{4})年(\d\d?)月(\d\d?)日": r"\1-\2-\3 ",
    r"([A-Z]/?\d{4}):": r"\1 ",  # as in SAS and in servers' logs
}


class Times(NamedTuple):
    values: np.ndarray
    kind: str
    unit: float | None  # in seconds, if the cells tell it
    day_first: bool | None = None


def read_times(
    texts: list[str],
    where: Callable[[int], str],
    decimal: str | None = ".",
    day_first: bool | None = None,
    groups: np.ndarray | None = None,
    kind: str | None = None,
) -> Times:
    """`groups` numbers each row's recording. `day_first` is for dates that fit both orders. All are of one `kind`."""
    kind, unit, readings = kind or _kind(texts), None, {}
    if kind == NUMBER and (first := _COUNTED.fullmatch(texts[0])) and (first[1] or first[3]):
        unit = SECONDS.get((first[3] or "").lower())
        texts = [text.removeprefix(first[1]).removesuffix(first[3] or "") for text in texts]
    if kind == NUMBER:
        values = read_numbers(texts, lambda row: f"{where(row)} ({IN_FILE_ORDER})", decimal)
    elif kind == DATE:
        readings = _dates(texts)
        day_first = _day_first(readings, np.zeros(len(texts)) if groups is None else groups, day_first, where)
        values = readings[day_first]
    else:
        values = np.array(list(map(_clock_seconds if kind == CLOCK else _iso_seconds, texts)))
    for row in np.flatnonzero(np.isnan(values)).tolist():
        raise InputError(
            f"{where(row)}: the time {shown(texts[row])} is no number, date or time of day; {IN_FILE_ORDER}"
        )
    if kind == CLOCK and 4 * np.count_nonzero(np.diff(values) < 0) <= max(4, len(values)):
        values = past_midnight(values)
    return Times(values, kind, unit if kind == NUMBER else 1.0, day_first if readings else None)


def past_midnight(seconds: np.ndarray) -> np.ndarray:
    """Adds a day wherever times of day go back from the evening to the small hours."""
    return np.unwrap(seconds, 0.75 * DAY, period=DAY) if seconds[1:].max(initial=0) < DAY else seconds


def _kind(texts: list[str]) -> str:
    """Only other dates than ISO's need pandas, which the light install lacks."""
    sample = texts[:: 1 + len(texts) // 50] + texts[-1:]
    if not all(map(_DIGITS_OF_A_DATE.fullmatch, sample)):
        if texts[0].isalpha() or _COUNTED.fullmatch(texts[0]) or parse_value(texts[0]) is not None:
            return NUMBER
        if CLOCK_TIME.fullmatch(texts[0]):
            return CLOCK
    return DATE if np.isnan(list(map(_iso_seconds, sample))).any() else ISO


def _clock_seconds(text: str) -> float:
    """Reads 9:30, 9:30:15.5 and 9 pm. With a fraction, 9:30.5 is minutes and seconds."""
    if not (match := CLOCK_TIME.fullmatch(text)) or not (match[2] or match[5]) or len(text) > 30:
        return np.nan
    hours = int(match[1]) % 12 + 12 * (match[5].lower() == "p") if match[5] else int(match[1])
    seconds = 3600 * hours + 60 * int(match[2] or 0) + int(match[3] or 0)
    return (seconds / 60 if match[4] and not match[3] else seconds) + float("0." + (match[4] or ".0")[1:])


def _iso_seconds(text: str) -> float:
    with suppress(ValueError):
        if re.match(r"\d{4}-|\d{8}(T|$)", text):
            moment = datetime.fromisoformat(text.upper())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return np.nan


def _dates(cells: list[str]) -> dict[bool | None, np.ndarray]:
    """Returns the seconds for each order of day and month that fits all cells. pandas would choose cell by cell."""
    import pandas as pd

    codes, unique = pd.factorize(pd.Series(cells, dtype=object).str.upper())
    texts = pd.Series(unique, dtype=object).replace(_RESPELLINGS, regex=True)
    if texts.str.match(r"-?\d+ DAYS?,? \+?\d+:").any():
        return {None: pd.to_timedelta(texts.str.lower(), errors="coerce").dt.total_seconds().to_numpy()[codes]}
    zones = texts.str.extract(r"(?<=:\d\d)(?: ?[AP]M)?( (?!SAT|OCT|SEPT|GMT)[A-Z]{2,3}T)(?= \d{4}$|$)")[0]
    if zones.nunique(dropna=False) == 1 and zones.notna().all():
        texts = texts.str.replace(zones[0], "")  # pandas does not know PST, but one zone cannot change the order
    texts = texts.where(texts.str.contains(_WHOLE_DATE) & zones.isna().eq(zones.nunique() != 1), "no date")
    dates = [match for match in map(_SHORT_DATE.search, texts) if match]
    fits = [first for first, month in ((True, 3), (False, 1)) if all(int(date[month]) <= 12 for date in dates)]
    firsts, lasts = ({date[part] for date in dates} for part in (1, 4))
    if dates and max(map(len, lasts)) == 2 and (dates[0][2] == "-" or len(lasts) > len(firsts)):  # it may be the day
        fits = []
    readings = {}
    for day_first in fits[: 1 if any(date[2] == "." for date in dates) else 2] if dates else [None]:
        spelled = texts.str.replace(_SHORT_DATE, r"\3/\1/\4" if day_first else r"\1/\3/\4", regex=True)
        moments = pd.to_datetime(spelled, format="mixed", utc=True, errors="coerce")
        seconds = (moments.dt.as_unit("us") - pd.Timestamp("1970", tz="UTC").as_unit("us")).dt.total_seconds()
        readings[day_first] = seconds.to_numpy()[codes]
    return readings or {None: np.full(len(cells), np.nan)}


def _day_first(readings: dict, groups: np.ndarray, known: bool | None, where: Callable[[int], str]) -> bool | None:
    """Of two readings that give the same order, it takes the one in which the rows lie closer together."""
    if len(readings) == 1 or known is not None:
        return known if known in readings else next(iter(readings))
    order, other = (np.lexsort((values, groups)) for values in readings.values())
    if len(moved := order[order != other]):
        cause = "the day or the month may come first, and the order of the rows depends on which"
        raise InputError(f"{where(moved.min())}: {cause}; save dates as 2024-12-31, or {IN_FILE_ORDER}")
    return min(readings, key=lambda first: np.ptp(readings[first]))
