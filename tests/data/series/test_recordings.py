"""A long table read as recordings, with a label on each row."""

import math

import pytest
from numpy.testing import assert_array_equal

from tattention_runtime.data.series.examples import Expected
from tattention_runtime.errors import InputError
from tests.data.helpers import read

PER_STEP = Expected(per_step=True)
VALUES = [[0.5, 3], [-1.5, 1], [2.5, 4], [0.25, 1.5], [7.5, 9], [math.nan, math.nan]]
LABELS = ["sit", "sit", None, "walk", "walk", "sit"]


def table(header, first_cells):
    rows = zip(first_cells, VALUES, LABELS, strict=True)
    return header + "".join(f"{first}{x},{y},{label or ''}\n" for first, (x, y), label in rows)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("time", ["0.00", "0.02", "0.04", "0.06", "0.08", "0.10"]),
        ("time", ["7", "7", "7", "8", "8", "8"]),
        ("Timestamp", ["23:59:57", "23:59:58", "23:59:59", "00:00:00", "00:00:01", "00:00:02"]),
        ("elapsed_ms", ["0", "20", "41", "60", "85", "100"]),
    ],
)
def test_one_recording_keeps_its_times_as_text(name, times, tmp_path):
    examples = read(tmp_path / "a.csv", table(f"{name},x,y,activity\n", [f"{time}," for time in times]), PER_STEP)
    assert_array_equal(examples.inputs, [VALUES])
    assert (examples.labels, examples.times, examples.ids) == ([LABELS], [times], None)


@pytest.mark.parametrize(("header", "names"), [("ch1,ch2,label\n", ["ch1", "ch2"]), ("", ["1", "2"])])
def test_a_recording_needs_no_times_and_no_header(header, names, tmp_path):
    examples = read(tmp_path / "a.csv", table(header, [""] * 6), PER_STEP)
    assert_array_equal(examples.inputs, [VALUES])
    assert (examples.labels, examples.times, examples.channel_names) == ([LABELS], None, names)


@pytest.mark.parametrize("name", ["recording", "subject", "User ID"])
def test_several_recordings_in_any_order(name, tmp_path):
    firsts = ["1,7,2,", "2,9,0,", "3,7,0,", "4,9,2,", "5,7,1,", "6,9,1,"]
    examples = read(tmp_path / "a.csv", table(f"id,{name},t,x,y,label\n", firsts), PER_STEP)
    assert_array_equal(examples.inputs, [[VALUES[row] for row in rows] for rows in ((2, 4, 0), (1, 5, 3))])
    assert (examples.ids, examples.times) == (["7", "9"], [["0", "1", "2"]] * 2)
    assert examples.labels == [[None, "walk", "sit"], ["sit", "sit", "walk"]]


def test_recordings_that_nothing_names_are_not_mixed(tmp_path):
    with pytest.raises(InputError, match=r"line 5: .* already has the time '0'; --id-column"):
        read(tmp_path / "a.csv", table("t,x,y,label\n", ["0,", "1,", "2,"] * 2), PER_STEP)


def test_recordings_to_classify_and_labelled_series(tmp_path):
    expected = Expected(channels=2, channel_names=["x", "y"], needs_labels=False, per_step=True)
    examples = read(tmp_path / "a.csv", "y,x\n1,2\n3,4\n", expected)
    assert (examples.inputs[0].tolist(), examples.labels) == ([[2, 1], [4, 3]], None)
    assert read(tmp_path / "a.ts", "@classLabel true\n@data\n1,2:a\n3:b", PER_STEP).labels == [["a", "a"], ["b"]]
