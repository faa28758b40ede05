"""Finds the channels and the order of the steps in the names of a wide table's columns."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

from tattention_runtime.data.tables.number_cells import is_value
from tattention_runtime.data.tables.table import fold_name
from tattention_runtime.errors import InputError

from .times import CLOCK, read_times

_STEP_WORD = re.compile(r"(^|[\W_])(t|time|step)[\W_]?$")
_NUMBER = re.compile(r"(\d+[/.-]\d+[/.-]\d+(?:[ t][\d:]+)?|\d+(?::\d\d)+|\d+(?:[.,]\d+)?)")
# With these, the rest of a name is part of its time, and no channel.
_CALENDAR = re.compile(
    r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|[ap]\.?m|min|st|nd|rd|th)(?![a-z])"
    r"|(?<![a-z])(january|february|march|april|june|july|august|september|october|november|december)|fy ?\d"
    r"|\dq\d|q\d[ '-]\d\d|\d\d[ _-]?[qmw]\d|(?<![\d.])(19|20)\d\d(?!\d)|\d-\d|\d_?h\d|spring|summer|autumn|winter"
)
_PART_OF_A_TIME = re.compile(rf"\d|{_CALENDAR.pattern}")


def wide_steps(names: list[str]) -> dict[str, list[str]]:
    """Returns each channel's columns in the order of time, or nothing if the names do not number the steps.

    A stem with a number or a date, such as x_1, is sorted by that. Any other time, such as Q4 2023, keeps its place.
    """
    timed = [name for name in names if re.search(r"\d", name) or _CALENDAR.search(fold_name(name))]
    if len(timed) < 2:
        return {}
    if all(map(is_value, timed)):
        return {"": _by_time(timed, timed)}
    channels = _by_stem(timed)
    has_calendar = 2 * sum(bool(_CALENDAR.search(fold_name(name))) for name in timed) > len(timed)
    if channels and not (has_calendar and (len(channels) == 12 or any(map(_PART_OF_A_TIME.search, channels)))):
        return channels
    between = names[names.index(timed[0]) : names.index(timed[-1]) + 1]
    return {"": _by_time(between, between)} if 2 * len(between) > len(names) else {}


def _by_stem(names: list[str]) -> dict[str, list[str]]:
    """The step is the number that follows t or step, or else the most varied one. The rest of a name is its channel."""
    parts = {name: _NUMBER.split(fold_name(name)) for name in names}
    size = Counter(map(len, parts.values())).most_common(1)[0][0]
    parts = {name: pieces for name, pieces in parts.items() if len(pieces) == size > 1}
    places, channels = list(zip(*parts.values(), strict=True)), defaultdict(list)
    ranks = {at: (all(map(_STEP_WORD.search, places[at - 1])), len(set(places[at])), at) for at in range(1, size, 2)}
    at = max(ranks.values(), default=(0,))[-1]
    for name, pieces in parts.items():
        channels[(_STEP_WORD.sub("", "".join(pieces[:at])) + "".join(pieces[at + 1 :])).strip(" _-−+.#")].append(name)

    def ordered(own: list[str]) -> list[str]:
        """The dash is a hyphen in t-1, t-2, and a minus in t-2, t-1 and in t-1, t0."""
        times, dashes = [parts[name][at] for name in own], [parts[name][at - 1].endswith(("-", "−")) for name in own]
        is_minus = not all(dashes) or _by_time(own, times) == own[::-1]
        signed = ["-" * (is_minus and dash) + time for time, dash in zip(times, dashes, strict=True)]
        return _by_time(own, signed, may_wrap=not _STEP_WORD.search(parts[own[0]][at - 1]))

    found = {stem: ordered(own) for stem, own in channels.items() if len(own) > 1}
    return found if 2 * sum(map(len, found.values())) > len(parts) else {}


def _by_time(names: list[str], times: list[str], may_wrap: bool = True) -> list[str]:
    """Sorts the names if the `times` can be read, unless these only wrap round, as hours do at midnight."""
    with suppress(InputError):
        read = read_times([time.strip() for time in times], str, None if "," in times[0] else ".")
        order = read.values.argsort(kind="stable").tolist()
        is_turned = order == [*range(order[0], len(order)), *range(order[0])] and len(order) > 2
        if not (may_wrap and is_turned and (read.kind == CLOCK or (names != sorted(names) and not read.unit))):
            return [names[index] for index in order]
    return names
