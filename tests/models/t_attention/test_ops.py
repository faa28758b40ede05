"""Each fast form against its plain float64 reference, gradients included."""

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention.models.common import operations
from modeling_tattention.models.common.mixing import document_reach
from modeling_tattention.models.common.operations import position_table, rotate, sinusoidal_positions, weighted_sum
from modeling_tattention.models.common.temporal import histories, temporal_taps
from modeling_tattention.models.mixers.t_attention import BASES, TAttention, function_projection, resample_channels
from modeling_tattention.models.t_attention.bases import BasisSettings
from tests.models.t_attention.reference import (
    function_projection_reference,
    resample_channels_reference,
    rotate_reference,
    temporal_kernel_reference,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


def assert_same_with_gradients(fast, reference, inputs):
    assert_close(fast, reference, atol=1e-10, rtol=1e-10)
    upstream = torch.randn_like(reference)
    assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (fast, reference)), atol=1e-9, rtol=1e-9)


def terms(name, size, points, **settings):
    z = torch.as_tensor(points, dtype=torch.float64)
    return torch.stack(list(BASES[name].terms(z, BasisSettings(name, size, **settings))))


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("size", [1, 2, 3, 6, 9])
def test_function_projection_stacked_and_term_by_term(name, size, monkeypatch):
    basis = BasisSettings(name, size, gaussian_mean=0.5, gaussian_variance=1.5)
    z, weights = inputs = normal(3, 37, 2, 5, scale=2.5), normal(2 + size, 2, 5)
    for few in (z.numel(), 0):
        monkeypatch.setattr(operations, "FEW_ON_HOST", few)
        expected = function_projection_reference(z, weights[0], weights[1], weights[2:], basis)
        assert_same_with_gradients(function_projection(z, weights, basis), expected, inputs)


@pytest.mark.parametrize("name", BASES)
def test_terms_are_bounded_with_finite_gradients(name):
    z = torch.tensor([-1e30, -6e4, -3.0, -1e-30, 0.0, 1.5, 3.0, 6e4, 1e30], requires_grad=True)
    values = torch.stack(list(BASES[name].terms(z, BasisSettings(name, 9))))
    (values.sum() + z.sum()).backward()
    assert values.abs().max() <= 1 + 1e-5
    assert z.grad.isfinite().all()


@pytest.mark.parametrize("name", BASES)
def test_no_term_repeats_the_others_or_the_linear_part(name):
    z = torch.linspace(-4, 4, 801, dtype=torch.float64)
    assert torch.linalg.matrix_rank(torch.cat((terms(name, 9, z), z[None], torch.ones_like(z)[None]))) == 11


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("polynomial", -1.0, [-0.5, 0.25, -0.125]),
        ("fourier", torch.pi / 4, [0.5**0.5, 0.5**0.5, 1.0]),
        ("gaussian", 1.0, [0.1353353, 0.6065307, 1.0]),
        ("haar", 1.0, [-1.0, 0.0, 1.0]),
        ("mexican_hat", 1.0, [0.0, -24 * 3.726653e-6, 0.0]),
        ("morlet", 0.0, [1.0, -0.00843939, -0.00843939]),
        ("linear_spline", 0.75, [0.0, 0.5, 0.5]),
        ("cubic_spline", 0.75, [-1 / 16, 9 / 16, 9 / 16]),
        ("b_spline", 0.0, [1 / 6, 2 / 3, 1 / 6]),
    ],
)
def test_known_values(name, point, expected):
    assert terms(name, 3, point).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("width", "size"), [(8, 8), (8, 4), (8, 6), (7, 2), (8, 16), (5, 12), (1, 4)])
def test_resampling_uses_every_channel(width, size):
    heads = normal(2, 3, 4, width)
    assert_same_with_gradients(resample_channels(heads, size), resample_channels_reference(heads, size), [heads])
    assert (resample_channels(torch.eye(width), size).sum(1) > 0).all()


def test_rotation():
    heads, positions = normal(2, 5, 3, 6), torch.randint(0, 5000, (2, 5))
    fast = rotate(heads, position_table(positions, 6, 500.0, torch.float64))
    assert_same_with_gradients(fast, rotate_reference(heads, positions, 500.0), [heads])


def test_sinusoids_alternate_sine_and_cosine():
    angles = torch.tensor([3.0, 0.03])
    expected = torch.stack((angles.sin(), angles.cos()), dim=1).flatten() / 2
    assert_close(sinusoidal_positions(torch.tensor([[3]]), 4, torch.float32)[0, 0], expected)
    assert sinusoidal_positions(torch.tensor([[3]]), 5, torch.float32).shape == (1, 1, 5)


@pytest.mark.parametrize("seed", range(60))
def test_temporal_kernel_with_any_padding_documents_and_split(seed):
    torch.manual_seed(seed)
    kernel_size, length = int(torch.randint(2, 7, ())), int(torch.randint(2, 12, ()))
    cut = int(torch.randint(1, length, ()))
    padded, packed = seed % 2, seed % 3 == 0
    is_real = torch.rand(3, length) >= 0.4 * padded
    starts = (torch.rand(3, length) < 0.3 * packed) & is_real
    rank = (is_real.cumsum(1) - 1).clamp(min=0)
    positions = rank - (rank * starts).cummax(1).values
    inputs, weight = normal(3, length, 4), normal(kernel_size, 4)

    history, parts = None, []
    for part in (slice(0, cut), slice(cut, length)):
        real = is_real[:, part] if padded else None
        reach = document_reach(positions[:, part], is_real[:, part], rank[:, part]) if packed else None
        parts.append(weighted_sum(temporal_taps(inputs[:, part], kernel_size, history, real, reach), weight))
        history = histories(inputs[:, part], kernel_size - 1, history, real, last=1)[:, 0]
    fast = torch.cat(parts, dim=1) * is_real[..., None]
    assert_same_with_gradients(fast, temporal_kernel_reference(inputs, weight, is_real, starts), [inputs, weight])


def test_documents_start_where_positions_fall_but_not_where_they_skip():
    positions = torch.tensor([[5, 6, 7, 2, 3, 9, 0, 1]])
    reach = document_reach(positions, torch.ones(1, 8, dtype=torch.bool), torch.arange(8)[None])
    assert reach.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]]


@pytest.mark.parametrize("name", ["kernel", "projection"])
def test_a_hook_can_edit_a_role_in_place(name):
    def in_place(module, inputs, roles):
        roles[0].mul_(2)

    layer, x, results = TAttention(8, 2), torch.randn(2, 5, 8, requires_grad=True), []
    for hook in (in_place, lambda module, inputs, roles: [2 * roles[0], *roles[1:]]):
        with getattr(layer, name).register_forward_hook(hook):
            results.append(torch.autograd.grad(layer(x).square().sum(), x))
    assert_close(*results)
