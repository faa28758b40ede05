"""The features of default Wiener attention, against a filter for every pair in float64."""

import pytest
import torch

from modeling_tattention.models.wiener.features import circular_features
from tests.kernels.checks import assert_kernel_matches, normal, strided
from tests.models.wiener.reference import assert_scores_match_reference, wiener_filter_reference


@pytest.mark.parametrize("size", [1, 2, 7, 32])
@pytest.mark.parametrize("norm_eps", [None, 0.1])
def test_awkward_widths_and_a_zero_row(size, norm_eps, loops_run):
    query, key, first = strided(normal(2, 3, 2, size)), normal(2, 4, 2, size), torch.tensor([0.5, 2.0])
    query.data[0, 0] = key.data[0, 1] = 0

    def operation(query, key, factor):
        features = (circular_features(x, f, first, 0.3, norm_eps) for x, f in ((query, None), (key, factor)))
        return torch.einsum("bqhf,bkhf->bqkh", *features)

    def reference(query, key, factor):
        if norm_eps is not None:
            query, key = (x / (x.square().mean(-1, keepdim=True) + norm_eps).sqrt() for x in (query, key))
        errors = wiener_filter_reference(query[:, :, None], key[:, None], size, 0.3) - torch.eye(size)[0]
        return factor * errors.square().sum(-1) + first.square().sum()

    assert_kernel_matches(operation, reference, [query, key, normal(2)], loops_run)


@pytest.mark.parametrize("form", [{}, {"wiener_normalize": False, "wiener_eps": 0.1, "wiener_learn_scale": False}])
@pytest.mark.parametrize("layout", ["causal", "cross", "masked"])
@pytest.mark.parametrize("gradients", [False, True])
def test_attention_on_them(form, layout, gradients, loops_run):
    assert_scores_match_reference(form, layout, 2e-4, torch.float32, gradients=gradients)
    assert len(loops_run) == 2 + 2 * gradients
