"""The output matrix and the cross-entropy, a block of rows at a time.

The loss is one number, so its gradients are known but for a factor. Each block's logits become their own gradient in
place and go straight into both products, so nothing is computed twice.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels import cross_entropy
from modeling_tattention.kernels.launch import FLOATS
from modeling_tattention.models.common.operations import rows_at_once


def takes(hidden: Tensor, weight: Tensor, targets: Tensor, differentiated: bool) -> bool:
    is_shaped = hidden.ndim == weight.ndim == 2 and hidden.shape[1] == weight.shape[1]
    is_typed = hidden.dtype == weight.dtype in FLOATS and _product_type(weight) in FLOATS
    return is_shaped and is_typed and cross_entropy.are_classes(targets, len(hidden), len(weight))


def forward(hidden: Tensor, weight: Tensor, targets: Tensor, differentiated: bool) -> tuple[Tensor, tuple[Any, Any]]:
    size, dtype = rows_at_once(weight), _product_type(weight)
    d_hidden = hidden.new_empty(hidden.shape, dtype=dtype) if differentiated and hidden.requires_grad else None
    d_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if differentiated and weight.requires_grad else None
    hidden, weight, losses = hidden.to(dtype), weight.to(dtype), []
    room = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        rows, wanted = hidden[start : start + size], targets[start : start + size]
        logits = torch.mm(rows, weight.T, out=room[: len(rows)])
        loss, (figures,) = cross_entropy.forward(logits, wanted)
        losses.append(loss)
        if differentiated:
            cross_entropy.differentiate(*logits.shape, logits, wanted, figures, 1.0, logits)
        if d_hidden is not None:
            torch.mm(logits, weight, out=d_hidden[start : start + size])
        if d_weight is not None and dtype == torch.float32:
            d_weight.addmm_(logits.T, rows)
        elif d_weight is not None:
            d_weight.add_(logits.T @ rows)
    return torch.stack(losses).sum(), (d_hidden, d_weight)


def backward(upstream: Sequence[Tensor], kept: Sequence[Tensor | None], *_: Any) -> list[Tensor | None]:
    return [None if gradient is None else gradient * upstream[0] for gradient in kept]


def _product_type(weight: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
