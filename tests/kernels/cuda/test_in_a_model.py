"""The Triton kernels in a training step, their check of themselves, and the step's launches."""

import logging
import re
import runpy
import sys
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from modeling_tattention.kernels import choice
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.models.t_attention.matches import find_matches
from modeling_tattention.models.wiener.features import circular_features
from tests.contract.models import MODELS, NUM_BASIS, build, gradients
from tests.kernels.checks import assert_near
from tests.kernels.cuda.cases import TOLERANCES, on_device, qkv, temporal, wiener
from tests.kernels.cuda.conftest import DEVICE
from tests.support.jobs import ROOT

SMALL = MODELS["memory"] | {"hidden_size": 8, "num_attention_heads": 2, "use_cache": False}


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("modeling_tattention"), "propagate", True)
    return lambda: list({record.created: record.getMessage() for record in caplog.records}.values())


@pytest.mark.parametrize(
    ("way", "tolerance"),
    [
        ("checkpointed and padded", 1e-4),
        pytest.param("checked, checkpointed and padded", 1e-4, marks=pytest.mark.slow),
        ("autocast", 0.05),
        pytest.param("compiled", 1e-4, marks=pytest.mark.slow),
    ],
)
def test_a_training_step_agrees_with_float64(way, tolerance, launched, request):
    settings = SMALL | {"mixers": ["t_attention", "wiener"]}
    model, exact = build(settings).to(DEVICE).train(), build(settings, dtype=torch.float64).train()
    ids = torch.tensor([[3, 4, 3, 4]])
    inputs = {"input_ids": ids, "labels": ids, "earlier_ids": torch.tensor([[-1, 3, 5, -1]])}
    if "checked" in way:
        request.getfixturevalue("checking")
    if "checkpointed" in way:
        model.activation_checkpointing_enable()
        inputs |= {"attention_mask": torch.tensor([[1, 1, 1, 0]]), "labels": torch.tensor([[3, 4, 3, -100]])}
    elif way == "compiled":  # as the command does it: a compiler gets the plain forms, and the matches lie outside
        for block in model.model.layers:
            block.compile(fullgraph=True, backend="aot_eager")
    state = torch.get_rng_state()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=way == "autocast"):
        loss = model(**{name: x.to(DEVICE) for name, x in inputs.items()}).loss
    actual = torch.cat([x.flatten().cpu() for x in gradients(model, loss).values()])
    assert torch.equal(torch.get_rng_state(), state)
    ran = {kernel.fn.__module__.rpartition(".")[2] for kernel, *_ in launched}
    assert ran == ({"matches"} if way == "compiled" else choice.IN_TRITON)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(choice.FOLDERS, "cpu", "")
        expected = gradients(exact, exact(**inputs).loss)
    assert_near([actual], [torch.cat([x.flatten() for x in expected.values()])], tolerance)


def test_a_second_derivative_takes_the_plain_form(launched):
    def penalty(operation, inputs):
        (slope,) = torch.autograd.grad(operation(*inputs).sin().sum(), inputs[0], create_graph=True)
        return [x.cpu() for x in torch.autograd.grad(slope.square().sum(), inputs)]

    operation, reference, inputs = qkv(taps=2, length=2)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    assert_near(penalty(operation, on_device(*inputs)), penalty(reference, exact), 1e-4)


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize("mode", [torch.inference_mode, nullcontext])
def test_a_kernel_checks_both_passes_once(mode, launched):
    operation, _, inputs = temporal(taps=1)
    with mode():
        for _ in range(2):
            checkpoint(operation, *on_device(*inputs), use_reentrant=False)
    assert [kernel.__name__ for kernel, *_ in launched] == ["_forward", "_backward", "_forward", "_forward"]


@pytest.mark.usefixtures("checking")
def test_autocast_rounds_q_k_and_v_for_training_and_leaves_the_check_exact():
    (project, _, inputs), (features, _, rows) = qkv(taps=1, heads=1, width=2), wiener()
    with torch.autocast(DEVICE, torch.bfloat16):
        features(*on_device(*rows))
        assert project(*on_device(*inputs)).dtype == torch.bfloat16
        with torch.no_grad():
            assert project(*on_device(inputs[0].detach(), *inputs[1:])).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_sound_kernels_pass_their_check(dtype):
    cases = [qkv(dtype, BasisSettings(name, NUM_BASIS[name]), kinds="padded packed history") for name in BASES]
    for operation, _, inputs in [*cases, temporal(dtype, kinds="padded"), wiener(dtype, 64), wiener(dtype, 2, None)]:
        operation(*on_device(*inputs))
    ids = torch.ones(1, 2, dtype=torch.int32, device=DEVICE)
    for vocab_size in (1, 5000):
        find_matches(ids, 0 * ids.long(), 32_768, 0, vocab_size, min(4, vocab_size))
    assert len(choice._load("cuda.check").passed) == len(cases) + 7


@pytest.mark.usefixtures("checking")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("result", "kernel temporal is off.* a result differs"),
        ("gradient", "kernel temporal is off.* a gradient differs"),
        ("compiler", "kernel temporal is off.* no ptxas here"),
        ("import", "kernels are off.* triton"),
        ("switch", "kernels are off.* TATTENTION_DISABLE_TRITON is set"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(fault, message, warnings, monkeypatch):
    class Broken:
        def __getitem__(self, _):
            raise RuntimeError("no ptxas here")

    kernel = choice._load("cuda.temporal")
    forward, backward = kernel.forward, kernel.backward
    if fault == "result":
        monkeypatch.setattr(kernel, "forward", lambda *given: (1.01 * forward(*given)[0], forward(*given)[1]))
    elif fault == "gradient":  # only the gate's
        monkeypatch.setattr(kernel, "backward", lambda *given: (*backward(*given)[:-1], 0 * given[-1]))
    elif fault == "compiler":
        monkeypatch.setattr(kernel, "_backward", Broken())
    else:
        monkeypatch.setattr(choice, "_load", choice._load.__wrapped__)
        monkeypatch.delitem(sys.modules, "modeling_tattention.kernels.cuda.launch")
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.setenv("TATTENTION_DISABLE_TRITON", str(int(fault == "switch")))
    operation, reference, inputs = temporal(taps=1)
    for _ in range(2):
        actual, expected = operation(*on_device(*inputs)).cpu(), reference(*inputs).float()
        assert_close(
            [actual, *torch.autograd.grad(actual.sum(), inputs)],
            [expected, *torch.autograd.grad(expected.sum(), inputs)],
        )
    (warning,) = warnings()
    assert re.search(f"GPU {message}", warning)
    choice.failed.clear()


@pytest.mark.usefixtures("checking")
def test_in_16_bits_the_check_sees_a_fault_in_small_features(monkeypatch):
    """A query's last feature is 1, and its powers are in the hundreds."""

    def faulty(*given):
        features, kept = forward(*given)
        return features.index_fill(-1, torch.tensor(3 * 33, device=DEVICE), 0), kept

    kernel = choice._load("cuda.wiener_features")
    forward, rows = kernel.forward, torch.ones(1, 1, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    monkeypatch.setattr(kernel, "forward", faulty)
    assert circular_features(rows, None, None, 1.0, 1e-6)[0, 0, 0, 3 * 33] == 1
    choice.failed.remove("cuda.wiener_features")


def test_with_the_kernels_a_step_makes_no_more_launches_than_llamas():
    script = runpy.run_path(str(ROOT / "scripts/benchmarks/launches.py"))
    ours, llama = script["models_of"]("quick")
    counts = [sum(script["count_step"](*given).values(), Counter()) for given in ((ours, None, True), (llama,))]
    assert counts[0]["triton"] > 0 == counts[0][script["READ"]]
    assert counts[0].total() <= counts[1].total()
