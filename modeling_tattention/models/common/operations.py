"""The hot operations that all models share, in plain PyTorch, and the switch to their fast forms.

The plain form is an operation's definition, and is all that a checkpoint carries. Where the package is installed, it
sets `fast_paths`, and eager calls on a CPU or a CUDA device take a compiled kernel instead.

A small model on a GPU waits for the host to launch each operator. So the plain forms make few calls, in the backward
pass too, and a training step reads no value back.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

IGNORED = -100  # as a label
SINUSOID_BASE = 10_000.0
# Up to so many numbers, a call costs more than a pass over them: on a CPU, and on another device.
FEW_ON_HOST, FEW_ON_DEVICE = 1 << 13, 1 << 23

Operation = TypeVar("Operation", bound=Callable[..., Any])

# The package's `kernels/choice.py`. It asks torch's private parts what is safe, so it stays out of checkpoints.
fast_paths: Any = None


def has_kernel(name: str) -> Callable[[Operation], Operation]:
    """Marks the plain form of what `kernels/<name>.py` computes. Its arguments are positional, a tensor first."""

    def decorate(plain: Operation) -> Operation:
        @wraps(plain)
        def operation(*arguments: Any) -> Any:
            return plain(*arguments) if fast_paths is None else fast_paths.run(name, plain, arguments)

        return cast(Operation, operation)

    return decorate


def is_eager() -> bool:
    """Whether it is known that no compiler, tracer or transform needs to see each step."""
    return fast_paths is not None and fast_paths.is_eager()


def may_recompute() -> bool:
    """Whether it is known that activation checkpointing works here."""
    return fast_paths is not None and fast_paths.may_recompute()


def is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether it is known that reading the module's weights can stand in for calling it."""
    return fast_paths is not None and fast_paths.is_bare(module, kind)


def is_on_host(x: Tensor) -> bool:
    """Whether `x` is on a CPU, where calls are cheap and reading a value makes nobody wait.

    A compiler, a transform or a dispatch mode is shown the steps that other devices take.
    """
    return x.is_cpu and (not torch.compiler.is_compiling() if fast_paths is None else fast_paths.is_eager())


def kept(build: Callable[..., Tensor], like: Tensor, *arguments: Hashable) -> Tensor:
    """Returns the constant `build(*arguments, device=like.device)`, which outside a tracer is built only once.

    The capture of a CUDA graph is no tracer here: it refuses a copy from the host, and its warm-up has built them all.
    """
    is_traced = torch.compiler.is_compiling() or (is_tracing(like) and not is_cuda_stream_capturing())
    return build(*arguments, device=like.device) if is_traced else _kept(build, like.device, *arguments)


@cache  # a captured graph may point at any of them
def _kept(build: Callable[..., Tensor], device: torch.device, *arguments: Hashable) -> Tensor:
    with torch.inference_mode(False):  # or one first needed for inference could never be trained through
        return build(*arguments, device=device)


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Returns `values` as a tensor. It is kept, since the host waits for a copy to a device."""
    return kept(_tensor_of, like, values, like.dtype)


def _tensor_of(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def weighted_sum(terms: Iterable[Tensor], weights: Tensor) -> Tensor:
    """Σ_k weights_k ⊙ terms_k, for weights [count, ...] and terms of one shape that broadcasts with theirs.

    Small terms are stacked, which takes the fewest calls. Large ones are added in turn, which takes the least memory.
    """
    others = iter(terms)
    first = next(others)
    if not torch.compiler.is_compiling() and first.numel() <= (FEW_ON_HOST if is_on_host(first) else FEW_ON_DEVICE):
        return (torch.stack((first, *others), dim=-weights.ndim) * weights).sum(-weights.ndim)
    first_weight, *other_weights = weights.unbind()
    result = first_weight * first
    for weight, term in zip(other_weights, others, strict=True):
        result = torch.addcmul(result, weight, term)
    return result


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.element_size() >= 4 else x.float()


@has_kernel("norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


@has_kernel("swiglu")
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class SwiGLU(nn.Module):
    """W_down (silu(W_gate x) ⊙ W_up x)."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(hidden_states), self.up_proj(hidden_states)))


def dropped(dropout: nn.Dropout, x: Tensor) -> Tensor:
    """Calls `dropout` only in training, since a decoding step's time is mostly that of its calls."""
    return dropout(x) if dropout.training else x


def position_table(position_ids: Tensor, width: int, base: float, dtype: torch.dtype) -> Tensor:
    """Returns cos and sin of position · base^(-2i / width): [2, *position_ids.shape, width / 2], in at least fp32.

    The table is computed from the positions in each call, so no buffer can go stale or be cast.
    """
    exact = torch.promote_types(dtype, torch.float32)
    angles = position_ids[..., None] * kept(_frequencies, position_ids, width, base, exact)
    return torch.stack((angles.cos(), angles.sin()))


def _frequencies(width: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=dtype, device=device) / width)


def sinusoidal_positions(position_ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Returns [batch, time, width], divided by √width. The original Transformer scales the tokens up instead."""
    cos, sin = position_table(position_ids, width, SINUSOID_BASE, dtype)
    return (torch.stack((sin, cos), dim=-1).flatten(-2)[..., :width] * width**-0.5).to(dtype)


@has_kernel("rotation")
def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Turns channels i and i + width/2 of `heads` [batch, time, heads, width] by angle i, as Llama pairs them."""
    cos, sin = table.unsqueeze(-2).unbind()
    matrices = torch.stack((cos, -sin, sin, cos), dim=-2).unflatten(-2, (2, 2))
    return (matrices * heads.unflatten(-1, (1, 2, -1))).sum(-2).flatten(-2).to(heads.dtype)


@has_kernel("cross_entropy")
def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Takes logits [rows, vocabulary] and targets [rows], and sums in fp32, as transformers' losses do."""
    return F.cross_entropy(logits.float(), targets, reduction="sum")


@has_kernel("head_loss")
def summed_head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, differentiated: bool) -> Tensor:
    """Sums the cross-entropy of the logits hidden · weightᵀ, of which only one block exists at a time."""

    def block_loss(rows: Tensor, weight: Tensor, wanted: Tensor) -> Tensor:
        return summed_cross_entropy(F.linear(rows, weight), wanted)

    if len(hidden) <= (size := rows_at_once(weight)):
        return block_loss(hidden, weight, targets)
    blocks = list(zip(hidden.split(size), targets.split(size), strict=True))
    if differentiated and may_recompute():
        return torch.stack([checkpoint(block_loss, x, weight, y, use_reentrant=False) for x, y in blocks]).sum()
    return torch.stack([block_loss(x, weight, y) for x, y in blocks]).sum()


def rows_at_once(weight: Tensor) -> int:
    """Returns the rows in a block of logits: 16 MB on a CPU, 512 MB elsewhere, and enough to repay reading `weight`."""
    return max(256, (1 << 22 if weight.is_cpu else 1 << 27) // weight.shape[0])


def per_target(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """Averages a summed loss. `count` is Trainer's `num_items_in_batch`, the targets of all batches in a step."""
    if count is None:
        return total / (targets != IGNORED).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def call_with_adapters(module: Any, *arguments: Any) -> Any:
    """Calls a module of per-channel weights, which returns a tensor [batch, ...] or a list of them.

    PEFT trains such a module in full, as a copy for each adapter, and refuses a batch whose rows name different ones.
    So each copy is called here, and each row takes its own result.
    """
    hooks = module._forward_pre_hooks.values() if hasattr(module, "modules_to_save") else ()
    named = [hook.keywords["adapter_names"] for hook in hooks if "adapter_names" in getattr(hook, "keywords", ())]
    if not named or module.disable_adapters:
        return module(*arguments)
    names, copies = named[-1], dict(module.modules_to_save.items())
    results = {name: copies.get(name, module.original_module)(*arguments) for name in set(names)}

    def own_rows(tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors[0]) != len(names):
            raise ValueError(f"adapter_names has {len(names)} names, but the batch has {len(tensors[0])} rows")
        return torch.stack([tensor[row] for row, tensor in enumerate(tensors)])

    by_row = [results[name] for name in names]
    return own_rows(by_row) if isinstance(by_row[0], Tensor) else list(map(own_rows, zip(*by_row, strict=True)))
