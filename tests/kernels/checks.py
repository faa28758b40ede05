"""A kernel beside a reference in float64."""

import torch

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2}


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_()


def strided(tensor):
    """The same numbers, not contiguous."""
    return tensor.detach().mT.contiguous().mT.requires_grad_()


def assert_near(actual, expected, tolerance):
    """No number is further off than `tolerance` times the largest that is expected."""
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.shape == exact.shape
        if exact.numel():
            assert (ours.double() - exact).abs().max() <= tolerance * exact.abs().max().clamp(min=1e-3)


def assert_kernel_matches(operation, reference, inputs, loops_run, tolerance=None):
    """In its output, with and without autograd, and in the gradient of each of `inputs`."""
    exact, tolerance = [x.detach().double().requires_grad_() for x in inputs], tolerance or TOLERANCES[inputs[0].dtype]
    loops_run.clear()
    actual, expected = operation(*inputs), reference(*exact)
    upstream = torch.randn(actual.shape).to(actual.dtype)
    gradients = torch.autograd.grad(actual, inputs, upstream)
    assert len(loops_run) >= 2, "the plain form ran"
    assert [gradient.dtype for gradient in gradients] == [x.dtype for x in inputs]
    exact_gradients = torch.autograd.grad(expected, exact, upstream.double(), materialize_grads=True)
    assert_near((actual, *gradients), (expected, *exact_gradients), tolerance)
    with torch.no_grad():
        assert_near([operation(*inputs)], [expected], tolerance)
