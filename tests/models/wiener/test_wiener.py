"""The Wiener metric, the loss and the attention scores, against a filter for every pair in float64."""

import json

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention import WienerConfig, WienerLoss, wiener_similarity
from modeling_tattention.models.wiener import features as features_module
from modeling_tattention.models.wiener import scores as scores_module
from modeling_tattention.models.wiener import tiles
from modeling_tattention.models.wiener.carrier import CarrierScores
from modeling_tattention.models.wiener.features import (
    cosine_penalty_squared,
    filter_length,
    key_features,
    query_features,
)
from tests.contract.models import WIENER_FORMS
from tests.models.t_attention.test_ops import _seeded, assert_same_with_gradients, normal  # noqa: F401
from tests.models.wiener.reference import (
    assert_scores_match_reference,
    least_squares_filter,
    wiener_metric_reference,
    wiener_similarity_reference,
)

FORMS = {"default": {}, **WIENER_FORMS, "plain_cosine": {"wiener_metric": "plain", "wiener_penalty": "cosine"}}


def exact(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.fixture
def authors(shared_data):
    return json.loads((shared_data.parent / "reference" / "wiener_values.json").read_text())


@pytest.mark.parametrize("size", [1, 4, 7])
@pytest.mark.parametrize("scale", [1, 2])
def test_the_metric_is_that_of_the_least_squares_filter(size, scale):
    query, key, length = normal(3, size), normal(3, size), filter_length(size, scale)
    filters = torch.stack([torch.stack([least_squares_filter(q, k, length, 0.1) for k in key]) for q in query])
    expected = 0.5 * (filters - torch.eye(length)[0]).norm(dim=-1)
    assert_same_with_gradients(wiener_similarity(query, key, 0.1, scale), expected, [query, key])
    loss = WienerLoss(filter_scale=scale, eps=0.1, reduction="none")
    assert_close(loss(query, key), expected.diagonal())
    assert_close(loss.filters(query, key), torch.fft.fftshift(filters.diagonal().T, dim=-1))


def test_the_least_squares_filter_gives_the_authors_values(authors):
    for case in authors["pairwise"]:
        length = filter_length(len(case["Q"][0]), 2)
        filters = [
            [least_squares_filter(exact(q), exact(k), length, case["eps"]) for k in case["K"]] for q in case["Q"]
        ]
        errors = torch.stack([torch.stack(row) for row in filters]) - torch.eye(length)[0]
        assert_close(0.5 * errors.norm(dim=-1), exact(case["wsm"]), atol=1e-8, rtol=0)


def test_the_loss_gives_its_authors_values(authors):
    penalties = {"identity": "uniform", "gaussian": "gaussian", "abs_lag_plus_0.1": lambda lags: lags.abs() + 0.1}
    for case in authors["cases"]:
        signals = [exact(authors["inputs"][case["input"]][role]) for role in ("recon", "target")]
        options = {name: case[name] for name in ("mode", "eps", "filter_scale")}
        options |= {"penalty": penalties[case["penalty"]], "std": case["std"] or 1.0}
        close = {"atol": 1e-9, "rtol": 0}
        assert_close(WienerLoss(**options)(*signals), exact(case["loss_mean"]), **close)
        assert_close(WienerLoss(**options, reduction="none")(*signals), exact(case["loss_per_row"]), **close)
        if "filters" in case:
            assert_close(WienerLoss(**options).filters(*signals), exact(case["filters"]), **close)
        if case["penalty"] == "identity":
            pair = signals if case["mode"] == "reverse" else signals[::-1]
            all_pairs = wiener_similarity(*pair, case["eps"], case["filter_scale"])
            assert_close(all_pairs.diagonal(), exact(case["loss_per_row"]), **close)


def test_the_similarity_gives_its_authors_values(authors):
    for case in authors["pairwise"]:
        actual = wiener_similarity(exact(case["Q"]), exact(case["K"]), eps=case["eps"])
        assert_close(actual, exact(case["wsm"]), atol=1e-9, rtol=0)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 300])
@pytest.mark.parametrize("scale", [1, 1.5, 2, 3])
def test_similarity_and_loss_match_the_reference(size, scale):
    query, key, length = normal(2, 4, size), normal(2, 4, size), filter_length(size, scale)
    reference = wiener_similarity_reference(query, key[:1, :3], length, 0.1)
    assert_same_with_gradients(wiener_similarity(query, key[:1, :3], 0.1, scale), reference, [query, key])

    weights = normal(length)
    loss = WienerLoss(mode="forward", filter_scale=scale, eps=0.1, penalty=weights, reduction="none")(query, key)
    reference = wiener_metric_reference(key, query, length, 0.1, torch.fft.ifftshift(weights))
    assert_same_with_gradients(loss, reference, [query, key, weights])


@pytest.mark.parametrize(("size", "length"), [(1, 1), (2, 2), (6, 6), (7, 7), (6, 11), (4, 11)])
@pytest.mark.parametrize("series", [(2.0,), (1.0, 0.5), (1.0, -0.4, 0.3, 0.2)])
def test_a_cosine_penalty_factorises(size, length, series):
    query, key = normal(3, size), normal(4, size)
    features = (
        torch.cat(query_features(query, length, series), -1),
        torch.cat(key_features(key, length, 0.3, series), -1),
    )
    penalty = cosine_penalty_squared(length, series, key).sqrt()
    reference = 4 * wiener_similarity_reference(query, key, length, 0.3, penalty) ** 2
    assert_same_with_gradients(features[0] @ features[1].T, reference, [query, key])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [8, 64])
def test_equal_and_zero_vectors_have_finite_gradients(dtype, size):
    vectors = torch.cat((torch.randn(20, size), torch.zeros(1, size))).to(dtype)
    query, key = vectors.clone().requires_grad_(), vectors.clone().requires_grad_()
    metric, loss = wiener_similarity(query, key), WienerLoss()(query, key)
    assert metric.dtype == dtype
    assert metric.diagonal().tolist() == [0] * 21
    assert metric[:, -1].tolist() == [0] * 21, "a zero key matches every query"
    assert metric[-1, :-1].tolist() == pytest.approx([0.5] * 20, abs=0.01)
    assert loss == 0
    for value in (metric.sum(), loss, WienerLoss()(query, key.flip(0))):
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(value, [query, key]))


def test_a_shift_is_a_filter_with_its_impulse_moved():
    key = torch.nn.functional.pad(torch.randn(1, 6).double(), (0, 2))
    filters = WienerLoss(eps=1e-12).filters(key.roll(2, -1), key)
    assert_close(filters, torch.eye(15).double()[None, 7 - 2])


def test_matrices_first_made_for_inference_can_be_trained_through():
    with torch.inference_mode():
        wiener_similarity(torch.randn(2, 13), torch.randn(2, 13))
    query = torch.randn(2, 13, requires_grad=True)
    wiener_similarity(query, torch.randn(2, 13)).sum().backward()
    assert query.grad.abs().min() > 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: wiener_similarity(torch.ones(2, 3), torch.ones(2, 4)), r"\[2, 3\] and \[2, 4\]"),
        (lambda: wiener_similarity(torch.ones(2, 3), torch.ones(2, 3), eps=0), "eps must be positive"),
        (lambda: WienerLoss(filter_scale=0.5), "at least 1"),
        (lambda: WienerLoss(mode="backward"), "unknown mode"),
        (lambda: WienerLoss()(torch.ones(2, 3), torch.ones(3)), "one shape"),
        (lambda: WienerLoss(penalty=torch.ones(3))(torch.ones(3), torch.ones(3)), "has 5 taps"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("layout", ["causal", "cross", "masked"])
@pytest.mark.parametrize("tile_elements", [1 << 21, 400])
def test_attention_matches_the_reference(form, layout, tile_elements, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", tile_elements)
    assert_scores_match_reference(form, layout, tolerance=1e-9)


@pytest.mark.parametrize("form", [{}, {"wiener_normalize": False, "wiener_eps": 0.1, "wiener_learn_scale": False}])
@pytest.mark.parametrize("layout", ["causal", "cross", "masked"])
def test_features_padded_as_for_a_gpu_match_the_reference(form, layout, monkeypatch):
    for module in (features_module, scores_module):
        monkeypatch.setattr(module, "width_multiple", lambda _: 8)
    assert_scores_match_reference(form, layout, tolerance=1e-9)


@pytest.mark.parametrize("layout", ["cross", "masked"])
def test_a_single_query_matches_the_reference(layout, monkeypatch):
    monkeypatch.delattr(scores_module, "softmax_attention")  # which only the other path calls
    assert_scores_match_reference({}, layout, tolerance=1e-9, length=1)


@pytest.mark.parametrize("width", [6, 7, 16])
@pytest.mark.parametrize("gains", [[1, 0.1], [2, 3]])
def test_scores_around_a_carrier_are_those_of_a_filter_for_every_pair(width, gains):
    fields = {"num_attention_heads": 3, "head_width": width, "wiener_normalize": False, "attn_implementation": "sdpa"}
    scores = CarrierScores(WienerConfig(wiener_carrier=gains, **fields), causal=False).double()
    for weight in scores.parameters():
        weight.data.normal_(0, 0.2)
    query, key, value = inputs = [torch.randn(2, 3, 5, width, dtype=torch.float64, requires_grad=True) for _ in "qkv"]
    chirp = torch.exp(2j * torch.pi * torch.arange(width // 2 + 1, dtype=torch.float64) ** 2 / width)
    carrier = torch.fft.irfft(width**0.5 * chirp, width)
    a, c, scale = (x.exp()[:, None, None] for x in (scores.log_query_gain, scores.log_key_gain, scores.log_scale))
    a, c = gains[0] * a, gains[1] * c
    metric = wiener_similarity_reference(carrier + a * query, carrier + c * key, width, eps=width)
    expected = ((-scale * 8 * width / (a * c) * metric**2).softmax(-1) @ value).transpose(1, 2)
    actual = scores(query, scores.keys(key), value, None)[0]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), [*inputs, *scores.parameters()]) for x in (actual, expected)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"wiener_carrier": [1, 0.1]}, "wiener_normalize=False"),
        ({"wiener_carrier": [1, 0], "wiener_normalize": False}, "two positive gains"),
        ({"wiener_carrier": [1, 0.1], "similarity": "dot_product"}, "similarity='wiener'"),
        ({"relative_buckets": 2}, "relative_buckets"),
        ({"mlp": "gelu"}, "unknown mlp"),
    ],
)
def test_a_config_that_cannot_work_names_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        WienerConfig(**fields)


def test_only_a_model_that_an_earlier_release_would_misread_has_the_second_format():
    assert [WienerConfig(**fields).format_version for fields in ({}, {"logit_scale": 2}, {"mlp": "relu"})] == [1, 2, 2]


def test_the_distance_bias_survives_bf16_far_into_a_sequence():
    assert_scores_match_reference({}, "causal", 0.03, torch.bfloat16, gradients=False, first_position=16_380)
