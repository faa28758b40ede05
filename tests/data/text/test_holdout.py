import json
import random
import tracemalloc

import pytest

from modeling_tattention.tasks.lm.data import TextData
from tattention_runtime.data.text import holdout
from tattention_runtime.data.text.corpus import Conversations, Corpus
from tattention_runtime.data.text.holdout import hold_out_end, hold_out_pieces
from tattention_runtime.errors import InputError
from tests.data.helpers import random_text, write

LINES = [f"Line {number} is as long as any other.\n" for number in range(10_000, 13_000)]
FORMS = {
    "file": lambda lines: Corpus.from_texts("c", ["".join(lines)]),
    "one line": lambda lines: Corpus.from_texts("c", ["".join(lines).replace("\n", " ")]),
    "folder": lambda lines: Corpus.from_pieces("c", [lines[i : i + 1000] for i in range(0, len(lines), 1000)]),
    "rows": lambda lines: Corpus.from_texts("c", lines),
    "chats": lambda lines: Conversations.from_texts("c", [json.dumps([{"content": line}]) for line in lines]),
}


def numbers(corpus):
    return [int(word) for text in corpus.documents() for word in text.split() if word.isdigit()]


@pytest.mark.parametrize("form", FORMS)
def test_pieces_come_from_all_over_and_no_text_is_joined_across_a_cut(form):
    corpus = FORMS[form](LINES)
    train, held_out = hold_out_pieces(corpus, 0.1)
    assert type(train) is type(held_out) is type(corpus)
    assert sorted(numbers(train) + numbers(held_out)) == numbers(corpus)
    assert 0.08 < held_out.num_bytes / corpus.num_bytes < 0.13
    assert {(number - 10_000) // 750 for number in numbers(held_out)} == {0, 1, 2, 3}
    assert len({number % 10 for number in numbers(held_out)}) == 10
    whole = "\0".join(corpus.documents())
    assert all(text in whole for part in (train, held_out) for text in part.documents())


@pytest.mark.parametrize("copies", [2, 3, 10])
@pytest.mark.parametrize("form", FORMS)
def test_no_copy_of_held_out_text_is_trained_on(form, copies):
    train, held_out = hold_out_pieces(FORMS[form](LINES[:1000] * copies), 0.1)
    assert not set(numbers(train)) & set(numbers(held_out))
    assert 20 < len(numbers(held_out)) < 300


def test_common_text_is_learned():
    for start in range(0, 1000, 50):
        train, held_out = hold_out_pieces(FORMS["rows"](["Thanks, 7"] * 9 + LINES[start : start + 50]), 0.3)
        assert (numbers(train).count(7), numbers(held_out).count(7)) == (9, 0)


@pytest.mark.parametrize("form", FORMS)
def test_a_corpus_of_nothing_but_repeats_loses_none_of_its_texts(form):
    train, held_out = hold_out_pieces(FORMS[form](LINES[:3] * 100), 0.1)
    assert len(set(numbers(train))) == 3
    assert 0.02 < held_out.num_bytes / train.num_bytes < 0.25


def test_tiny_corpora_keep_their_characters_whole():
    for seed in range(100):
        rng = random.Random(seed)
        texts = [random_text(rng, rng.randint(30, 200)) for _ in range(rng.randint(1, 4))]
        parts = hold_out_pieces(Corpus.from_texts("c", texts), rng.uniform(0.01, 0.8))
        for part in parts:
            assert "".join(part.documents()).strip()
            assert all(text in "\0".join(texts) for text in part.documents())
    assert [len(list(part)) for part in hold_out_pieces(FORMS["chats"](LINES[:2]), 0.1)] == [1, 1]


@pytest.mark.parametrize("hold_out", [hold_out_end, hold_out_pieces])
def test_one_character_is_too_short(hold_out):
    with pytest.raises(InputError, match="too short"):
        hold_out(Corpus.from_texts("c", ["語"]), 0.1)


def test_memory_holds_only_a_sample_of_the_documents(monkeypatch):
    monkeypatch.setattr(holdout, "CANDIDATE_BYTES", 0)
    corpus = Corpus.from_texts("c", map(str, range(10_000, 20_000)))
    tracemalloc.start()
    held_out = hold_out_pieces(corpus, 0.002)[1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 15 < len(numbers(held_out)) < 25
    assert peak < 500_000


def test_a_named_validation_text_is_not_trained_on(tmp_path):
    def read(train, validation):
        data = TextData(train=str(train), eval=str(validation), holdout_from="everywhere")
        return [numbers(part) for part in data.read()]

    first, second = write(tmp_path / "a.txt", "".join(LINES[:99])), write(tmp_path / "b.txt", LINES[99])
    assert read(tmp_path, second) == read(first, second) == [list(range(10_000, 10_099)), [10_099]]
    train, held_out = read(first, first)
    assert sorted(train + held_out) == list(range(10_000, 10_099))
    with pytest.raises(InputError, match="all of it is also in"):
        read(second, tmp_path)


@pytest.mark.parametrize("excerpt", [slice(40), slice(100, 140), slice(-40, None)])
def test_validation_text_that_was_cut_from_a_training_file_is_not_trained_on(excerpt, tmp_path):
    lines = [f"This is line {number}, née {number * 7}.\n" for number in range(300)]
    (tmp_path / "all.txt").write_text("".join(lines), encoding="utf-8")
    (tmp_path / "part.txt").write_text("".join(lines[excerpt]), encoding="utf-8")
    train, _ = TextData(train=str(tmp_path / "all.txt"), eval=str(tmp_path / "part.txt")).read()
    del lines[excerpt]
    assert "".join(train.documents()).split() == "".join(lines).split()


def test_a_folder_with_a_validation_split_trains_on_its_training_split(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(split)
    parts = TextData(train=str(tmp_path), eval_split="valid").read()
    assert [list(part.documents()) for part in parts] == [["train"], ["valid"]]


def test_a_text_that_only_repeats_itself_is_no_excerpt():
    train, validation = (Corpus.from_texts("c", ["the cat sat. " * repeats]) for repeats in (100, 60))
    assert holdout.without_copies(train, validation) is train
