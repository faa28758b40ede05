import numpy as np
from cross_situational import UNSTATED, VOCABULARY, clauses, cross_situational, meaning_errors


def test_the_grammar_has_688_clauses_of_20_tokens():
    stated = clauses()
    assert (len(stated), len(VOCABULARY)) == (688, 20)
    assert stated["on the right there is a orange orange"] == (3, 2, 1)
    assert stated["the cup on the left is blue"] == (1, 0, 2)
    assert stated["that is the orange"] == (3, UNSTATED, UNSTATED)


def test_the_sets_share_no_sentence_and_their_scenes_show_more_than_is_said():
    train, test = cross_situational()
    assert len({tuple(ids) for ids in train.input_ids + test.input_ids}) == 2000
    assert sum(VOCABULARY.index("and") in ids for ids in test.input_ids) == 700
    assert np.unique(train.targets.sum(1), return_counts=True)[1].tolist() == [150, 850]
    is_partial = (train.meanings[:, :3] == UNSTATED).any(1) | (train.meanings[:, 3:] == UNSTATED).any(1) & (
        train.targets.sum(1) == 6
    )
    assert meaning_errors(train.targets, train.meanings) == {"valid_error": 0, "exact_error": is_partial.mean()}


def test_an_attribute_is_asserted_from_1_3_times_chance():
    meaning, outputs = np.array([[2, *[UNSTATED] * 5]]), np.zeros((1, 22))
    threshold = np.log(3 * 0.325 / (1 - 0.325))
    outputs[0, 2] = threshold - 0.01
    assert meaning_errors(outputs, meaning) == {"valid_error": 1, "exact_error": 1}
    outputs[0, 2] = threshold + 0.01
    assert meaning_errors(outputs, meaning) == {"valid_error": 0, "exact_error": 0}
