"""T-Attention's temporal kernel, function projection and rotation in one eager operation.

One by one, these steps are bound by memory traffic, and each keeps a tensor for the backward pass. Here q, k and v go
through all of them together, in place, and on a CPU in blocks that stay in its cache. The backward pass keeps only the
input and computes the rest again. `torch.compile` fuses the plain steps by itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.dispatch import needs_plain_backward, plain_gradients
from ..common.positions import rotate
from .bases import BASES, BasisSettings
from .projection import function_projection
from .temporal import apply_kernel

BLOCK_ELEMENTS = 1 << 17  # of one role


def fused_qkv(
    taps: Sequence[Tensor], kernel: Tensor, weights: Tensor, table: Tensor | None, basis: BasisSettings
) -> Sequence[Tensor]:
    """q, k and v, each [batch, time, channels] in the dtype of `weights`.

    kernel: [taps, 3, channels]. weights: [2 + basis.size, 3, channels], the slope, the bias and the coefficients.
    table: the rotary table that turns each head of q and k, or None.
    """
    if torch.is_grad_enabled():
        return _Fused.apply(kernel, weights, table, basis, *taps)
    return _forward(taps, kernel, weights, table, basis).unbind()


def plain_qkv(
    taps: Sequence[Tensor], kernel: Tensor, weights: Tensor, table: Tensor | None, basis: BasisSettings
) -> Sequence[Tensor]:
    results = []
    for role, own in enumerate(weights.unbind(1)):
        result = function_projection(apply_kernel(taps, kernel[:, role]), own[0], own[1], own[2:], basis)
        if table is not None and role < 2:
            result = rotate(result.unflatten(-1, (-1, 2 * table.shape[-1])), table).flatten(-2)
        results.append(result)
    return results


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Tensor, weights: Tensor, table: Tensor | None, basis: BasisSettings, *taps: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.basis = basis
        ctx.save_for_backward(kernel, weights, table, *taps)
        # As views, they could not be edited in place; detached, they would still share one version counter.
        return tuple(role.data for role in _forward(taps, kernel, weights, table, basis))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernel, weights, table, *taps = ctx.saved_tensors
        if needs_plain_backward(upstream):

            def plain(kernel: Tensor, weights: Tensor, *taps: Tensor) -> Sequence[Tensor]:
                return plain_qkv(taps, kernel, weights, table, ctx.basis)

            grads = plain_gradients(plain, (kernel, weights, *taps), list(upstream))
        else:
            grads = _backward(upstream, taps, kernel, weights, table, ctx.basis)
        kernel_grad, weights_grad, *tap_grads = grads
        return kernel_grad, weights_grad, None, None, *tap_grads


def _blocks(inputs: Tensor) -> Iterator[tuple[slice, slice]]:
    batch, length, channels = inputs.shape
    tokens = max(1, BLOCK_ELEMENTS // channels) if inputs.is_cpu else batch * length
    rows = max(1, tokens // length)
    for row in range(0, batch, rows):
        for step in range(0, length, tokens):
            yield slice(row, row + rows), slice(step, step + tokens)


def _filtered(taps: Sequence[Tensor], lags: Sequence[Tensor]) -> Tensor:
    """z, [3, rows, steps, channels]."""
    z = lags[0] * taps[0]
    for lag, tap in zip(lags[1:], taps[1:], strict=True):
        z.addcmul_(lag, tap)
    return z


def _horner(u: Tensor, coefficients: Sequence[Tensor]) -> Tensor:
    """Σ_k coefficients_k u^k, from k = 0."""
    if len(coefficients) == 1:
        return coefficients[0].expand_as(u).clone()
    total = torch.addcmul(coefficients[-2], coefficients[-1], u)
    for coefficient in reversed(coefficients[:-2]):
        torch.addcmul(coefficient, total, u, out=total)
    return total


def _turn(source: Tensor, target: Tensor, table: Tensor, block: tuple[slice, slice], sign: int) -> None:
    """Writes `source` [..., rows, steps, channels], rotated forwards or backwards, into `target`."""
    cos, sin = table[:, block[0] if table.shape[1] > 1 else slice(None), block[1], None].unbind()
    (first, second), halves = (part.unflatten(-1, (-1, 2, cos.shape[-1])).unbind(-2) for part in (source, target))
    torch.mul(first, cos, out=halves[0]).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=halves[1]).addcmul_(first, sin, value=sign)


def _series(z: Tensor, coefficients: Sequence[Tensor], basis: BasisSettings) -> Tensor:
    """coefficients_0 + Σ_k coefficients_{k+1} ⊙ φ_k(z)."""
    if basis.name == "polynomial":
        u = z.abs().add_(1)
        return _horner(torch.div(z, u, out=u), coefficients)
    terms = BASES[basis.name].terms(z, basis)
    total = torch.addcmul(coefficients[0], coefficients[1], next(terms))
    for coefficient, term in zip(coefficients[2:], terms, strict=True):
        total.addcmul_(coefficient, term)
    return total


def _series_backward(
    z: Tensor, grad: Tensor, coefficients: Sequence[Tensor], basis: BasisSettings
) -> tuple[list[Tensor], Tensor]:
    """The gradient of each coefficient of Σ_k coefficients_k ⊙ φ_k(z), [3, channels], and that sum's slope in z."""
    work = torch.empty_like(z)
    if basis.name == "polynomial":
        shrink = z.abs().add_(1).reciprocal_()  # u = z · shrink, and du/dz = shrink²
        u = z * shrink
        sums = [torch.mul(work if power else grad, u, out=work).sum((1, 2)) for power in range(basis.size)]
        derivative = [power * coefficient for power, coefficient in enumerate(coefficients, 1)]
        return sums, _horner(u, derivative).mul_(shrink).mul_(shrink)
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        terms = list(BASES[basis.name].terms(z, basis))
    sums = [torch.mul(grad, term, out=work).sum((1, 2)) for term in terms]
    sloped = [index for index, term in enumerate(terms) if term.requires_grad]  # steps and constants are not
    if not sloped:
        return sums, work.zero_()
    return sums, torch.autograd.grad([terms[k] for k in sloped], z, [coefficients[k].expand_as(z) for k in sloped])[0]


def _forward(
    taps: Sequence[Tensor], kernel: Tensor, weights: Tensor, table: Tensor | None, basis: BasisSettings
) -> Tensor:
    lags, (slope, *coefficients) = kernel[:, :, None, None].unbind(), weights[:, :, None, None].unbind()
    result = weights.new_empty(3, *taps[0].shape)
    for block in _blocks(taps[0]):
        z, target = _filtered([tap[block] for tap in taps], lags), result[:, *block]
        total = _series(z, coefficients, basis)
        if table is None:
            torch.addcmul(total, slope, z, out=target)
        else:
            _turn(total.addcmul_(slope, z)[:2], target[:2], table, block, 1)
            target[2] = total[2]
    return result


def _backward(
    upstream: Sequence[Tensor],
    taps: Sequence[Tensor],
    kernel: Tensor,
    weights: Tensor,
    table: Tensor | None,
    basis: BasisSettings,
) -> list[Tensor]:
    lags, (slope, _, *coefficients) = kernel[:, :, None, None].unbind(), weights[:, :, None, None].unbind()
    tap_grads = [weights.new_empty(taps[0].shape) for _ in taps]
    totals = weights.new_zeros(len(weights) + len(kernel), *weights.shape[1:])
    for block in _blocks(taps[0]):
        parts = [tap[block] for tap in taps]
        z = _filtered(parts, lags)
        grad = torch.empty_like(z)
        for role, given in enumerate(upstream):
            if table is None or role == 2:
                grad[role] = given[block]
            else:
                _turn(given[block], grad[role], table, block, -1)
        coefficient_sums, series_slope = _series_backward(z, grad, coefficients, basis)
        sums = [z.mul_(grad).sum((1, 2)), grad.sum((1, 2)), *coefficient_sums]
        grad.mul_(torch.add(series_slope, slope, out=z))  # now with respect to z
        sums += [torch.mul(grad, part, out=z).sum((1, 2)) for part in parts]
        totals += torch.stack(sums)
        q, k, v = grad.unbind()
        for lag, tap_grad in zip(kernel, tap_grads, strict=True):
            torch.mul(q, lag[0], out=tap_grad[block]).addcmul_(k, lag[1]).addcmul_(v, lag[2])
    return [totals[len(weights) :], totals[: len(weights)], *tap_grads]
