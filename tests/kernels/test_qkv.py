"""T-Attention's kernel, against the equations written out token by token in float64."""

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention.models.common.operations import position_table
from modeling_tattention.models.mixers.t_attention import BASES, project_qkv
from modeling_tattention.models.t_attention.bases import Basis, BasisSettings
from tests.contract.models import NUM_BASIS, build, tokens
from tests.kernels.checks import assert_kernel_matches, assert_near, normal, strided
from tests.models.t_attention.reference import (
    function_projection_reference,
    rotate_reference,
    temporal_kernel_reference,
)

# Each basis, size and number of taps is compiled on its own, so these are the ones that other tests use.
DEFAULT = BasisSettings("polynomial", 3)
BATCH = 3


def weights_for(basis, taps, channels, dtype=torch.float32):
    shapes = (taps, 3, channels), (3, channels), (3, channels), (basis.size, 3, channels), (channels,)
    return [normal(*shape, dtype=dtype, scale=0.2) for shape in shapes]


def check(loops_run, basis=DEFAULT, taps=3, length=19, heads=2, width=6, layout="", dtype=torch.float32, rows=1):
    """`rows` is the rotary table's; 0 for none."""
    past, channels = taps - 1 if "history" in layout else 0, heads * width
    is_real = torch.rand(BATCH, length) < 0.7 if "padded" in layout else torch.ones(BATCH, length, dtype=torch.bool)
    starts = is_real & (torch.rand(BATCH, length) < 0.3 * ("packed" in layout))
    rank = past + is_real.cumsum(1) - 1
    reach = rank - (rank * starts).cummax(1).values
    positions = torch.randint(20, (rows, length))
    table = position_table(positions, width, 100.0, dtype) if rows else None

    def operation(x, *weights):
        given = is_real if "padded" in layout else None, reach if "packed" in layout else None
        roles = project_qkv(x[:, past:], x[:, :past] if past else None, *given, table, basis, *weights)
        return torch.stack(roles) * is_real[..., None]

    def reference(x, kernel, slope, bias, coefficients, gain):
        flags = [torch.nn.functional.pad(flag, (past, 0), value=fill) for flag, fill in ((is_real, 1), (starts, 0))]
        roles = []
        for role in range(3):
            z = temporal_kernel_reference(x, 5 * kernel[:, role], *flags)[:, past:]
            f = function_projection_reference(z, 5 * slope[role], 5 * bias[role], 5 * coefficients[:, role], basis)
            if role < 2 and rows:
                f = rotate_reference(f.unflatten(-1, (heads, width)), positions, 100.0).flatten(-2)
            roles.append(5 * gain * f if role == 2 else f)
        return torch.stack(roles) * is_real[..., None]

    inputs = strided(normal(BATCH, past + length, channels, dtype=dtype)), *weights_for(basis, taps, channels, dtype)
    assert_kernel_matches(operation, reference, inputs, loops_run)


@pytest.mark.parametrize(("length", "heads", "width"), [(1, 1, 2), (2, 3, 30), (16, 1, 32), (17, 2, 34), (35, 1, 70)])
@pytest.mark.parametrize("rows", [1, BATCH])
def test_awkward_sizes(length, heads, width, rows, loops_run):
    check(loops_run, length=length, heads=heads, width=width, rows=rows)


@pytest.mark.parametrize("width", [1, 7, 33])
def test_odd_widths_without_rotation(width, loops_run):
    check(loops_run, heads=1, width=width, rows=0)


@pytest.mark.parametrize("layout", ["padded", "packed", "history", "padded packed", "padded packed history"])
@pytest.mark.parametrize("length", [1, 19])
def test_padding_documents_and_history(layout, length, loops_run):
    check(loops_run, length=length, layout=layout)


@pytest.mark.parametrize("name", BASES)
def test_every_basis(name, loops_run):
    check(loops_run, BasisSettings(name, NUM_BASIS[name], 0.5, 2.0))


def test_a_single_tap(loops_run):
    check(loops_run, taps=1)


def test_a_basis_without_terms(loops_run):
    check(loops_run, BasisSettings("haar", 0), taps=1)


def test_bfloat16(loops_run):
    check(loops_run, dtype=torch.bfloat16)


@torch.no_grad()
def test_bfloat16_gives_the_bits_that_it_would_as_float32():
    x, weights = normal(2, 19, 12, dtype=torch.bfloat16), weights_for(DEFAULT, 3, 12, torch.bfloat16)
    table = position_table(torch.arange(19)[None], 6, 100.0, torch.bfloat16)
    widened = project_qkv(x.float(), None, None, None, table.float(), DEFAULT, *(w.float() for w in weights))
    assert_close(project_qkv(x, None, None, None, table, DEFAULT, *weights), widened, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize(("taps", "rows"), [(3, 1), (1, 0)])
def test_bfloat16_in_other_forms(name, taps, rows, loops_run):
    check(loops_run, BasisSettings(name, NUM_BASIS[name]), taps, dtype=torch.bfloat16, rows=rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize(("size", "taps"), [(1, 2), (12, 6)])
def test_other_numbers_of_functions_and_taps(name, size, taps, loops_run):
    check(loops_run, BasisSettings(name, size), taps, layout="padded packed history")


@torch.no_grad()
@pytest.mark.parametrize("name", BASES)
def test_large_inputs_stay_finite_and_nan_stays_where_it_is_read(name):
    basis, x = BasisSettings(name, NUM_BASIS[name]), normal(1, 9, 4, scale=1e6)
    table, weights = position_table(torch.arange(9)[None], 2, 100.0, torch.float32), weights_for(basis, 3, 4)
    x[0, 2, 0] = torch.nan
    actual = torch.stack(project_qkv(x, None, None, None, table, basis, *weights))
    expected = torch.stack(project_qkv(x.double(), None, None, None, table, basis, *(w.double() for w in weights)))
    assert torch.equal(actual.isfinite(), expected.isfinite())
    assert_near([actual.nan_to_num()], [expected.nan_to_num()], 1e-5)


@pytest.mark.parametrize("name", ["new", "polynomial"])
@pytest.mark.parametrize("parts", [(torch.ones_like, torch.tanh), (torch.tanh, torch.ones_like)])
def test_a_users_basis_needs_only_its_plain_form(name, parts, monkeypatch):
    monkeypatch.setitem(BASES, name, Basis(lambda z, _: (part(z) for part in parts)))
    basis, x = BasisSettings(name, 2), normal(2, 3, 4)
    kernel, slope, bias, coefficients, _ = weights = weights_for(basis, 1, 4)
    query, z = project_qkv(x, None, None, None, None, basis, *weights)[0], 5 * kernel[0, 0] * x
    expected = 5 * (
        slope[0] * z + bias[0] + sum(c * part(z) for c, part in zip(coefficients[:, 0], parts, strict=True))
    )
    assert_close(query, expected)
    assert_close(*(torch.autograd.grad(result.sum(), [x, *weights[:4]]) for result in (query, expected)))


def test_the_backward_pass_keeps_no_tensor_for_a_basis_function():
    def kept_bytes(settings):
        model, kept = build(settings), {}

        def keep(tensor):
            if tensor.ndim >= 3 and 50 in tensor.shape:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = model(tokens(2, 50)).logits
        assert logits.requires_grad
        return sum(kept.values())

    assert kept_bytes({}) > 0
    assert {kept_bytes({"basis": name, "num_basis": NUM_BASIS[name]}) for name in BASES} == {kept_bytes({})}


def test_its_outputs_can_be_edited_in_place(loops_run):
    table = position_table(torch.arange(3)[None], 2, 100.0, torch.float32)

    def edited(x, *weights):
        query, key, value = project_qkv(x, None, None, None, table, DEFAULT, *weights)
        return query.mul_(2).square() * key.add_(1) * value

    def reference(x, *weights):
        query, key, value = project_qkv(x, None, None, None, table, DEFAULT, *weights)
        return (2 * query).square() * (key + 1) * value

    assert_kernel_matches(edited, reference, [normal(2, 3, 4), *weights_for(DEFAULT, 3, 4)], loops_run)
