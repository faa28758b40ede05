"""The recurrence that carries a scan's state from chunk to chunk.

It is a custom operator, which torch.compile does not look into: it would unroll the loop, and compile again for every
number of chunks.
"""

import re
from typing import Any

import torch
from torch import Tensor

# A checkpoint's copy of this file may be loaded beside the package's, so each has a namespace of its own.
_NAMESPACE = re.sub(r"\W", "_", __name__)


@torch.library.custom_op(f"{_NAMESPACE}::recurrence", mutates_args=())
def recurrence(factors: Tensor, additions: Tensor, first: Tensor, is_complex: bool) -> tuple[Tensor, Tensor]:
    """s_{k+1} = factors_k · s_k + additions_k from s_0 = `first`: the state before each step, and after the last.

    The steps run along dimension 0, and `factors` broadcasts over the others. Complex numbers are [..., 2].
    """
    before, last = _outputs(factors, additions, first, is_complex)
    before[0] = first
    factor, addition, state = (_numbers(x, is_complex).unbind() for x in (factors, additions, before))
    for k, after in enumerate((*state[1:], _numbers(last, is_complex))):
        torch.addcmul(addition[k], factor[k], state[k], out=after)
    return before, last


@torch.library.custom_op(f"{_NAMESPACE}::reverse_recurrence", mutates_args=())
def _reverse_recurrence(factors: Tensor, additions: Tensor, last: Tensor, is_complex: bool) -> tuple[Tensor, Tensor]:
    """g_k = conj(factors_k) · g_{k+1} + additions_k down from `last`: every g_{k+1}, and g_0."""
    after, first = _outputs(factors, additions, last, is_complex)
    after[-1] = last
    factor = _numbers(factors, is_complex).conj().resolve_conj().unbind()
    addition, state = (_numbers(x, is_complex).unbind() for x in (additions, after))
    for k, before in reversed(list(enumerate((_numbers(first, is_complex), *state[:-1])))):
        torch.addcmul(addition[k], factor[k], state[k], out=before)
    return after, first


def _numbers(tensor: Tensor, is_complex: bool) -> Tensor:
    return torch.view_as_complex(tensor.contiguous()) if is_complex else tensor


def _outputs(factors: Tensor, additions: Tensor, state: Tensor, is_complex: bool) -> tuple[Tensor, Tensor]:
    return additions.new_empty(additions.shape), additions.new_empty(additions.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])
    ctx.is_complex = inputs[3]


def _backward(ctx: Any, before_grad: Tensor, last_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    factors, before = ctx.saved_tensors
    after_grad, first_grad = _reverse_recurrence(factors, before_grad, last_grad, ctx.is_complex)
    factors_grad = multiply(after_grad, conjugate(before)) if ctx.is_complex else after_grad * before
    return factors_grad.sum_to_size(factors.shape), after_grad, first_grad, None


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
_reverse_recurrence.register_fake(_outputs)
recurrence.register_autograd(_backward, setup_context=_save)
