"""The recurrence of the reservoir's units, in its plain form.

    z = concat(x_t, y_{t-1})[route], cut into U vectors of size D
    a = z + softmax(q·kᵀ / √D)·v  over the unit's last C steps
    y_t = y_{t-1} + leak · (RMSNorm(a + FF(a)) − y_{t-1})

Shapes: B batch, T time, I inputs, U units of size D, H = U·D, C context length.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

NORM_EPS = 1e-6


class Units(NamedTuple):
    """The first A units attend and the last M have a feed-forward memory. By default A = M = U."""

    route: Tensor  # [H], indices into [inputs ; previous outputs]
    leak: Tensor  # [U]
    qkv_weight: Tensor  # [A, 3D, D]
    qkv_bias: Tensor  # [A, 3D]
    in_weight: Tensor  # [M, 4D, D]
    in_bias: Tensor  # [M, 4D]
    out_weight: Tensor  # [M, D, 4D]
    out_bias: Tensor  # [M, D]


def queue_reference(inputs: Tensor, past: Tensor, is_real: Tensor, units: Units) -> tuple[Tensor, Tensor]:
    """The working memory as a queue: each step computes only its newest row.

    `inputs` [B, C-1+T, I] start C-1 steps early and `past` [B, C, H] holds the last C outputs, which together refill
    the queue. `is_real` [B, C-1+T] is false before the start of a stream.
    Gives the outputs [B, T, H] and the attention weights [B, A, T, C], with the oldest step first.
    """
    context, steps = past.shape[1], inputs.unbind(1)
    queue = [_project(_route(x, y, units), units)[1:] for x, y in zip(steps, past.unbind(1)[:-1], strict=False)]
    y, outputs, attentions = past[:, -1], [], []
    for step, x in enumerate(steps[context - 1 :]):
        z = _route(x, y, units)  # [B, U, D]
        query, key, value = _project(z, units)
        queue.append((key, value))
        keys, values = (torch.stack(entries, dim=2) for entries in zip(*queue[-context:], strict=True))
        scores = torch.einsum("bud,bucd->buc", query, keys) * z.shape[-1] ** -0.5
        weights = scores.masked_fill(~is_real[:, None, step : step + context], -torch.inf).softmax(-1)
        y = _update(z, torch.einsum("buc,bucd->bud", weights, values), y, units)
        outputs.append(y)
        attentions.append(weights)
    return torch.stack(outputs, dim=1), torch.stack(attentions, dim=2)


def block_reference(inputs: Tensor, past: Tensor, is_real: Tensor, units: Units) -> tuple[Tensor, Tensor]:
    """The working memory as a block: each step recomputes all C rows, from the last C inputs and the block before.

    Takes what `queue_reference` takes, with the last block as `past`. Gives every step's block [B, T, C, H], whose
    last row is the output, and that row's attention weights.
    """
    context, block, blocks, attentions = past.shape[1], past, [], []
    windows = zip(inputs.unfold(1, context, 1).mT.unbind(1), is_real.unfold(1, context, 1).unbind(1), strict=True)
    for window, is_row_real in windows:
        z = _route(window, block, units)  # [B, C, U, D]
        queries, keys, values = _project(z, units)
        scores = torch.einsum("brud,bcud->bruc", queries, keys) * z.shape[-1] ** -0.5
        weights = scores.masked_fill(~is_row_real[:, None, None], -torch.inf).softmax(-1)
        block = _update(z, torch.einsum("bruc,bcud->brud", weights, values), block, units) * is_row_real[..., None]
        blocks.append(block)
        attentions.append(weights[:, -1])
    return torch.stack(blocks, dim=1), torch.stack(attentions, dim=2)


def _route(x: Tensor, y: Tensor, units: Units) -> Tensor:
    return torch.cat((x, y), dim=-1).index_select(-1, units.route).unflatten(-1, (len(units.leak), -1))


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.einsum("...ui,uoi->...uo", x, weight) + bias


def _project(z: Tensor, units: Units) -> tuple[Tensor, ...]:
    attending = z if len(units.qkv_weight) == z.shape[-2] else z[..., : len(units.qkv_weight), :]
    return _linear(attending, units.qkv_weight, units.qkv_bias).chunk(3, dim=-1)


def _update(z: Tensor, attended: Tensor, previous: Tensor, units: Units) -> Tensor:
    memory_only, attention_only = z.shape[-2] - attended.shape[-2], z.shape[-2] - len(units.in_weight)
    a = z + (F.pad(attended, (0, 0, 0, memory_only)) if memory_only else attended)
    hidden = F.gelu(_linear(a[..., attention_only:, :] if attention_only else a, units.in_weight, units.in_bias))
    recalled = _linear(hidden, units.out_weight, units.out_bias)
    y = F.rms_norm(
        a + (F.pad(recalled, (0, 0, attention_only, 0)) if attention_only else recalled), z.shape[-1:], eps=NORM_EPS
    )
    return torch.lerp(previous.view_as(y), y, units.leak[:, None]).flatten(-2)
