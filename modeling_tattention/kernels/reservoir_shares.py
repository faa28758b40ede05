"""The recurrence and the sums behind its shares in one pass, which keeps no output. See reservoir.py."""

import torch
from torch import Tensor

from modeling_tattention.kernels.reservoir import advance, fits
from modeling_tattention.models.reservoir.recurrence import Form, Units

LONGEST = 1 << 24  # float32 counts no further


def takes(inputs: Tensor, lengths: Tensor, thresholds: Tensor, form: Form, *units: Tensor) -> bool:
    if not fits(inputs, form, *units) or lengths.shape != inputs.shape[:1] or thresholds.dtype != torch.float32:
        return False
    is_shaped = thresholds.ndim == 2 and len(thresholds) == len(Units(*units).route)
    return is_shaped and int(lengths.max()) <= inputs.shape[1] <= LONGEST


def forward(inputs: Tensor, lengths: Tensor, thresholds: Tensor, form: Form, *units: Tensor) -> tuple[Tensor, tuple]:
    sums, no_trace = inputs.new_empty(4, thresholds.numel(), len(inputs)), inputs.new_empty(0, 0, 0)
    advance(
        inputs, torch.zeros_like(lengths), lengths, inputs.shape[1], form, Units(*units), no_trace, thresholds, sums
    )
    return sums.permute(2, 0, 1), ()
