"""A live stream gives the windows that its rows give in a file."""

import itertools
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tattention_runtime.classification.live import live_windows
from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.schema import Layout, Schema
from tattention_runtime.data.series.stream import Stream
from tattention_runtime.errors import InputError
from tests.data.helpers import model, read

MODEL = model(["x", "y"])


def steps(text, **layout):
    return list(Stream("stream", text.splitlines(keepends=True), Layout(**layout), MODEL))


def live(lines, schema):
    return live_windows(Stream("stream", lines, Layout(), model(len(schema.channels), schema)), schema, False)


@pytest.mark.parametrize(
    ("text", "layout", "times"),
    [
        ("1.5,2\n\n3,\n", {}, [None, None]),
        ("1.5,2,\r\n3,,\r\n", {}, [None, None]),
        ("1.5,2;\n3,;\n", {}, [None, None]),
        (" 1.5  2\n3 nan", {}, [None, None]),
        ("\ufeffY;Time (s);X;label\n2;0,1;1,5;a\nY;Time (s);X;label\n;0,2;3;a\n", {}, ["0,1", "0,2"]),
        ("Booting the logger...\nleft\ty\n1.5\t2\n3\tNA\n", {"renamed_columns": ["left=x"]}, [None, None]),
        ("09:00,1.5,2,a\n09:01,3,?,b\n", {"time_column": "1", "label_column": "last"}, ["09:00", "09:01"]),
        ("2,7,1.5\n,8,3\n", {"column_names": "y,time,x"}, ["7", "8"]),
    ],
)
def test_forms(text, layout, times):
    found = steps(text, **layout)
    assert_array_equal([step.values for step in found], [[1.5, 2], [3, math.nan]])
    assert [step.stamp for step in found] == times


def test_ids_and_an_empty_stream():
    assert [step.id for step in steps("id,x,y\na,1,2\nb,3,4\n")] == ["a", "b"]
    assert steps("\n") == steps("x,y\n") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n", "has the columns '1', '2', '3', but the model takes 2"),
        ("left,right\n1,2\n3,4\n", "no channel 'x'.*--rename-column"),
        ("x,y,y\n", "2 columns are named 'y'"),
    ],
)
def test_a_stream_that_does_not_fit_the_model_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        steps(text)


@pytest.mark.parametrize(
    "bad", ["3", "3,1", "3,ERR,1", "3,inf,1", "3,0.\udcff5,1", "3,1,13,1,1", "x?,1,1", "x3,1,1", ",1,1", "\0\0"]
)
def test_a_garbled_row_is_counted_and_skipped(bad, caplog):
    rows = [f"{step},{step % 3},1" for step in range(9)]
    found = list(live(["time,x,y", *rows[:3], bad, *rows[4:]], Schema(channels=["x", "y"], window=4, stride=4)))
    assert [one.spans[0].times for one in found] == [("0", "4"), ("5", "8")]
    assert "line 5" in caplog.text
    assert "skipped 1 garbled row(s)" in caplog.text


def test_devices_that_an_unknown_column_names_are_not_mixed():
    schema = Schema(form="long", channels=["x"], window=4, stride=4)
    lines = ["time,unit,x", *(f"{step},{'AB'[step % 2]},{step % 3}" for step in range(9))]
    with pytest.raises(InputError, match="does not know 'unit'; pass --id-column"):
        next(live(lines, schema))


def rows_of(random, rates, restarts=False, gaps=False, ticks=None):
    """A recording whose sensors have these rates, in the order in which its rows are sent."""
    parts = []
    for start, sensor in itertools.product(range(1 + restarts), range(len(rates))):
        time = (np.arange(6 * rates[sensor]) + random.uniform(0, 0.1, 6 * rates[sensor])) / rates[sensor]
        time = np.delete(time + 100 * (gaps and time > 3.3), random.integers(20, len(time) - 20, 3))
        columns = {"time": time.round(4) if ticks is None else (time * ticks).round(), "start": start, "sent": time}
        parts.append(pd.DataFrame(columns | {"sensor": "ag"[sensor], "x": random.normal(size=len(time)).round(3)}))
    return pd.concat(parts).sort_values(["start", "sent"], kind="stable").drop(columns=["start", "sent"])


def delayed(frame, random):
    """Single rows and packets come late, but not the first or the last of a clock."""
    order, time = np.arange(len(frame), dtype=float), frame.time.to_numpy()
    for row in range(30, len(frame) - 30, 37):
        if (np.diff(time[row - 25 : row + 25]) >= 0).all():
            order[row : row + random.integers(1, 6)] += random.integers(2, 16)
    return frame.iloc[order.argsort(kind="stable")]


@pytest.mark.parametrize(
    ("trained", "new", "ticks"),
    [
        ((50,), (50,), None),
        ((50,), (120,), None),
        ((50,), (20,), None),
        ((25, 50), (20, 100), None),
        ((50,), (50,), 50),
        ((50, 50), (50, 50), 50),
    ],
)
@pytest.mark.parametrize(("seed", "stride"), [(0, 40), (1, 15), (2, 70)])
def test_devices_in_turn_with_late_rows_gaps_and_restarts_give_the_windows_of_a_file(
    trained, new, ticks, seed, stride, tmp_path
):
    random = np.random.default_rng(seed)
    table = rows_of(random, trained, ticks=ticks).assign(id="p", label="a").to_csv(index=False)
    schema = read(tmp_path / "a.csv", table, window=40, stride=stride).schema
    devices = [
        rows_of(random, new, restarts=name == "p", gaps=name == "q", ticks=ticks).assign(id=name) for name in "pq"
    ]

    def in_turn(frames):
        return pd.concat([one.reset_index(drop=True) for one in frames]).sort_index(kind="stable").to_csv(index=False)

    def from_file(text):
        return cut_windows(read(tmp_path / "b.csv", text, model(len(trained), schema)), False, False)

    text = in_turn([delayed(one, random) for one in devices])
    streamed = sorted(live(text.splitlines(), schema), key=lambda one: one.ids)
    for whole in (from_file(text), from_file(in_turn(devices))):
        assert len(whole) > 10
        assert [(one.ids[0], *one.spans[0][1:]) for one in streamed] == [
            (id_, *span[1:]) for id_, span in zip(whole.ids, whole.spans, strict=True)
        ]
        assert_allclose([one.inputs[0] for one in streamed], whole.inputs, atol=1e-9)


def test_a_window_comes_with_its_last_row_and_no_more_is_kept():
    counter = itertools.count()
    lines = itertools.chain(["time,x,y"], (f"{number / 50:.2f},{number % 7},0" for number in counter))
    schema = Schema(channels=["x", "y"], period=0.02, time_unit=1.0, window=20, stride=300)
    windows = live(lines, schema)
    assert (next(windows).spans[0].end, next(counter)) == (20, 20)
    tracemalloc.start()
    try:
        sizes = [tracemalloc.get_traced_memory()[0] for _ in itertools.islice(windows, 5)]
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 30_000, "900 rows would take five times that"
