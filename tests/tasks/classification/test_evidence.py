"""What spoke for a label."""

import numpy as np
import pytest
import torch

from modeling_tattention import ReservoirAttentionEstimator
from modeling_tattention.tasks.classification.evidence import evidence_for
from tests.support.command import assert_refused, run


@pytest.fixture(scope="module")
def bursts():
    """Noise, with a burst in channel 2 of every other series: at a random place, and in the last from step 100."""
    random, y = np.random.default_rng(0), np.arange(82) % 2
    X = random.normal(size=(82, 4, 160))
    for series, start in zip(X[1::2], [*random.integers(20, 130, 40), 100], strict=True):
        series[2, start : start + 20] += 4 * np.sin(1.5 * np.arange(20))
    return ReservoirAttentionEstimator(random_state=0, num_units=64).fit(X[:80], np.array(["calm", "$x^$"])[y[:80]]), X


def test_the_parts_add_up_to_the_lead_and_point_at_the_burst(bursts):
    estimator, X = bursts
    found = evidence_for(estimator.model_, torch.from_numpy(estimator.feature_extractor_.standardize(X[-1].T)))
    assert (found.output, found.rival) == (0, 1)
    assert found.prior + found.parts.sum() == pytest.approx(-estimator.decision_function(X[-1:])[0], abs=1e-3)
    by_stretch = found.parts.view(8, 20, 4).sum(1)
    assert by_stretch[5, 2] > 3 * by_stretch.flatten().sort().values[-2]
    assert found.parts.sum(0).argmax() == 2


def test_the_command_draws_it_or_says_why_not(bursts, tmp_path):
    estimator, X = bursts
    estimator.save_pretrained(tmp_path / "model")
    ReservoirAttentionEstimator({"pooling": "mean"}, num_units=4).fit(X[:4, :, :5], [0, 1] * 2).save_pretrained(
        tmp_path
    )
    np.savez(tmp_path / "a.npz", X=X[-2:, :, :40])
    arguments = "--data", tmp_path / "a.npz", "--output", tmp_path / "a.png"
    outcome = run("plot", "evidence", tmp_path / "model", *arguments, "--example", 1)
    assert outcome.status == 0, outcome.err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert_refused(run("plot", "evidence", tmp_path / "model", *arguments, "--example", 2), "has 2 example(s)")
    assert_refused(run("plot", "evidence", tmp_path, *arguments), "is no sum over steps")
