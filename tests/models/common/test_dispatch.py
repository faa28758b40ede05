"""The ways back from each fused operation to the plain steps."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from modeling_tattention.models.common import norm as layer_norm
from modeling_tattention.models.t_attention import qkv as ops_qkv
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.models.wiener import circular as ops_wiener_circular
from tests.contract.models import build, gradients, tokens
from tests.models.t_attention.test_ops import _seeded, normal  # noqa: F401

FORM = ops_wiener_circular.CircularForm(0.5, 1e-3, 1)


def qkv(form):
    basis = BasisSettings("polynomial", 2)
    return lambda x, weights: torch.stack(form([x, 2 * x], weights[:2], weights, None, basis))


# The fused form, the plain one, and the shapes of their two inputs.
OPERATIONS = {
    "qkv": (qkv(ops_qkv.fused_qkv), qkv(ops_qkv.plain_qkv), (2, 3, 4), (4, 3, 4)),
    "norm": (
        lambda x, weight: layer_norm._Norm.apply(x, weight, 1e-3),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt(),
        (2, 3, 4),
        (4,),
    ),
    "features": (
        lambda rows, factor: ops_wiener_circular.circular_features(rows, factor, None, FORM),
        lambda rows, factor: ops_wiener_circular._plain_features(None, FORM, rows, factor),
        (1, 2, 3, 4),
        (3,),
    ),
}
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def penalty(form, *inputs):
    return torch.autograd.grad(form(*inputs).sin().sum(), inputs[0], create_graph=True)[0].square().sum()


@every_operation
def test_a_second_derivative_works_under_offloading_and_checkpointing(name):
    fused, plain, *shapes = OPERATIONS[name]
    inputs = [normal(*shape) for shape in shapes]
    expected = torch.autograd.grad(penalty(plain, *inputs), inputs)
    with torch.autograd.graph.save_on_cpu():
        assert_close(torch.autograd.grad(penalty(fused, *inputs), inputs), expected)
    assert_close(torch.autograd.grad(checkpoint(penalty, fused, *inputs, use_reentrant=False), inputs), expected)


@every_operation
def test_a_tangent_passes_through_the_backward_pass(name):
    fused, plain, *shapes = OPERATIONS[name]
    inputs = [normal(*shape) for shape in shapes]
    output = fused(*inputs)
    tangent = torch.randn_like(output)
    with forward_ad.dual_level():
        duals = torch.autograd.grad(output, inputs, forward_ad.make_dual(torch.ones_like(output), tangent))
        actual = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    assert_close(actual, torch.autograd.grad(plain(*inputs), inputs, tangent))


@pytest.mark.parametrize("effect", ["global hook", "parametrisation", "replaced forward"])
def test_a_compiled_backward_pass_does_not_repeat_a_side_effect(effect, request):
    def model_with_effect():
        model = build({"num_hidden_layers": 1}).train()
        mixer = model.model.layers[0].mixer
        if effect == "parametrisation":
            spectral_norm(mixer.projection, "slope")
        elif effect == "replaced forward":
            forward = mixer.kernel.forward
            mixer.kernel.forward = lambda *args: calls.append(1) or forward(*args)
        return model

    calls, ids = [], tokens(2, 5)
    if effect == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)).remove)
    eager, model = model_with_effect(), model_with_effect()
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, compiled(ids, labels=ids).loss), gradients(eager, eager(ids, labels=ids).loss))


def test_every_path_follows_the_projections_basis():
    model, expected, ids = build({}), build({"basis": "fourier"}), tokens(2, 5)
    for layer in model.model.layers:
        layer.mixer.projection.basis = expected.model.layers[0].mixer.projection.basis
    assert_close(model(ids).logits, expected(ids).logits)


@torch.no_grad()
def test_with_an_input_cache_a_hook_sees_each_query_once():
    model, ids, queries = build({"t_attention_cache": "input"}), tokens(2, 5), []
    model.model.layers[0].mixer.projection.register_forward_hook(
        lambda _, args, outputs: queries.append(outputs[0].shape[1]) if "q" in args[1] else None
    )
    model.generate(ids, min_new_tokens=3, max_new_tokens=3)
    assert queries == [5, 1, 1]
