"""When an operation with a hand-written backward pass may run, and the way back to the plain steps when it may not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def can_fuse() -> bool:
    """Tracing, `torch.func` and forward-mode derivatives need the plain steps."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed())


def compiles_a_backward_pass() -> bool:
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return is_compiled and torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()


def needs_plain_backward(upstream: Sequence[Tensor]) -> bool:
    """Whether this backward pass is itself differentiated, or is a vectorised Jacobian."""
    is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, upstream))
    return torch.is_grad_enabled() or is_batched or _is_transformed()


def plain_gradients(plain: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> Sequence[Tensor | None]:
    """The gradient of each of `inputs`, from `upstream`, which is a tensor or a list as the result of `plain` is."""
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(plain, *inputs)[1](upstream)
    # Not torch.func, which refuses to run under checkpointing or offloading.
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():  # views, or an input that derives from another would count for both
        own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        outputs = plain(*own)
    return torch.autograd.grad(outputs, own, upstream, create_graph=is_recorded, allow_unused=True)


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
