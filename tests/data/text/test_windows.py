import numpy as np
import pytest
import torch

from tattention_runtime.data.text.encoding import split_documents
from tattention_runtime.data.text.windows import EvaluationWindows, TrainingWindows
from tattention_runtime.lm_scoring import scoring_windows


def stream(num_tokens):
    return np.array([0, *range(1, num_tokens + 1), 0], np.uint16)


def column(windows, name):
    return torch.tensor(np.stack([windows[index][name] for index in range(len(windows))]))


@pytest.mark.parametrize("num_tokens", [9, 15, 16, 17, 50])
@pytest.mark.parametrize("epoch", [0, 1, 7])
def test_an_epoch_of_whole_batches_predicts_every_token_from_the_one_before(num_tokens, epoch):
    windows = TrainingWindows(stream(num_tokens), length=8, batch_size=3)
    windows.cut_for_epoch(epoch)
    inputs, targets = column(windows, "input_ids"), column(windows, "shift_labels")
    assert len(windows) % 3 == 0
    assert torch.equal(targets, (inputs + 1) % (num_tokens + 1))
    assert set(targets.flatten().tolist()) == set(range(num_tokens + 1))


def test_each_epoch_cuts_at_other_places():
    windows, first_tokens = TrainingWindows(stream(500), length=64, batch_size=1), set()
    for epoch in range(10):
        windows.cut_for_epoch(epoch)
        first_tokens.add(int(windows[0]["input_ids"][0]))
    assert len(first_tokens) == 10


@pytest.mark.parametrize("num_tokens", [1, 2, 7, 8, 9, 16, 17])
def test_evaluation_scores_each_token_once(num_tokens):
    windows = EvaluationWindows(stream(num_tokens), length=8, separator=0)
    inputs, targets = column(windows, "input_ids"), column(windows, "shift_labels")
    assert targets[targets != -100].tolist() == list(range(1, num_tokens + 1))
    assert inputs[targets != -100].tolist() == list(range(num_tokens))


def test_separators_between_documents_are_not_scored():
    (window,) = EvaluationWindows(np.array([0, 5, 0, 6, 0]), length=8, separator=0)
    assert window["shift_labels"].tolist() == [5, -100, 6]


def test_a_sample_is_spread_over_the_text():
    windows = EvaluationWindows(stream(100), length=10, separator=0, at_most=4)
    assert column(windows, "input_ids")[:, 0].tolist() == [0, 30, 60, 90]


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 30])
@pytest.mark.parametrize("opener", [0, 99])
def test_with_an_opener_each_token_is_still_scored_once_and_behind_it(length, opener):
    tokens = np.array([opener, 1, 2, 3, 4, 5, 0, *[opener] * bool(opener), 6, 7, 8, 9, 0])
    windows = EvaluationWindows(tokens, length, separator=0, opener=opener)
    inputs, targets = column(windows, "input_ids"), column(windows, "shift_labels")
    assert targets[targets != -100].tolist() == list(range(1, 10))
    assert inputs[targets != -100].tolist() == [opener, 1, 2, 3, 4, opener, 6, 7, 8]
    assert length == 1 or (inputs[:, :2] == opener).any(1).all()


def test_a_training_window_opens_with_the_opener_which_predicts_only_a_documents_start():
    windows = TrainingWindows(np.array([9, 1, 2, 3, 4, 0]), length=3, batch_size=3, opener=9)
    assert column(windows, "input_ids").tolist() == [[9, 1, 2], [9, 4, 0], [9, 1, 2]]
    assert column(windows, "shift_labels").tolist() == [[1, 2, 3], [-100, 0, 9], [1, 2, 3]]


def test_a_window_comes_with_the_ids_before_it():
    for windows in (
        TrainingWindows(stream(30), 8, 1, opener=0, memory=10),
        EvaluationWindows(stream(30), 8, 0, memory=10),
    ):
        assert windows[1]["input_ids"][0] == 8  # an opener there would end the document
        assert column(windows, "earlier_ids")[:3].tolist() == [[-1] * 10, [-1, -1, *range(8)], list(range(6, 16))]


@pytest.mark.parametrize("context", [None, 1, 2, 4, 8, 13])
@pytest.mark.parametrize("opener", [None, 0, 99])
def test_scoring_gives_each_token_most_of_the_context_and_nothing_of_another_document(context, opener):
    between = [0, 99] if opener else [0]
    tokens = np.array([opener or 0, *range(1, 31), *between, 31, *between, *range(32, 40), 0])
    windows, seen = scoring_windows(split_documents(tokens, 1, 0, opener), context, opener), {}
    for index in range(len(windows)):
        ids, targets = windows[index]["input_ids"].tolist(), windows[index]["shift_labels"].tolist()
        for place, target in enumerate(targets):
            assert target == -100 or target not in seen
            seen[target] = ids[: place + 1]
    assert seen.keys() - {-100} == set(range(1, 40))
    for target, first in zip(range(1, 40), [1] * 30 + [31] + [32] * 8, strict=True):
        document = [opener or 0, *range(first, target)]
        assert min(len(document), (context or 99) * 3 // 4) <= len(seen[target]) <= min(len(document), context or 99)
        assert seen[target][1:] == document[len(document) - len(seen[target]) + 1 :]
