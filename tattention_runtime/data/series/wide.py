"""Finds the channels and the order of the steps in the names of a wide table's columns.

Each name is split into text and numbers by turns: "x_q1 2024" has numbers at the places 1 and 3.
`places[1]` is then what each of the names has at place 1.
"""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import parse_number
from tattention_runtime.data.tables.table import fold_name

from .examples import Expected
from .periods import ENGLISH_MONTHS, are_most, respelled
from .times import CLOCK, time_orders

Places = list[tuple[str, ...]]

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


def wide_channels(names: list[str], expected: Expected) -> dict[str, list[str]]:
    """Each channel's columns in the order of time, from names such as t1, x_1 or Q4 2023. Nothing if they have none."""
    folded = list(map(fold_name, names))
    spellings = respelled(folded) if expected.reading > 2 else folded
    if spellings == folded or len(set(spellings)) < len(names):
        spellings = names
    originals = dict(zip(spellings, names, strict=True))
    channels = {key: [originals[name] for name in own] for key, own in _channels(spellings, by_calendar=True).items()}
    if expected.reading == 1:
        plain = _channels(names, by_calendar=False) or {"": names}
        return max(plain, channels, key=lambda one: (len(one) == expected.channels, sum(map(len, one.values()))))
    return max(channels, {"": names}, key=lambda one: len(one) == expected.channels) if expected.channels else channels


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
    if None not in map(parse_number, names):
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
    sure = {at for at in numbers if all(map(_YEAR.fullmatch, places[at])) or None in map(parse_number, places[at])}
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
    is_cyclic = has_units or are_weeks_at_most or None in map(parse_number, places[steps[0]])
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
    sizes = [size for size in map(parse_number, places[at]) if size is not None]
    if len(sizes) < len(places[at]):
        orders = time_orders(places[at])
        return list(orders[0]) if all(np.array_equal(orders[0], order) for order in orders) else None
    # The dash is a hyphen in t-1, t-2, and a minus in t-2, t-1 and in t-1, t0.
    dashes = [text.endswith(("-", "−")) for text in places[at - 1]]
    is_minus = may_be_negative and (not all(dashes) or sizes == sorted(sizes, reverse=True))
    return [-size if is_minus and dash else size for size, dash in zip(sizes, dashes, strict=True)]
