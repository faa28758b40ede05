"""Folders of recordings, and what their paths say."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tattention_runtime.errors import InputError
from tests.data.helpers import model, read, write

RANDOM = np.random.default_rng(0)
TIME = np.arange(50) / 25


def save(path, **columns):
    write(path, pd.DataFrame(columns).to_csv(index=False))


def test_a_folder_for_each_class_with_files_as_people_save_them(tmp_path, caplog):
    values = RANDOM.normal(size=(4, 50, 2)).round(3)
    frames = [pd.DataFrame({"time": TIME, "x": one[:, 0], "y": one[:, 1]}) for one in values]
    write(tmp_path / "idle/a.csv", frames[0].to_csv(index=False))
    write(
        tmp_path / "idle/b.CSV", frames[1].iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False).encode("utf-16")
    )
    write(tmp_path / "wave/more/c.csv.gz", gzip.compress(frames[2].to_csv(index=False, sep=";").encode()))
    write(tmp_path / "wave/z.json", frames[3].to_json(orient="records"))
    for name in ("README.md", "SOURCE.txt", "index.csv", "wave/photo.png", "idle/.DS_Store"):
        write(tmp_path / name, "no data")
    found = read(tmp_path)
    assert_allclose(found.inputs, values)
    assert (found.labels, found.ids[0], found.schema.channels) == (
        ["idle"] * 2 + ["wave"] * 2,
        "idle/a.csv",
        ["x", "y"],
    )
    assert "skipped 2 other file(s)" in caplog.text
    assert_allclose(read(tmp_path / "idle/a.csv", None, model(2, found.schema)).inputs, values[:1])


@pytest.mark.parametrize(
    ("path", "subjects"),
    [
        ("all/data/{label}/{n}.csv", None),
        ("{label}/session{n}/a.csv", None),
        ("subject{n}/{label}/a.csv", ["subject1", "subject2"]),
        ("{label}/subject{n}/a.csv", ["subject1", "subject2"]),
    ],
)
def test_nested_folders(path, subjects, tmp_path):
    for n, label in ((1, "run"), (2, "sit")):
        save(tmp_path / path.format(label=label, n=n), time=TIME, x=RANDOM.normal(size=50))
    found = read(tmp_path)
    assert (found.labels, found.subjects) == (["run", "sit"], subjects)


@pytest.mark.parametrize("paths", ["ann/run/1 ann/sit/1 bob/run/1 bob/sit/1", "user1/run user1/sit user2/run"])
def test_folders_of_people_are_not_taken_for_classes(paths, tmp_path):
    for path in paths.split():
        save(tmp_path / f"{path}.csv", time=TIME, x=RANDOM.normal(size=50))
    with pytest.raises(InputError, match="--path-pattern"):
        read(tmp_path)


def test_no_files_separator_settles_the_numbers_of_another(tmp_path):
    write(tmp_path / "a/1.csv", "time;rpm\n0;1.200\n1;1.300\n")
    write(tmp_path / "b/1.csv", "time,rpm\n0,1250\n1,1350\n")
    with pytest.raises(InputError, match="--decimal"):
        read(tmp_path)
    assert [one[0, 0] for one in read(tmp_path, decimal=",").inputs] == [1200, 1250]


def test_files_without_a_header_are_recordings(tmp_path):
    for name, one in zip(("a/1.txt", "b/1.txt"), values := RANDOM.normal(size=(2, 30, 3)), strict=True):
        write(tmp_path / name, "")
        np.savetxt(tmp_path / name, one)
    assert_allclose(read(tmp_path).inputs, values)


def test_texts_in_a_folder_for_each_class_and_its_splits(tmp_path):
    for name, text in {
        "train/neg/1": "A dull film,\nand long.",
        "train/pos/1": "Lovely.",
        "test/pos/2": "Fine.",
    }.items():
        write(tmp_path / f"{name}.txt", text)
    with pytest.raises(InputError, match="holds the splits"):
        read(tmp_path)
    found = read(tmp_path / "train")
    assert (found.inputs, found.labels) == (["A dull film,\nand long.", "Lovely."], ["neg", "pos"])


@pytest.fixture
def two_sensors(tmp_path):
    for take, name in enumerate(("A-squat-heavy", "A-squat-heavy", "B-row-light")):
        for sensor, rate, unit in (("Acc", 25, "g"), ("Gyro", 50, "deg/s")):
            time = np.arange(2 * rate) / rate
            columns = {"epoch (ms)": 1_500_000_000_000 + 60_000 * take + (1000 * time).round(), "elapsed (s)": time}
            save(tmp_path / f"{name}_{take}_{sensor}_{rate}Hz.csv", **columns, **{f"x ({unit})": np.sin(time + take)})
    return tmp_path


@pytest.mark.parametrize("rest", ["*.csv", "{load}_{recording}_{sensor}_*Hz.csv", "*_{sensor}_*Hz.csv"])
def test_the_files_of_a_recordings_sensors_are_merged(rest, two_sensors, caplog):
    copy = two_sensors / "B-row-light_2_Acc_25Hz.csv"
    write(copy.with_name("B-row-light_2_Acc_25.0Hz.csv"), copy.read_bytes())
    found = read(two_sensors, path_pattern="{subject}-{label}-" + rest)
    assert (found.labels, found.subjects) == (["squat", "squat", "row"], ["A", "A", "B"])
    assert (found.schema.channels, found.schema.period) == (["x (g)", "x (deg/s)"], pytest.approx(0.02))
    for take, series in enumerate(found.inputs):
        assert_allclose(series[:-1], np.sin(np.arange(99) / 50 + take)[:, None].repeat(2, 1), atol=1e-3)
    assert "1 file(s) that repeat another" in caplog.text
    assert_allclose(read(two_sensors, None, model(2, found.schema)).inputs, found.inputs)


def test_sensors_with_the_same_columns_are_named_by_their_path(tmp_path):
    for name in ("sit/1/acc", "sit/1/gyro", "run/1/acc", "run/1/gyro"):
        save(tmp_path / f"{name}.csv", time=TIME, x=RANDOM.normal(size=50), y=RANDOM.normal(size=50))
    found = read(tmp_path, path_pattern="{label}/{recording}/{sensor}.csv")
    assert (found.ids, found.schema.channels) == (["run/1", "sit/1"], ["acc x", "acc y", "gyro x", "gyro y"])
    with pytest.raises(InputError, match="no channel 'gyro x'"):
        read(tmp_path / "sit/1/acc.csv", None, model(4, found.schema))


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (None, "found no labels.*--path-pattern"),
        ("{label}.txt", "no file fits"),
        ("{subject}-{labels}-*", "did you mean 'label'"),
    ],
)
def test_mistakes(pattern, cause, two_sensors):
    with pytest.raises(InputError, match=cause):
        read(two_sensors, path_pattern=pattern)


def test_a_fault_names_its_file_and_a_file_with_other_columns_is_no_sensor(tmp_path):
    save(tmp_path / "a/1.csv", time=TIME, x=RANDOM.normal(size=50))
    save(tmp_path / "b/1.csv", time=TIME, x=[*RANDOM.normal(size=49), "ERR"])
    with pytest.raises(InputError, match=r"b/1.csv, line 51, column 'x': 'ERR' is not a number"):
        read(tmp_path)
    save(tmp_path / "b/1.csv", time=TIME, acc_x=RANDOM.normal(size=50))
    with pytest.raises(InputError, match="--rename-column"):
        read(tmp_path)
    assert len(read(tmp_path, renamed_columns=["acc_x=x"])) == 2
