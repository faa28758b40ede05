"""What each column of a table becomes, and that a model only applies what training has inferred."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tattention_runtime.errors import InputError
from tests.data.helpers import model, read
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
    assert (examples.schema.channels, examples.labels) == (list(channels), ["flat", "up"] * 3)
    assert_array_equal(np.concatenate(examples.inputs), np.stack([X, Y], axis=1))


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("weight", np.where(STEP, np.nan, 60.5 + SERIES), "constant within each recording"),
        ("gain", 2, "constant within each recording"),
        ("n", np.arange(60), "repeats the clock"),
        ("packet", (np.arange(60) + 252) % 256, "repeats the clock"),
        ("sample", STEP + 1, "repeats the clock"),
        ("utc", 1.7e9 - 999 * SERIES + STEP / 50, "repeats the clock"),
        ("uptimeMs", 500 * (SERIES % 2) + STEP**2 // 9, "repeats the clock"),
        ("nsecs", np.arange(60) % 4 * 250_000_000, "repeats the clock"),
        ("z", np.nan, "empty"),
        ("remark", "ok", "holds no numbers"),
    ],
)
def test_what_is_no_measurement_is_left_out_and_named(name, values, reason, read_frame):
    frame = LONG.assign(**{name: values})
    for rows in (frame, frame.sample(frac=1, random_state=0).sort_values("id", kind="stable")):
        assert_is_long(examples := read_frame(rows))
        assert examples.schema.describe().endswith(f"time 'time'; channels 'x', 'y'; left out {name!r} ({reason})")
    if name != "remark":
        assert read_frame(frame, kept_columns=[name]).schema.channels == ["x", "y", name]
        assert read_frame(frame, model(["x", "y", name])).inputs[0].shape == (10, 3)


@pytest.mark.parametrize("name", ["index", "Unnamed: 0.1"])
def test_the_index_of_pandas_is_no_channel(name, read_frame):
    assert_is_long(read_frame(LONG.assign(**{name: np.random.default_rng(0).permutation(999)[:60]})))


RISING = np.cumsum(abs(Z).reshape(6, 10), 1).ravel().round(3)


@pytest.mark.parametrize("values", [20 + 30 * (SERIES % 2) + STEP, 9 - STEP, RISING, STEP > 4 + SERIES, X])
def test_a_measurement_may_rise_stand_still_or_repeat_another(values, read_frame):
    assert_array_equal(np.concatenate(read_frame(LONG.assign(speed_ms=values * 1)).inputs)[:, 2], values)


@pytest.mark.parametrize(
    "words", [(False, True), ("FALSE", "TRUE"), ("no", "Yes"), ("off", "on"), ("N", "Y"), ("F", "T")]
)
def test_a_switch_is_a_channel(words, read_frame):
    examples = read_frame(LONG.assign(door=np.array(words)[1 * (Z > 0)]))
    assert_array_equal(np.concatenate(examples.inputs)[:, 2], Z > 0)


@pytest.mark.parametrize("name", ["frame_temp", "packet_loss", "pulse_ticks"])
def test_a_counter_of_something_else_is_no_clock(name, read_frame):
    assert read_frame(LONG.assign(**{name: RISING})).schema.channels == ["x", "y", name]


@pytest.mark.parametrize("cells", [np.where(Z > 0, "in", "out"), [f"{z}g" for z in Z], np.where(Z < 1, "ERR", Z)])
def test_a_measurement_that_is_no_number_is_not_dropped_unasked(cells, read_frame):
    with pytest.raises(InputError, match=r"'z' changes from step to step.*--ignore-column"):
        read_frame(LONG.assign(z=cells))
    assert_is_long(read_frame(LONG.assign(z=cells), ignored_columns=["z"]))


@pytest.mark.parametrize(("name", "flag"), [("id", "id_column"), ("time", "time_column")])
def test_a_renamed_id_or_time_is_asked_for(name, flag, read_frame):
    timed = LONG.assign(time=STEP / 10)
    expected, renamed = model(2, read_frame(timed).schema), timed.rename(columns={name: "other"})
    with pytest.raises(InputError, match=f"does not know 'other'; pass --{name}-column"):
        read_frame(renamed.drop(columns="label"), expected)
    assert_is_long(read_frame(renamed, expected, **{flag: "other"}))


def test_a_code_of_the_label_is_no_channel_of_a_recording(read_frame):
    schema = read_frame(LONG.drop(columns="id").assign(time=range(60), code=SERIES % 2), window=5).schema
    assert (schema.channels, schema.left_out) == (["x", "y"], {"code": "repeats the label"})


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


@pytest.mark.parametrize(("name", "layout"), [("patient_id", {}), ("unit", {"id_column": "unit"})])
def test_an_id_of_any_name_is_remembered(name, layout, read_frame):
    frame = LONG.rename(columns={"id": name})
    assert_is_long(examples := read_frame(frame, **layout))
    assert read_frame(frame[10:20], model(2, examples.schema)).ids == ["1"]


def test_a_column_of_dates_is_the_time(read_frame):
    times = [f"{step + 8} Jan 2024" for step in STEP]
    assert_is_long(examples := read_frame(LONG.drop(columns="time").assign(Zeit=times)))
    assert examples.schema.time == ["Zeit"]


def test_classes_by_number_beside_a_channel_with_a_labels_name(read_frame):
    examples = read_frame(LONG.rename(columns={"y": "target", "label": "activity"}).assign(activity=SERIES % 2))
    assert (examples.schema.channels, examples.labels) == (["x", "target"], ["0", "1"] * 3)


SHUFFLED = LONG.drop(columns="time").assign(Zeit=STEP**3).sample(frac=1, random_state=0)
UNLABELLED = LONG.drop(columns="label").assign(site=np.where(SERIES < 3, "north", "south"))
TEXTS = pd.DataFrame({"text": "it was all that I wanted", "category": ["book", "toy"] * 2, "sentiment": [1, 1, 0, 0]})
TIDY = LONG.melt(["id", "time", "label"], var_name="vital")


@pytest.mark.parametrize(
    ("frame", "question", "answer"),
    [
        (UNLABELLED.assign(fault=SERIES % 2), "--label-column with one of 'site', 'fault'", {"label_column": "fault"}),
        (UNLABELLED.assign(ok=SERIES % 2 > 0), "--label-column with one of 'site', 'ok'", {"label_column": "ok"}),
        (UNLABELLED, "no column is named like a label", {"label_column": "site"}),
        (TEXTS, "--label-column with one of 'category', 'sentiment'", {"label_column": "sentiment"}),
        (LONG.drop(columns="time").assign(Uhr=RISING), "--time-column with one of 'Uhr'", {"time_column": "none"}),
        (LONG.drop(columns="time").assign(heat=20 + 30 * SERIES + STEP), "one of 'heat'", {"time_column": "none"}),
        (
            UNLABELLED.rename(columns={"site": "hall"}).assign(wear=SERIES / 7),
            "named like a label",
            {"label_column": "hall"},
        ),
        (LONG.rename(columns={"time": "Zeit"}), "--time-column with one of 'Zeit'", {"time_column": "Zeit"}),
        (LONG.rename(columns={"id": "unit"}), "--id-column with one of 'unit'", {"id_column": "unit"}),
        (SHUFFLED, "--time-column with one of 'Zeit'", {"time_column": "Zeit"}),
        (
            LONG.rename(columns={"id": "Motor", "time": "Zyklus"}),
            "--id-column with one of 'Motor'",
            {"id_column": "Motor", "time_column": "Zyklus"},
        ),
        (TIDY, "--id-column or --sensor-column with one of 'vital'", {"sensor_column": "vital"}),
    ],
)
def test_an_open_role_is_asked_for_and_the_model_keeps_the_answer(frame, question, answer, read_frame):
    with pytest.raises(InputError, match=question):
        read_frame(frame)
    trained = read_frame(frame, **answer)
    again = read_frame(frame, model(None, trained.schema, needs_labels=True))
    assert (again.fingerprint(), len(again)) == (trained.fingerprint(), 4 if frame is TEXTS else 6)


def test_a_renamed_channel_is_refused_until_it_is_mapped(read_frame):
    expected, renamed = model(2, read_frame(LONG).schema), LONG.rename(columns={"x": "acc_y", "y": "acc_x"})
    with pytest.raises(InputError, match=r"no channel 'x'.*--rename-column 'OTHER=x'"):
        read_frame(renamed, expected)
    assert_is_long(read_frame(renamed, expected, renamed_columns=["acc_y=x", "ACC_X=y"]))
    assert_is_long(read_frame(LONG.iloc[:, ::-1].rename(columns=str.title).assign(more=Z), expected))


@pytest.mark.parametrize(
    ("columns", "layout", "subjects"),
    [
        ({"user": np.where(STEP == 3, SERIES // 2 * 1.0, (SERIES // 2).astype(object))}, {}, "001122"),
        ({"Participant ID": SERIES // 2}, {}, "001122"),
        ({"subject": SERIES // 2, "id": SERIES % 2}, {"id_column": "id"}, "001122"),
        ({"subject": SERIES // 2, "site": SERIES // 3}, {"group_column": "site"}, "000111"),
        ({"subject": SERIES // 2}, {"group_column": "none"}, ""),
    ],
)
def test_subjects(columns, layout, subjects, read_frame):
    assert_is_long(examples := read_frame(LONG.assign(**columns), **layout))
    assert "".join(examples.subjects or ()) == subjects


def test_channels_that_a_column_names(read_frame):
    tidy = LONG.assign(subject=SERIES // 2).melt(["id", "time", "subject", "label"], var_name="sensor")
    assert_is_long(read_frame(tidy))
    assert_is_long(read_frame(tidy.assign(sensor=tidy.sensor.map({"x": 1, "y": 2}))), ["1", "2"])
    examples = read_frame(tidy.assign(twice=2 * tidy.value))
    assert examples.schema.channels == ["x value", "x twice", "y value", "y twice"]
    assert_array_equal(examples.inputs[1], np.stack([X, 2 * X, Y, 2 * Y], axis=1)[10:20])


def test_the_index_of_shuffled_rows_is_not_their_time(tmp_path):
    rows = LONG.drop(columns="time").sample(frac=1, random_state=0).sort_values("id", kind="stable")
    assert_array_equal(np.concatenate(read(tmp_path / "a.csv", rows.to_csv()).inputs), rows[["x", "y"]])


def test_a_wide_table_stays_wide_when_a_subject_comes_on_several_days(read_frame):
    frame = WIDE.set_axis(["t1", "t2", "t3", "t4", "t5", "label"], axis=1)
    frame = frame.assign(id=np.arange(12) // 3, visit=[f"2024-01-{day:02}" for day in range(1, 13)])
    assert_array_equal(np.concatenate(read_frame(frame).inputs)[:, 0], X)


def test_a_wide_table_leaves_out_what_names_its_rows(read_frame):
    frame = WIDE.assign(subject=np.arange(12) // 3, number=range(12), recorded=1_700_000_000 + np.arange(12) ** 2)
    examples = read_frame(frame)
    assert_array_equal(np.concatenate(examples.inputs)[:, 0], X)
    assert read_frame(frame[:1], model(1, examples.schema)).inputs[0].shape == (5, 1)
    with pytest.raises(InputError, match="--keep-column cannot add"):
        read_frame(
            frame.rename(columns={"a": "t1", "b": "t2", "c": "t3", "d": "t4", "e": "t5"}), kept_columns=["number"]
        )


def test_the_command_shows_the_columns_and_the_model_remembers_them(tmp_path):
    data, saved = tmp_path / "a.csv", tmp_path / "model"
    frame = LONG.rename(columns={"y": "target", "label": "activity"}).assign(subject=SERIES, age=20 + SERIES % 2)
    frame.to_csv(data, index=False)
    small = "--set", "model.num_units=4", "model.unit_size=4"
    outcome = run(
        "train", "classifier", "--train", data, "--eval", data, "--keep-column", "age", "--output", saved, *small
    )
    assert "label 'activity'; subject 'subject'; id 'id'; time 'time'; channels 'x', 'target', 'age'" in outcome.err
    layout = json.loads((saved / "config.json").read_text())["data_layout"]
    assert (layout["label"], layout["format_version"]) == ("activity", 4)
    frame[10:20].drop(columns="activity").to_csv(data, index=False)
    assert run("classify", saved, data).out == "up\n"
