"""Recurrence = convolution = chunks, in output, last state and every gradient, against float64."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

from modeling_tattention.models.state_space.chunks import recurrence
from modeling_tattention.models.state_space.scan import DiagonalSystem, ssm_scan
from modeling_tattention.models.state_space.selective_scan import selective_scan
from tests.contract.models import MODELS, build, tokens
from tests.models.state_space.reference import selective_scan_reference, ssm_scan_reference

BATCH, CHUNK = 3, 8
every_length = pytest.mark.parametrize("length", [1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 4 * CHUNK + 3])
every_layout = pytest.mark.parametrize("layout", ["plain", "padded", "packed", "padded and packed"])
# The range of log10(−log decay): from a state that never fades to one that a single step erases.
DECAYS = {"usual": (-3, 0), "none": (-9, -7), "total": (2, 5), "mixed": (-6, 5)}
every_decay = pytest.mark.parametrize("decays", DECAYS.values(), ids=DECAYS)
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def log_uniform(exponents, *shape):
    return 10 ** torch.empty(shape).uniform_(*exponents)


def masks(layout, length):
    """With padding, the first row is nothing else."""
    is_real = torch.rand(BATCH, length) < torch.tensor([[0.0], [0.5], [0.9]])
    starts = (torch.rand(BATCH, length) < 0.2) & (is_real if "padded" in layout else True)
    return {"is_real": is_real if "padded" in layout else None, "starts": starts if "packed" in layout else None}


def ssm_arguments(length, decays):
    system = {"log_decay": -log_uniform(decays, 5, 3), "angle": torch.randn(5, 3), "readout": torch.randn(5, 3, 2)}
    tensors = {"inputs": torch.randn(BATCH, length, 5), "state": torch.randn(BATCH, 5, 3, 2)}
    return system | tensors | {"skip": torch.randn(5)}


def with_system(scan):
    def call(log_decay, angle, readout, skip, **rest):
        return scan(system=DiagonalSystem(log_decay, angle, readout, skip), **rest)

    return call


def selective_arguments(length, decays):
    step = log_uniform(decays, BATCH, length, 2)
    return {
        # Scaled so that a huge step cannot drown the others' share of the output.
        "inputs": torch.randn(BATCH, length, 2, 5) / step[..., None].clamp(min=1),
        "step": step,
        "write": torch.randn(BATCH, length, 4),
        "read": torch.randn(BATCH, length, 4),
        "rate": torch.tensor([0.5, 2.0]),
        "skip": torch.randn(2),
        "state": torch.randn(BATCH, 2, 4, 5),
    }


def results(scan, arguments, layout, dtype):
    leaves = {name: value.to(dtype, copy=True).requires_grad_() for name, value in arguments.items()}
    output, state = scan(**leaves, **layout)
    if layout.get("is_real") is not None:
        assert output.isfinite().all()
        output = output[layout["is_real"]]
    loss = sum((x.flatten() * torch.arange(x.numel(), dtype=torch.float64).cos()).sum() for x in (output, state))
    found = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return found | {"output": output, "last state": state}


def assert_agrees(fast, reference, arguments, layout, tolerances=TOLERANCES):
    """Errors are measured against each tensor's largest entry, or against 1 if that is larger."""
    expected = results(reference, arguments, layout, torch.float64)
    for dtype, tolerance in tolerances.items():
        for name, actual in results(fast, arguments, layout, dtype).items():
            scale = max([1, *expected[name].abs().flatten().tolist()])
            assert_close(
                actual.double(), expected[name], atol=tolerance * scale, rtol=0, msg=f"{name}, {dtype}: {{}}".format
            )


@every_length
@every_decay
@every_layout
def test_ssm_chunks_equal_the_recurrence(length, decays, layout):
    fast, reference = with_system(partial(ssm_scan, chunk_size=CHUNK)), with_system(ssm_scan_reference)
    assert_agrees(fast, reference, ssm_arguments(length, decays), masks(layout, length))


@every_length
@every_decay
@every_layout
def test_selective_chunks_equal_the_recurrence(length, decays, layout):
    fast = partial(selective_scan, chunk_size=CHUNK)
    assert_agrees(fast, selective_scan_reference, selective_arguments(length, decays), masks(layout, length))


@pytest.mark.parametrize("chunk_size", [1, 32, 64])
def test_long_sequences_from_a_zero_state_at_other_chunk_sizes(chunk_size):
    for fast, reference, arguments in (
        (with_system(ssm_scan), with_system(ssm_scan_reference), ssm_arguments(300, DECAYS["mixed"])),
        (selective_scan, selective_scan_reference, selective_arguments(300, DECAYS["mixed"])),
    ):
        del arguments["state"]
        layout = masks("padded and packed", 300)
        layout["starts"][:, 40:200] = False
        assert_agrees(partial(fast, chunk_size=chunk_size), reference, arguments, layout)


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_recurrence_is_a_sound_operator(is_complex):
    tensors = [torch.randn(shape, dtype=torch.float64).requires_grad_() for shape in ((4, 1, 2), (4, 3, 2), (3, 2))]
    torch.library.opcheck(recurrence, (*tensors, is_complex, False), test_utils=("test_schema", "test_faketensor"))
    assert torch.autograd.gradcheck(recurrence, (*tensors, is_complex, False))
    assert torch.autograd.gradgradcheck(recurrence, (*tensors, is_complex, False))


@pytest.mark.parametrize("name", ["ssm", "selective_ssm"])
def test_one_graph_serves_every_length_and_batch_size(name):
    torch.compiler.reset()
    model = build(MODELS[name], num_hidden_layers=1, dtype=torch.float64).train()
    traced = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    traced(tokens(3, 22), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        for ids in tokens(2, 9), tokens(5, 16), tokens(3, 71):
            assert_close(traced(ids, use_cache=False).logits, model(ids).logits)


@every_length
def test_the_selective_scan_agrees_with_mamba2(length):
    def mamba2(inputs, step, write, read, rate, skip, state):
        sequences = inputs, step, -rate, write[:, :, None], read[:, :, None]
        output, last = mamba2_chunk_scan(*sequences, 16, D=skip, initial_states=state.mT, return_final_states=True)
        return output, last.mT

    arguments = selective_arguments(length, DECAYS["usual"])
    ours = partial(selective_scan, chunk_size=CHUNK)
    assert_close(*(results(scan, arguments, {}, torch.float32) for scan in (ours, mamba2)), atol=2e-5, rtol=1e-5)
