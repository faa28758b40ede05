"""What joining windows into events gains, on new people's recordings whose activity changes.

    python scripts/studies/events.py WISDM --work FOLDER --json FILE

WISDM's clock jumps between activities, which would give the boundaries away. So each person's activities are cut to
10 to 90 s, shuffled, and spliced on one clock. The people form three groups, and each group is classified by a model
of the other two. The first group chooses the settings, by the mean of accuracy and event F1, and the table is of the
other two. The table has the product's default cost, and the line below it shows how other costs do.

Accuracy is the share of all rows that lie in an event of their own label. A true event is found by an event of its
label that shares at least half of their union. Short events last up to 25 s. The lag is the median time from a found
true event's start until that event is reported as begun.

FOLDER keeps the models and their windows' results, and a rerun takes them from there: give a new model an empty one.
If FILE exists, its results are only printed.
"""

import argparse
import gzip
import json
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tattention_runtime.classification.events import LIVE_DELAY, smoothing_for
from tattention_runtime.classification.joining import Joiner, default_cost
from tattention_runtime.classification.predict import classify
from tattention_runtime.classification.windows import Rows
from tattention_runtime.data.series.schema import Layout

RATE, WINDOW, FINE_STRIDE = 20, 100, 20  # rows each second, in a window, and from one saved window to the next
SHORTEST, SHORT, LONGEST = 10, 25, 90  # seconds of a bout
GROUPS = 3
STRIDES = (100, 20)
COSTS, VOTES = (2, 3, 4, 5, 6, 8, 10), (15, 20, 25, 30, 40, 50, 60, 80)  # the votes' spans are in seconds
DELAYS, DEFAULT_DELAY = (0, 5, 10, 20), LIVE_DELAY * WINDOW // RATE  # in seconds

Result = dict[str, Any]


class Event(NamedTuple):
    start: int
    end: int
    label: str
    reported: int | None = None  # the row at which a live method says that it has begun


class Recording(NamedTuple):
    truth: list[Event]
    windows: list[Result]


def read_people(folder: Path) -> dict[str, list[list[str]]]:
    """Returns each person's rows: subject, activity, time, x, y and z."""
    people = {}
    for path in sorted(folder.glob("data_*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            rows = [line.strip().rstrip(";").split(",") for line in file if line.strip()]
        people[rows[0][0]] = rows
    return people


def spliced(rows: list[list[str]], seed: int) -> list[list[str]]:
    """Returns a piece of each of a person's activities, in a random order, on one clock."""
    random, pieces = np.random.default_rng(seed), []
    bouts = [list(bout) for _, bout in groupby(rows, lambda row: row[1])]
    for index in random.permutation(len(bouts)):
        length = min(len(bouts[index]), int(random.integers(SHORTEST * RATE, LONGEST * RATE + 1)))
        first = random.integers(len(bouts[index]) - length + 1)
        pieces += bouts[index][first : first + length]
    return [[*row[:2], str(step * 10**9 // RATE), *row[3:]] for step, row in enumerate(pieces)]


def write(path: Path, rows: list[list[str]]) -> str:
    path.write_text("\n".join(["subject,activity,timestamp,x,y,z", *map(",".join, rows)]) + "\n")
    return str(path)


def classified(people: dict[str, list[list[str]]], group: int, work: Path) -> list[Recording]:
    """Returns the spliced recordings of a group, with what a model of all other people says of their windows."""
    own = {name: spliced(people[name], int(name)) for name in list(people)[group::GROUPS]}
    if not (saved := work / f"windows-{group}.json").exists():
        from modeling_tattention import train
        from modeling_tattention.tasks.classification.classifier import load_labeller

        others = write(work / "train.csv", [row for name, rows in people.items() if name not in own for row in rows])
        model = work / f"model-{group}"
        train("classifier", train=others, window=WINDOW, time_unit="ns", output=model, overwrite=True)
        data = write(work / f"spliced-{group}.csv", [row for rows in own.values() for row in rows])
        layout = Layout(time_unit="ns", stride=FINE_STRIDE)
        saved.write_text(json.dumps(classify(load_labeller(str(model), "cpu"), data, layout)))
    windows = json.loads(saved.read_text())
    return [
        Recording(runs([row[1] for row in rows]), [window for window in windows if window["subject"] == name])
        for name, rows in own.items()
    ]


def runs(labels: list[str]) -> list[Event]:
    edges = [0, *(at for at in range(1, len(labels)) if labels[at] != labels[at - 1]), len(labels)]
    return [Event(start, end, labels[start]) for start, end in pairwise(edges)]


def every(recording: Recording, stride: int) -> list[Result]:
    return [window for window in recording.windows if window["start"] % stride == 0]


def smoothed(recording: Recording, stride: int, cost: float, delay: int | None) -> list[Event]:
    """Returns the product's events. The `delay` is in seconds."""
    joiner = Joiner(smoothing_for(WINDOW, stride, cost, None if delay is None else delay * RATE))
    windows = every(recording, stride)
    told = [(event, window["end"]) for window in windows for event in joiner.add(window, Rows(0, None))]
    told += [(event, windows[-1]["end"]) for event in joiner.finish()]
    begun = {event["start"]: row for event, row in told if event["end"] is None and delay is not None}
    return [Event(one["start"], one["end"], one["label"], begun.get(one["start"])) for one, _ in told if one["end"]]


def voted(recording: Recording, stride: int, span: int, delay: int | None) -> list[Event]:
    """Gives each window the commonest label of `span` seconds of windows, and on a tie the nearest.

    The span is centred on the window, or ends `delay` seconds after it if that is earlier.
    """
    windows, count = every(recording, stride), max(1, span * RATE // stride)
    ahead = (count - 1) // 2 if delay is None else min((count - 1) // 2, delay * RATE // stride)
    labels = []
    for at in range(len(windows)):
        near = range(max(0, at + ahead + 1 - count), min(len(windows), at + ahead + 1))
        votes = Counter(windows[one]["label"] for one in sorted(near, key=lambda one: abs(one - at)))
        labels.append(votes.most_common(1)[0][0])
    edges = [0, *((one["end"] + other["start"]) // 2 for one, other in pairwise(windows)), windows[-1]["end"]]
    reported = [windows[min(len(windows) - 1, at + ahead)]["end"] for at in range(len(windows))]
    return [
        Event(edges[run.start], edges[run.end], run.label, None if delay is None else reported[run.start])
        for run in runs(labels)
    ]


def scores(recordings: list[Recording], method: Callable[[Recording], list[Event]]) -> Result:
    """No two events can both share half of their union with a true one, so matching needs no search."""
    right, found, matched, short, lags = 0, 0, 0, 0, []
    for recording in recordings:
        events = method(recording)
        found += len(events)
        for true, event in product(recording.truth, events):
            shared = min(true.end, event.end) - max(true.start, event.start)
            if true.label == event.label and shared > 0:
                right += shared
                if 2 * shared >= max(true.end, event.end) - min(true.start, event.start):
                    matched, short = matched + 1, short + (true.end - true.start <= SHORT * RATE)
                    lags += [] if event.reported is None else [(event.reported - true.start) / RATE]
    rows, true_ones = sum(one.truth[-1].end for one in recordings), sum(len(one.truth) for one in recordings)
    measures = {"accuracy": round(right / rows, 4), "f1": round(2 * matched / (found + true_ones), 4)}
    measures |= {"short_found": short}
    measures |= {"short": sum(true.end - true.start <= SHORT * RATE for one in recordings for true in one.truth)}
    return measures | {"events": found, "true": true_ones, "lag": round(statistics.median(lags), 2) if lags else None}


def study(args: argparse.Namespace) -> Result:
    args.work.mkdir(parents=True, exist_ok=True)
    people = read_people(args.wisdm)
    choosing, *others = (classified(people, group, args.work) for group in range(GROUPS))
    testing, rows = [recording for group in others for recording in group], []
    default = default_cost(len(choosing[0].windows[0]["probabilities"]))

    def merit(method: Callable[..., list[Event]], setting: float, *cases: tuple[int, int | None]) -> float:
        each = (scores(choosing, lambda one: method(one, stride, setting, delay)) for stride, delay in cases)  # noqa: B023
        return round(statistics.mean((one["accuracy"] + one["f1"]) / 2 for one in each), 4)

    by_cost = {cost: merit(smoothed, cost, *product(STRIDES, (None, DEFAULT_DELAY))) for cost in COSTS}
    for stride in STRIDES:
        methods = {"single windows": partial(voted, span=0, delay=0)}
        for delay, name in ((None, "file"), (DEFAULT_DELAY, f"live, {DEFAULT_DELAY} s")):
            span = max(VOTES, key=lambda span: merit(voted, span, (stride, delay)))
            methods[f"vote over {span} s, {name}"] = partial(voted, span=span, delay=delay)
        methods["events, file"] = partial(smoothed, cost=default, delay=None)
        methods |= {f"events, live, {delay} s": partial(smoothed, cost=default, delay=delay) for delay in DELAYS}
        for name, method in methods.items():
            rows.append({"method": name, "stride": stride // RATE} | scores(testing, partial(method, stride=stride)))
    sizes = {"people_choosing": len(choosing), "people_tested": len(testing), "change_cost": round(default, 2)}
    return sizes | {"merit_by_cost": by_cost, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wisdm", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/events"))
    parser.add_argument("--json", type=Path, default=Path("runs/events.json"))
    args = parser.parse_args()
    if not args.json.exists():
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(study(args), indent=1) + "\n")
    saved = json.loads(args.json.read_text())
    print(
        "| Method | Stride, s | Accuracy, % | Events | Event F1 | Short ones found | Lag, s |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for row in saved["rows"]:
        lag = "" if row["lag"] is None else f"{row['lag']:.1f}"
        cells = row["method"], row["stride"], f"{100 * row['accuracy']:.1f}", f"{row['events']:,}", f"{row['f1']:.2f}"
        print("|", " | ".join(map(str, (*cells, row["short_found"], lag))), "|")
    print("\nOf {true} true events, {short} are short.".format(**saved["rows"][0]), "The cost is", saved["change_cost"])
    print("The choosing group's mean of accuracy and event F1, by cost:", saved["merit_by_cost"])


if __name__ == "__main__":
    main()
