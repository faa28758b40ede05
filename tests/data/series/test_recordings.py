"""Recordings in real time: their order, their rate, their sensors and their gaps."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tattention_runtime.arrays import as_steps, frame_schema, resampled
from tattention_runtime.classification.windows import cut_windows
from tattention_runtime.data.series.stored import as_stored
from tattention_runtime.errors import InputError
from tests.data.helpers import model, read

RANDOM = np.random.default_rng(0)


def signal(time):
    return np.sin(2 * np.pi * 2 * time)


def recording(time, **more):
    return pd.DataFrame({"time": time, "x": signal(np.asarray(time, float)), "label": "a"} | more)


@pytest.fixture
def windows(tmp_path):
    def cut(frame, schema=None, **layout):
        expected = schema and model(len(schema.channels), schema)
        return cut_windows(read(tmp_path / "a.csv", frame.to_csv(index=False), expected, **layout), not schema, False)

    return cut


@pytest.fixture
def at_50_hz(windows):
    return windows(recording(np.arange(200) / 50), window="1s").schema


TICKS = np.arange(400)
START = pd.Timestamp("2024-03-14 23:59:56")
CLOCKS = {
    "time": TICKS / 50,
    "Time (ms)": 20 * TICKS,
    "timestamp": 90_426_708_196_641 + 20_000_000 * TICKS,
    "Timestamp": 1_896_411_611_733_301 + 20_000_000 * TICKS,  # three weeks of uptime, or in µs a day in 2030
    "t": 20 * TICKS,
    "epoch": 1_700_000_000_000 + 20 * TICKS,
    "uptimeMicros": 20_000 * TICKS,
    "recorded": START + pd.to_timedelta(20 * TICKS, "ms"),
    "Time": (START + pd.to_timedelta(20 * TICKS, "ms")).strftime("%H:%M:%S.%f"),
    "datetime": (START + pd.to_timedelta(20 * TICKS, "ms")).strftime("%d.%m.%Y %H:%M:%S.%f"),
    "seconds": TICKS // 50,  # a coarse clock
    "elapsed": TICKS // 5 / 10 + TICKS % 5 / 1000,  # bursts
    "ts": TICKS / 50 + RANDOM.uniform(0, 0.004, 400),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_any_clock_gives_the_rate_and_rows_at_that_rate_stay_as_they_are(name, windows):
    values = RANDOM.normal(size=400).round(3)
    found = windows(pd.DataFrame({name: CLOCKS[name], "x": values, "label": "a"}), window="2s", stride="1s")
    assert found.schema.period == pytest.approx(0.02, rel=0.15 if name == "seconds" else 0.02)
    length, stride = found.schema.window, found.schema.stride
    assert_array_equal(
        np.stack(found.inputs)[..., 0], [values[at : at + length] for at in range(0, 401 - length, stride)]
    )


@pytest.mark.parametrize("rate", [20, 25, 60, 100, 128, 400])
def test_other_rates_are_resampled(rate, windows, at_50_hz):
    found = windows(recording(np.arange(4 * rate) / rate), at_50_hz)
    assert [span[1:3] for span in found.spans] == [(rate * at, rate * (at + 1)) for at in range(4)]
    assert_allclose(np.concatenate(found.inputs)[8:-8, 0], signal(np.arange(200) / 50)[8:-8], atol=0.01)


@pytest.mark.parametrize(("hertz", "gain"), [(5, 1), (15, 1), (35, 0), (48, 0), (98, 0)])
def test_what_the_models_rate_cannot_hold_is_filtered_out(hertz, gain):
    times, grid = np.arange(1000) / 250, np.arange(20, 180) / 50
    found = resampled(times, np.sin(2 * np.pi * hertz * times)[:, None], grid, 0.02)[:, 0]
    assert_allclose(found, gain * np.sin(2 * np.pi * hertz * grid), atol=0.02)


def test_whole_series_and_data_frames_are_resampled_alike(windows):
    schema = windows(pd.concat([recording(np.arange(100) / 50, id=name) for name in "pq"])).schema
    faster = recording(np.arange(400) / 200, id="r")
    (series,) = windows(faster, schema).inputs
    assert_allclose(series[8:92, 0], signal(np.arange(8, 92) / 50), atol=0.01)
    stored = frame_schema(as_stored(schema))
    dated = faster[["x"]].set_index(START + pd.to_timedelta(faster.time, "s"))
    for frame in (faster, faster[::-1].rename(columns=str.upper), dated):
        assert_allclose(as_steps(frame, "it", 1, ["x"], stored), series, atol=1e-6)
    for frame, cause in ((faster.rename(columns={"x": "ax"}), "rename"), (faster.assign(id=TICKS // 200), "several")):
        with pytest.raises(ValueError, match=cause):
            as_steps(frame, "it", 1, ["x"], stored)
    with pytest.raises(ValueError, match="'timestamp' holds the times, rename it to 'time'"):
        as_steps(faster.rename(columns={"time": "timestamp"}), "it", 1, ["x"], stored)


def test_step_numbers_are_taken_as_they_are_unless_their_rate_is_given(windows, at_50_hz):
    frame = pd.DataFrame({"time": TICKS, "x": signal(TICKS / 100), "label": "a"})
    assert windows(frame, window=50).schema.period is None
    with pytest.raises(InputError, match="--sampling-rate"):
        windows(frame, window="1s")
    assert windows(frame, window="1s", sampling_rate=100).schema.window == 100
    for rows in (frame, frame[["x"]]):
        assert_allclose(np.concatenate(windows(rows, at_50_hz).inputs)[:, 0], frame.x)
        slowed = np.concatenate(windows(rows, at_50_hz, sampling_rate=100).inputs)
        assert_allclose(slowed[8:-8, 0], frame.x[::2][8:-8], atol=0.01)


def test_times_in_another_unit_are_told_by_their_name_or_refused(windows, at_50_hz):
    frame = recording(TICKS / 50).assign(time=20 * TICKS)
    with pytest.raises(InputError, match="--time-unit"):
        windows(frame, at_50_hz)
    assert len(windows(frame, at_50_hz, time_unit="ms")) == 8
    assert len(windows(frame.rename(columns={"time": "time_ms"}), at_50_hz)) == 8


@pytest.mark.parametrize("step", [1, 0.02])
@pytest.mark.parametrize("second", [5000, 0, 0.3, -5000], ids=["gap", "restart", "restart between ticks", "earlier"])
def test_no_window_spans_a_gap_or_a_restart(step, second, windows):
    frame = recording(step * np.r_[np.arange(130), second + np.arange(130)], x=np.arange(260) + RANDOM.normal(size=260))
    found = windows(frame, window=50)
    assert [span[1:3] for span in found.spans] == [(0, 50), (50, 100), (130, 180), (180, 230)]
    assert_allclose(found.inputs[2][:, 0], frame.x[130:180])


def test_the_longest_gap_can_be_chosen(windows, at_50_hz):
    frame = recording(np.r_[np.arange(30), 45 + np.arange(55)] / 50)
    assert [len(windows(frame, at_50_hz, max_gap=gap)) for gap in (None, "0.5s")] == [1, 2]


def test_whole_series_whose_clock_starts_again_are_refused(windows):
    with pytest.raises(InputError, match="times start again; cut it with --window"):
        windows(recording(np.r_[TICKS, TICKS + 0.5] / 50, id="p"))


def test_devices_in_turn_are_never_mixed(windows, at_50_hz):
    frame = pd.concat([recording(TICKS / 50, node=name) for name in "AB"]).sort_values("time", kind="stable")
    with pytest.raises(InputError, match="--id-column"):
        windows(frame, at_50_hz)
    named = windows(frame.rename(columns={"node": "sensor"}), at_50_hz)
    assert named.ids == windows(frame, at_50_hz, id_column="node").ids == ["A"] * 8 + ["B"] * 8


def test_devices_with_their_own_clocks_are_never_mixed(windows, at_50_hz):
    frame = pd.concat([recording(TICKS / 50 + at / 150, unit=name) for at, name in enumerate("AB")]).sort_values("time")
    for schema in (None, at_50_hz):
        with pytest.raises(InputError, match="--id-column"):
            windows(frame, schema, window=50)
    numbered = frame.assign(sensor_id=1 * (frame.unit == "B")).drop(columns="unit")
    assert windows(numbered, at_50_hz).ids == ["0"] * 8 + ["1"] * 8


def test_dates_are_refused_by_a_model_whose_times_had_no_unit(windows):
    schema = windows(recording(20 * TICKS).assign(x=signal(TICKS / 50)), window=50).schema
    with pytest.raises(InputError, match="--time-unit"):
        windows(recording(TICKS / 100).assign(time=START + pd.to_timedelta(10 * TICKS, "ms")), schema)


def sensors():
    times = np.arange(100) / 25 + 0.01, np.arange(400) / 100
    return [
        recording(time, sensor=name, x=sign * signal(time))
        for name, sign, time in zip("ag", (1, -1), times, strict=True)
    ]


def with_own_columns(parts):
    return [part.rename(columns={"x": part.sensor[0]}).drop(columns="sensor") for part in parts]


@pytest.mark.parametrize("parts", [sensors(), with_own_columns(sensors())], ids=["a column names them", "own columns"])
@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("window", [None, "1s"])
def test_sensors_are_merged_by_time(parts, in_turn, window, windows):
    frame = pd.concat(parts).assign(id="p")
    found = windows(frame.sort_values("time", kind="stable") if in_turn else frame, window=window)
    assert (found.schema.channels, found.schema.period) == (
        ["g", "a"] if in_turn and "x" in frame else ["a", "g"],
        pytest.approx(0.01),
    )
    values = np.concatenate(found.inputs)[8:-8]
    assert len(values) > 280
    assert_allclose(values[:, 0], -values[:, 1], atol=0.01)


def test_rows_have_their_own_labels_and_keep_their_times_as_text(windows):
    labels = ["1", "1.0", "", "2", "2", "2", "?", "?"]
    found = windows(
        recording(np.arange(8) / 10, label=labels).assign(time=[f"0.{at}0" for at in range(8)]), window=3, stride=1
    )
    assert found.labels == ["1", "2", "2", "2"]
    assert [span[1:] for span in found.spans[:2]] == [(0, 3, ("0.00", "0.20")), (2, 5, ("0.20", "0.40"))]


def test_a_file_of_whole_series_can_be_cut_too(tmp_path):
    found = cut_windows(read(tmp_path / "a.ts", "@classLabel true\n@data\n1,2,3,4,5:a\n6,7:b", window=2), True, False)
    assert (np.stack(found.inputs)[..., 0].tolist(), found.labels) == ([[1, 2], [3, 4], [6, 7]], ["a", "a", "b"])


@pytest.mark.parametrize("header", ["", "who,activity,timestamp,x,z;\n"])
def test_a_semicolon_that_closes_each_row_costs_no_channel(header, tmp_path):
    rows = "".join(f"{1600 + at // 20},A,{at * 50_000_000},{at % 3}.5,{at % 7}.25;\n" for at in range(40))
    layout = {"group_column": "who"} if header else {"column_names": "subject,activity,timestamp,x,z"}
    found = cut_windows(read(tmp_path / "a.txt", header + rows, window="0.5s", **layout), True, False)
    assert (found.schema.channels, found.subjects) == (["x", "z"], ["1600"] * 2 + ["1601"] * 2)
    assert found.inputs[0][:, 1].tolist() == [at % 7 + 0.25 for at in range(10)]
    assert len(cut_windows(read(tmp_path / "a.txt", None, model(2, found.schema)), False, False)) == 4
