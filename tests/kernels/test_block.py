"""The kernels that every block has: the norm, SwiGLU and the rotation."""

import pytest
import torch
from torch.testing import assert_close

from modeling_tattention.models.common.operations import gated, position_table, rms_norm, rotate
from tests.kernels.checks import TOLERANCES, assert_kernel_matches, normal, strided
from tests.models.t_attention.reference import rotate_reference

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
every_shape = pytest.mark.parametrize("shape", [(1, 2), (3, 15), (2, 5, 16), (2, 33, 17), (40, 9, 100)], ids=str)


@every_dtype
@every_shape
def test_the_norm(shape, dtype, loops_run):
    x = strided(normal(*shape, dtype=dtype) + 1)
    x.data[1:2] = 0
    assert_kernel_matches(
        lambda x, weight: rms_norm(x, weight, 1e-3),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt(),
        [x, normal(shape[-1], dtype=dtype)],
        loops_run,
    )


@every_dtype
@every_shape
@pytest.mark.parametrize("scale", [1, 100])
def test_swiglu(shape, dtype, scale, loops_run):
    inputs = strided(normal(*shape, dtype=dtype, scale=scale)), normal(*shape, dtype=dtype)
    assert_kernel_matches(gated, lambda gate, up: gate * gate.sigmoid() * up, inputs, loops_run)


@every_dtype
@pytest.mark.parametrize("width", [2, 30, 32, 34, 128])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_rotation(width, rows, dtype, loops_run):
    positions = torch.randint(20, (rows, 7))
    table = position_table(positions, width, 100.0, dtype)
    assert_kernel_matches(
        lambda heads: rotate(heads, table),
        lambda heads: rotate_reference(heads, positions, 100.0),
        [strided(normal(3, 7, 2, width, dtype=dtype))],
        loops_run,
    )


@every_dtype
@pytest.mark.parametrize("operation", [gated, lambda x, y: rms_norm(x, y[0], 1e-6)], ids=["swiglu", "norm"])
def test_nan_spreads_as_in_the_plain_form(operation, dtype):
    x, y = normal(3, 20, dtype=dtype), normal(3, 20, dtype=dtype)
    x.data[1, 18] = torch.nan
    assert_close(operation(x, y).isnan(), operation(x.double(), y.double()).isnan())


def test_shapes_that_a_loop_would_overrun_go_to_the_plain_form(loops_run):
    x, row = normal(3, 20), normal(20)
    assert_close(gated(x, row), torch.nn.functional.silu(x) * row)
    assert rms_norm(x[:0], row, 1e-6).shape == (0, 20)
    with pytest.raises(RuntimeError, match="shape"):
        rms_norm(x, row[:7], 1e-6)
    with pytest.raises(RuntimeError, match="size"):
        rotate(normal(2, 5, 1, 8), position_table(torch.arange(4)[None], 8, 100.0, torch.float32))
    assert not loops_run
