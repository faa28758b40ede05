"""The recurrence of the reservoir's units, in its plain form.

    z = concat(x_{t−delay}, y_{t-1})[route], cut into U vectors of size D
    a = z + softmax(q·kᵀ / √D)·v  over C of the unit's steps, which lie its group's gap apart
    y_t = y_{t-1} + leak · (RMSNorm(a + FF(a)) − y_{t-1})  at multiples of its group's stride, and else y_{t-1}

The weights of keys and values are folded away, so that a unit remembers only its z:

    q·k_c = (Wkᵀq)·z_c + q·bk, whose last term is the same for all steps c, and drops out of the softmax
    Σ w_c·v_c = Wv·(Σ w_c·z_c) + bv, since the weights w add up to 1

Shapes: B batch, T time, I inputs, U units of size D, H = U·D, C context length, M = (C − 1) × the longest gap.
"""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..common.operations import has_kernel

NORM_EPS = 1e-6


class Form(NamedTuple):
    """The units' settings that are no tensors."""

    context: int
    gaps: tuple[int, ...]  # one for each group, and the groups are of one size
    strides: tuple[int, ...]  # each divides its gap
    activation: str

    @property
    def memory(self) -> int:
        return (self.context - 1) * max(self.gaps)


class Units(NamedTuple):
    """A unit without attention, or without a feed-forward memory, has zeros for those weights."""

    probe_weight: Tensor  # [U, D, D], which is WkᵀWq / √D
    probe_bias: Tensor  # [U, D]
    value_weight: Tensor  # [U, D, D]
    value_bias: Tensor  # [U, D]
    in_weight: Tensor  # [U, 4D, D]
    in_bias: Tensor  # [U, 4D]
    out_weight: Tensor  # [U, D, 4D]
    out_bias: Tensor  # [U, D]
    leak: Tensor  # [U]
    route: Tensor  # [H], indices into [inputs ; previous outputs]
    delay: Tensor  # [H], in steps, of the slots that carry input


@has_kernel("reservoir")
def queue_outputs(inputs: Tensor, past: Tensor, steps: Tensor, length: int, form: Form, *units: Tensor) -> Tensor:
    return queue(inputs, past, steps, length, form, Units(*units))[0]


def queue(inputs: Tensor, past: Tensor, steps: Tensor, length: int, form: Form, units: Units) -> tuple[Tensor, Tensor]:
    """The working memory as a queue: each step computes only its newest row.

    The last `length` of `inputs` [B, ·, I] are new, and `past` [B, M+1, H] holds the outputs before them. The earlier
    inputs and outputs refill the queue. Each row has had `steps` [B] steps before, and attends to none before those.
    Gives the outputs [B, T, H] and the attention weights [B, U, T, C], with the oldest step first.
    """
    memory, per_group = form.memory, len(units.leak) // len(form.gaps)
    gaps, sizes = zip(*[(gap, per_group * len(list(run))) for gap, run in groupby(form.gaps)], strict=True)
    slots, ages = input_slots(inputs, memory + length, units), range(form.context - 1, -1, -1)
    refill = route_slots(slots[:, :memory], past[:, :-1], inputs.shape[-1], units)
    queues = [list(part.unbind(1)) for part in refill.split(sizes, dim=2)]  # one for all the units of each gap
    back = steps.new_tensor([[age * gap for age in ages] for gap in form.gaps]).repeat_interleave(per_group, dim=0)
    strides = steps.new_tensor(form.strides).repeat_interleave(len(units.route) // len(form.strides))
    y, outputs, attentions = past[:, -1], [], []
    for step, x in enumerate(slots[:, memory:].unbind(1)):
        z = route_slots(x, y, inputs.shape[-1], units)  # [B, U, D]
        for rows, newest in zip(queues, z.split(sizes, dim=1), strict=True):
            rows.append(newest)
        held = [[rows[-1 - age * gap] for rows, gap in zip(queues, gaps, strict=True)] for age in ages]
        window = torch.stack([torch.cat(parts, dim=1) if len(parts) > 1 else parts[0] for parts in held], dim=2)
        new, weights = queue_step(z, window, back > steps[:, None, None] + step, y, form, units)
        y = torch.where((steps[:, None] + step) % strides == 0, new, y) if max(form.strides) > 1 else new
        outputs.append(y)
        attentions.append(weights)
    return torch.stack(outputs, dim=1), torch.stack(attentions, dim=2)


def queue_step(
    z: Tensor, window: Tensor, is_unseen: Tensor, y: Tensor, form: Form, units: Units
) -> tuple[Tensor, Tensor]:
    """The new outputs and the attention weights, for the `window` [B, U, C, D] that ends in z."""
    scores = (window * _linear(z, units.probe_weight, units.probe_bias)[:, :, None]).sum(-1)
    weights = scores.masked_fill(is_unseen, -torch.inf).softmax(-1)
    return _update(z, (weights[..., None] * window).sum(2), y, form, units), weights


def block(inputs: Tensor, past: Tensor, steps: Tensor, length: int, form: Form, units: Units) -> tuple[Tensor, Tensor]:
    """The working memory as a block: each step recomputes all C rows, from the last C inputs and the block before.

    Takes what `queue` takes, with the last block as `past` and no gaps. Gives every step's block [B, T, C, H], whose
    last row is the output, and that row's attention weights.
    """
    rows, blocks, attentions = past, [], []
    windows = input_slots(inputs, form.memory + length, units).unfold(1, form.context, 1).mT
    for step, window in enumerate(windows.unbind(1)):
        rows, weights = block_step(route_slots(window, rows, inputs.shape[-1], units), rows, steps + step, form, units)
        blocks.append(rows)
        attentions.append(weights[:, -1])
    return torch.stack(blocks, dim=1), torch.stack(attentions, dim=2)


def block_step(z: Tensor, rows: Tensor, steps: Tensor, form: Form, units: Units) -> tuple[Tensor, Tensor]:
    """The block after `rows`, and its attention weights, for z [B, C, U, D]."""
    is_real = torch.arange(form.memory, -1, -1, device=steps.device) <= steps[:, None]
    scores = torch.einsum("brud,bcud->bruc", _linear(z, units.probe_weight, units.probe_bias), z)
    weights = scores.masked_fill(~is_real[:, None, None], -torch.inf).softmax(-1)
    return _update(z, torch.einsum("bruc,bcud->brud", weights, z), rows, form, units) * is_real[..., None], weights


def input_slots(inputs: Tensor, length: int, units: Units) -> Tensor:
    """[B, length, H]: each slot's input over the last steps. Before the first of `inputs`, that one repeats."""
    times = torch.arange(inputs.shape[1] - length, inputs.shape[1], device=inputs.device)[:, None] - units.delay
    return inputs[:, times.clamp(min=0), units.route.clamp(max=inputs.shape[-1] - 1)]


def route_slots(slots: Tensor, y: Tensor, num_inputs: int, units: Units) -> Tensor:
    recurrent = y.index_select(-1, (units.route - num_inputs).clamp(min=0))
    return torch.where(units.route < num_inputs, slots, recurrent).unflatten(-1, units.out_bias.shape)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.einsum("...ui,uoi->...uo", x, weight) + bias


def _update(z: Tensor, mixed: Tensor, previous: Tensor, form: Form, units: Units) -> Tensor:
    a = z + _linear(mixed, units.value_weight, units.value_bias)
    hidden = (F.relu if form.activation == "relu" else F.gelu)(_linear(a, units.in_weight, units.in_bias))
    y = F.rms_norm(a + _linear(hidden, units.out_weight, units.out_bias), z.shape[-1:], eps=NORM_EPS)
    return torch.lerp(previous.view_as(y), y, units.leak[:, None]).flatten(-2)
