"""Columns whose names do not say what they are."""

import numpy as np
import pandas as pd
import pytest

from tattention_runtime.data.series.examples import Expected
from tattention_runtime.errors import InputError
from tests.data.helpers import read

SERIES, STEP = np.divmod(np.arange(48), 6)
VALUES = np.random.default_rng(0).normal(size=(8, 6, 2)).round(3)
LONG = pd.DataFrame(VALUES.reshape(-1, 2), columns=["x", "z"]).assign(label=np.where(SERIES % 2, "up", "flat"))


def csv(frame, **leading):
    return pd.concat([pd.DataFrame(leading), frame], axis=1).to_csv(index=False)


@pytest.mark.parametrize("clock", [STEP + 1, STEP / 50, [f"2024-03-{step + 1:02}" for step in STEP]])
def test_a_long_table_is_known_by_its_values(clock, tmp_path):
    examples = read(tmp_path / "a.csv", csv(LONG, Motor=SERIES + 1, Zyklus=clock))
    assert np.array_equal(examples.inputs, VALUES)
    assert examples.labels == ["flat", "up"] * 4
    model = Expected(channels=2, channel_names=["x", "z"], layout=examples.layout)
    one = read(tmp_path / "b.csv", csv(LONG[:6], Motor=[9] * 6, Zyklus=clock[:6]), model)
    assert np.array_equal(one.inputs, VALUES[:1])


def test_rows_stay_series_if_their_labels_differ_or_their_steps_are_numbered_or_a_model_had_them_so(tmp_path, caplog):
    leading = {"Gruppe": SERIES, "Nr": STEP}
    assert len(read(tmp_path / "a.csv", csv(LONG.assign(label=STEP % 2), **leading))) == 48
    assert len(read(tmp_path / "a.csv", csv(LONG, **leading), Expected(channels=1, reading=2))) == 48
    assert len(read(tmp_path / "a.csv", id_column="none")) == 48
    assert "--id-column" not in caplog.text
    assert (
        len(read(tmp_path / "a.csv", csv(LONG.rename(columns={"x": "v1", "z": "v2"}).assign(v3=0.5), **leading))) == 48
    )
    assert "if each 'Gruppe' is one" in caplog.text


def test_series_may_be_numbered_anew_for_each_subject(tmp_path):
    examples = read(tmp_path / "a.csv", csv(LONG, user=SERIES // 4, window=SERIES % 4, time=STEP))
    assert np.array_equal(examples.inputs, VALUES)


def test_a_subject_names_the_series_beside_a_column_of_channels(tmp_path):
    tidy = LONG.assign(patient=SERIES, time=STEP).melt(["patient", "time", "label"], var_name="channel")
    assert np.array_equal(read(tmp_path / "a.csv", csv(tidy)).inputs, VALUES)
    with pytest.raises(InputError, match="--id-column"):  # and not a series for each patient and vital sign
        read(tmp_path / "a.csv", csv(tidy.rename(columns={"channel": "vital"})))


def test_codes_and_time_stamps_are_no_steps_of_a_row(tmp_path):
    wide = pd.DataFrame(VALUES[..., 0], columns=list("abcdef")).assign(label=["flat", "up"] * 4)
    content = csv(wide, recorded=1_700_000_000 + np.arange(8) ** 2, label_id=[0, 1] * 4)
    assert np.array_equal(read(tmp_path / "a.csv", content).inputs, VALUES[..., :1])


def test_a_rating_is_named_as_a_rival_of_a_category(tmp_path, caplog):
    examples = read(tmp_path / "a.csv", "review,category,rating\nit is a good one,toys,5\nit is a bad one,books,1\n")
    assert examples.labels == ["toys", "books"]
    assert "not 'rating'; --label-column" in caplog.text


@pytest.mark.parametrize("leak", [SERIES % 2, SERIES, SERIES // 4])
def test_what_changes_only_with_a_recordings_label_is_no_channel(leak, tmp_path):
    switch = np.arange(48) // 5 % 2
    examples = read(tmp_path / "a.csv", csv(LONG, code=leak, door=switch), Expected(per_step=True))
    assert examples.channel_names == ["door", "x", "z"]
    assert "'code' (changes only with the label)" in examples.roles


def test_the_parts_of_a_time_are_no_channels(tmp_path):
    content = csv(LONG, id=SERIES, secs=1_700_000_000 + np.arange(48) // 4, nsecs=np.arange(48) % 4 * 250_000_000)
    assert np.array_equal(read(tmp_path / "a.csv", content).inputs, VALUES)


def test_a_duration_is_no_part_of_a_time(tmp_path):
    content = csv(LONG, id=SERIES, time=STEP, seconds=np.where(STEP == 2, 30 + SERIES, 0))
    assert read(tmp_path / "a.csv", content).channel_names == ["seconds", "x", "z"]


def test_a_lone_column_of_true_and_false_is_the_channel_and_one_of_channels_is_refused(tmp_path):
    examples = read(tmp_path / "a.csv", "id,time,door,label\n1,0,True,a\n1,1,False,a\n", Expected(is_text=False))
    assert examples.inputs[0].tolist() == [[1], [0]]
    with pytest.raises(InputError, match="no column is left"):
        read(tmp_path / "a.csv", "id,time,sensor,label\n1,0,1,a\n1,0,2,a\n")
