"""Weighted sums of a table's rows. An item of work is a sum; the backward pass is one item, as sums share rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.lanes import LANES, full, load, store, total
from modeling_tattention.kernels.launch import Loop, repays_a_launch


def takes(table: Tensor, weights: Tensor, ids: Tensor) -> bool:
    is_typed = table.dtype == weights.dtype == torch.float32 and ids.dtype == torch.int64
    if not (is_typed and table.ndim == 2 and weights.shape == ids.shape and ids.ndim > 0 and repays_a_launch(weights)):
        return False
    return 0 <= int(ids.min()) <= int(ids.max()) < len(table)


def forward(table: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, tuple[()]]:
    count, width = ids.shape[-1], table.shape[1]
    sums = table.new_empty(*ids.shape[:-1], width)
    _forward(
        ids.numel() // count,
        count * width,
        table,
        weights.reshape(-1, count),
        ids.reshape(-1, count),
        sums.view(-1, width),
    )
    return sums, ()


def backward(
    upstream: Sequence[Tensor], kept: Any, table: Tensor, weights: Tensor, ids: Tensor
) -> tuple[Tensor, Tensor]:
    d_table, d_weights = table.new_zeros(table.shape), weights.new_empty(weights.shape)
    d_sums, weights, ids = (x.reshape(-1, x.shape[-1]) for x in (upstream[0], weights, ids))
    _backward(1, 1, d_sums, table, weights, ids, d_table, d_weights.view(ids.shape))
    return d_table, d_weights


@Loop
def _forward(start: int, stop: int, table: Any, weights: Any, ids: Any, sums: Any) -> None:
    width = table.shape[1]
    for i in range(start, stop):
        for c in range(0, width, LANES):
            result = full(0)
            for k in range(ids.shape[1]):
                result += weights[i, k] * load(table, (ids[i, k], c), width - c)
            store(sums, (i, c), width - c, result)


@Loop
def _backward(_: int, __: int, d_sums: Any, table: Any, weights: Any, ids: Any, d_table: Any, d_weights: Any) -> None:
    width = table.shape[1]
    for i in range(len(ids)):
        for k in range(ids.shape[1]):
            products = full(0)
            for c in range(0, width, LANES):
                n, place = width - c, (ids[i, k], c)
                gradient = load(d_sums, (i, c), n)
                products += gradient * load(table, place, n)
                store(d_table, place, n, load(d_table, place, n) + weights[i, k] * gradient)
            d_weights[i, k] = total(products)
