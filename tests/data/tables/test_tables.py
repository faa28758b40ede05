import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import documents, random_text, refusal, write

TWO = ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.CSV", '\ufeffID, TEXT \r\n1,"one, two"\r\n\r\n,\r\n2,three', TWO),
        ("a.csv", "price;text\n1,5;one, two\n2,5;three\n", TWO),
        ("a.csv", "sep=;\nid;text\n1;one, two\n2;three\n", TWO),
        ("a.csv", "id\ttext\n1\tone, two\n2\tthree\n", TWO),
        ("a.csv", 'id, text\n1, "one, two"\n2, three\n', TWO),
        ("a.csv", 'Export, May,\n\nid,text,n\n1,"one, two",1\n2,three,2\n', TWO),
        ("a.csv", 'My notes\ntext\n"one, two"\nthree\n', TWO),
        ("a.csv", ',text,,\n0,"one, two",,\n1,three\n', TWO),
        ("a.csv", 'id,text\n1,"one, two"\nid,text\n2,three\n', TWO),
        ("a.csv", "text\nNA\nnull\n007\n1e5\n=1+1\ntext\n", ["NA", "null", "007", "1e5", "=1+1", "text"]),
        ("a.csv", "text\na;b\nc;d\n", ["a;b", "c;d"]),
        ("a.csv", 'text,n\r\n"a\r\n\r\n""b""",1\r\n', ['a\n\n"b"']),
        ("a.csv", "Report;\nid;remark\n1;it was good\n2;it was bad\n", ["it was good", "it was bad"]),
        ("a.csv", "kind,remark\ntext,it was good\nfilm,it was bad\n", ["it was good", "it was bad"]),
        ("a.tsv", 'text\tn\n"open\t1\nmid\u2028dle\t2\nclose"\t3\n', ['"open', "mid\u2028dle", 'close"']),
        ("a.tsv", 'n\ttext\n1\t"No," he said\n2\t"Yes"\n', ['"No," he said', '"Yes"']),
        ("a.tsv", 'text\n"open\nnext\n', ['"open', "next"]),
        ("a.tsv", 'n\ttext\n1\t"say ""hi"""\n', ['say "hi"']),
        ("a.tsv", 'n\ttext\n1\t"a\nb"\n', ["a\nb"]),
        ("a.tsv", '"n"\t"text"\n"1"\t"a"\n', ["a"]),
        ("a.jsonl", '{"text": "one, two"}\r\n\r\n{"text": null}\n\ufeff{"Text": "three", "n": 1}', TWO),
        ("a.jsonl", '{"text": "a\u2028b"}\n{"text": "007"}\n', ["a\u2028b", "007"]),
        ("a.jsonl", '{\n "text": "one, two"\n}\n{\n "text": "three"\n}\n', TWO),
        ("a.json", '{"text": "one, two"}\n{"text": "three"}\n', TWO),
        ("a.JSON", '[\n{"text": "one, two"},\n{"text": "three"}\n]', TWO),
        ("a.json", '["one, two", "three"]', TWO),
        ("a.json", '{"version": 1, "data": [{"text": "one, two"}, {"text": "three"}]}', TWO),
        ("a.json", '{"text": "whole", "spans": [{"text": "part"}]}', ["whole"]),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content, expected):
    assert documents(write(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no text"),
        ("a.csv", "id,text\n", "no text"),
        ("a.csv", "id,text\n1,\n", "column 'text' is empty in every row"),
        ("a.csv", "label\n0\n1\n", "its one column has no words"),
        ("a.csv", "id,text\n" + "1,fine\n" * 9 + "2,a\0b\n", "line 11: holds a NUL"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 field(s), but the header on line 1 has 2"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3: 1 field(s)"),
        ("a.csv", "text\nHello, you\nBye, you\n", "line 2: 2 field(s)"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quotation mark"),
        ("a.csv", "it was good,1\nit was bad,0\n", "line 1: 'it was good,1' looks like data"),
        ("a.csv", "It was good.\nIt was bad.\n", "looks like data"),
        ("a.csv", "text,text\na,b\n", "2 columns are named 'text'"),
        ("a.csv", "question,answer\nwho is it,it is me\n", "--column with one of 'question', 'answer'"),
        ("a.tsv", 'n\ttext\n1\t"a\n2\tb\n3\tc\td\n', "line 4: 3 field(s)"),
        ("a.tsv", 'text\n"open\nclose"\n', "line 2: cannot tell"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no field 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "line 2: column 'text' holds 7 (int), not text"),
        ("a.jsonl", '{"text": "a"}\n[1]\n', "line 2: expected a record"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "more than once"),
        ("a.jsonl", '{"text": "a\\ud83d"}\n', "surrogate"),
        ("a.jsonl", '{"note": "from the web", "messages": [{"content": "hi"}]}\n' * 2, "--column"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": ["b"]}]', "record 2: column 'text' holds ['b']"),
        ("a.json", "[]", "no text"),
        ("a.parquet", "PAR1 and no more", "not a Parquet file"),
    ],
)
def test_bad_tables(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path / name, content))


def test_column_option(tmp_path):
    path = write(tmp_path / "a.csv", "text,Answer\nwho,me\n")
    assert documents(path, column="answer") == ["me"]
    assert "the columns are 'text', 'Answer'; did you mean 'Answer'?" in refusal(path, column="Anser")
    assert documents(write(tmp_path / "a.txt", "plain"), column="answer") == ["plain"]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "id,text\n1,a\n2,\n", "skipped 1 row(s)"),
        ("a.csv", "Title\nid,text\n1,a\n", "the header is on line 2"),
        ("a.csv", "id,remark\n1,it was good\n", "column 'remark'"),
        ("a.tsv", 'id\ttext\n1\t"Yes"\n', "line 2: the quotation marks around a field are kept"),
    ],
)
def test_guesses_are_announced(tmp_path, caplog, name, content, warning):
    documents(write(tmp_path / name, content))
    assert warning in caplog.text


def test_very_long_field(tmp_path):
    text = "word, " * 300_000
    assert documents(write(tmp_path / "a.csv", f'id,text\n1,"{text}"\n')) == [text]


def test_parquet(tmp_path):
    path = tmp_path / "a [1].PARQUET"
    pq.write_table(pa.table({"n": [1, 2, 3], "Text": ["NA", None, "007"]}), path, row_group_size=2)
    assert documents(path) == ["NA", "007"]
    assert documents(write(tmp_path / "a.parquet.gz", gzip.compress(path.read_bytes()))) == ["NA", "007"]
    assert documents(write(tmp_path / "part-0", path.read_bytes())) == ["NA", "007"]
    assert "row 1: column 'n' holds 1 (int)" in refusal(path, column="n")
    assert "damaged" in refusal(write(tmp_path / "cut.parquet", path.read_bytes()[:-20]))


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
def test_any_texts_survive_a_csv_writer(tmp_path, delimiter):
    for seed in range(100):
        rng = random.Random(seed)
        texts = [random_text(rng, rng.randrange(12)) for _ in range(rng.randint(1, 6))]
        columns = rng.sample(["id", "text", "label"], 3)
        content = io.StringIO()
        writer = csv.DictWriter(
            content, columns, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        )
        content.write(rng.choice(["", "\r\n", "A title\r\n\r\n"]))
        writer.writeheader()
        writer.writerows({"id": 1, "text": text, "label": "x"} for text in texts)
        path = write(tmp_path / "a.csv", content.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert documents(path) == texts, seed


def test_quotation_marks_never_shift_the_rows_of_a_plain_tsv(tmp_path):
    for seed in range(200):
        rng = random.Random(seed)
        texts = [rng.choice(["", '"']) + rng.choice(["a", "b, c", 'd "e" f']) + rng.choice(["", '"']) for _ in range(4)]
        path = write(tmp_path / "a.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in texts))
        assert documents(path) == texts, seed


def test_any_texts_survive_json(tmp_path):
    for seed in range(100):
        rng = random.Random(seed)
        records = [{"text": random_text(rng, 10), "n": 1} for _ in range(rng.randint(1, 4))]
        options = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        for content in json.dumps(records, **options), "\n".join(json.dumps(record, **options) for record in records):
            assert documents(write(tmp_path / "a.json", content)) == [record["text"] for record in records], seed
