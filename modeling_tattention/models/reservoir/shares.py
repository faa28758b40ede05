"""Pooling by shares. Each output has K thresholds, and each threshold gives four features of the steps above it:

    share   how many they are, out of all steps
    height  how far above it they lie, on average
    rises   how many of them follow a step that is not above it, out of all steps
    timing  their share again, with each step weighted from −1 at the start to 1 at the end

All four follow from sums over steps, [..., 4, H·K]: of those steps, their excesses, the rises, and their indices.
"""

import torch
from torch import Tensor

from ..common.operations import has_kernel
from .recurrence import Form, queue_outputs

KINDS = ("share", "height", "rises", "timing")
RARE = 0.01  # the height of a smaller share of the steps is shrunk towards zero
SOFTNESS = 0.1  # the width of the sigmoid whose slope stands in for that of a step; outputs are of order 1
PLAIN_TERMS = 1 << 22


def step_terms(outputs: Tensor, previous: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each step's term of the first three sums, [B, T, H·K]. `previous` [B, H] precedes `outputs` [B, T, H]."""
    over = (torch.cat((previous[:, None], outputs), dim=1)[..., None] - thresholds).flatten(2)
    is_above = (over > 0).to(over.dtype)
    if torch.is_grad_enabled():
        smooth = (over / SOFTNESS).sigmoid()
        is_above = is_above + (smooth - smooth.detach())
    return is_above[:, 1:], over[:, 1:].relu(), is_above[:, 1:] * (1 - is_above[:, :-1])


def sums_of(outputs: Tensor, previous: Tensor, thresholds: Tensor, lengths: Tensor | None, steps: Tensor) -> Tensor:
    """[B, 4, H·K], in the type of `steps` [B], over each row's first `lengths` steps, which follow so many others."""
    times = torch.arange(outputs.shape[1], device=outputs.device)
    is_real = (times >= 0 if lengths is None else times < lengths[:, None]).to(outputs.dtype)[..., None, :]
    above, excess, rises = step_terms(outputs, previous, thresholds)
    count, *others = (part.to(steps.dtype) for part in (is_real @ above, is_real @ excess, is_real @ rises))
    return torch.cat((count, *others, (is_real * times) @ above + steps[:, None, None] * count), dim=1)


def sums_per_step(outputs: Tensor, previous: Tensor, thresholds: Tensor, steps: Tensor) -> Tensor:
    """What each step adds to the sums: [B, T, 4, H·K]."""
    times = steps[:, None] + torch.arange(outputs.shape[1], device=outputs.device)
    terms = [term.to(steps.dtype) for term in step_terms(outputs, previous, thresholds)]
    return torch.stack((*terms, terms[0] * times[..., None]), dim=2)


@has_kernel("reservoir_shares")
def whole_sums(inputs: Tensor, lengths: Tensor, thresholds: Tensor, form: Form, *units: Tensor) -> Tensor:
    """The sums over the first `lengths` steps of `inputs` [B, T, I], from the start of a stream."""
    batch, time, _ = inputs.shape
    past, sums = inputs.new_zeros(batch, form.memory + 1, len(thresholds)), inputs.new_zeros(())
    size = max(1, form.memory, PLAIN_TERMS // (batch * thresholds.numel()))
    for start in range(0, time, size):
        steps, end = torch.full_like(lengths, start), min(start + size, time)
        outputs = queue_outputs(inputs[:, :end], past, steps, end - start, form, *units)
        sums = sums + sums_of(outputs, past[:, -1], thresholds, lengths - start, steps.to(inputs.dtype))
        past = torch.cat((past, outputs), dim=1)[:, -past.shape[1] :]
    return sums


def features_of(sums: Tensor, steps: Tensor, count: Tensor | None = None) -> Tensor:
    """[..., 4·H·K], for series of `steps` [...]. Given the whole series' `count`, it is linear in the sums."""
    above, excess, rises, times = sums.unbind(-2)
    steps = steps.clamp(min=1)[..., None].to(sums.dtype)
    share, height = above / steps, excess / ((above if count is None else count) + RARE * steps)
    return torch.cat((share, height, rises / steps, (2 * times + above) / steps**2 - share), dim=-1)
