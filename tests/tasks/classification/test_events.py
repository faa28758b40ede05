"""Windows joined into events: the smoothing, files against streams, the command and the picture."""

import gc
import json
import shutil
import subprocess
import sys
from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import tattention_runtime
from modeling_tattention import EventFinder
from tattention_cli.main import build_parser
from tattention_runtime.classification import event_picture
from tattention_runtime.classification.events import smoothing_for
from tattention_runtime.classification.joining import TWO_CLASS_COST, Joiner
from tattention_runtime.classification.labeller import Labeller
from tattention_runtime.classification.smoothing import Smoother
from tattention_runtime.classification.windows import Rows
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from tattention_runtime.data.series.schema import Schema
from tattention_runtime.data.series.stored import as_stored
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
from tests.support.exports import EXPORTS
from tests.tasks.classification.test_classifier import train
from tests.tasks.classification.test_recordings import RATES, SMALL, rows_of, streamed, write


def decisions(evidence, cost, lag=None):
    smoother, states = Smoother(cost), []
    for step, row in enumerate(evidence, 1):
        smoother.add(row)
        if lag is not None:
            states += smoother.decide(lag)
            assert step - lag <= len(states) <= step
    return states + smoother.finish()


@pytest.mark.parametrize("cost", [0, 0.4, 1.5, 30])
def test_the_path_is_the_best_of_all(cost):
    random = np.random.default_rng(0)
    for steps, states in product((1, 2, 7), (1, 2, 3, 3, 3)):
        evidence, paths = random.normal(size=(steps, states)), np.array(list(product(range(states), repeat=steps)))
        totals = evidence[np.arange(steps), paths].sum(1) - cost * (np.diff(paths) != 0).sum(1)
        assert decisions(evidence, cost) == decisions(evidence, cost, lag=steps) == paths[totals.argmax()].tolist()


@pytest.mark.parametrize("lag", [0, 1, 5])
def test_weak_evidence_adds_up_under_any_lag(lag):
    states = decisions(np.repeat([[0.3, 0], [0, 0.3]], 40, axis=0), 3, lag)
    assert states == sorted(states)
    assert 40 <= states.index(1) <= 56


def test_a_sure_step_is_decided_before_its_lag_is_over():
    smoother = Smoother(3)
    smoother.add(np.array([0, -1.0]))
    assert smoother.decide(100) == []
    smoother.add(np.array([0, -5.0]))
    assert smoother.decide(100) == [0, 0]


def joined(results, window=10, stride=10, cost=TWO_CLASS_COST):
    joiner = Joiner(smoothing_for(window, stride, cost, None))
    placed = [one | {"start": at * stride, "end": at * stride + window} for at, one in enumerate(results)]
    events = [event for one in placed for event in joiner.add(one, Rows(0, None))] + joiner.finish()
    return sorted((one["start"], one["end"], one["label"]) for one in events if one["end"])


def says(b, **more):
    return {"label": "ab"[b > 0.5], "probabilities": {"a": 1 - b, "b": b}} | more


@pytest.mark.parametrize("stride", [10, 2, 1])
def test_a_short_event_needs_strong_evidence_at_any_stride(stride):
    def with_one(chance):
        around = [says(0.05)] * (40 // stride)
        return joined([*around, *[says(chance)] * (10 // stride), *around], stride=stride)

    assert [event[2] for event in with_one(0.9)] == ["a"]
    start = 40 + (10 - stride) // 2  # the middle of the overlap
    assert with_one(0.999) == [(0, start, "a"), (start, start + 10, "b"), (start + 10, 100 - stride, "a")]
    assert joined([says(0.0), says(1.0)], stride=15) == [(0, 10, "a"), (15, 25, "b")]


def test_unknown_is_a_state_whose_evidence_grows_with_novelty():
    def labels(*novelties):
        return [event[2] for event in joined([says(0.01, novelty=one) for one in (0.5, 0.5, *novelties, 0.5, 0.5)])]

    assert labels(1.1) == labels(1.1, 1.1) == ["a"]
    assert labels(3) == labels(np.inf) == labels(*[1.2, 1.2, 0.95] * 3) == ["a", "unknown", "a"]
    flickering = [says(chance, novelty=0.99) for chance in (0.1, 0.9) * 10]
    assert "unknown" not in [event[2] for event in joined(flickering)]
    detector = [{"label": "normal", "probabilities": {"normal": 1.0}, "novelty": one} for one in (0, 0.6, 4, 4, 0.6)]
    assert joined(detector) == [(0, 20, "normal"), (20, 40, "unknown"), (40, 50, "normal")]
    named = [{"label": "unknown", "probabilities": {"a": 0.01, "unknown": 0.99}, "novelty": 0.3}]
    assert joined(named) == [(0, 10, "unknown")]


def test_each_of_several_labels_has_its_own_events():
    chances = zip([1, 1, 0.4, 1, 0, 0], [0, 0, 1, 1, 1, 1], strict=True)
    results = [{"labels": [], "probabilities": {"a": a, "b": b}} for a, b in chances]
    assert joined(results) == [(0, 40, "a"), (20, 60, "b")]
    results = [one | {"novelty": 5 if at == 5 else 0.5} for at, one in enumerate(results)]
    assert joined(results) == [(0, 40, "a"), (20, 50, "b"), (50, 60, "unknown")]


class Levels(Labeller):
    """Its classes are the levels 0, 1 and 2 of one channel, at 10 Hz."""

    config = channel_names = None

    def __init__(self, **fields):
        schema = Schema("long", "label", time=["time"], channels=["x"], sensors=[[0]], time_unit=1.0, period=0.1)
        layout = as_stored(Schema(**vars(schema) | fields.pop("schema", {})))
        usual = {"problem_type": SINGLE_LABEL, "id2label": ["low", "mid", "high"], "num_labels": 3, "vocab_size": None}
        usual |= {"window_length": 10, "window_stride": 10}
        self.config = SimpleNamespace(input_size=1, data_layout=layout, **usual | fields)
        self.channel_names = ["x"]

    def raw_outputs(self, examples):
        return np.array([4 - 12 * abs(np.nanmean(one) - np.arange(3)) for one in examples.inputs]), None


def finder(fields=None, **options):
    class Finder(EventFinder):
        def _load(self, model, device):
            return Levels(**fields or {})

    return Finder("levels", **options)


def levels(bouts, first="", start=0.0, step=0.1):
    values = np.repeat(*zip(*bouts, strict=True)).tolist()
    return [f"{first}{start + at * step:.2f},{value}" for at, value in enumerate(values)]


def places(events):
    return [(one["start"], one["end"], one["label"]) for one in events]


def ended(events):
    return sorted((one for one in events if one["end"]), key=lambda one: (one.get("id"), one["start"]))


@pytest.mark.parametrize("stride", [10, 4, 15])
@pytest.mark.parametrize("step", [0.1, 0.04])
@pytest.mark.parametrize("later", [50, -50])
def test_no_event_spans_a_gap_or_a_new_start_of_the_clock(stride, step, later, tmp_path):
    for before in (200, 203):  # the gap falls between two windows, or into one
        rows = levels([(0, before)], start=100, step=step) + levels([(0, 200)], start=100 + later, step=step)
        events = finder(stride=stride).find(write(tmp_path / "a.csv", rows, "time,x"))
        assert len(events) == 2
        assert events[0]["end"] <= before <= events[1]["start"]
        assert ended(finder(stride=stride).stream(["time,x", *rows])) == events


@pytest.mark.parametrize(("stride", "step"), [(10, 0.1), (3, 0.1), (14, 0.1), (2, 0.25), (5, 0.04)])
def test_devices_in_turn_get_the_events_of_their_file_if_the_delay_is_long(stride, step, tmp_path):
    random, devices = np.random.default_rng(stride), []
    for name in "ab":
        bouts = [(round(random.uniform(0, 2), 2), round(random.uniform(0.8, 4) / step)) for _ in range(8)]
        bouts[4] = np.nan, round(4 / step)  # the windows in here are left out
        devices.append(levels(bouts, f"{name},", step=step))
    packets = [rows[at : at + 25] for at in range(0, 800, 25) for rows in devices]
    rows = [row for packet in packets for row in packet]
    events = finder(stride=stride).find(write(tmp_path / "a.csv", rows, "id,time,x"))
    told = list(finder(stride=stride, delay="1h").stream(["id,time,x", *rows]))
    assert ended(told) == events
    for name, own in zip("ab", devices, strict=True):
        mine, times = [one for one in events if one["id"] == name], [row.split(",")[1] for row in own]
        assert len(mine) > 2
        assert all(one["start"] < one["end"] <= other["start"] for one, other in pairwise(mine))
        assert all((one["start_time"], one["end_time"]) == (times[one["start"]], times[one["end"] - 1]) for one in mine)
        expected = [(one["start"], end, one["label"]) for one in mine for end in (None, one["end"])]
        assert places(one for one in told if one["id"] == name) == expected
    short = finder(stride=stride, delay=stride)
    assert ended(short.stream(["id,time,x", *rows])) == short.find(tmp_path / "a.csv")


def test_subjects_share_no_event_and_labels_are_not_read(tmp_path):
    rows = [f"{subject},{row}" for subject in "pq" for row in levels([(0, 30), (2, 30), (0, 30)], "1,")]
    events = finder().find(write(tmp_path / "a.csv", rows, "subject,id,time,x"))
    assert places(events) == [(0, 30, "low"), (30, 60, "high"), (60, 90, "low")] * 2
    assert [one["subject"] for one in events] == [*"pppqqq"]
    misled = [f"{row},{['mid', 'other', ''][at // 7 % 3]}" for at, row in enumerate(rows)]
    assert finder().find(write(tmp_path / "b.csv", misled, "subject,id,time,x,label")) == events


def test_a_stream_keeps_its_delay_and_ends_its_events_when_interrupted():
    sent = []

    def lines():
        for line in ["time,x", *levels([(0.5, 100)])]:  # two classes are tied for ever
            sent.append(line)
            yield line
        raise KeyboardInterrupt

    events = finder(delay="3s").stream(lines())
    assert places([next(events)]) == [(0, None, "low")]
    assert len(sent) == 1 + 10 + 30
    assert places([next(events)]) == [(0, 100, "low")]
    with pytest.raises(KeyboardInterrupt):
        next(events)


def test_a_delay_of_two_strides_is_not_lost_to_rounding(caplog):
    caplog.set_level("INFO")
    with pytest.raises(InputError):
        next(finder({"schema": {"period": 0.0497}}, window="5s", delay="10s").stream([]))
    assert "at most 10.04 s" in caplog.text


def test_a_stream_ends_the_events_of_silent_devices_and_forgets_them(monkeypatch):
    monkeypatch.setattr("tattention_runtime.classification.live.MOST_DEVICES", 3)
    events = finder().stream(["id,time,x", *(row for name in range(20) for row in levels([(1, 20)], f"d{name},"))])
    assert next(one for one in events if one["id"] == "d12" and one["end"])["end"] == 20
    assert sum(type(one) is Joiner and one._last is not None for one in gc.get_objects()) <= 5


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"vocab_size": 9}, {}, "reads text"),
        ({"problem_type": REGRESSION}, {}, "predicts numbers"),
        ({"window_length": None, "series_length": 30}, {}, "whole series: pass --window, such as .* 30"),
        ({"schema": {"time_unit": None}}, {"delay": "5s"}, "not known in seconds"),
        ({}, {"delay": -1}, "--delay must be"),
        ({}, {"change_cost": float("nan")}, "--change-cost must be"),
    ],
)
def test_what_can_have_no_events_is_refused(fields, options, cause):
    with pytest.raises(InputError, match=cause):
        finder(fields, **options)


def test_the_picture_has_the_true_found_and_wrong_stretches(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(event_picture, "save_picture", lambda figure, *_, **__: figures.append(figure))

    def bars(colour):
        axes = figures[-1].axes[-1]
        drawn = (one for one in axes.collections if list(map(to_hex, one.get_facecolor())) == [colour])
        boxes = [path.get_extents() for one in drawn for path in one.get_paths()]
        return sorted((box.x0, box.x1, axes.get_yticklabels()[round(box.y0)].get_text()) for box in boxes)

    rows = levels([(0, 30), (2, 30)]) + levels([(2, 30)], start=60)
    labels = np.repeat(["LOW", "$new$", "high", ""], [25, 5, 50, 10])
    data = write(
        tmp_path / "a.csv", [f"a,{row},{one}" for row, one in zip(rows, labels, strict=True)], "id,time,x,label"
    )
    finder().plot(data, tmp_path / "a.png")
    assert bars(event_picture.TRUE) == [(0, 25, "low"), (25, 30, "$new$"), (30, 80, "high")]
    assert bars(event_picture.FOUND) == [(0, 30, "low"), (30, 60, "high"), (60, 90, "high")]
    assert bars(event_picture.WRONG) == [(25, 30, "low")]
    assert [line[0, 0] for line in figures[-1].axes[0].collections[-1].get_segments()] == [60]
    finder().plot(write(tmp_path / "b.csv", rows, "time,x"), tmp_path / "a.png", rows=slice(10, 40))
    assert bars(event_picture.FOUND) == [(10, 30, "low"), (30, 40, "high")]
    assert bars(event_picture.TRUE) == bars(event_picture.WRONG) == []
    both = [f"{row},{'low|high' if at < 20 else 'high'}" for at, row in enumerate(rows)]
    finder({"problem_type": MULTI_LABEL}).plot(write(tmp_path / "c.csv", both, "time,x,label"), tmp_path / "a.png")
    assert bars(event_picture.TRUE) == [(0, 20, "low"), (0, 90, "high")]
    with pytest.raises(InputError, match="no recording 'b'; it has 'a'"):
        finder().plot(data, tmp_path / "a.png", "b")
    with pytest.raises(InputError, match="has 90 rows"):
        finder().plot(data, tmp_path / "a.png", rows=slice(90, None))


def test_the_command_on_a_file_a_stream_and_an_export(tmp_path, monkeypatch):
    model = tmp_path / "model"
    train(write(tmp_path / "train.csv", rows_of([*RATES] * 3)), model, "--window", 20, *SMALL)
    data = write(tmp_path / "new.csv", rows_of(["run", "sit"], 1, 80, "=a,"), "id,time,x,y,label")
    first, second = "'=a\t0.00\t1.58\trun", "'=a\t1.60\t3.18\tsit"
    assert run("classify", model, data, "--events").out.splitlines() == [first, second]
    live = streamed(monkeypatch, data.read_bytes(), model, "-", "--events")
    assert live.out.splitlines() == ["'=a\t0.00\t\trun", first, "'=a\t1.60\t\tsit", second]
    assert "at most 0.8 s" in live.err
    events = [json.loads(line) for line in run("classify", model, data, "--events", "--json").out.splitlines()]
    assert (places(events), events[0]["windows"]) == ([(0, 80, "run"), (80, 160, "sit")], 4)
    assert EventFinder(model).find(data) == events
    assert places(EventFinder(model).find(pd.read_csv(data))) == places(events)
    assert_refused(run("classify", model, data, "--delay", 0), "are for --events")
    assert run("plot", "events", model, "--data", data, "--rows", ":100", "--output", tmp_path / "a.svg").status == 0
    assert "2 event(s) found, 2 true" in (tmp_path / "a.svg").read_text()

    exported = shutil.copytree(EXPORTS / "v1-reservoir", tmp_path / "exported")
    bare = write(tmp_path / "bare.csv", [row[5:].rpartition(",")[0] for row in rows_of(["run"])], "1,2")
    found = tattention_runtime.EventFinder(exported, window=20).find(bare)
    assert (found[0]["start"], found[-1]["end"]) == (0, 60)
    code = "import sys, tattention_cli.main as cli; sys.exit(cli.main() or 'torch' in sys.modules)"
    flags = ["classify", exported, bare, "--events", "--window", "20", "--json"]
    printed = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=True).stdout
    assert list(map(json.loads, printed.splitlines())) == found


def test_the_help_has_the_default_cost(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["classify", "--help"])
    assert f"(default: {TWO_CLASS_COST:g} + ln(classes - 1))" in " ".join(capsys.readouterr().out.split())
