"""`queue_reference`, made fast for training.

The batch is the innermost axis, so the route copies whole rows, each layer of all units is one batched product, and
sums over a unit's few dimensions run along full vectors. The queue is a ring, since attention ignores order.
The backward pass is written out: at these sizes, autograd's own work on each operation costs more than the arithmetic.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .recurrence import NORM_EPS, Units
from .recurrence_frozen import queue_frozen


class _Step(NamedTuple):
    """What the backward pass needs of a step. Keys and values are cheaper to compute again than to keep."""

    weights: Tensor  # [C, A, 1, B], in the ring's order
    attended: Tensor  # [M, D, B]
    hidden: Tensor  # [M, 4D, B], before the GELU
    activated: Tensor
    normed: Tensor  # [U, D, B]
    inverse_rms: Tensor  # [U, 1, B]


def queue_fast(inputs: Tensor, past: Tensor, is_real: Tensor, units: Units) -> Tensor:
    """The outputs [B, T, H], as a view of a tensor whose innermost axis is the batch."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (inputs, past, *units))):
        return queue_frozen(inputs, past, is_real, units)
    size = units.qkv_weight.shape[-1]
    scale = F.pad(past.new_full((size,), size**-0.5), (0, 2 * size), value=1.0)  # the queries carry the 1 / √D
    units = units._replace(qkv_weight=units.qkv_weight * scale[:, None], qkv_bias=units.qkv_bias * scale)
    return _Queue.apply(inputs.permute(1, 2, 0), past.permute(1, 2, 0), is_real.T, *units).permute(2, 0, 1)


def _forward(inputs: Tensor, past: Tensor, is_real: Tensor, units: Units) -> tuple[Tensor, list[Tensor], list[_Step]]:
    """[C-1+T, I, B] → [T, H, B], and for the backward pass each step's routed input and the rest of it."""
    (length, num_inputs, batch), (context, width, _) = inputs.shape, past.shape
    num_units, num_attending, size = len(units.leak), len(units.qkv_weight), units.qkv_weight.shape[-1]
    first_memory, leak = num_units - len(units.in_weight), units.leak[:, None, None]
    qkv_bias, in_bias, out_bias = (
        bias[..., None].expand(-1, -1, batch).contiguous() for bias in (units.qkv_bias, units.in_bias, units.out_bias)
    )
    # Row k holds step k's input and the output of the step before, so the route is one gather.
    sources = inputs.new_empty(length + 1, num_inputs + width, batch)
    sources[:-1, :num_inputs], sources[:context, num_inputs:] = inputs, past
    rows, outputs = sources.unbind(), sources[:, num_inputs:].unflatten(1, (num_units, size)).unbind()
    ring = inputs.new_empty(context, num_attending, 3 * size, batch)
    slots, (queries, keys, values) = ring.unbind(), ring.chunk(3, dim=2)
    slot_queries, slot_values = queries.unbind(), values.unbind()
    mask = inputs.new_zeros(context, 1, 1, batch).masked_fill_(~is_real[:context, None, None], -torch.inf)
    kept, averager, eps = 1 - leak, inputs.new_full((num_units, 1, size), 1 / size), inputs.new_full((), NORM_EPS)
    # Written again at each step, since fresh memory of this size would first have to be paged in.
    products = inputs.new_empty(context, num_attending, size, batch)
    routed, steps = [], []

    for k in range(length):
        slot = k % context
        z = rows[k].index_select(0, units.route).view(num_units, size, batch)
        torch.baddbmm(qkv_bias, units.qkv_weight, _first(z, num_attending), out=slots[slot])
        routed.append(_first(z, num_attending))
        z = z.clone()
        if k < context - 1:
            continue

        scores = torch.mul(keys, slot_queries[slot], out=products).sum(2, keepdim=True)
        if k < 2 * context - 2:  # later, every slot holds a step of this call
            mask[slot] = 0
            scores += mask
        weights = scores.softmax(0)
        attending = _first(z, num_attending)
        for weight, value in zip(weights.unbind(), slot_values, strict=True):
            attending.addcmul_(weight, value)

        attended = _from(z, first_memory)
        hidden = torch.baddbmm(in_bias, units.in_weight, attended)
        activated = F.gelu(hidden)
        total = z.clone()
        _from(total, first_memory).add_(out_bias).baddbmm_(units.out_weight, activated)
        inverse_rms = torch.baddbmm(eps, averager, total * total).rsqrt_()
        torch.mul(outputs[k], kept, out=outputs[k + 1]).addcmul_(total, inverse_rms * leak)
        steps.append(_Step(weights, attended, hidden, activated, total.mul_(inverse_rms), inverse_rms))
    return sources[context:, num_inputs:], routed, steps


class _Queue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, past: Tensor, is_real: Tensor, *units: Tensor) -> Tensor:
        outputs, routed, steps = _forward(inputs, past, is_real, Units(*units))
        ctx.num_inputs, ctx.length = inputs.shape[1], len(inputs)
        ctx.save_for_backward(*units, *routed, *(tensor for step in steps for tensor in step))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        units = Units(*(next(saved) for _ in Units._fields))
        routed = [next(saved) for _ in range(ctx.length)]
        steps = [_Step(*tensors) for tensors in zip(*[saved] * len(_Step._fields), strict=True)]
        with torch.autocast(d_outputs.device.type, enabled=False):
            d_inputs, d_past, *d_weights = _backward(d_outputs, ctx.num_inputs, units, routed, steps)
        return d_inputs, d_past, None, None, None, *d_weights


def _backward(
    d_outputs: Tensor, num_inputs: int, units: Units, routed: list[Tensor], steps: list[_Step]
) -> tuple[Tensor, ...]:
    length, context, (_, width, batch) = len(routed), len(routed) - len(steps) + 1, d_outputs.shape
    num_units, num_attending, size = len(units.leak), len(units.qkv_weight), units.qkv_weight.shape[-1]
    first_memory, leak = num_units - len(units.in_weight), units.leak[:, None, None]
    kept, averager = 1 - leak, d_outputs.new_full((num_units, 1, size), 1 / size)
    qkv_bias = units.qkv_bias[..., None].expand(-1, -1, batch).contiguous()
    matrices = units.qkv_weight, units.in_weight, units.out_weight
    qkv_back, in_back, out_back = (matrix.mT.contiguous() for matrix in matrices)
    d_qkv_weight, d_in_weight, d_out_weight = (matrix.new_zeros(matrix.shape) for matrix in matrices)
    d_qkv_bias, d_in_bias, d_out_bias = (matrix.new_zeros(*matrix.shape[:2], batch) for matrix in matrices)

    d_sources = d_outputs.new_zeros(length + 1, num_inputs + width, batch)
    d_sources[context:, num_inputs:] = d_outputs
    d_rows, d_y = d_sources.unbind(), d_sources[:, num_inputs:].unflatten(1, (num_units, size)).unbind()
    ring, d_ring = d_outputs.new_zeros(2, context, num_attending, 3 * size, batch)
    slots, (queries, keys, values) = ring.unbind(), ring.chunk(3, dim=2)
    d_slots, (d_queries, d_keys, d_values) = d_ring.unbind(), d_ring.chunk(3, dim=2)
    slot_queries, d_slot_queries = queries.unbind(), d_queries.unbind()
    for k in range(length - context + 1, length):
        torch.baddbmm(qkv_bias, units.qkv_weight, routed[k], out=slots[k % context])

    for k in reversed(range(length)):
        slot, oldest = k % context, k - context + 1
        if oldest >= 0:
            torch.baddbmm(qkv_bias, units.qkv_weight, routed[oldest], out=slots[oldest % context])
            weights, attended, hidden, activated, normed, inverse_rms = steps[oldest]
            # The leak and the norm. From here on, d_z is the gradient of the residual stream.
            d_y[k].addcmul_(d_y[k + 1], kept)
            along = torch.bmm(averager, d_y[k + 1] * normed)
            d_z = torch.addcmul(d_y[k + 1], normed, along, value=-1).mul_(inverse_rms * leak)
            # The feed-forward memory.
            d_recalled = _from(d_z, first_memory)
            d_out_weight.baddbmm_(d_recalled, activated.mT)
            d_out_bias += d_recalled
            d_hidden = torch.ops.aten.gelu_backward(torch.bmm(out_back, d_recalled), hidden)
            d_in_weight.baddbmm_(d_hidden, attended.mT)
            d_in_bias += d_hidden
            d_recalled.baddbmm_(in_back, d_hidden)
            # The attention.
            d_attended = _first(d_z, num_attending)
            d_values.addcmul_(weights, d_attended)
            d_scores = (values * d_attended).sum(2, keepdim=True).mul_(weights)
            d_scores.addcmul_(weights, d_scores.sum(0), value=-1)
            d_keys.addcmul_(d_scores, slot_queries[slot])
            torch.sum(d_scores * keys, 0, out=d_slot_queries[slot])
        else:
            d_z = d_outputs.new_zeros(num_units, size, batch)
        # No earlier step attends to this one, so the gradient of its slot is complete.
        d_qkv_weight.baddbmm_(d_slots[slot], routed[k].mT)
        d_qkv_bias += d_slots[slot]
        _first(d_z, num_attending).baddbmm_(qkv_back, d_slots[slot])
        d_slots[slot].zero_()
        d_rows[k].index_add_(0, units.route, d_z.view(width, batch))

    d_weights = d_qkv_weight, d_qkv_bias.sum(-1), d_in_weight, d_in_bias.sum(-1), d_out_weight, d_out_bias.sum(-1)
    return d_sources[:-1, :num_inputs], d_sources[:context, num_inputs:], *d_weights


# Taking a slice costs as much as a small sum, and usually it would be the whole tensor.
def _first(tensor: Tensor, count: int) -> Tensor:
    return tensor if count == tensor.shape[0] else tensor[:count]


def _from(tensor: Tensor, start: int) -> Tensor:
    return tensor[start:] if start else tensor
