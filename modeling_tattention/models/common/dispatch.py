"""A hot operation has two forms. Its plain one is the definition, and is all that a checkpoint carries. Where the
package is installed, eager calls on a CPU take a compiled one from its `kernels` folder instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.autograd import forward_ad

Operation = TypeVar("Operation", bound=Callable[..., Any])

# Set by the package. Takes a kernel's name, the plain form and the arguments, and gives the result of either form.
run_kernel: Callable[[str, Callable[..., Any], tuple[Any, ...]], Any] | None = None
# While a model is exported: by a kernel's name, the form that suits the runtime. A tracer cannot see into a kernel.
exported_forms: dict[str, Callable[..., Any]] = {}


def has_kernel(name: str) -> Callable[[Operation], Operation]:
    """Marks the plain form of what `kernels/<name>.py` computes. Its arguments are positional, a tensor first."""

    def decorate(plain: Operation) -> Operation:
        @wraps(plain)
        def operation(*arguments: Any) -> Any:
            if is_eager():
                return run_kernel(name, plain, arguments) if run_kernel else plain(*arguments)
            return exported_forms.get(name, plain)(*arguments)

        return cast(Operation, operation)

    return decorate


def is_eager() -> bool:
    """Whether no compiler, tracer, dispatch mode, `torch.func` or forward derivative needs to see each step."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


def may_recompute() -> bool:
    """Whether activation checkpointing can be used here: `torch.func` and export refuse it."""
    return not (torch.compiler.is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether reading the module's weights can stand in for calling it: it has no hook, parametrisation or `forward` of
    its own. PEFT's wrapper around a module that is trained in full passes on the weights in use.
    """
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if hooks or "forward" in module.__dict__ or nn.modules.module._has_any_global_hook():
        return False
    if type(module).__name__ == "ModulesToSaveWrapper":
        wrapper: Any = module
        return all(is_bare(copy, kind) for copy in (wrapper.original_module, *wrapper.modules_to_save.values()))
    return type(module) is kind
