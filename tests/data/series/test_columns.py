"""What each column of a table becomes: its values outweigh its name, and the user and a model outweigh both."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tattention_runtime.data.series.examples import Expected
from tattention_runtime.errors import InputError
from tests.data.helpers import read
from tests.support.command import run

SERIES, STEP = np.divmod(np.arange(60), 10)
X, Y, Z = np.random.default_rng(0).normal(size=(3, 60)).round(3)
LONG = pd.DataFrame({"id": SERIES, "time": STEP, "x": X, "y": Y, "label": np.where(SERIES % 2, "up", "flat")})
WIDE = pd.DataFrame(X.reshape(12, 5), columns=list("abcde")).assign(label=["flat", "up"] * 6)


@pytest.fixture
def read_frame(tmp_path):
    return lambda frame, expected=None, **layout: read(
        tmp_path / "a.csv", frame.to_csv(index=False), expected, **layout
    )


def assert_is_long(examples, channels=("x", "y")):
    assert (examples.channel_names, examples.labels) == (list(channels), ["flat", "up"] * 3)
    assert_array_equal(np.concatenate(examples.inputs), np.stack([X, Y], axis=1))


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("subject", 100 + SERIES // 2, "constant within each series"),
        ("weight", np.where(STEP, np.nan, 60.5 + SERIES), "constant within each series"),
        ("seq", np.arange(60), "counts the rows"),
        ("n", np.cumsum(1 + np.arange(60) % 7), "counts the rows"),
        ("packet", (np.arange(60) + 252) % 256, "counts the rows"),
        ("sample", STEP + 1, "counts the rows"),
        ("remaining", 9 - STEP, "counts the rows"),
        ("index", np.random.default_rng(0).permutation(999)[:60], "counts the rows"),
        ("Unnamed: 0.1", STEP, "counts the rows"),
        ("utc", 1.7e9 - 999 * SERIES + STEP / 50, "counts the rows or tells the time"),
        ("uptimeMs", 500 * (SERIES % 2) + STEP**2 // 9, "counts the rows or tells the time"),
        ("gain", 2, "constant"),
        ("z", np.nan, "empty"),
        ("x2", X, "a copy of 'x'"),
        ("remark", "ok", "holds no numbers"),
    ],
)
def test_what_is_no_measurement_is_left_out_and_named(name, values, reason, read_frame):
    frame = LONG.assign(**{name: values})
    for rows in (frame, frame.sample(frac=1, random_state=0).sort_values("id", kind="stable")):
        examples = read_frame(rows)
        assert_is_long(examples)
        assert f"label 'label'; id 'id'; time 'time'; channels 'x', 'y'; left out {name!r} ({reason}" in examples.roles
    if name != "remark":
        assert read_frame(frame, kept_columns=[name]).channel_names == ["x", "y", name]
        assert read_frame(frame, Expected(channels=3, channel_names=["x", "y", name])).inputs[0].shape == (10, 3)


@pytest.mark.parametrize(
    "values", [STEP * (1 + SERIES % 2), np.cumsum(abs(Z).reshape(6, 10), 1).ravel(), STEP > 4 + SERIES]
)
def test_a_measurement_may_rise_or_stand_still(values, read_frame):
    assert read_frame(LONG.assign(z=values * 1)).channel_names == ["x", "y", "z"]


@pytest.mark.parametrize(
    "name", ["index", "idx", "target", "category", "T", "sensor", "reaction_time", "level_0", "session"]
)
@pytest.mark.parametrize("label", ["label", "activity"])
def test_a_channel_may_have_a_likely_name(name, label, read_frame):
    frame = LONG.rename(columns={"y": name, "label": label})
    assert_is_long(read_frame(frame), ["x", name])
    assert_is_long(read_frame(frame.drop(columns="time")), ["x", name])


def test_ids_and_times_are_found_by_their_values(read_frame):
    assert_is_long(read_frame(LONG.rename(columns={"id": "trial"}).assign(id=range(60))))
    assert_is_long(read_frame(LONG.assign(id=SERIES % 2, subject=SERIES // 2)))
    backwards = LONG.sort_values(["id", "time"], ascending=[True, False])
    assert_is_long(read_frame(backwards.rename(columns={"time": "timestamp_ms"})))


@pytest.mark.parametrize("name", ["patient_id", "unit"])
def test_an_id_of_any_name_is_found_and_remembered(name, read_frame):
    frame = LONG.rename(columns={"id": name})
    assert_is_long(examples := read_frame(frame))
    assert read_frame(frame[10:20], Expected(layout=examples.layout)).ids == ["1"]
    with pytest.raises(InputError, match="pass --id-column"):
        read_frame(LONG.rename(columns={"id": "unit"}).assign(batch=SERIES + 5))


@pytest.mark.parametrize("times", [STEP / 2, STEP**3, [f"{step + 8} Jan 2024" for step in STEP]])
def test_a_time_of_any_name_orders_shuffled_rows(times, read_frame):
    frame = LONG.drop(columns="time").assign(Zeit=times)
    assert_is_long(read_frame(frame.sample(frac=1, random_state=0).sort_values("id", kind="stable")))


@pytest.mark.parametrize("name", ["target", "class"])
def test_classes_by_number_beside_a_channel_with_a_labels_name(name, read_frame):
    examples = read_frame(LONG.rename(columns={"y": name, "label": "activity"}).assign(activity=SERIES % 2))
    assert (examples.channel_names, examples.labels) == (["x", name], ["0", "1"] * 3)


def test_channels_that_a_column_names(read_frame):
    tidy = LONG.assign(subject=SERIES // 2).melt(["id", "time", "subject", "label"], var_name="sensor")
    assert_is_long(read_frame(tidy))
    assert_is_long(read_frame(tidy.assign(sensor=tidy.sensor.map({"x": 1, "y": 2}))), ["1", "2"])
    examples = read_frame(tidy.assign(twice=2 * tidy.value))
    assert examples.channel_names == ["x value", "x twice", "y value", "y twice"]
    assert_array_equal(examples.inputs[1], np.stack([X, 2 * X, Y, 2 * Y], axis=1)[10:20])


def test_two_plausible_labels_are_both_named(read_frame, caplog):
    read_frame(LONG.assign(category=SERIES // 3).rename(columns={"label": "site"}))
    assert "from column 'category', not 'site'; --label-column" in caplog.text


@pytest.mark.parametrize(
    ("rival", "task", "classes", "label"),
    [
        ("category", "sentiment", ["pos", "neg"] * 3, "sentiment"),
        ("category", "Airline Sentiment", [1, 0] * 3, "Airline Sentiment"),
        ("target", "stance", ["for", "against"] * 3, "stance"),
        ("author", "emotion", [1, 0] * 3, "emotion"),
        ("category", "intent", ["buy", "", "sell"] * 2, "intent"),
        ("label", "sentiment", ["pos", "neg"] * 3, "label"),
        ("category", "sentiment", [0.5, -0.25] * 3, "category"),
    ],
)
def test_a_tasks_own_name_outranks_a_doubtful_one(rival, task, classes, label, read_frame, caplog):
    frame = pd.DataFrame({"text": "it was all that I wanted", rival: ["book", "toy", "film"] * 2, task: classes})
    assert read_frame(frame).labels == list(map(str, frame[label]))
    assert (f"from column {task!r}, not {rival!r}" in caplog.text) == (label == task)
    assert read_frame(frame, Expected(labels=["book", "film", "toy"])).labels == list(frame[rival])


def test_an_uneven_clock_of_any_name_is_no_channel(read_frame, caplog):
    jittered, irregular = (np.cumsum(steps.reshape(6, 10), 1).ravel() for steps in (20 + 5 * Z, abs(Z)))
    untimed = LONG.drop(columns="time").assign(Uhr=irregular)
    beside_a_time = jittered, STEP**3, irregular + 1.7e9, irregular + 100 * (SERIES * 5 % 6)
    for frame in (untimed, untimed.assign(Uhr=(3 * irregular).round()), *(LONG.assign(Uhr=x) for x in beside_a_time)):
        assert_is_long(examples := read_frame(frame))
        assert read_frame(frame[:3], Expected(channels=2, layout=examples.layout)).inputs[0].shape == (3, 2)
    assert "'Uhr' only ever rises, and is taken for the time, and left out; see --keep-column" in caplog.text
    assert read_frame(untimed, kept_columns=["Uhr"]).channel_names == ["x", "y", "Uhr"]
    assert read_frame(untimed, Expected(channels=3, channel_names=["x", "y", "Uhr"])).inputs[0].shape == (10, 3)
    assert read_frame(LONG.assign(km=irregular)).channel_names == ["x", "y", "km"]
    assert "'km' only ever rises, and is taken for a channel; see --ignore-column" in caplog.text


def test_the_index_of_shuffled_rows_is_not_their_time(tmp_path):
    rows = LONG.drop(columns="time").sample(frac=1, random_state=0).sort_values("id", kind="stable")
    assert_array_equal(np.concatenate(read(tmp_path / "a.csv", rows.to_csv()).inputs), rows[["x", "y"]])


def test_idle_channels_of_any_format_are_named(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", X=np.stack([X, X, 0 * X, np.nan * X], 1).reshape(6, 10, 4), y=[0, 1] * 3)
    assert read(tmp_path / "a.npz").inputs[0].shape == (10, 4)
    assert all(text in caplog.text for text in ("'2' is a copy of '1'", "'3' is constant", "'4' is empty"))


def test_a_wide_table_stays_wide_when_a_subject_comes_on_several_days(read_frame):
    frame = WIDE.set_axis(["t1", "t2", "t3", "t4", "t5", "label"], axis=1)
    frame = frame.assign(id=np.arange(12) // 3, visit=[f"2024-01-{day:02}" for day in range(1, 13)])
    assert_array_equal(np.concatenate(read_frame(frame).inputs)[:, 0], X)


def test_a_wide_table_leaves_out_what_names_its_rows(read_frame):
    frame = WIDE.assign(subject=np.arange(12) // 3, number=range(12))
    examples = read_frame(frame)
    assert_array_equal(np.concatenate(examples.inputs)[:, 0], X)
    assert read_frame(frame[:1], Expected(channels=1, layout=examples.layout)).inputs[0].shape == (5, 1)
    assert read_frame(frame, Expected(channels=1)).inputs[0].shape == (7, 1)  # as it was trained
    with pytest.raises(InputError, match="--keep-column cannot add"):
        read_frame(
            frame.rename(columns={"a": "t1", "b": "t2", "c": "t3", "d": "t4", "e": "t5"}), kept_columns=["number"]
        )


def test_the_command_shows_the_columns_and_the_model_remembers_them(tmp_path):
    data, model = tmp_path / "a.csv", tmp_path / "model"
    frame = LONG.rename(columns={"y": "target", "label": "activity"}).assign(subject=SERIES, age=20 + SERIES % 2)
    frame.to_csv(data, index=False)
    small = "--set", "model.num_units=4", "model.unit_size=4"
    outcome = run(
        "train", "classifier", "--train", data, "--eval", data, "--keep-column", "age", "--output", model, *small
    )
    assert "label 'activity'; id 'id'; time 'time'; channels 'x', 'target', 'age'; left out 'subject'" in outcome.err
    layout = json.loads((model / "config.json").read_text())["data_layout"]
    assert (layout["label_column"], layout["format_version"]) == ("activity", 3)
    frame[10:20].drop(columns="activity").to_csv(data, index=False)
    assert run("classify", model, data).out == "up\n"
