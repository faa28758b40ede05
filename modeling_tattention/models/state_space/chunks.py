"""What the two state-space scans share: sequences cut into chunks, their decays, and the recurrence between them.

The recurrence is a custom operator, which torch.compile does not look into: it would unroll the loop, and compile again
for every number of chunks.
"""

import math
import re
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

# A decay below exp(-50) = 2e-22 changes no result, and would lead to subnormal numbers, which are slow on a CPU.
LOWEST_LOG_DECAY = -50.0
FORGET = 2 * LOWEST_LOG_DECAY  # a log decay that erases the state
# A checkpoint's copy of this file may be loaded beside the package's, so each has a namespace of its own.
_NAMESPACE = re.sub(r"\W", "_", __name__)


def decay_from(log_decay: Tensor) -> Tensor:
    """Returns exp(log_decay), and exactly 0 below `LOWEST_LOG_DECAY`."""
    bounded = F.threshold(log_decay, LOWEST_LOG_DECAY - 1, LOWEST_LOG_DECAY - 1)  # a faster backward pass than clamp's
    return F.threshold(bounded.exp(), math.exp(LOWEST_LOG_DECAY), 0.0)


def fills_chunks(length: int, size: int) -> bool:
    """Whether no filling is needed. Compiled code always fills and trims, so that one graph serves every length."""
    return not torch.compiler.is_compiling() and length % size == 0


def in_chunks(sequence: Tensor, size: int) -> Tensor:
    """[batch, time, ...] → [batch, chunks, size, ...], with the last chunk filled up with zeros."""
    length = sequence.shape[1]
    chunks = (length + size - 1) // size
    if isinstance(length, torch.SymInt):
        # Under an export's free length, torch cannot prove its guards on a count that it can derive, so this hides it.
        chunks = cast(int, torch.scalar_tensor(torch.sym_max(chunks, 2), dtype=torch.long).item())
        torch._check(chunks >= 2)
    if not fills_chunks(length, size):
        sequence = F.pad(sequence, (0, 0) * (sequence.ndim - 2) + (0, chunks * size - length))
    return sequence.unflatten(1, (chunks, size))


def trimmed(sequence: Tensor, length: int) -> Tensor:
    """Returns [batch, time, ...] without the filling of its last chunk."""
    if torch.compiler.is_compiling():  # a slice would need one graph where it is contiguous, and one where it is not
        return sequence.index_select(1, torch.arange(length, device=sequence.device))
    return sequence if sequence.shape[1] == length else sequence[:, :length]


def fitted_chunk_size(chunk_size: int, length: int) -> int:
    """Returns `chunk_size`, halved while the sequence still fits in one chunk. Compiled code keeps to one size."""
    while not torch.compiler.is_compiling() and chunk_size >= 2 * length:
        chunk_size //= 2
    return chunk_size


@torch.library.custom_op(f"{_NAMESPACE}::recurrence", mutates_args=())
def recurrence(
    factors: Tensor, additions: Tensor, first: Tensor, is_complex: bool, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Runs s ← factors_k · s + additions_k from s = `first`, and returns the state before each step and after the last.

    The steps run along dimension 0, from its end if `reverse`. `factors` broadcasts over the other dimensions, and
    complex numbers are [..., 2].
    """
    before, last = _outputs(factors, additions)
    before[-1 if reverse else 0] = first
    order = slice(None, None, -1 if reverse else 1)
    factor, addition, state = (_numbers(x, is_complex).unbind()[order] for x in (factors, additions, before))
    for k, after in enumerate((*state[1:], _numbers(last, is_complex))):
        torch.addcmul(addition[k], factor[k], state[k], out=after)
    return before, last


def _numbers(tensor: Tensor, is_complex: bool) -> Tensor:
    return torch.view_as_complex(tensor.contiguous()) if is_complex else tensor


def _outputs(factors: Tensor, additions: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return additions.new_empty(additions.shape), additions.new_empty(additions.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])
    ctx.is_complex, ctx.reverse = inputs[3:]


def _backward(ctx: Any, before_grad: Tensor, last_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
    """The gradients follow the same recurrence in the other direction, with conjugate factors."""
    factors, before = ctx.saved_tensors
    adjoint = conjugate(factors) if ctx.is_complex else factors
    after_grad, first_grad = recurrence(adjoint, before_grad, last_grad, ctx.is_complex, not ctx.reverse)
    factors_grad = multiply(after_grad, conjugate(before)) if ctx.is_complex else after_grad * before
    return factors_grad.sum_to_size(factors.shape), after_grad, first_grad, None, None


def conjugate(number: Tensor) -> Tensor:
    real, imaginary = number.unbind(-1)
    return torch.stack((real, -imaginary), dim=-1)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """The product of complex numbers [..., 2]. torch.compile generates no code for complex dtypes."""
    if not torch.compiler.is_compiling():
        return torch.view_as_real(_numbers(left, True) * _numbers(right, True))
    (a, b), (c, d) = left.unbind(-1), right.unbind(-1)
    return torch.stack((a * c - b * d, a * d + b * c), dim=-1)


recurrence.register_fake(_outputs)
recurrence.register_autograd(_backward, setup_context=_save)
