"""Steps from a live stream."""

import itertools
import math
import tracemalloc

import pytest
from numpy.testing import assert_array_equal

from tattention_runtime.data.series.examples import Expected, Layout
from tattention_runtime.data.series.stream import read_steps
from tattention_runtime.errors import InputError

MODEL = Expected(channels=2, channel_names=["x", "y"])


def steps(text, **layout):
    return list(read_steps("stream", text.splitlines(keepends=True), Layout(**layout), MODEL))


@pytest.mark.parametrize(
    ("text", "layout", "times"),
    [
        ("1.5,2\n\n3,\n", {}, [None, None]),
        ("1.5,2,\r\n3,,\r\n", {}, [None, None]),
        (" 1.5  2\n3 nan", {}, [None, None]),
        ("\ufeffY;Time (s);X;label\n2;0,1;1,5;a\nY;Time (s);X;label\n;0,2;3;a\n", {}, ["0,1", "0,2"]),
        ("left\tright\n1.5\t2\n3\tNA\n", {}, [None, None]),
        ("09:00,1.5,2,a\n09:01,3,?,b\n", {"time_column": "1", "label_column": "last"}, ["09:00", "09:01"]),
    ],
)
def test_forms(text, layout, times):
    found = steps(text, **layout)
    assert_array_equal([step.values for step in found], [[1.5, 2], [3, math.nan]])
    assert [step.time for step in found] == times


def test_ids_and_an_empty_stream():
    assert [step.id for step in steps("id,x,y\na,1,2\nb,3,4\n")] == ["a", "b"]
    assert steps("\n") == steps("x,y\n") == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n", "has the columns '1', '2', '3', but the model takes 2"),
        ("y,z\n", "has the columns 'y', 'z'"),
        ("x,y,y\n", "2 columns are named 'y'"),
        ("1,2\n3\n", "line 2: 1 field"),
        ("x,y\n1,2\n3,oops\n", "line 3, column 'y': 'oops' is not a number"),
    ],
)
def test_faults(text, cause):
    with pytest.raises(InputError, match=cause):
        steps(text)


def test_no_line_is_read_ahead_or_kept():
    counter = itertools.count()
    stream = read_steps("stream", (f"{number},0\n" for number in counter), Layout(), MODEL)
    assert (next(stream).values[0], next(counter)) == (0, 1)
    tracemalloc.start()
    try:
        assert sum(1 for _ in itertools.islice(stream, 3000)) == 3000
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
