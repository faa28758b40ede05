import numpy as np
import pytest
from recall_task import associative_recall, recall_accuracy


def test_each_key_is_asked_once_and_labelled_with_its_value():
    for row in associative_recall(50, num_pairs=5, vocab_size=20):
        ids, labels = row["input_ids"], row["labels"]
        shown = dict(zip(ids[:10:2], ids[1:10:2], strict=True))
        assert len(shown) == 5
        assert ids[10:14] == [0] * 4
        assert 0 < min(shown) < max(shown) < 10 <= min(shown.values())
        assert dict(zip(ids[14::2], labels[15::2], strict=True)) == shown
        assert labels[15::2] == ids[15::2]
        assert set(labels[:14] + labels[14::2]) == {-100}


def test_the_seed_fixes_the_examples():
    assert associative_recall(3, seed=1)[:] == associative_recall(3, seed=1)[:] != associative_recall(3, seed=2)[:]


def test_more_pairs_than_keys_are_refused():
    with pytest.raises(ValueError, match=r"num_pairs \(9\)"):
        associative_recall(1, num_pairs=9, vocab_size=16)


def test_accuracy_reads_the_prediction_before_each_label():
    assert recall_accuracy(np.eye(3)[[[2, 0, 1, 1]]], np.array([[-100, 2, -100, 0]])) == 0.5
