"""The fused eager form of T-Attention's projections, against its plain steps in float64."""

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention.models.common.positions import position_table
from modeling_tattention.models.t_attention import qkv as ops_qkv
from modeling_tattention.models.t_attention.bases import BASES, Basis, BasisSettings
from modeling_tattention.models.t_attention.qkv import fused_qkv, plain_qkv
from tests.contract.models import build, gradients, tokens
from tests.models.t_attention.test_ops import _seeded, assert_same_with_gradients, normal  # noqa: F401


def polynomial_qkv(taps, kernel, weights, table):
    return fused_qkv(taps, kernel, weights, table, BasisSettings("polynomial", len(weights) - 2))


def polynomial_qkv_plain(taps, kernel, weights, table):
    return plain_qkv(taps, kernel, weights, table, BasisSettings("polynomial", len(weights) - 2))


@pytest.mark.parametrize(("num_taps", "degree"), [(1, 1), (2, 2), (3, 3), (4, 6)])
@pytest.mark.parametrize("table_rows", [None, 1, 3])
@pytest.mark.parametrize("block_elements", [1, 24, 80, 1 << 16])
def test_it_matches_the_plain_steps(num_taps, degree, table_rows, block_elements, monkeypatch):
    monkeypatch.setattr(ops_qkv, "BLOCK_ELEMENTS", block_elements)
    taps, kernel, weights = [normal(3, 5, 8) for _ in range(num_taps)], normal(num_taps, 3, 8), normal(2 + degree, 3, 8)
    table = table_rows and position_table(torch.randint(50, (table_rows, 5)), 4, 100.0, torch.float64)
    fused, plain = (torch.stack(form(taps, kernel, weights, table)) for form in (polynomial_qkv, polynomial_qkv_plain))
    assert_same_with_gradients(fused, plain, [*taps, kernel, weights])
    with torch.no_grad():
        assert_close(torch.stack(polynomial_qkv(taps, kernel, weights, table)), plain)


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("size", [1, 6])
def test_every_basis_matches_the_plain_steps(name, size, monkeypatch):
    monkeypatch.setattr(ops_qkv, "BLOCK_ELEMENTS", 96)
    taps, kernel, weights = [normal(3, 5, 8) for _ in range(2)], normal(2, 3, 8), normal(2 + size, 3, 8)
    others = position_table(torch.randint(50, (3, 5)), 4, 100.0, torch.float64), BasisSettings(name, size, 0.5, 2.0)
    fused, plain = (torch.stack(form(taps, kernel, weights, *others)) for form in (fused_qkv, plain_qkv))
    assert_same_with_gradients(fused, plain, [*taps, kernel, weights])


@pytest.mark.parametrize("parts", [(torch.ones_like, torch.tanh), (torch.tanh, torch.ones_like)])
def test_a_new_basis_may_have_a_constant_term(parts, monkeypatch):
    monkeypatch.setitem(BASES, "new", Basis(lambda z, _: (part(z) for part in parts), lambda z, k, _: parts[k](z)))
    taps, kernel, weights, basis = [normal(2, 3, 4)], normal(1, 3, 4), normal(4, 3, 4), BasisSettings("new", 2)
    fused, plain = (torch.stack(form(taps, kernel, weights, None, basis)) for form in (fused_qkv, plain_qkv))
    assert_same_with_gradients(fused, plain, [*taps, kernel, weights])


@pytest.mark.parametrize("name", BASES)
def test_the_backward_pass_keeps_no_tensor_for_a_basis_function(name):
    def kept_bytes(size):
        model, kept = build({"basis": name, "num_basis": size}), {}

        def keep(tensor):
            if tensor.ndim >= 3 and 50 in tensor.shape:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = model(tokens(2, 50)).logits
        assert logits.requires_grad
        return sum(kept.values())

    assert 0 < kept_bytes(1) == kept_bytes(9)


def test_it_has_second_derivatives():
    table = position_table(torch.arange(2)[None], 2, 100.0, torch.float64)
    inputs = normal(2, 3, 2), normal(4, 3, 2), normal(1, 2, 2)
    assert torch.autograd.gradgradcheck(lambda k, w, x: polynomial_qkv([x, 2 * x], k, w, table), inputs)


def test_function_transforms_give_the_same_gradients():
    model, ids = build({"attn_implementation": "eager", "use_cache": False}), tokens(2, 5)

    def loss(weights):
        return torch.func.functional_call(model, weights, ids, {"labels": ids}).loss

    assert_close(torch.func.grad(loss)(dict(model.named_parameters())), gradients(model, model(ids, labels=ids).loss))


def test_its_outputs_can_be_edited_in_place():
    taps, kernel, weights = [normal(2, 3, 4)], normal(1, 3, 4), normal(4, 3, 4)

    def edited(form):
        query, key, value = form(taps, kernel, weights, None)
        return query.mul_(2).square() * key.add_(1) * value

    assert_same_with_gradients(edited(polynomial_qkv), edited(polynomial_qkv_plain), [*taps, kernel, weights])


def test_it_takes_a_batch_of_upstream_gradients():
    inputs, kernel, weights = normal(1, 2, 2), normal(1, 3, 2), normal(4, 3, 2)
    table = position_table(torch.arange(2)[None], 2, 100.0, torch.float64)

    def outputs(x):
        return torch.cat(polynomial_qkv([x], kernel, weights, table)).flatten()

    expected, result = torch.autograd.functional.jacobian(outputs, inputs), outputs(inputs)
    assert_close(torch.autograd.functional.jacobian(outputs, inputs, vectorize=True), expected)
    rows = torch.vmap(lambda row: torch.autograd.grad(result, inputs, row)[0])(torch.eye(12, dtype=torch.float64))
    assert_close(rows, expected)


@pytest.mark.parametrize("part", ["kernel", "projection"])
def test_hooks_see_the_activations(part):
    model, seen = build({}), []
    module = getattr(model.model.layers[0].mixer, part)
    module.register_forward_hook(lambda _, __, outputs: seen.extend(outputs))
    model(tokens(2, 5))
    assert [tensor.shape for tensor in seen] == [(2, 5, model.config.hidden_size)] * 3
