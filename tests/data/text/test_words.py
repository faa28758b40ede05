"""Word vectors, similarity ratings and groups, as people save them."""

import gzip

import numpy as np
import pytest
from transformers import LlamaTokenizer

from modeling_tattention.data.vocabulary import TokenList, WordList, read_groups
from tattention_runtime.data.text.word_pairs import read_word_pairs
from tattention_runtime.data.text.word_vectors import read_word_vectors
from tattention_runtime.errors import InputError

WORDS = ["the", '"', "#", "nan", "7", "\u00a0", ".\u00a0.", "\u0085", "a\u2028b", "茶", "=1+1"]
PAIRS = [("tiger", "cat", 7.35), ("café", "null", 10.0), ("NA", "tea", -0.5)]


def saved(folder, content, name="file.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("seed", range(24))
def test_vectors_come_back_however_they_were_saved(seed, tmp_path):
    random = np.random.default_rng(seed)
    words = random.permutation(WORDS).tolist()
    vectors = (random.normal(size=(len(words), random.integers(2, 6))) * 10.0 ** random.integers(-9, 3)).astype("f")
    blank, end = random.choice([" ", "\t"]), random.choice(["\n", " \n", "\r\n", "\n\n"])
    lines = [blank.join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True)]
    header = ["{} {}".format(*vectors.shape)] * (seed % 2)
    content = end.join(header + lines).encode(random.choice(["utf-8", "utf-8-sig", "utf-16"]))
    path = saved(tmp_path, gzip.compress(content) if seed % 3 == 0 else content)
    np.savez(tmp_path / "v.npz", embeddings=vectors, vocab=np.char.encode(words) if seed % 2 else words)
    for source in (path, tmp_path / "v.npz"):
        for limit in (None, 3):
            found, matrix = read_word_vectors(source, limit)
            assert found == words[:limit]
            assert np.array_equal(matrix, vectors[:limit])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a 1 2\n\nb 1\n", "line 3: 'b' has 1 values, but line 1 has 2"),
        ("2 3\na 1 2\n", "line 2: 'a' has 2 values, but line 1 announces 3"),
        ("a 1 2\nb nan 2\n", "line 2: 'b' has the value nan"),
        ("a 1 -inf\n", "line 1: 'a' has the value -inf"),
        ("a 1 1e99\n", r"line 1: 'a' has the value 1e\+99"),
        ("a 1 2\nb 1,5 2\n", "line 2: .*1,5"),
        ("3 2\na 1 2\nb 3 4\n", "line 1: announces 3 words, but 2 follow"),
        ("a,1,2\n", "line 1: need a word and its numbers"),
        ("\n", "no word vectors"),
        ("0.5 1.5 2\n-2.5e-01 1 3\n", "holds only numbers"),
        ("word 0 1 2\na 1 2 3\n", "line 1: names the columns"),
    ],
)
def test_a_faulty_vector_file_names_the_line(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_word_vectors(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"words": np.array(["a"], dtype=object), "vectors": np.ones((1, 2))}, "dtype=str"),
        ({"words": ["a", "b"], "vectors": np.ones((3, 2))}, r"vectors float64 \[3, 2\]"),
        ({"words": ["a"], "vectors": [[1, np.nan]]}, "row 1: 'a' has the value nan"),
    ],
)
def test_a_faulty_npz_names_the_cause(arrays, cause, tmp_path):
    np.savez(tmp_path / "v.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_word_vectors(tmp_path / "v.npz")


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "{0}\t{1}\t{2}"),
        ("", "{0}  {1} {2} "),
        ("# The set of 353\n# Word 1\tWord 2\tHuman (mean)\n", "{0}\t{1}\t{2}"),
        ("Ratings, 2024\n\nWord 1,Word 2,Human (mean),1,2\n", '"{0}", "{1}",{2},3,4'),
        ("sep=;\nWORD1;WORD2;Score;;\n;;;;\n", "{0};{1};{comma};;"),
        ("word1\tword2\tPOS\tSimLex999\tconc(w1)\n", "{0}\t{1}\tN\t{2}\t4.5"),
        (",word1,word2,score\n", "{index},{0},{1},{2}"),
        ("score,word1,word2\n", "{2},{0},{1}"),
        ("0,1,2\n", "{0},{1},{2}"),
    ],
)
def test_ratings_come_back_however_they_were_saved(head, line, tmp_path):
    lines = [line.format(*pair, comma=str(pair[2]).replace(".", ","), index=i) for i, pair in enumerate(PAIRS)]
    assert read_word_pairs(saved(tmp_path, (head + "\r\n".join(lines)).encode("utf-8-sig"))) == PAIRS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a\tb\t1\nc\td\n", "line 2: 'c | d' is not two words and a score"),
        ("a\tb\t1\nc\td\tnan\n", "line 2"),
        ("a,b,7,35\n", "line 1: cannot tell which of the 4 columns"),
        ("word1,word2,score\na,b,7,35\n", "line 2"),
        ("word1,word2,score\na,b,n/a\nc,d,1\n", "line 2: 'a . b . n/a' is not two words and a score$"),
        ("a b\n", "no line with two words and a score"),
    ],
)
def test_faulty_ratings_name_the_line(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_word_pairs(saved(tmp_path, content))


def test_groups(tmp_path):
    words = WordList(["go", "went", "gone", "Paris", "paris"])
    assert read_groups(saved(tmp_path, 'Go, "went";gone\r\n\r\nParis\tparis'), words, 3) == [[0, 1, 2], [3, 4]]
    faults = {"go\nrome": "line 2: 'rome' is not in", "go\nwent go": "group on line 1", "go went gone": "holds 2"}
    for content, cause in faults.items():
        with pytest.raises(InputError, match=cause):
            read_groups(saved(tmp_path, content), words, 2)


def test_numbers_may_be_words(tmp_path):
    assert read_word_vectors(saved(tmp_path, "7 1 2\n401.9 3 4\n"))[0] == ["7", "401.9"]


def test_ratings_may_have_a_column_that_is_often_empty(tmp_path):
    path = saved(tmp_path, "word1,word2,raters,score,notes\na,b,13,1.5,\nc,d,16,2,unsure\n")
    assert read_word_pairs(path) == [("a", "b", 1.5), ("c", "d", 2.0)]


def test_a_word_may_repeat_within_its_group(tmp_path):
    words = WordList(["walk", "walked", "café"])
    assert read_groups(saved(tmp_path, "walk,walked,walked\nCafe\u0301 café"), words, 2) == [[0, 1], [2]]


def test_sentencepieces_lone_space_is_no_part_of_a_word():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    words = TokenList(LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[("▁", "a")]))
    assert (words.ids_of("a"), words.ids_of("b"), words.ids_of("bb")) == ([6], [5], [5, 5])


def test_a_repeated_word_keeps_its_first_vector_and_a_word_may_hold_spaces(tmp_path, caplog):
    path = saved(tmp_path, "4 2\na 1 2\na 3 4\n. . . 5 6\nb 7 8\n")
    words, vectors = read_word_vectors(path)
    assert (words, vectors.tolist()) == (["a", ". . .", "b"], [[1, 2], [5, 6], [7, 8]])
    assert "keeps its first vector: 'a'" in caplog.text
    assert read_word_vectors(path, 2)[0] == ["a", ". . ."]
