import numpy as np
import pytest

from modeling_tattention.tasks.comparison.counts import kneser_ney


@pytest.mark.parametrize("size", [3, 3000])
def test_the_probabilities_after_any_context_sum_to_one(size):
    train = np.random.default_rng(size).zipf(1.5, size) % 11
    for context in train[:7], train[-7:], [11, 11], []:
        total = sum(kneser_ney(train, np.array([*context, token]), 12, order=4)[-1] for token in range(12))
        assert total == pytest.approx(1)


def test_a_small_text_gives_the_probability_worked_by_hand():
    # Its pairs are 0 0 (the first token stands behind a 0), 0 1 twice, 1 0 and 1 2. Before 0 stand two different
    # tokens, and one each before 1 and 2. The discounts are a half for a count of one, and one for a count of two.
    alone = (1 - 0.5) / 4 + (1 + 0.5 + 0.5) / 4 / 3
    after_zero = (2 - 1) / 3 + (1 + 0.5) / 3 * alone
    assert kneser_ney(np.array([0, 1, 0, 1, 2]), np.array([0, 1]), 3, order=2)[-1] == pytest.approx(after_zero)
