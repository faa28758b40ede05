"""A hot operation has two forms. Its plain one is the definition, and is all that a checkpoint carries. Where the
package is installed, eager calls on a CPU take a compiled one from its `kernels` folder instead.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Operation = TypeVar("Operation", bound=Callable[..., Any])

# Set by the package. Takes a kernel's name, the plain form and the arguments, and gives the result of either form.
run_kernel: Callable[[str, Callable[..., Any], tuple[Any, ...]], Any] | None = None


def has_kernel(name: str) -> Callable[[Operation], Operation]:
    """Marks the plain form of what `kernels/<name>.py` computes. Its arguments are positional, a tensor first."""

    def decorate(plain: Operation) -> Operation:
        @wraps(plain)
        def operation(*arguments: Any) -> Any:
            return run_kernel(name, plain, arguments) if is_eager() and run_kernel else plain(*arguments)

        return cast(Operation, operation)

    return decorate


def is_eager() -> bool:
    """Whether no compiler, tracer, dispatch mode, `torch.func` or forward derivative needs to see each step."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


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
