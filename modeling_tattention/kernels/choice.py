"""The one place that chooses between an operation's kernel and its plain form. Models reach it as `fast_paths`."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tattention_runtime.errors import one_line

logger = logging.getLogger(__name__)

ORDINARY = (Tensor, nn.Parameter)  # a sharded, fake or quantised tensor has no plain memory to loop over
LAUNCH = "launch"  # in each folder, the module that loads Numba or Triton, without which none of its kernels runs
CUDA = "cuda."
FOLDERS = {"cpu": "", "cuda": CUDA}  # by the type of a device, what the names of its kernels start with
IN_TRITON = {"qkv", "temporal", "matches", "wiener_features"}  # for the others, torch's own CUDA kernels are few enough
failed: set[str] = set()  # the kernels that did not compile or gave wrong results, or a folder's LAUNCH
# While a model is exported: by a kernel's name, the form that suits the runtime. A tracer cannot see into a kernel.
exported_forms: dict[str, Callable[..., Any]] = {}


class Unavailable(Exception):
    """Numba or Triton cannot load or compile here, or a kernel differs from its plain form."""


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


def run(name: str, plain: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Returns the result of the kernel `name` if it can take this call, and otherwise of the plain form."""
    if not is_eager():
        return exported_forms.get(name, plain)(*arguments)
    folder = FOLDERS.get((device := arguments[0].device).type)
    if folder is None or (folder == CUDA and name not in IN_TRITON) or type(arguments[0]) not in ORDINARY:
        return plain(*arguments)
    if (name := folder + name) in failed or folder + LAUNCH in failed:
        return plain(*arguments)
    try:
        kernel, tensors = _load(name), [x for x in arguments if isinstance(x, Tensor)]
        is_taken = kernel.takes(*arguments) and _are_ordinary(tensors, device)
        if is_taken and (folder != CUDA or _load(f"{CUDA}check").has_passed(kernel, plain, arguments)):
            if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
                return kernel.forward(*arguments)[0]
            if hasattr(kernel, "backward"):
                return _Kernel.apply(name, plain, *arguments)
    except Unavailable as error:
        _give_up(name, error)
    return plain(*arguments)


def _are_ordinary(tensors: Sequence[Tensor], device: torch.device) -> bool:
    return all(type(x) in ORDINARY and x.device == device and x.layout is torch.strided for x in tensors)


def _launcher_of(name: str) -> str:
    return CUDA + LAUNCH if name.startswith(CUDA) else LAUNCH


@cache
def _load(name: str) -> ModuleType:
    try:
        import_module(f"{__package__}.{_launcher_of(name)}")
        if name.startswith(CUDA):  # Triton reads a kernel's source as its module loads
            return import_module(f"{__package__}.{name}")
    except Exception as error:  # a broken install raises many types: from NumPy's version to a missing library
        failed.add(_launcher_of(name))
        raise Unavailable(one_line(error)) from error
    return import_module(f"{__package__}.{name}")


def _give_up(name: str, error: Unavailable) -> None:
    failed.add(name)
    device = "GPU" if name.startswith(CUDA) else "CPU"
    which = "kernels are" if _launcher_of(name) in failed else f"kernel {name.removeprefix(CUDA)} is"
    logger.warning("tattention's %s %s off, so it runs more slowly, in plain PyTorch: %s", device, which, error)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, plain: Callable[..., Any], *arguments: Any) -> Any:
        result, kept = _load(name).forward(*arguments)
        ctx.kernel, ctx.plain = name, plain
        ctx.constants = [None if isinstance(argument, Tensor) else argument for argument in arguments]
        ctx.save_for_backward(*(argument if isinstance(argument, Tensor) else None for argument in arguments), *kept)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.constants)
        arguments = [constant if x is None else x for x, constant in zip(saved, ctx.constants, strict=False)]
        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, upstream))  # a vectorised Jacobian
        is_plain = torch.is_grad_enabled() or is_batched or ctx.kernel in failed
        if is_eager() and _are_ordinary(upstream, arguments[0].device) and not is_plain:
            try:
                gradients = _load(ctx.kernel).backward(upstream, saved[count:], *arguments)
                return None, None, *gradients, *[None] * (count - len(gradients))
            except Unavailable as error:
                _give_up(ctx.kernel, error)
        return None, None, *_plain_gradients(ctx.plain, arguments, ctx.needs_input_grad[2:], upstream)


def _plain_gradients(
    plain: Callable[..., Any], arguments: list[Any], is_wanted: Sequence[bool], upstream: tuple[Tensor, ...]
) -> list[Tensor | None]:
    """For a backward pass that is itself differentiated, batched or traced."""

    def results_of(*wanted: Tensor) -> tuple[Tensor, ...]:
        given = iter(wanted)
        result = plain(*(next(given) if wants else x for x, wants in zip(arguments, is_wanted, strict=True)))
        results = (result,) if isinstance(result, Tensor) else result
        return tuple(x.to(like.dtype) for x, like in zip(results, upstream, strict=True))  # a kernel may round them

    inputs = [x for x, wants in zip(arguments, is_wanted, strict=True) if wants]
    if torch._C._are_functorch_transforms_active():
        gradients = torch.func.vjp(results_of, *inputs)[1](upstream)
    else:  # not torch.func, which refuses to run under checkpointing or offloading
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():  # views, or an input that derives from another would count for both
            inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            results = results_of(*inputs)
        pairs = [pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad]
        outputs, weights = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, inputs, weights, create_graph=is_recorded, allow_unused=True)
    found = iter(gradients)
    return [next(found) if wants else None for wants in is_wanted]
