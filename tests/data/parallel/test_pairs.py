import csv
import gzip
import io
import json
import random
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tattention_runtime.data.parallel.pairs import Pair, read_lines, read_parallel
from tattention_runtime.errors import InputError
from tests.data.helpers import random_text, write

TWO = [("Hello", "Bonjour"), ("Yes, tea.", "Oui, du thé.")]
BACK = [(target, source) for source, target in TWO]
BODY = "Hello\tBonjour\nYes, tea.\tOui, du thé.\n"
NESTED = [{"id": str(number), "translation": {"en": en, "fr": fr}} for number, (en, fr) in enumerate(TWO)]


def pairs(*paths, **options):
    return list(read_parallel(*map(str, paths), **options))


def refusal(*paths, **options):
    with pytest.raises(InputError) as caught:
        pairs(*paths, **options)
    message = str(caught.value)
    assert len(message.splitlines()) == 1
    assert str(paths[0]) in message
    return message


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (" a \nb\n", "x\r\ny", [("a", "x"), ("b", "y")]),
        ("a\nb\n\n \n", "x\ry\r", [("a", "x"), ("b", "y")]),
        ("\na\n\nb\n\n", "w\nx\n\n\nz\n\n", [("", "w"), ("a", "x"), ("", ""), ("b", ""), ("", "z")]),
        ("a\u2028b\x85c\x0cd\te\nf\n", "x\ny\n", [("a\u2028b\x85c\x0cd\te", "x"), ("f", "y")]),
        ("a\rb\nc\n", "x\ny\rz\r\r\n", [("a b", "x"), ("c", "y z")]),
        ("\ufeffa\n\ufeffb\n", gzip.compress("é\ny\n".encode("utf-16"), mtime=0), [("a", "é"), ("b", "y")]),
    ],
)
def test_aligned_files(tmp_path, source, target, expected):
    text = read_parallel(str(write(tmp_path / "a.en", source)), str(write(tmp_path / "a.fr", target)), streaming=True)
    assert list(text) == list(text) == list(text.shuffled(1)) == expected
    assert isinstance(next(iter(text)), Pair)


def test_bad_aligned_files(tmp_path):
    en, fr = write(tmp_path / "a.en", "a\n\nc"), write(tmp_path / "a.fr", "x\ny\n")
    with pytest.raises(InputError, match=r"a\.en has 3 line\(s\), but .*a\.fr has 2;"):
        read_parallel(str(en), str(fr))
    assert "has 2 line(s)" in refusal(fr, en)
    assert "no sentence pairs" in refusal(write(tmp_path / "b.en", "\n\n"), fr)
    assert "--source-column" in refusal(fr, fr, target_column="fr")
    assert "--dataset-config" in refusal(fr, fr, config_name="fr-en")
    assert "--train-split" in refusal(fr, fr, split="test")
    assert "takes no target file" in refusal(write(tmp_path / "a.tsv", BODY), fr)
    assert "a folder" in refusal(tmp_path, fr)
    assert "no such file" in refusal("someone/tales", fr)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", BODY),
        ("a.txt", BODY),
        ("a.tsv", '"Hello"\t"Bonjour"\n"Yes, tea."\t"Oui, du thé."\n'),
        ("a.en-fr.gz", gzip.compress(BODY.encode(), mtime=0)),
        ("a.tsv", "\n" + BODY.replace("\n", "\t\r\n\t\n")),
        *[
            ("a.tsv", f"{header}\n{BODY}")
            for header in [
                "en\tfr",
                "\ufeffEN \t fr-CA",
                "eng_Latn\tfra_Latn",
                "English\tFrench",
                "sentence1\tsentence2",
                "Source text\tTarget text",
                '"en"\t"fr"',
                "0\t1",
                "My corpus\n\nen\tfr",
            ]
        ],
        ("a.txt", f"en\tfr\n{BODY}en\tfr\n"),
        ("a.tsv", f"# Exported today\n{BODY}"),
        ("a.tsv", "en\tfr\tremark\n" + BODY.replace("\n", "\tlooks fine\n")),
        ("a.csv", 'Hello,Bonjour\n"Yes, tea.","Oui, du thé."\n'),
        ("a.csv", "Hello;Bonjour\nYes, tea.;Oui, du thé.\n"),
        ("a.csv", "TGT;note;SRC\nBonjour;a;Hello\n;;\nOui, du thé.;b;Yes, tea.\n"),
        ("a.csv", ",id,before,after\n0,s1,Hello,Bonjour\n" + '1,s2,"Yes, tea.","Oui, du thé."\n'),
        ("a.jsonl", json_lines([NESTED[0], {"translation": None}, NESTED[1]])),
        ("a.jsonl", json_lines({"text": en, "translation": fr, "score": 1} for en, fr in TWO)),
        ("a.json", json.dumps({"data": NESTED}, indent=1)),
    ],
)
def test_tables(tmp_path, name, content):
    assert pairs(write(tmp_path / name, content)) == TWO


@pytest.mark.parametrize(
    "rows",
    [
        [("no", "non"), ("it", "il")],
        [("source", "source"), ("cat", "chat")],
        [("to be", "it is"), ("a", "b")],
        [("Hello", ""), ("a", "b")],
        [("", "Bonjour"), ("a", "b")],
        [("1 2 3", "3 2 1"), ("4 5", "5 4")],
        [('"Open', "Ouvert"), ('shut"', "fermé"), ("a\u2028b\x85c\x0cd", '"')],
        [("a, b, c", "d, e"), ("f, g, h", "i, j")],
    ],
)
def test_no_pair_of_a_bare_tsv_is_lost(tmp_path, rows):
    assert pairs(write(tmp_path / "a.tsv", "".join(f"{source}\t{target}\n" for source, target in rows))) == rows


def test_choosing_columns(tmp_path):
    for path in (write(tmp_path / "a.tsv", "en\tfr\n" + BODY), write(tmp_path / "a.jsonl", json_lines(NESTED))):
        assert pairs(path, source_column="FR") == pairs(path, target_column="en") == BACK
        assert pairs(path, source_column="en") == pairs(path, source_column="en", target_column="fr") == TWO
        assert "'en', 'fr'" in refusal(path, source_column="de")
        assert "both name 'en'" in refusal(path, source_column="en", target_column="EN")
    assert pairs(write(tmp_path / "b.tsv", "foo\tbar\n" + BODY), target_column="foo") == BACK
    bare = write(tmp_path / "c.txt", BODY.replace("\n", "\tCC BY\n"))
    assert pairs(bare, source_column="2", target_column="1") == BACK
    assert "take numbers" in refusal(write(tmp_path / "d.tsv", BODY), source_column="en")
    # Here "source" is where the sentence came from.
    assert "cannot tell" in refusal(write(tmp_path / "e.csv", "source,en,fr\nweb,a,b\n"), target_column="fr")


@pytest.mark.parametrize(
    ("content", "options", "warning"),
    [
        ("tgt\tsrc\n" + BODY, {}, None),
        ("en\tfr\n" + BODY, {"source_column": "fr"}, None),
        ("en\tfr\n" + BODY, {}, "from 'en' to 'fr', as in 'Hello' -> 'Bonjour'"),
        ("foo\tbar\n" + BODY, {}, "line 1 is read as a pair"),
    ],
)
def test_guesses_are_announced(tmp_path, caplog, content, options, warning):
    pairs(write(tmp_path / "a.tsv", content), **options)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.en", "One, two\nThree, four\n", "pass the target file with --train-target"),
        ("a.txt", "", "no sentence pairs"),
        ("a.tsv", "", "no sentence pairs"),
        ("a.tsv", "en\tfr\n", "no sentence pairs"),
        ("a.tsv", "src\ttgt\na\t\n\tb\n", "text on both sides"),
        ("a.tsv", "One, two\nThree, four\n", "only one column"),
        ("a.tsv", "Exported\t2024-05-01\nen\tfr\n" + BODY, "line 2: 'en | fr' looks like a header"),
        ("a.txt", BODY + "No tab\n", "line 3: 1 field(s)"),
        ("a.tsv", "No tab\n" + BODY, "line 1: 1 field(s)"),
        ("a.tsv", BODY + "a\tb\tc\n", "line 3: 3 field(s)"),
        ("a.csv", "en,fr,de\na,b,c\n", "two of 'en', 'fr', 'de'"),
        ("a.csv", "id,text\ns1,Hello there\n", "cannot tell"),
        ("a.csv", "src,src,tgt\na,b,c\n", "2 columns are named 'src'"),
        ("a.jsonl", json_lines([{"translation": {"en": "a", "fr": "b", "de": "c"}}]), "two of 'en', 'fr', 'de'"),
        ("a.jsonl", json_lines([*NESTED, {"translation": {"en": "a"}}]), "line 3: no language 'fr'"),
        ("a.jsonl", json_lines([*NESTED, {"translation": "a"}]), "line 3: column 'translation' holds 'a'"),
        (
            "a.jsonl",
            '{"src": "a", "tgt": "b"}\n{"src": "c", "tgt": ["d"]}\n',
            "line 2: column 'tgt' holds ['d'] (list)",
        ),
        ("a.jsonl", '{"translation": {"en": "a", "en": "b", "fr": "c"}}', "more than once"),
        ("a.jsonl", '{"src": "a", "tgt": "\\ud83d"}', "surrogate"),
    ],
)
def test_bad_tables(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path / name, content))


def test_parquet_and_saved_data_sets(tmp_path):
    import datasets

    records = [*NESTED, {"translation": None}, {"translation": {"en": "a", "fr": None}}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [*TWO, ("a", "")]
    assert "--train-split" in refusal(tmp_path / "a.parquet", split="test")
    datasets.DatasetDict(test=datasets.Dataset.from_list(NESTED)).save_to_disk(tmp_path / "saved")
    assert pairs(tmp_path / "saved", split="test", source_column="fr") == BACK
    assert "--dataset-config" in refusal(tmp_path / "saved", config_name="fr-en")
    assert "not a saved data set" in refusal(tmp_path)


@pytest.mark.parametrize("seed", range(25))
def test_random_pairs_survive_every_format(tmp_path, seed):
    rng = random.Random(seed)

    def sentence():
        text = rng.choice(["", "", '"']) + random_text(rng, rng.randrange(8))
        return text.replace("\n", " ").replace("\t", " ").strip()

    # Its lone mark shows that the bare TSV is not quoted.
    rows = [(sentence(), sentence()) for _ in range(rng.randrange(1, 9))] + [('a 5" nail', "un clou")]
    end, encoding = rng.choice(["\n", "\r\n"]), rng.choice(["utf-8", "utf-8-sig", "utf-16"])

    def save(name, text):
        content = text.replace("\n", end).encode(encoding)
        return write(tmp_path / name, gzip.compress(content) if rng.random() < 0.5 else content)

    sides = [save(name, "\n".join(side)) for name, side in zip("ab", zip(*rows, strict=True), strict=True)]
    assert pairs(*sides) == rows
    assert read_lines(str(sides[0])) == [source for source, _ in rows]
    assert pairs(save("a.jsonl", json_lines({"translation": {"en": en, "fr": fr}} for en, fr in rows))) == rows
    for header in ([], [("en", "fr")]):
        assert pairs(save("bare.tsv", "\n".join(map("\t".join, header + rows)))) == rows
        for name, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
            buffer = io.StringIO()
            csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(header + rows)
            assert pairs(save(name, buffer.getvalue())) == rows


def test_memory_is_flat(tmp_path):
    side = write(tmp_path / "a.en", ("word " * 200 + "\n") * 4000)
    table = write(tmp_path / "a.tsv", ("word " * 100 + "\t" + "mot " * 100 + "\n") * 4000)
    tracemalloc.start()
    try:
        counts = [sum(1 for _ in read_parallel(*map(str, paths))) for paths in ([side, side], [table])]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert counts == [4000, 4000]
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", []),
        (b"\n", [""]),
        (b" a \r\n\r\nb\n\n", [" a ", "", "b", ""]),
        ("a\u2028b\x85\x0cc\nd".encode(), ["a\u2028b\x85\x0cc", "d"]),
        ("café\nthé".encode("cp1252"), ["café", "thé"]),
        (gzip.compress("café\n\nthé\n".encode("utf-16"), mtime=0), ["café", "", "thé"]),
    ],
)
def test_lines_to_translate(tmp_path, monkeypatch, content, expected):
    assert read_lines(str(write(tmp_path / "a.txt", content))) == expected
    for name in (None, "-"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert read_lines(name) == expected


def test_bad_lines_to_translate(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a\nПривет, мир\n".encode("cp1251"))))
    with pytest.raises(InputError, match=r"^standard input, line 2: not valid UTF-8"):
        read_lines(None)
    with pytest.raises(InputError, match="a table, not a plain text file"):
        read_lines(str(write(tmp_path / "a.jsonl", json_lines(NESTED))))
    with pytest.raises(InputError, match="no such file"):
        read_lines(str(tmp_path / "missing.txt"))


def test_a_licence_beside_each_pair_is_no_side(tmp_path):
    pairs = [("I am here.", "Je suis là."), ("I ran.", "J'ai couru."), ("I see it.", "Je le vois.")]
    content = "".join(f"{one}\t{other}\tCC-BY 2.0 #{at}\n" for at, (one, other) in enumerate(pairs))
    assert list(read_parallel(str(write(tmp_path / "fra.txt", content)))) == pairs


@pytest.mark.parametrize(
    ("header", "extra"),
    [
        ("English words/sentences,French words/sentences", ""),
        ("source,target,text,translation", "en,fr-CA,"),
        ("source,english_sentence,french_sentence", "ted,"),
        ("instruction,input,output", "Put it in French.,"),
    ],
)
def test_the_pair_is_found_by_its_values(header, extra, tmp_path):
    pairs = [("I am here.", "Je suis là."), ("You ran.", "Tu as couru."), ("We see it.", "Nous le voyons.")]
    content = "".join([f"{header}\n", *(f"{extra}{one},{other}\n" for one, other in pairs)])
    assert list(read_parallel(str(write(tmp_path / "a.csv", content)))) == pairs


def test_pairs_that_open_like_comments_are_kept(tmp_path):
    pairs = [(f"# of item {at}", f"Nombre {at}") for at in range(22)] + [("a house", "une maison")]
    assert list(read_parallel(str(write(tmp_path / "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs))))) == pairs
