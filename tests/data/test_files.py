import gzip
import os

import pytest

from tattention_runtime.data.tables import arrow
from tests.data.helpers import documents, refusal, write

WESTERN = "Café “crème” à 3 €, s’il vous plaît.\nDie Größe ändert sich: „groß“ – ¿qué? Ações, 5 µm, 20 °C.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, caplog, encoding, line_end):
    content = WESTERN.replace("\n", line_end).encode(encoding)
    assert documents(write(tmp_path / "my [1] *.TXT", content)) == [WESTERN]
    assert documents(write(tmp_path / "a.txt.GZ", gzip.compress(content))) == [WESTERN]
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_other_line_separators_are_text(tmp_path):
    text = "one\u2028two\x85three\x0cfour \ufffd\n\n"
    assert documents(write(tmp_path / "no_extension", text)) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["°", "a\x85b", "┌──┐\n│± │\n", "語🙂" * 20_000, "x" + "é" * 40_000], ids=len)
def test_unicode_is_never_taken_for_another_encoding(tmp_path, text, encoding):
    assert documents(write(tmp_path / "a.txt", text.encode(encoding))) == [text]


def test_encoding_is_judged_by_the_whole_file(tmp_path):
    text = "plain line\n" * 20_000 + "café\n"
    assert documents(write(tmp_path / "a.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Съешь ещё этих мягких французских булок", "cp1251"),
        ("Γαζέες και μυρτιές δεν θα βρω", "cp1253"),
        ("Był piękny dzień, może pójdę na łąkę", "cp1250"),
        ("今天天气很好，我们去公园散步。", "gbk"),
        ("今天天氣很好，我們去公園散步。", "big5"),
        ("これは日本語の文章です。", "shift_jis"),
        ("오늘은 날씨가 좋습니다", "euc_kr"),
        ("Les élèves préfèrent le café", "mac_roman"),
    ],
)
def test_other_encodings_are_refused_not_misread(tmp_path, text, encoding):
    assert "line 2: not valid UTF-8" in refusal(write(tmp_path / "a.txt", f"title\n{text}\n".encode(encoding)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", "\ufeff \r\n\t\n", "no text"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.pdf", b"%PDF-1.7\n1 0 obj\n", "binary"),
        ("a.txt", b"text\n" * 20_000 + b"\0", "line 20001: holds a NUL"),
        ("a.txt", b"one line.\0\n" + b"and a few more\n" * 5, "line 1: holds a NUL"),
        ("a.txt", "café\nthé\n".encode() + b"caf\xe9\n", "line 3: not valid UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
        ("a.txt.gz", b"plain", "not a gzip file"),
        ("a.txt.gz", gzip.compress(WESTERN.encode(), mtime=0)[:-12], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path / name, content))


@pytest.mark.parametrize("source", ["corpus", "a.TXT", "no/a.jsonl.gz", "./a", "a/b/c", "here/corpus", "my data/a"])
def test_missing_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, source):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arrow, "read_hub_dataset", lambda *args: pytest.fail("asked the Hub"))
    assert "no such file or folder" in refusal(source)


def test_misspelled_name_gets_a_hint(tmp_path):
    write(tmp_path / "corpus.txt", "text")
    assert "did you mean 'corpus.txt'?" in refusal(tmp_path / "corpsu.txt")


def test_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "a pipe" in refusal(tmp_path / "pipe")
