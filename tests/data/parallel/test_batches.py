import random

import numpy as np
import pytest

from modeling_tattention.data.pair_batches import batch_order


@pytest.mark.parametrize(("count", "batch_size"), [(1, 4), (7, 1), (64, 8), (1003, 8)])
def test_an_epoch_is_whole_batches_that_hold_every_pair(count, batch_size):
    order = batch_order([{"input_ids": [0], "labels": [0]}] * count, batch_size, (0, 0))
    assert set(order) == set(range(count))
    assert len(order) % batch_size == 0
    assert len(order) < count + batch_size


def test_a_batch_holds_pairs_of_one_length_and_epochs_differ():
    lengths = np.array(random.Random(0).choices(range(1, 40), k=1600))
    examples = [{"input_ids": [0] * length, "labels": [0]} for length in lengths]
    order = batch_order(examples, 8, (0, 0))
    assert np.ptp(lengths[order].reshape(-1, 8), axis=1).max() <= 2
    assert order.tolist() == batch_order(examples, 8, (0, 0)).tolist() != batch_order(examples, 8, (0, 1)).tolist()
