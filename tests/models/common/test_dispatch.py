"""Hooks and other changes to a module keep their effect, though a kernel reads only its weights."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close

from tests.contract.models import build, gradients, tokens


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
    model, expected, ids = build({"num_basis": 5}), build({"num_basis": 5, "basis": "fourier"}), tokens(2, 5)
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


@pytest.mark.parametrize("part", ["kernel", "projection"])
def test_hooks_see_the_activations(part):
    model, seen = build({}), []
    module = getattr(model.model.layers[0].mixer, part)
    module.register_forward_hook(lambda _, __, outputs: seen.extend(outputs))
    model(tokens(2, 5))
    assert [tensor.shape for tensor in seen] == [(2, 5, model.config.hidden_size)] * 3
