"""Every format of series gives what was written, or one line that says why not."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tattention_runtime.data.series.labels import LabelSet
from tattention_runtime.data.series.schema import Expected, Schema
from tattention_runtime.errors import InputError
from tests.data.helpers import model, read

LABELS = ["007", "Walk", "=1+1", "茶 $x$", "NA"]
TS_HEADER = "# a comment\n@problemName x\n@classLabel true a b\n@data\n"


def random_series(random, channels):
    series = [random.normal(size=(length, channels)).round(3) for length in (6, *random.integers(1, 9, 9))]
    for values in series:
        values[:-1][random.random(values[:-1].shape) < 0.1] = math.nan
    return series, LABELS * 2


def as_ts(series, labels, cell, _):
    rows = [
        ":".join([*(",".join(map(cell, channel)) for channel in x.T), y]) for x, y in zip(series, labels, strict=True)
    ]
    return ["@ClassLabel TRUE " + " ".join(LABELS), "@DATA", *rows]


def as_long(series, labels, cell, delimiter):
    steps = [(t, i) for i, values in enumerate(series) for t in range(len(values))]
    steps.sort(key=lambda step: (step[0] > 0, -step[0], step[1]))  # series interleaved, and time mostly backwards
    rows = [[f"s{i}", str(5 * t), *map(cell, series[i][t]), labels[i]] for t, i in steps]
    return [delimiter.join(row) for row in [["Series ID", "Time (s)", "x", "y", "Label"], *rows]]


def as_tidy(series, labels, cell, delimiter):
    rows = [
        [str(i), "xy"[c], f"2024-01-{t + 1:02}", cell(v), labels[i]]
        for i, x in enumerate(series)
        for (t, c), v in np.ndenumerate(x)
    ]
    return [delimiter.join(row) for row in [["case", "channel", "date", "value", "class"], *rows]]


def as_wide(series, labels, cell, delimiter):
    columns = sorted(
        (f"{'xy'[c]}_{5 * t}", t, c) for t in range(8) for c in range(series[0].shape[1])
    )  # x_10 before x_5
    rows = [
        [y, *(cell(x[t, c]) if t < len(x) else "" for _, t, c in columns)] for x, y in zip(series, labels, strict=True)
    ]
    return ["My export", "", *(delimiter.join(row) for row in [["LABEL", *(name for name, *_ in columns)], *rows])]


def as_rows(series, labels, cell, delimiter):
    return [delimiter.join([y, *map(cell, x[:, 0])]) for x, y in zip(series, labels, strict=True)]


def as_json(series, labels, *_):
    return [json.dumps({"Series": x.tolist(), "label": y}) for x, y in zip(series, labels, strict=True)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("name", "channels", "lines"),
    [
        ("a.TS", 3, as_ts),
        ("long.csv", 2, as_long),
        ("tidy.csv", 2, as_tidy),
        ("wide.csv", 2, as_wide),
        ("wide.tsv", 1, as_wide),
        ("rows.tsv", 1, as_rows),
        ("rows.csv", 1, as_rows),
        ("a b.jsonl", 2, as_json),
    ],
)
def test_series_come_back_however_they_were_saved(name, channels, lines, seed, tmp_path):
    series, labels = random_series(np.random.default_rng(seed), channels)
    delimiter = "\t" if name.endswith("tsv") else ",;"[seed % 2]
    mark = "," if delimiter == ";" and lines is not as_ts else "."

    def cell(value):
        return ["?", "NaN", ""][seed % 3] if math.isnan(value) else str(value).replace(".", mark)

    text = ["\n", "\r\n"][seed // 3].join([*lines(series, labels, cell, delimiter), "", ""])
    examples = read(tmp_path / name, text.encode(["utf-8", "utf-8-sig", "utf-16"][seed % 3]))
    assert examples.labels == labels
    for found, written in zip(examples.inputs, series, strict=True):
        assert_array_equal(found, written)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ucr.tsv", "1\t0.5\t3\t2.5\n2\t4\t1.5\tNaN\n"),
        ("ucr.txt", "  1   5.0e-01   3.0e+00  2.5\n  2   4   1.5  NaN\n"),
        ("last.csv", "0.5,3,2.5,1\n4,1.5,,2\n"),
        ("steps.csv", "label,0,1,2\n1,0.5,3,2.5\n2,4,1.5,\n"),
        ("pandas.csv", ",0,1,2,3\n0,1,0.5,3,2.5\n1,2,4,1.5,\n"),
        ("metadata.csv", "id,age,t1,t2,t3,target\na,30,0.5,3,2.5,1\nb,40,4,1.5,,2\n"),
        ("subjects.csv", "id,t1,t2,t3,class\na,0.5,3,2.5,1\na,4,1.5,,2\n"),
        (
            "notes.csv",
            "id,date,v,note,class\na,31.01.24,.5,ok,1\na,01.02.24,3,,1\na,02.02.24,2.5,,1\nb,1.1.24,4,,2\nb,2.1.24,1.5,,2\n",
        ),
        ("long.txt", "id t v class\na 0 0.5 1\na 1 3 1\na 2 2.5 1\nb 0 4 2\nb 1 1.5 2\n"),
        ("lists.csv", 'x,y\n"[0.5, 3, 2.5]",1\n"[4, 1.5, nan]",2\n'),
        ("stamps.ts", "@timeStamps true\n@classLabel true\n@data\n(10,2.5),(1,0.5),(2,3):1\n(1,4),(2,1.5):2\n"),
    ],
)
def test_other_usual_layouts(name, content, tmp_path):
    examples = read(tmp_path / name, content)
    assert [series[:, 0].tolist() for series in examples.inputs] == [[0.5, 3, 2.5], [4, 1.5]]
    assert examples.labels == ["1", "2"]


@pytest.mark.parametrize("channels_first", [False, True])
def test_arrays_in_either_order(channels_first, tmp_path, caplog):
    values = np.random.default_rng(0).normal(size=(4, 9, 2))
    np.savez(tmp_path / "a.npz", X=values.mT if channels_first else values, y=["a", "b"] * 2, lengths=[9, 1, 5, 9])
    examples = read(tmp_path / "a.npz")
    assert_array_equal(examples.inputs[2], values[2, :5])
    assert "9 steps of 2 channels" in caplog.text
    np.savez(tmp_path / "b.npz", X_train=values, y_train=np.float32([0.1, 2] * 2))
    assert_array_equal(read(tmp_path / "b.npz", channels_first=True).inputs[0], values[0].T)
    assert read(tmp_path / "b.npz").labels == [0.1, 2] * 2


def test_channels_are_matched_by_name(tmp_path):
    expected = model(["x", "y"])
    assert read(tmp_path / "a.csv", "t,Y,X\n2,5,6\n1,3,4\n", expected).inputs[0].tolist() == [[4, 3], [6, 5]]
    assert read(tmp_path / "a.jsonl", '{"y": [1, 2], "z": [0], "x": [3, 4]}', expected).inputs[0].tolist() == [
        [3, 1],
        [4, 2],
    ]
    assert read(tmp_path / "a.csv", "y_1,y_2,x_1,x_2\n1,2,3,4\n", expected).inputs[0].tolist() == [[3, 1], [4, 2]]
    for name, content in (("a.jsonl", '{"b": [1, 2], "a": [3, 4]}'), ("a.csv", "b_1,b_2,a_1,a_2\n1,2,3,4\n")):
        with pytest.raises(InputError, match="the model takes 'x', 'y'"):
            read(tmp_path / name, content, expected)


def test_a_first_value_is_not_taken_for_a_label(tmp_path):
    expected = model(1, labels=["1", "2"])
    assert read(tmp_path / "a.csv", "1.0,0.5,2.5\n1.0,0.25,3.5\n", expected).inputs[0].shape == (3, 1)
    assert read(tmp_path / "a.csv", "1,0.5,2.5\n2,0.25,3.5\n", expected).inputs[0].shape == (2, 1)


@pytest.mark.parametrize(
    ("content", "lengths"), [("1\t0.5\n2\t0.25\n1\t0.75\n", [1, 1, 1]), ("a\t0.5\nb\t1\t2\t4\na\t1\t5\n", [1, 3, 2])]
)
def test_a_short_first_row_is_no_title(content, lengths, tmp_path):
    assert list(map(len, read(tmp_path / "a.tsv", content).inputs)) == lengths


def test_the_labels_place_in_the_training_data_is_remembered(tmp_path):
    expected = Expected(Schema(label="2", left_out={"1": "ignored"}), labels=["1", "2"])
    examples = read(tmp_path / "a.csv", "1,2,7,3,1\n1,1,9,4,2\n", expected)
    assert (examples.labels, examples.inputs[0][:, 0].tolist()) == (["2", "1"], [7, 3, 1])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ts", TS_HEADER + "1,2:a\n1,inf:b", "line 6, channel 1, value 2: 'inf' is infinite"),
        ("a.ts", TS_HEADER + "1,2:a\n1,2:3,4:b\n1:b", "line 6: 2 channel(s), but most other series have 1"),
        ("a.ts", TS_HEADER + "1,2:a\n1,2:c", "line 6: unknown label 'c'"),
        ("a.ts", TS_HEADER + "1,2:a\n1,2", "line 6: no label"),
        ("a.ts", TS_HEADER + "1,2:3:a", "line 5: its channels have from 1 to 2 values"),
        ("a.ts", TS_HEADER + "1,2:a\n?,?:b", "line 6: the series has no values"),
        ("a.ts", TS_HEADER + "1,2:a\n3:a", "line 5 to line 6: only one class, 'a'"),
        ("a.ts", TS_HEADER, "holds no examples"),
        ("a.ts", "1,2:a", "line 1: expected a header line"),
        ("a.tsv", "1\t.5\t.2\n2\t.5\t1_0\t.3\n", "line 2, column '3': '1_0' is not a number"),
        ("a.csv", "1,5,7,2\n2,4,9,1\n", "--label-column with one of '1', '4'"),
        ("a.csv", "t1,t2,label\n1,2,a\n3,4,\n", "line 3: the label is missing"),
        ("a.tsv", "t1\tt2\tlabel\n1,234\t2\ta\n", "line 2, column 't1': cannot tell if '1,234' has decimals"),
        ("a.csv", "t1,t1,label\n1,2,a\n", "2 columns are named 't1'"),
        ("a.csv", "id,t,x,label\n1,1,12%,a\n1,2,(4.2),a\n", "line 2, column 'x': '12%' is not a number"),
        ("a.csv", "t1,t2,t3\n1,2,3\n", "found no labels"),
        ("a.csv", "who,time,x,label\n1,1,2,a\n1,2,3,a\n", "pass --id-column"),
        ("a.csv", "id,time,x,label\n1,1,2,a\n1,2,3,b\n", "line 3: the series has the label 'b' here"),
        ("a.csv", "id,time,x,label\n1,1,2,a\n1,2,3,a\n1,1,5,a\n", "some have the same time"),
        (
            "a.csv",
            "id,date,x,label\n1,01/02/2024,2,a\n1,02/01/2024,3,a\n",
            "line 2: the day or the month may come first",
        ),
        ("a.jsonl", '{"x": [1], "label": 1}\n{"x": [1, Infinity], "label": 2}', "line 2, value 2: inf is infinite"),
        ("a.jsonl", '{"x": [[1, 2], [3]], "label": 1}', "line 1: its lists hold from 1 to 2 values"),
        ("a.tsv", "text\tlabel\nfine\ta\n\tb\n", "line 3: column 'text' holds '', not a text"),
        ("a.npz", "text", "not an .npz file"),
        ("a.csv", "", "holds no examples"),
    ],
)
def test_a_mistake_gets_its_file_row_and_cause(name, content, cause, tmp_path):
    with pytest.raises(InputError) as error:
        LabelSet.of(read(tmp_path / name, content))
    assert str(error.value).startswith(str(tmp_path / name))
    assert cause in str(error.value)
    assert "\n" not in str(error.value)


def test_readers_take_what_the_feature_extractor_takes(tmp_path):
    from modeling_tattention import ReservoirAttentionFeatureExtractor

    largest = read(tmp_path / "a.csv", "t1,t2,label\n1e100,0,a\n").inputs
    assert ReservoirAttentionFeatureExtractor.from_series(largest).mean == [5e99]
    with pytest.raises(InputError, match="beyond"):
        read(tmp_path / "a.csv", "t1,t2,label\n1.1e100,0,a\n")


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.array([np.ones(2), np.ones(3)], object), y=[0, 1])
    with pytest.raises(InputError, match="holds Python objects"):
        read(tmp_path / "a.npz")


def test_a_long_table_needs_no_header(tmp_path):
    content = "1,1,.7,1\n1,0,.5,1\n2,0,.2,2\n"
    examples = read(tmp_path / "a.csv", content, id_column="1", time_column="2", label_column="last")
    again = read(tmp_path / "a.csv", None, model(1, examples.schema, labels=["1", "2"]))
    assert [one[:, 0].tolist() for one in again.inputs] == [[0.5, 0.7], [0.2]]


def test_row_numbers_are_no_values_in_data_to_classify(tmp_path):
    content = "".join(f"{row},0.5,0.25,0.75\n" for row in range(5))
    examples = read(tmp_path / "a.csv", content, model(1, labels=["a", "b"]))
    assert examples.inputs[4].tolist() == [[0.5], [0.25], [0.75]]


@pytest.mark.parametrize("needs_labels", [False, True])
def test_a_label_in_the_last_named_column_is_remembered(needs_labels, tmp_path):
    expected = Expected(Schema(label="last"), labels=["1", "2"], needs_labels=needs_labels)
    examples = read(tmp_path / "a.csv", "V1,V2,V3\n.5,.7,2\n.2,.1,1\n", expected)
    assert (examples.labels, examples.inputs[0].tolist()) == (["2", "1"], [[0.5], [0.7]])


def test_a_label_written_as_a_float_is_no_value_in_a_ucr_file(tmp_path):
    content = "1.0000000e+00 0.5 0.25\n2.0000000e+00 0.75 0.5\n"
    examples = read(tmp_path / "a.txt", content, model(1, labels=["1", "2"]))
    assert examples.inputs[0].tolist() == [[0.5], [0.25]]


def test_arrays_of_one_split_stay_together(tmp_path):
    values = np.ones((2, 5))
    np.savez(tmp_path / "a.npz", X_train=values, y_train=[0, 1], lengths_train=[1, 2], X_test=values, y_test=[1, 0])
    expected = Expected(Schema(column="X_train", label="y_train"))
    examples = read(tmp_path / "a.npz", None, expected, column="X_test")
    assert (examples.labels, len(examples.inputs[0])) == ([1, 0], 5)
    examples = read(tmp_path / "a.npz", column="X_train")
    assert (examples.labels, len(examples.inputs[0])) == ([0, 1], 1)
    np.savez(tmp_path / "b.npz", X=values, y=[0, 1], X_test=values)
    assert read(tmp_path / "b.npz", None, model(), column="X_test").labels is None
