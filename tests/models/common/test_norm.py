"""The norm as a module."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

from modeling_tattention.models.common.operations import RMSNorm

EPS = 1e-3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normalised(x, weight):
    return functional_call(RMSNorm(len(weight), EPS), {"weight": weight}, x)


def definition(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def with_gradients(form, x, weight, upstream):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = form(x, weight)
    return output, *torch.autograd.grad(output, (x, weight), upstream)


@pytest.mark.parametrize("shape", [(7,), (3, 1), (2, 5, 16), (0, 4, 8), (40, 9, 100)])
@pytest.mark.parametrize("autocast", [False, True])
def test_it_matches_the_definition(shape, autocast):
    x, upstream = (torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) + 1 for _ in range(2))  # not contiguous
    x[..., :1, *[slice(None)] * (x.ndim > 1)] = 0
    weight = torch.randn(shape[-1])
    with torch.autocast("cpu", enabled=autocast):
        actual = with_gradients(normalised, x, weight, upstream)
    assert ("_Kernel" in actual[0].grad_fn.name()) == bool(x.numel())
    expected = with_gradients(definition, x.double(), weight.double(), upstream.double())
    assert_close(actual, expected, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_kind_of_derivative_is_right(is_frozen):
    x, weight = torch.randn(2, 3, 4).double().requires_grad_(), torch.randn(4).double().requires_grad_(not is_frozen)
    assert gradcheck(normalised, (x, weight), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(normalised, (x, weight))
