"""Labels of every kind, as people save them."""

import json

import pytest

from tattention_runtime.data.series.labels import LabelSet
from tattention_runtime.errors import InputError
from tests.data.helpers import read


@pytest.mark.parametrize(
    ("labels", "problem_type", "names", "encoded"),
    [
        ([10, 9, "b", True], None, ["9", "10", "b", "true"], [1, 0, 2, 3]),
        (["1", "0.0", 1.0, "1.0e+00", 0, 1], None, ["0.0", "1"], [1, 0, 1, 1, 0, 1]),
        (["Walk", "walk", "walk", "A", "a", "007", "7"], None, ["007", "7", "A", "a", "walk"], [4, 4, 4, 2, 3, 0, 1]),
        (["1", "+1", "1", "1.1", "1.10"], None, ["1", "1.1", "1.10"], [0, 0, 0, 1, 2]),
        (["e\u0301", "a", "é"], None, ["a", "e\u0301"], [1, 0, 1]),
        ([["a"], [], ["b", "a"]], None, ["a", "b"], [[1, 0], [0, 0], [1, 1]]),
        ([[0, 1], [1, 0]], None, ["0", "1"], [1, 0]),
        ([[1, 1], [0, 1]], None, ["0", "1"], [[1, 1], [0, 1]]),
        (["a; b", "b"], "multi_label_classification", ["a", "b"], [[1, 1], [0, 1]]),
        (["0,5", -100], "regression", ["value"], [[0.5], [-100]]),
    ],
)
def test_labels_of_every_kind(labels, problem_type, names, encoded, tmp_path):
    examples = read(tmp_path / "a.json", json.dumps([{"series": [1], "label": label} for label in labels]))
    label_set = LabelSet.of(examples, problem_type)
    assert (label_set.names, label_set.encode(examples).tolist()) == (names, encoded)


@pytest.mark.parametrize("labels", ["01 1 2", "True 1 0", "0.5 0.50 1.5 1.50"])
def test_two_spellings_of_a_value_are_no_two_classes(labels, tmp_path):
    examples = read(tmp_path / "a.csv", "t1,t2,label\n" + "".join(f"1,2,{label}\n" for label in labels.split()))
    with pytest.raises(InputError, match="spell a value in two ways"):
        LabelSet.of(examples)


@pytest.mark.parametrize(
    ("cells", "problem_type", "names", "encoded"),
    [
        (["[1, 0, 1]", "[0, 1, 1]"], "multi_label_classification", ["0", "1", "2"], [[1, 0, 1], [0, 1, 1]]),
        (["[1. 0. 1.]", "[0. 1. 1.]"], None, ["0", "1", "2"], [[1, 0, 1], [0, 1, 1]]),
        (["['a', 'b, c']", "[]", "['a']"], None, ["a", "b, c"], [[1, 1], [0, 0], [1, 0]]),
        (["[0.5, 2]", "[1, 3]"], "regression", ["value_0", "value_1"], [[0.5, 2], [1, 3]]),
        (["[0, 10]", "[10, 20]"], "single_label_classification", ["[0, 10]", "[10, 20]"], [0, 1]),
        (["[noise]", "[music]"], None, ["[music]", "[noise]"], [1, 0]),
    ],
)
def test_lists_of_labels_as_pandas_saves_them(cells, problem_type, names, encoded, tmp_path):
    examples = read(tmp_path / "a.csv", "t1,t2,label\n" + "".join(f'1,2,"{cell}"\n' for cell in cells))
    label_set = LabelSet.of(examples, problem_type)
    assert (label_set.names, label_set.encode(examples).tolist()) == (names, encoded)
