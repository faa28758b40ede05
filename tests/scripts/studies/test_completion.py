import runpy

import pytest

from tests.support.exports import EXPORTS
from tests.support.jobs import ROOT


@pytest.fixture(scope="module")
def study():
    return runpy.run_path(str(ROOT / "scripts" / "studies" / "completion.py"))


def test_lines_of_code_are_cut_in_the_middle(study):
    text = "# a long comment\nx = 1\n    return value \nprint(a_b)"
    assert study["cuts"]([text], 9, 0) == [(text[:33], " value"), (text[:46], "(a_b)")]


def test_the_baseline_copies_from_the_latest_of_the_longest_matches(study):
    assert study["copied"]("ab = 1\nab = 2\ncb = 3\nab =") == " 2"
    assert study["copied"]("abc") == ""


def test_loops_and_exact_lines_are_counted(study):
    assert study["ends_in_loop"]("start" + "x = 1\n" * 10)
    assert not study["ends_in_loop"]("start" + "x = 1\n" * 9)
    results = study["measure"](EXPORTS / "v1-language", [("a = 1\na =", " 1")])
    assert [counts.get("exact") for counts in results.values()] == [1, 0, 0, 0, None, None]
