"""Limits on what must be held in one piece."""

import pytest

from tattention_runtime.data import files
from tattention_runtime.data.parallel.lines import iterate_lines
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.schema import Expected, Layout
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.word_vectors import read_word_vectors
from tattention_runtime.errors import InputError

LONG = "1" * 100


@pytest.fixture(autouse=True)
def _small_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("a.jsonl", f'{{"text": "a"}}\n{{"text": "{LONG}"}}', read_corpus),
        ("a.csv", f"text\n{LONG}a", read_corpus),
        ("a.en", f"a\n{LONG}a", lambda name: list(iterate_lines(files.detect_text(files.Path(name))))),
        ("a.vec", f"a 1\nb {LONG}", lambda name: read_word_vectors(files.Path(name))),
        ("a.ts", f"@classLabel true a\n#{LONG}", lambda name: read_examples(name, Layout(), Expected())),
    ],
)
def test_an_endless_line_is_refused_by_its_number(name, content, read, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="line 2: over the limit of 100 characters"):
        read(str(tmp_path / name))


def test_huge_json_is_refused_and_plain_text_has_no_limit(tmp_path):
    (tmp_path / "a.json").write_text("[\n" + '"a",\n' * 30 + '"a"]')
    with pytest.raises(InputError, match="save a record a line"):
        read_corpus(str(tmp_path / "a.json"))
    (tmp_path / "a.txt").write_text(LONG * 3)
    assert list(read_corpus(str(tmp_path / "a.txt")).documents()) == [LONG * 3]
