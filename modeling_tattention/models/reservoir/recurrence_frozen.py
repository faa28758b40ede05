"""`queue_reference` without gradients: fewer and smaller passes, over memory that is allocated once.

The weights of keys and values are folded away, so the queue holds only the routed inputs z:

    q·k_c = (Wkᵀq)·z_c + q·bk, whose last term is the same for all steps c, and drops out of the softmax
    Σ w_c·v_c = Wv·(Σ w_c·z_c) + bv, since the weights w add up to 1

As in `queue_fast`, the batch is the innermost axis and the queue is a ring.
"""

import torch
from torch import Tensor

from .recurrence import NORM_EPS, Units

SHORT_CONTEXT = 4  # up to here, a pass for each step is cheaper than a product and a sum


def queue_frozen(inputs: Tensor, past: Tensor, is_real: Tensor, units: Units) -> Tensor:
    """The outputs [B, T, H], as a view of a tensor whose innermost axis is the batch."""
    (batch, length, num_inputs), (_, context, width) = inputs.shape, past.shape
    num_units, num_attending, size = len(units.leak), len(units.qkv_weight), units.qkv_weight.shape[-1]
    first_memory, leak = num_units - len(units.in_weight), units.leak[:, None, None]
    query_weight, key_weight, value_weight = units.qkv_weight.chunk(3, dim=1)
    query_bias, _, value_bias = units.qkv_bias[..., None].chunk(3, dim=1)
    probe_weight, probe_bias = (key_weight.mT @ part * size**-0.5 for part in (query_weight, query_bias))
    # The memory's output bias is added early, together with the values' bias, and taken back from the memory's input.
    in_bias = torch.baddbmm(units.in_bias[..., None], units.in_weight, units.out_bias[..., None], alpha=-1)
    bias, value_weight = inputs.new_zeros(num_units, size, batch), value_weight.contiguous()
    bias[:num_attending] += value_bias
    bias[first_memory:] += units.out_bias[..., None]
    # With these, the norm's factor comes out times the leak.
    averager, eps, kept = (leak**-2 / size).repeat(1, 1, size), NORM_EPS * leak**-2, 1 - leak

    # Row k holds step k's input and the output of the step before, so the route is one gather.
    sources = inputs.new_empty(length + 1, num_inputs + width, batch)
    sources[:-1, :num_inputs], sources[:context, num_inputs:] = inputs.permute(1, 2, 0), past.permute(1, 2, 0)
    rows, outputs = sources.unbind(), sources[:, num_inputs:].unflatten(1, (num_units, size)).unbind()
    ring = inputs.new_empty(context, num_units, size, batch)
    slots, flat_slots, queue = ring.unbind(), ring.flatten(1, 2).unbind(), ring[:, :num_attending].transpose(0, 1)
    attending = queue.unbind(1)
    mask = inputs.new_zeros(context, 1, batch).masked_fill_(~is_real.T[:context, None], -torch.inf)

    # Units are the outermost axis of all that is written, so that each thread keeps to its own units.
    products = inputs.new_empty(num_attending, context, size, batch)
    scores, weights = inputs.new_empty(2, num_attending, context, 1, batch)
    total, spare = inputs.new_empty(2, num_units, size, batch)
    hidden, factor = inputs.new_empty(*in_bias.shape[:2], batch), inputs.new_empty(num_units, 1, batch)
    probe, attended, remembering = spare[:num_attending], total[:num_attending], total[first_memory:]
    probe_of_all_steps, slot_weights = probe[:, None], weights.unbind(1)

    for k in range(length):
        slot = k % context
        torch.index_select(rows[k], 0, units.route, out=flat_slots[slot])
        if k < context - 1:
            continue
        torch.baddbmm(probe_bias, probe_weight, attending[slot], out=probe)
        torch.sum(torch.mul(queue, probe_of_all_steps, out=products), 2, keepdim=True, out=scores)
        if k < 2 * context - 2:  # later, every slot holds a step of this call
            mask[slot] = 0
            scores += mask
        torch.softmax(scores, 1, out=weights)
        if context <= SHORT_CONTEXT:
            mixed = torch.mul(slot_weights[0], attending[0], out=probe)
            for older in range(1, context):
                mixed.addcmul_(slot_weights[older], attending[older])
        else:
            mixed = torch.sum(torch.mul(queue, weights, out=products), 1, out=probe)
        torch.add(slots[slot], bias, out=total)
        attended.baddbmm_(value_weight, mixed)

        torch.ops.aten.gelu_(torch.baddbmm(in_bias, units.in_weight, remembering, out=hidden))
        remembering.baddbmm_(units.out_weight, hidden)
        torch.baddbmm(eps, averager, torch.mul(total, total, out=spare), out=factor).rsqrt_()
        torch.mul(outputs[k], kept, out=outputs[k + 1]).addcmul_(total, factor)
    return sources[context:, num_inputs:].permute(2, 0, 1)
