"""Models of the releases with readings 1 to 3 get the steps that they were trained on."""

import numpy as np
import pytest

from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.stored import stored_schema
from tests.data.helpers import model, read


def stored(reading, channels, window=None, **layout):
    names = channels if isinstance(channels, list) else None
    return model(channels, stored_schema({"format_version": reading, **layout}, names, window=window, stride=window))


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("Dec2023,Feb2024,Jan2024,Nov2023", [3, 0, 2, 1]),
        ("Apr,Feb,Jan,Mar", [2, 1, 3, 0]),
        ("Dec-23,Feb-24,Jan-24,Nov-23", [3, 0, 2, 1]),
        ("Feb-00,Jan-00,Dec-99,Nov-99", [3, 2, 1, 0]),
        ("Q1'22,Q2'22,Q3'21,Q4'21", [2, 3, 0, 1]),
        ("Q1_22,Q2_22,Q3_21,Q4_21", [2, 3, 0, 1]),
        ("Dec_23,Feb_24,Jan_24,Nov_23", [3, 0, 2, 1]),
        ("2Q22,1Q22,4Q21,3Q21", [3, 2, 1, 0]),
        ("FY22 Q2,FY22 Q1,FY21 Q4,FY21 Q3", [3, 2, 1, 0]),
        ("Apr 2024,Feb 2024,Jan 2024,Mär 2024", [2, 1, 3, 0]),
        ("avr.,févr.,janv.,mars", [2, 1, 3, 0]),
        ("15min,1d,1h,30min", [0, 3, 2, 1]),
    ],
)
def test_the_third_reading_sorted_months_quarters_and_spans(names, order, tmp_path):
    examples = read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n", stored(3, 1))
    assert examples.inputs[0][:, 0].tolist() == order


@pytest.mark.parametrize(
    ("names", "channels"),
    [
        ("x_Q4 2021,y_Q4 2021,x_Q1 2022,y_Q1 2022", ["x_q", "y_q"]),
        ("x_30min,y_30min,x_1h,y_1h", ["x", "y"]),
        ("sunshine jan,rain jan,sunshine feb,rain feb", ["sunshine", "rain"]),
        ("x_jan,y_jan,x_feb,y_feb", ["x", "y"]),
        ("sensor_1_2021,sensor_2_2021,sensor_1_2022,sensor_2_2022", ["sensor_1", "sensor_2"]),
    ],
)
def test_the_third_reading_found_channels_beside_them(names, channels, tmp_path):
    examples = read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n", stored(3, channels))
    assert examples.inputs[0].tolist() == [[0, 1], [2, 3]]


def test_times_only_ordered_the_rows_of_a_recording(tmp_path):
    times = np.r_[500 + np.arange(70), np.arange(70)] / 10
    content = "unit;Zeit;x;serial\n" + "".join(f"u;{time:.1f};{time + 1:.3f};{row}\n" for row, time in enumerate(times))
    expected = stored(3, ["x"], 20, id_column="unit", ignored_columns=["serial"])
    windows = cut_windows(read(tmp_path / "a.csv", content, expected), False, False)
    assert np.allclose(np.concatenate(windows.inputs)[:, 0], np.sort(times) + 1)


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("first_label", ["a", ""])
def test_a_run_on_windows_of_named_channels_finds_its_fingerprint_again(has_times, first_label, tmp_path):
    values = np.array([[0.5, 4], [3, 1], [2, 7.5], [6, 5]])
    lines = [("time", "channel", "value", "label")]
    lines += [(step, "xy"[at], values[step, at], [first_label, "a"][at]) for at in (0, 1) for step in range(4)]
    content = "".join(",".join(map(str, line[not has_times :])) + "\n" for line in lines)
    found = read(tmp_path / "a.csv", content, stored(3, ["x", "y"], 2, label_column="label"))
    assert found.fingerprint() == Examples("", [], [values], [["a"] * 4]).fingerprint()


@pytest.mark.parametrize(
    ("names", "channels", "series"),
    [
        ("W51,W52,W1,W2", None, [[2], [3], [0], [1]]),
        ("2/14/24,2/13/24,1/14/24,1/13/24", None, [[0], [1], [2], [3]]),
        ("10 AM,11 AM,1 PM,2 PM", ["am", "pm"], [[0, 2], [1, 3]]),
        ("Nov 2023,Dec 2023,Jan 2024,Feb 2024", ["nov", "dec", "jan", "feb"], [[0, 1, 2, 3]]),
        ("Q1 2021,Q2 2021,Q1 2022,Q2 2022", ["q1", "q2"], [[0, 1], [2, 3]]),
    ],
)
def test_a_model_of_the_first_release_gets_the_steps_that_it_was_trained_on(names, channels, series, tmp_path):
    expected = stored(1, channels or 1)
    assert read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n", expected).inputs[0].tolist() == series


@pytest.mark.parametrize(
    ("name", "times", "order"),
    [("T", [20.5, 23, 19, 24, 21.5, 22], [2, 0, 4, 5, 1, 3]), ("Tag", ["2 Jan 2024", "1 Jan 2024"], [0, 1])],
)
def test_a_model_of_the_first_release_gets_the_rows_in_the_order_of_its_training(name, times, order, tmp_path):
    content = f"id,{name},x,label\n" + "".join(f"1,{time},{row},a\n" for row, time in enumerate(times))
    expected = stored(1, ["x"])
    assert read(tmp_path / "a.csv", content, expected).inputs[0][:, 0].tolist() == order


@pytest.mark.parametrize(
    ("names", "series"), [("Feb-24,Jan-24,Dec-23,Nov-23", [0, 1, 2, 3]), ("Jan,Feb,Mär,Apr", [0, 1, 3])]
)
def test_a_model_of_the_second_reading_gets_the_steps_that_it_was_trained_on(names, series, tmp_path):
    examples = read(tmp_path / "a.csv", f"{names},label\n0,1,2,3,a\n", stored(2, 1))
    assert examples.inputs[0][:, 0].tolist() == series


@pytest.mark.parametrize("time", ["2024-01-0{} 09:00:00 PST", "2024-01-0{}_09-00-00"])
@pytest.mark.parametrize(("reading", "order"), [(2, [3, 2, 1]), (3, [1, 2, 3])])
def test_a_model_that_saw_no_time_in_a_column_keeps_the_order_of_the_rows(time, reading, order, tmp_path):
    content = "id,recorded,x,label\n" + "".join(f"1,{time.format(day)},{day},a\n" for day in (3, 2, 1))
    expected = stored(reading, ["x"])
    assert read(tmp_path / "a.csv", content, expected).inputs[0][:, 0].tolist() == order
