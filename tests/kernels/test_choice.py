"""When kernels are taken, and the ways back from each to its plain form."""

import logging

import peft
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from modeling_tattention import lora_config
from modeling_tattention.kernels import choice, launch, swiglu
from modeling_tattention.models.common.operations import (
    gated,
    position_table,
    rms_norm,
    rotate,
    summed_cross_entropy,
    summed_head_loss,
)
from modeling_tattention.models.mixers.t_attention import project_qkv
from modeling_tattention.models.wiener.features import circular_features
from tests.contract.models import build, gradients, tokens
from tests.kernels.checks import assert_near, normal
from tests.kernels.test_qkv import DEFAULT

TABLE, TARGETS = position_table(torch.arange(3)[None], 2, 100.0, torch.float32), torch.tensor([1, -100, 3])


def qkv(x, weights):
    stored = weights[:3], weights[3], weights[4], weights[5:], weights[0, 0]
    return torch.stack(project_qkv(x, None, None, None, TABLE, DEFAULT, *stored))


# An operation, which in float64 is its plain form, and the shapes of its inputs.
OPERATIONS = {
    "qkv": (qkv, (2, 3, 4), (8, 3, 4)),
    "norm": (lambda x, weight: rms_norm(x, weight, 1e-3), (2, 3, 4), (4,)),
    "swiglu": (gated, (3, 4), (3, 4)),
    "rotation": (lambda heads: rotate(heads, TABLE), (2, 3, 2, 2)),
    "features": (lambda x, factor: circular_features(x, factor, torch.ones(3), 0.5, 1e-3), (1, 2, 3, 8), (3,)),
    "cross_entropy": (lambda logits: summed_cross_entropy(logits, TARGETS), (3, 5)),
    "head_loss": (lambda x, weight: summed_head_loss(x, weight, TARGETS, True), (3, 4), (5, 4)),
}


@pytest.fixture(params=OPERATIONS)
def case(request):
    operation, *shapes = OPERATIONS[request.param]
    inputs = [normal(*shape, scale=0.2) for shape in shapes]
    return operation, inputs, [x.detach().double().requires_grad_() for x in inputs]


def test_a_second_derivative_works_under_offloading_and_checkpointing(case, loops_run):
    operation, inputs, exact = case

    def penalty(*inputs):
        return torch.autograd.grad(operation(*inputs).sin().sum(), inputs[0], create_graph=True)[0].square().sum()

    expected = torch.autograd.grad(penalty(*exact), exact)
    with torch.autograd.graph.save_on_cpu():
        assert_near(torch.autograd.grad(penalty(*inputs), inputs), expected, 1e-4)
    assert_near(torch.autograd.grad(checkpoint(penalty, *inputs, use_reentrant=False), inputs), expected, 1e-4)
    assert loops_run


def test_a_tangent_passes_through_the_backward_pass(case):
    operation, inputs, exact = case
    output = operation(*inputs)
    tangent = torch.randn_like(output)
    with forward_ad.dual_level():
        upstream = forward_ad.make_dual(torch.ones_like(output), tangent)
        duals = torch.autograd.grad(output, inputs, upstream, create_graph=operation is gated)  # as torch's silu needs
        actual = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    assert_near(actual, torch.autograd.grad(operation(*exact), exact, tangent), 1e-5)


def test_every_way_to_a_jacobian_agrees(case):
    operation, inputs, exact = case

    def of_first(x, others=inputs[1:]):
        return operation(x, *others).flatten()[:12]

    expected, result = (
        torch.autograd.functional.jacobian(lambda x: of_first(x, exact[1:]), exact[0]),
        of_first(inputs[0]),
    )
    jacobians = [
        torch.autograd.functional.jacobian(of_first, inputs[0]),
        torch.autograd.functional.jacobian(of_first, inputs[0], vectorize=True),
        torch.func.jacrev(of_first)(inputs[0]),
        torch.func.jacfwd(of_first)(inputs[0]),
        torch.vmap(lambda row: torch.autograd.grad(result, inputs[0], row)[0])(torch.eye(len(result))),
    ]
    assert_near(jacobians, [expected] * len(jacobians), 1e-5)


def test_function_transforms_give_a_models_gradients():
    model, ids = build({"attn_implementation": "eager", "use_cache": False}), tokens(2, 5)

    def loss(weights):
        return torch.func.functional_call(model, weights, ids, {"labels": ids}).loss

    assert_close(torch.func.grad(loss)(dict(model.named_parameters())), gradients(model, model(ids, labels=ids).loss))


@pytest.mark.parametrize(
    ("mixer", "own"), [("t_attention", "qkv"), ("dot_product", "rotation"), ("wiener", "wiener_features")]
)
@pytest.mark.parametrize("way", ["plain", "padded", "packed", "autocast", "checkpointed", "adapted"])
def test_a_training_step_takes_the_kernels(mixer, own, way, loops_run, monkeypatch):
    model, ids = build({"mixers": mixer, "use_cache": False}).train(), tokens(2, 5)
    if way == "checkpointed":
        model.activation_checkpointing_enable()
    elif way == "adapted":
        model = peft.get_peft_model(model, lora_config(model, lora_dropout=0.0))
    layouts = {"padded": {"attention_mask": ids > 9}, "packed": {"position_ids": torch.tensor([[0, 1, 2, 0, 1]])}}

    def step():
        with torch.autocast("cpu", enabled=way == "autocast"):
            loss = model(ids, labels=ids, **layouts.get(way, {})).loss
        return torch.cat([gradient.flatten() for gradient in gradients(model, loss).values()])

    actual = step()
    assert {name.split(".")[0] for name in loops_run} == {own, "norm", "swiglu", "cross_entropy"}
    monkeypatch.setattr(choice, "failed", {choice.LAUNCH})
    assert_near([actual], [step()], 0.03 if way == "autocast" else 1e-4)


@pytest.mark.parametrize("failure", ["import", "compiling", "compiling the backward pass"])
def test_without_numba_the_plain_form_runs_with_one_warning(failure, monkeypatch, caplog):
    def broken(*_, **__):
        raise OSError("no LLVM here")

    model, ids = build({}), tokens(2, 5)
    expected = gradients(model, model(ids, labels=ids).loss)
    monkeypatch.setattr(choice, "failed", set())
    monkeypatch.setattr(logging.getLogger("modeling_tattention"), "propagate", True)
    if failure == "import":
        monkeypatch.setattr(choice, "import_module", broken)
        choice._load.cache_clear()
    else:
        monkeypatch.setattr(swiglu._backward if "backward" in failure else swiglu._forward, "compiled", {})
        monkeypatch.setattr(launch.numba, "cfunc", broken)
    for _ in range(2):
        assert_close(gradients(model, model(ids, labels=ids).loss), expected)
    (warning,) = {record.created: record.getMessage() for record in caplog.records}.values()
    assert "plain PyTorch" in warning
    assert "no LLVM here" in warning
    assert (choice.LAUNCH in choice.failed) if failure == "import" else choice.failed == {"swiglu"}
