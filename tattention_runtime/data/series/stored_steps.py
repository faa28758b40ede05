"""The order in which readings 1 to 3 took a wide table's steps. It never changes, and no new model uses it.

Their models did not store that order, so it has to follow from the header as it did then. Each name is split into text
and numbers by turns: "x_q1 2024" has numbers at the places 1 and 3, and `places[1]` is what each name has at place 1.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import parse_value
from tattention_runtime.data.tables.table import fold_name
from tattention_runtime.errors import InputError

from .times import read_times

Places = list[tuple[str, ...]]

CLOCK = r"\d\d?(?::\d\d){1,2}(?:[.,]\d+)?(?: ?[ap]m|z|[+-]\d\d:\d\d)?|\d\d? ?[ap]m(?![a-z])"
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
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_RANKS = {
    name[:end]: at for names in (ENGLISH_MONTHS, _DAYS) for at, name in enumerate(names.split()) for end in (3, 4, 9)
}
_MONTH_OR_DAY = rf"(?<![a-z])(?:{'|'.join(_RANKS)})(?![a-z])"
# A date or a time of day counts as one number, or its parts would be taken for channels.
_NUMBER = rf"\d+[/.-]\d+[/.-]\d+(?:[ t](?:{CLOCK}))?|{CLOCK}|\d+(?:[.,]\d+)?"
_UNIT = "(f?y|[qmwdh]|[ck]w|(yr|year|qtr|quarter|mo|month|wk|week|day|hr|hour|min|minute)s?|uhr|[月日时時周週])"
_UNIT_BEFORE, _UNIT_AFTER = re.compile(rf"(?<![a-z]){_UNIT}[\W_]?$"), re.compile(rf" ?{_UNIT}(?![a-z])")
_YEAR = re.compile(r"(19|20)\d\d")
# Days as 31.12, months as 12-24 or 122024, trimesters and seasons. Their numbers would be misread, so none are sorted.
_IN_FILE_ORDER = re.compile(
    r"(0[1-9]|[12]\d|3[01])\.(0[1-9]|1[0-2])\.?|(0[1-9]|1[0-2])(-[12]\d|20\d\d)"
    r"|(t[1-4]|[1-4]t|spring|summer|autumn|fall|winter)[ _/-]?(19|20)\d\d"
)
_STEP_WORD = re.compile(r"(^|[\W_])(t|time|step)[\W_]?$")


def stored_steps(names: list[str], reading: int, count: int | None) -> dict[str, list[str]]:
    """Each channel's columns in the order of time, from names such as t1, x_1 or Q4 2023. Nothing if they have none."""
    folded = list(map(fold_name, names))
    spellings = respelled(folded) if reading > 2 else folded
    if spellings == folded or len(set(spellings)) < len(names):
        spellings = names
    originals = dict(zip(spellings, names, strict=True))
    channels = {key: [originals[name] for name in own] for key, own in _channels(spellings, by_calendar=True).items()}
    if reading == 1:
        plain = _channels(names, by_calendar=False) or {"": names}
        return max(plain, channels, key=lambda one: (len(one) == count, sum(map(len, one.values()))))
    return max(channels, {"": names}, key=lambda one: len(one) == count) if count else channels


def _channels(names: list[str], by_calendar: bool) -> dict[str, list[str]]:
    """The first reading was not `by_calendar`: it took quarters and months for channels, and sorted weeks and hours."""
    dated = [name for name in names if by_calendar and _IN_FILE_ORDER.fullmatch(fold_name(name))]
    if len(dated) > max(2, len(names) * 0.8 - 1) and len(dated) == sum(name[-2:-1].isdigit() for name in names):
        return {"": dated}
    parts = _split(names, by_calendar)
    size, count = Counter(map(len, parts.values())).most_common(1)[0]
    if size == 1 or count < 2:
        return {}
    parts = {name: pieces for name, pieces in parts.items() if len(pieces) == size}
    places = list(zip(*parts.values(), strict=True))

    def likeness_to_time(at: int) -> tuple[bool, int, int]:
        return all(map(_STEP_WORD.search, places[at - 1])), len(set(places[at])), at

    steps = (by_calendar and _calendar_places(places)) or [max(range(1, size, 2), key=likeness_to_time)]
    channels = defaultdict(list)
    for name, pieces in parts.items():
        inside = [pieces[at] for at in range(steps[0], steps[-1], 2) if at not in steps]
        channel = "".join([_STEP_WORD.sub("", "".join(pieces[: steps[0]])), *inside, *pieces[steps[-1] + 1 :]])
        channels[channel.strip(" _-−+.")].append(name)
    is_one_each = by_calendar and len(channels) == len(parts) and len(set(places[steps[0]])) > 1
    are_months = by_calendar and len(channels) == 12 and all(map(_YEAR.fullmatch, places[steps[0]]))
    if is_one_each or (are_months and any(channel.startswith(("jan", "ene", "gen")) for channel in channels)):
        return {"": list(parts)}  # spans such as 0-10, 10-20, or months in another language
    return {key: _in_order(own, [parts[name] for name in own], steps, by_calendar) for key, own in channels.items()}


def _split(names: list[str], by_calendar: bool) -> dict[str, list[str]]:
    def most_have(pattern: str) -> bool:
        found = [re.search(pattern, fold_name(name)) for name in names]
        return by_calendar and len({match[0] for match in found if match}) > 1 and are_most(found)

    if most_have(r"(?<![\d.])(0[1-9]|1[0-2])\.20\d\d$"):  # months, and no decimals
        return {name: re.split(r"(\d+)", fold_name(name)) for name in names}
    if None not in map(parse_value, names):
        return {name: ["", name, ""] for name in names}
    pattern = f"({_MONTH_OR_DAY}|{_NUMBER})" if most_have(_MONTH_OR_DAY) else f"({_NUMBER})"  # "sun" may be a channel
    if not by_calendar:  # "6 pm" is then a channel
        return {name: re.split(pattern.replace(CLOCK, r"\d\d?(?::\d\d){1,2}"), fold_name(name)) for name in names}
    return {name: re.split(pattern, fold_name(name).replace(".m.", "m")) for name in names}


def _has_unit(places: Places, at: int) -> bool:
    return all(map(_UNIT_BEFORE.search, places[at - 1])) or all(map(_UNIT_AFTER.match, places[at + 1]))


def _calendar_places(places: Places) -> list[int]:
    """The numbers that together tell a date or an hour. A lone "m1" or "q1" may as well be a channel."""
    numbers = range(1, len(places), 2)
    sure = {at for at in numbers if all(map(_YEAR.fullmatch, places[at])) or None in map(parse_value, places[at])}
    found = sure | {at for at in numbers if _has_unit(places, at)}
    ends_with_year = any(all(len(number) in (2, 4) for number in places[at]) for at in numbers[-2:])
    quarters = {at for at in numbers if places[at - 1][0].endswith("q")}
    found -= quarters - set(numbers[-2:]) if ends_with_year else quarters  # without one, they are joints or questions
    for left, right in pairwise(numbers):  # bare numbers beside those: 2023-01, Q1-21, 30 Jan, 1/30
        between = "".join(set(places[left + 1]))
        follows = left in found and not re.search("[a-z]", between) and (left in sure or between != "_")
        may_be_month = not re.search("[a-z]_?$", places[left - 1][0]) or {"12", "01"} <= set(places[left])
        precedes = right in sure and len(between) < 2 and may_be_month
        if between == "/" or follows or precedes:
            found |= {left, right}
    return sorted(found) if sure or len(found) > 1 else []


def _in_order(names: list[str], parts: list[list[str]], steps: list[int], by_calendar: bool) -> list[str]:
    """Where the names do not show the order for sure, it is the file's."""
    places = list(zip(*parts, strict=True))
    years = [at for at in steps if all(map(_YEAR.fullmatch, places[at]))]
    is_alphabetical, has_units = names == sorted(names), all(_has_unit(places, at) for at in steps)
    keys = [_ranks(places, at, may_be_negative=len(steps) == 1) for at in dict.fromkeys(years + steps)]
    if None in keys or not (len(steps) == 1 or (len(steps) == 2 and years) or (has_units and is_alphabetical)):
        return names
    if not by_calendar and not all(re.match(r"\d{4}-|[-+\d.,]+$", number) for number in places[steps[0]]):
        return names
    order = sorted(range(len(names)), key=lambda index: [key[index] for key in keys])
    # Hours run past midnight, and weeks and months into the next year.
    are_weeks_at_most = all(name.isdecimal() and float(name) <= 53 for name in names)
    is_cyclic = has_units or are_weeks_at_most or None in map(parse_value, places[steps[0]])
    is_turned = len(order) > 2 and order == [*range(order[0], len(order)), *range(order[0])]
    if is_turned and 1 < order[0] < len(order) - 1 and not all(map(_STEP_WORD.search, places[steps[0] - 1])):
        is_cyclic |= any(re.match(r"0\d", number) for number in places[steps[0]])  # 2300, 0000 or S52, S01
    is_meant = not is_alphabetical or re.search("12(:00)? ?a", names[order[0]].lower())  # 11pm, 12am, 1am is both
    is_sortable = re.search(r"\d{4}", names[0]) and not re.search(r"(?<!\d)0\d{3}(?!\d)", names[order[0]])
    if by_calendar and is_cyclic and is_turned and is_meant and not is_sortable:
        return names
    return [names[index] for index in order]


def _ranks(places: Places, at: int, may_be_negative: bool) -> Any:
    """None if the order is unknown."""
    if all(word in _RANKS for word in places[at]):
        return [_RANKS[word] for word in places[at]]
    sizes = [size for size in map(parse_value, places[at]) if size is not None]
    if len(sizes) < len(places[at]):
        return _time_ranks(places[at])
    # The dash is a hyphen in t-1, t-2, and a minus in t-2, t-1 and in t-1, t0.
    dashes = [text.endswith(("-", "−")) for text in places[at - 1]]
    is_minus = may_be_negative and (not all(dashes) or sizes == sorted(sizes, reverse=True))
    return [-size if is_minus and dash else size for size, dash in zip(sizes, dashes, strict=True)]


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
        dated = [text for text in texts if re.search(r"\d{4}$", text)]
        ranks = dict(zip(dated, _time_ranks(dated) or (), strict=False))
        return [f"t{ranks[text]}" if text in ranks else text for text in texts]
    return texts


def _time_ranks(texts: Sequence[str]) -> list[int] | None:
    dated = [f"2000-01-01 {text}" if re.fullmatch(CLOCK, text) else text for text in texts]
    with suppress(InputError):
        return np.unique(read_times(dated, str).values, return_inverse=True)[1].tolist()
    return None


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
