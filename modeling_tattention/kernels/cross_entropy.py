"""The summed cross-entropy of logits [rows, vocabulary]. An item of work is a row. No probabilities are kept."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.functions import decay
from modeling_tattention.kernels.lanes import LANES, first, full, if_less, largest, load, store, total
from modeling_tattention.kernels.launch import FLOATS, Loop
from modeling_tattention.models.common.operations import IGNORED

LOSS, PEAK, SUM = range(3)  # of each row


def are_classes(targets: Tensor, rows: int, classes: int) -> bool:
    if targets.shape != (rows,) or targets.dtype != torch.int64 or not (rows and classes):
        return False
    low, high = targets.masked_fill(targets == IGNORED, 0).aminmax()
    return int(low) >= 0 and int(high) < classes


def takes(logits: Tensor, targets: Tensor) -> bool:
    return logits.ndim == 2 and logits.dtype in FLOATS and are_classes(targets, *logits.shape)


def forward(logits: Tensor, targets: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    figures = logits.new_empty(3, len(logits), dtype=torch.float32)
    _measure(*logits.shape, logits, targets, figures)
    return figures[LOSS].sum(), (figures,)


def backward(upstream: Sequence[Tensor], kept: Sequence[Tensor], logits: Tensor, targets: Tensor) -> tuple[Tensor]:
    d_logits = logits.new_empty(logits.shape)
    differentiate(*logits.shape, logits, targets, kept[0], float(upstream[0]), d_logits)
    return (d_logits,)


@Loop
def _measure(start: int, stop: int, logits: Any, targets: Any, figures: Any) -> None:
    size = logits.shape[1]
    for row in range(start, stop):
        figures[LOSS, row] = 0
        if targets[row] == IGNORED:
            continue
        highest, sums = full(-math.inf), full(0)
        for c in range(0, size, LANES):
            x = first(size - c, load(logits, (row, c), size - c), highest)
            highest = if_less(highest, x, x, highest)
        peak = largest(highest)
        for c in range(0, size, LANES):
            sums += first(size - c, decay(load(logits, (row, c), size - c) - peak), full(0))
        figures[PEAK, row], figures[SUM, row] = peak, total(sums)
        figures[LOSS, row] = math.log(total(sums)) + (peak - total(load(logits, (row, targets[row]), 1)))


@Loop
def differentiate(start: int, stop: int, logits: Any, targets: Any, figures: Any, scale: float, d_logits: Any) -> None:
    """`d_logits` may be `logits`."""
    size = logits.shape[1]
    for row in range(start, stop):
        if targets[row] == IGNORED:
            for c in range(0, size, LANES):
                store(d_logits, (row, c), size - c, full(0))
            continue
        target, peak, share = (row, targets[row]), figures[PEAK, row], scale / figures[SUM, row]
        d_target = decay(load(logits, target, 1) - peak) * share - scale
        for c in range(0, size, LANES):
            store(d_logits, (row, c), size - c, decay(load(logits, (row, c), size - c) - peak) * share)
        store(d_logits, target, 1, d_target)
