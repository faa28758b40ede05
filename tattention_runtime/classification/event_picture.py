"""The picture of a recording with its true and found events. Each label has a lane, so many need no colours."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tattention_runtime.classification.joining import UNKNOWN, Result
from tattention_runtime.classification.recordings import Recordings
from tattention_runtime.data.series.examples import Track, label_key
from tattention_runtime.data.series.labels import MULTI_LABEL, LabelSet, _names
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.plot import save_picture

MAX_CHANNELS, MAX_LANES, MAX_POINTS = 12, 40, 2000
TRUE, FOUND, WRONG, GAP = "#c9c9c9", "#1f66ad", "#e0521f", "#7a7a7a"

Runs = dict[str, list[tuple[int, int]]]  # the starts and ends of each label's events, by `label_key`


def save_events_plot(
    recording: Recordings,
    channels: Sequence[str] | None,
    labels: LabelSet,
    windows: list[Result],
    events: list[Result],
    rows: slice,
    path: Path,
) -> None:
    """Draws these `rows` of the only recording. The axis counts rows, so a gap takes no room and is a dashed line."""
    leads = [tracks[recording.timing.lead % len(tracks)] for tracks in recording.stretches[0]]
    total = sum(len(lead.times) for lead in leads)
    if len(shown := range(total)[rows]) < 2:
        raise InputError(f"{recording.name}: the recording has {total:,} rows, and --rows leaves fewer than two")
    truth, spellings = _true_events(leads, labels)
    found: Runs = defaultdict(list)
    for event in events:
        found[label_key(event["label"])].append((event["start"], event["end"]))
    truth, found = _within(truth, shown), _within(found, shown)
    names = {label_key(name): name for name in (*labels.names, *spellings, UNKNOWN)}
    names |= {label_key(name): name for name in labels.names}
    sizes = Counter({key: sum(b - a for runs in (truth, found) for a, b in runs.get(key, ())) for key in names})
    middles = defaultdict(list)  # of the windows that have each label
    for window in (one for one in windows if (one["start"] + one["end"]) // 2 in shown):
        for label in window["labels"] if "labels" in window else [window["label"]]:
            middles[label_key(label)].append((window["start"] + window["end"]) / 2)
    sizes.update({key: len(own) for key, own in middles.items()})
    longest = dict((+sizes).most_common(MAX_LANES))
    lanes, count = {key: name for key, name in names.items() if key in longest}, recording.inputs[0].shape[1]

    heights = [0.9] * min(count, MAX_CHANNELS) + [0.4 + 0.24 * len(lanes)]
    figure = Figure(figsize=(13, 1.4 + sum(heights)), layout="constrained")
    *signals, below = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for channel, axes in enumerate(signals):
        _draw_signal(axes, *_signal(recording, leads, channel), shown)
        axes.set_ylabel(one_line(channels[channel] if channels else channel + 1, 14), parse_math=False, size="small")
    has_errors = _draw_lanes(below, lanes, {*map(label_key, labels.names)}, truth, found, middles, shown)
    gaps = [row for row in _gaps(recording, leads) if shown.start < row < shown.stop]
    for axes in figure.axes:
        axes.vlines(gaps, 0, 1, GAP, "dashed", linewidth=0.8, transform=axes.get_xaxis_transform())
    _mark_times(below, leads, shown)

    title = f"{sum(map(len, found.values())):,} event(s) found"
    title += f", {sum(map(len, truth.values())):,} true" * bool(truth)
    title += f"; the {MAX_LANES} longest of {len(+sizes):,} labels" * (len(+sizes) > MAX_LANES)
    title += f"; the first {MAX_CHANNELS} of {count:,} channels" * (count > MAX_CHANNELS)
    figure.suptitle(f"{one_line((recording.ids or [Path(recording.name).name])[0], 80)}: {title}", parse_math=False)
    keys: list[Any] = [Patch(color=TRUE, label="true")] * bool(truth) + [Patch(color=FOUND, label="found")]
    keys += [Patch(color=WRONG, label="found, but wrong")] * has_errors
    keys += [Line2D([], [], color="black", marker=".", markersize=3, linestyle="", label="a single window's label")]
    keys += [Line2D([], [], color=GAP, linestyle="dashed", label="gap")] * bool(gaps)
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    save_picture(figure, path, dpi=110)


def _true_events(leads: list[Track], labels: LabelSet) -> tuple[Runs, list[str]]:
    """Returns the runs of each label in the labels' column, and how the file spells the labels."""
    cells = [cell for lead in leads for cell in ([None] * len(lead.times) if lead.labels is None else lead.labels)]
    texts = np.array(["" if cell is None else str(cell).strip() for cell in cells], object)
    edges = [0, *(np.flatnonzero(texts[1:] != texts[:-1]) + 1).tolist(), len(texts)]
    truth, spellings = defaultdict[str, list[tuple[int, int]]](list), dict[str, None]()
    for start, end in pairwise(edges):
        if texts[start] in ("", "?"):
            continue
        is_multi = labels.problem_type == MULTI_LABEL
        for name in _names(cells[start], MULTI_LABEL, f"row {start}") if is_multi else [texts[start]]:
            own, spellings[name] = truth[label_key(name)], None
            own.append((own.pop()[0] if own and own[-1][1] >= start else start, end))
    return truth, list(spellings)


def _within(runs: Runs, shown: range) -> Runs:
    cut = {key: [(max(a, shown.start), min(b, shown.stop)) for a, b in own] for key, own in runs.items()}
    return {key: kept for key, own in cut.items() if (kept := [(a, b) for a, b in own if a < b])}


def _signal(recording: Recordings, leads: list[Track], channel: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a channel's values, and where they lie among the rows of the fastest sensor."""
    sensor = next(at for at, own in enumerate(recording.timing.sensors) if channel in own)
    places, values, offset = [np.zeros(0)], [np.zeros(0)], 0
    for tracks, lead in zip(recording.stretches[0], leads, strict=True):
        track, rows = tracks[sensor % len(tracks)], offset + np.arange(len(lead.times), dtype=float)
        if len(rows):
            places.append(rows if track is lead else np.interp(track.times, lead.times, rows))
            values.append(track.values[:, channel])
        offset += len(rows)
    return np.concatenate(places), np.concatenate(values)


def _draw_signal(axes: Axes, places: np.ndarray, values: np.ndarray, shown: range) -> None:
    """A long signal is drawn as the band between its lowest and highest values, so that no spike is lost."""
    is_shown = (places >= shown.start) & (places < shown.stop)
    places, values = places[is_shown], values[is_shown]
    if len(values) <= 2 * MAX_POINTS:
        axes.plot(places, values, color="#333333", linewidth=0.6)
        return
    firsts = np.arange(MAX_POINTS) * len(values) // MAX_POINTS
    low, high = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
    axes.fill_between(places[firsts], low, high, color="#333333", linewidth=0.4)


def _draw_lanes(
    axes: Axes, lanes: dict[str, str], known: set[str], truth: Runs, found: Runs, middles: dict[str, Any], shown: range
) -> bool:
    """Returns whether a found event is wrong anywhere. `unknown` is right on a label that the model does not know."""

    def covered(*runs: list[tuple[int, int]]) -> np.ndarray:
        is_covered = np.zeros(len(shown), bool)
        for start, end in (run for own in runs for run in own):
            is_covered[start - shown.start : end - shown.start] = True
        return is_covered

    def draw(runs: Any, lane: int, height: float, colour: str) -> None:
        bars = [(start, end - start) for start, end in runs]
        axes.broken_barh(bars, (lane - height / 2, height), color=colour, linewidth=0.4)  # an edge keeps thin ones seen

    is_labelled, has_errors = covered(*truth.values()), False
    for lane, key in enumerate(lanes):
        right = [own for name, own in truth.items() if name == key or (key == UNKNOWN and name not in known)]
        is_wrong = covered(found.get(key, [])) & is_labelled & ~covered(*right)
        draw(truth.get(key, []), lane, 0.86, TRUE)
        draw(found.get(key, []), lane, 0.36, FOUND)
        edges = np.flatnonzero(np.diff(is_wrong, prepend=False, append=False))
        draw(shown.start + edges.reshape(-1, 2), lane, 0.36, WRONG)
        axes.plot(middles[key], np.full(len(middles[key]), lane + 0.33), ".", color="black", markersize=2)
        has_errors |= bool(is_wrong.any())
    axes.set_yticks(range(len(lanes)), [one_line(name, 24) for name in lanes.values()], parse_math=False, size="small")
    axes.set_ylim(max(1, len(lanes)) - 0.4, -0.6)
    axes.grid(axis="y", color="#eeeeee")
    axes.set_axisbelow(True)
    return has_errors


def _gaps(recording: Recordings, leads: list[Track]) -> Iterator[int]:
    """Yields each row that follows a gap or a new start of the clock."""
    offset = 0
    for lead in (lead for lead in leads if len(lead.times)):
        steps = np.diff(lead.times)
        usual = recording.timing.period_for(lead.times) or (np.median(steps[steps > 0]) if steps.any() else np.inf)
        yield from (offset, *(offset + 1 + np.flatnonzero(steps > usual * min(recording.timing.gaps))))
        offset += len(lead.times)


def _mark_times(axes: Axes, leads: list[Track], shown: range) -> None:
    """Each tick has its row's number, under its time as the file has it."""
    ticks = [int(row) for row in MaxNLocator(7, integer=True).tick_values(shown[0], shown[-1]) if int(row) in shown]
    stamps = None if leads[0].stamps is None else np.concatenate([lead.stamps for lead in leads])
    texts = [f"{row}" if stamps is None else f"{one_line(stamps[row], 26)}\nrow {row}" for row in ticks]
    axes.set_xticks(ticks, texts, parse_math=False, size="small")
    axes.set(xlim=(shown.start, shown.stop), xlabel="row" if stamps is None else "")
