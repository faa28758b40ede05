import hashlib
import random
import tracemalloc
from pydoc_data.topics import topics

import pytest

from tattention_runtime.data.text import corpus as corpus_module
from tattention_runtime.data.text.corpus import Corpus, read_corpus
from tattention_runtime.data.text.holdout import hold_out_end
from tests.data.helpers import random_text, write


@pytest.mark.parametrize("length", [2, 10, 11, 70, 999, 1_115_394])
def test_split_is_where_nanogpt_has_it(length):
    text = ("to be or not\n" * length)[:length]
    train, held_out = hold_out_end(Corpus.from_texts("play", [text]), 0.1)
    assert list(train.documents()) == [text[: int(length * 0.9)]]
    assert list(held_out.documents()) == [text[int(length * 0.9) :]]


def test_split_between_documents_leaves_no_empty_one():
    train, held_out = hold_out_end(Corpus.from_texts("c", ["aa", "bb", "cc", "dd"]), 0.5)
    assert (list(train.documents()), list(held_out.documents())) == (["aa", "bb"], ["cc", "dd"])


def test_passages_and_splits_keep_all_text(monkeypatch):
    monkeypatch.setattr(corpus_module, "BLOCK_SIZE", 7)
    for seed in range(200):
        rng = random.Random(seed)
        texts = [random_text(rng, rng.randint(15, 40)) for _ in range(rng.randint(1, 4))]
        corpus, fraction = Corpus.from_texts("c", texts), rng.uniform(0.01, 0.8)
        assert list(corpus.documents()) == texts
        assert corpus.num_bytes == len("".join(texts).encode())
        train, held_out = hold_out_end(corpus, fraction)
        parts = [*train.documents(), *held_out.documents()]
        assert "".join(parts) == "".join(texts)
        assert all(parts)
        assert 0 <= int(corpus.num_bytes * (1 - fraction)) - train.num_bytes < 4


def test_fingerprint_follows_the_content(tmp_path):
    path = write(tmp_path / "a.txt", "abcd")
    before = read_corpus(str(path))
    write(path, "abce")
    assert before.fingerprint() == hashlib.sha256(b"abcd").hexdigest() != read_corpus(str(path)).fingerprint()
    assert before.fingerprint() == read_corpus(str(write(tmp_path / "a.csv", "text\nabcd\n"))).fingerprint()
    assert before.fingerprint() != Corpus.from_texts("c", ["ab", "cd"]).fingerprint()


@pytest.mark.parametrize("unit", ["some words ", "语言模型。", "ACGT"])
def test_memory_does_not_hold_the_corpus(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(corpus_module, "MAX_PASSAGE_CHARACTERS", 100_000)
    repeats = 8_000_000 // len(unit.encode())
    path = write(tmp_path / "a.txt", unit * repeats)
    tracemalloc.start()
    length = sum(len(passage.text) for passage in read_corpus(str(path)).passages())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert length == len(unit) * repeats
    assert peak < 2_000_000


def phrases(texts):
    return {tuple(words[i : i + 12]) for words in map(str.split, texts) for i in range(len(words) - 11)}


def test_the_standard_library_is_too_large_to_learn_by_heart():
    assert read_corpus(None, default="library").num_bytes > 3_000_000


def test_default_corpus_loses_only_repeats():
    corpus = read_corpus(None)
    assert 300_000 < corpus.num_bytes < 0.9 * len("".join(topics.values()).encode())
    assert len(phrases(corpus.documents()) & phrases(topics.values())) > 0.95 * len(phrases(topics.values()))
    train, held_out = (phrases(part.documents()) for part in hold_out_end(corpus, 0.1))
    assert len(train & held_out) < 0.01 * len(held_out)
