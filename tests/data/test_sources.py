import gzip

import pytest
from datasets import Dataset, DatasetDict

from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.errors import InputError
from tests.data.helpers import documents, refusal, write


def test_folder_is_read_in_order_and_names_what_it_skips(tmp_path, caplog):
    write(tmp_path / "c.md", "fourth")
    write(tmp_path / "b" / "deep" / "x.csv", "text\nsecond\nthird\n")
    write(tmp_path / "a.txt.gz", gzip.compress(b"first"))
    write(tmp_path / "blank.txt", "\n")
    write(tmp_path / ".git" / "config", "hidden")
    write(tmp_path / "b" / "photo.png", b"\x89PNG\0\0")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert documents(tmp_path) == ["first", "second", "third", "fourth"]
    assert "skipped 1 binary file(s): 'b/photo.png'" in caplog.text


@pytest.mark.parametrize(("name", "content"), [("b.txt", b"\0\1"), ("b.jsonl", "{oops"), ("b.md.gz", b"\x1f\x8b\x08")])
def test_damaged_file_stops_a_folder(tmp_path, name, content):
    write(tmp_path / "a.txt", "good")
    write(tmp_path / name, content)
    assert name in refusal(tmp_path)


def test_folder_without_text(tmp_path):
    assert "no text" in refusal(tmp_path)
    write(tmp_path / "book.pdf", "%PDF-1.4")
    assert "only binary files, not text: 'book.pdf'" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["{}.txt", "wiki.{}.raw", "{}/a.txt", "data/{}-00000-of-00001.txt"])
def test_a_folders_test_split_is_not_trained_on_unasked(tmp_path, name):
    write(tmp_path / name.format("train"), "a")
    write(tmp_path / name.format("test"), "b")
    assert "holds the splits 'test', 'train'" in refusal(tmp_path)
    assert [documents(tmp_path, split=split) for split in ("train", "test", "all")] == [["a"], ["b"], ["b", "a"]]


def test_programs_and_stories_are_no_splits(tmp_path):
    for name in ("train.py", "test.py", "the last train.txt", "a test.txt"):
        write(tmp_path / name, name)
    assert len(documents(tmp_path)) == 4


def test_saved_data_set(tmp_path):
    folder = tmp_path / "saved [v1]"
    splits = {"train": {"text": ["a", "b"], "n": [1, 2]}, "test": {"text": ["c"], "n": [3]}}
    DatasetDict({name: Dataset.from_dict(data) for name, data in splits.items()}).save_to_disk(folder)
    assert documents(folder) == documents(tmp_path) == ["a", "b"]
    assert documents(folder, split="test") == documents(folder / "test") == ["c"]
    assert "choose from 'train', 'test'" in refusal(folder, split="dev")
    assert "has no splits" in refusal(folder / "test", split="test")
    assert "--dataset-config" in refusal(folder, config_name="en")
    next((folder / "test").glob("*.arrow")).write_bytes(b"broken")
    assert "cannot load" in refusal(folder)


@pytest.mark.parametrize(("option", "flag"), [("config_name", "--dataset-config"), ("split", "--train-split")])
def test_options_that_cannot_apply(tmp_path, option, flag):
    assert flag in refusal(write(tmp_path / "a.txt", "text"), **{option: "train"})
    assert flag in refusal(tmp_path, **{option: "train"})
    with pytest.raises(InputError, match=flag):
        read_corpus(None, **{option: "train"})


def test_hub_id_while_offline():
    assert "offline" in refusal("nobody/no-such-corpus")


def test_records_of_text_under_another_name_are_refused(tmp_path):
    assert "end its name in .jsonl" in refusal(write(tmp_path / "a.txt", '{"text": "one"}\n{"text": "two"}\n'))
    log = '{"level": "info"}\n{"level": "error"}\n'
    assert documents(write(tmp_path / "a.log", log)) == [log]
