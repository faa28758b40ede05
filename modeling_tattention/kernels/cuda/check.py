"""Holds a kernel to its plain form on the user's own GPU and Triton, before the first use of each variant.

The check has inputs of its own. The call's may be huge or hold NaN, and a new model's weights are mostly zeros, which
would hide a fault.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import maybe_autocast

from modeling_tattention.kernels.choice import Unavailable

# Errors as a share of the largest number in a tensor. A number in 16 bits may also be off by its own rounding.
TOLERANCE, TF32_TOLERANCE = 1e-3, 2e-2
passed: set[tuple[Any, ...]] = set()


def has_passed(kernel: Any, plain: Callable[..., Any], arguments: Sequence[Any]) -> bool:
    """Raises Unavailable if the kernel differs. Returns False if it cannot be checked just now."""
    device, dtypes = arguments[0].device, [x.dtype if isinstance(x, Tensor) else x is None for x in arguments]
    key = kernel, device, kernel.variant(*arguments), *dtypes
    if key not in passed:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        # The hooks hide the check from activation checkpointing, which would miss its tensors on the second pass.
        hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with torch.inference_mode(False), torch.enable_grad(), hidden:
            _compare(kernel, plain, *kernel.sample(*arguments))
        passed.add(key)
    return True


def numbers(like: Tensor, *shape: int, seed: int, scale: float = 1.0) -> Tensor:
    """Returns random numbers, without touching torch's own generator.

    They are so round that 16 bits hold them and sums of their products are exact. So both forms land on the same side
    of a basis function's step.
    """
    drawn = torch.randn(shape or like.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return ((16 * drawn).round() * (scale / 16)).to(like.device, like.dtype)


def _compare(kernel: Any, plain: Callable[..., Any], arguments: Sequence[Any], counts: Tensor | None) -> None:
    """Arguments that require a gradient have it checked. `counts` is False on the results that mean nothing."""
    exact = [x.detach().float().requires_grad_(x.requires_grad) if _is_float(x) else x for x in arguments]
    with torch.no_grad():
        results, kept = kernel.forward(*arguments)
    with maybe_autocast(exact[0].device.type, enabled=False):
        actual, expected = _listed(results), _listed(plain(*exact))
    weight = 1 if counts is None else counts
    pairs = [("result", ours * weight, theirs * weight) for ours, theirs in zip(actual, expected, strict=True)]
    if hasattr(kernel, "backward"):
        upstream = [numbers(x, seed=100 + index) * weight for index, x in enumerate(actual)]
        with torch.no_grad():
            gradients = kernel.backward(upstream, kept, *arguments)
        wanted = [index for index, x in enumerate(exact) if _is_float(x) and x.requires_grad]
        with maybe_autocast(exact[0].device.type, enabled=False):  # it would round a backward pass too
            inputs, exact_upstream = [exact[index] for index in wanted], [x.float() for x in upstream]
            exact_gradients = torch.autograd.grad(expected, inputs, exact_upstream, materialize_grads=True)
        pairs += [("gradient", gradients[index], x) for index, x in zip(wanted, exact_gradients, strict=True)]
    tolerance = TF32_TOLERANCE if torch.backends.cuda.matmul.fp32_precision == "tf32" else TOLERANCE
    for what, ours, theirs in pairs:
        errors, sizes = (ours - theirs).abs(), theirs.abs()
        allowed: Tensor | int = 0
        if theirs.is_floating_point() and theirs.numel():
            allowed = tolerance * sizes.max().clamp(min=1) + torch.finfo(ours.dtype).eps * sizes
        if not (errors <= allowed).all():
            raise Unavailable(f"a {what} differs from the plain form's by {errors.max():.3g}")


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
