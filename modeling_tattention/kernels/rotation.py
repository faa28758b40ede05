"""Rotary positions. An item of work is a token. The backward pass is the opposite turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.lanes import LANES, load, store
from modeling_tattention.kernels.launch import FLOATS, Loop


def fits_table(table: Tensor, batch: int, length: int) -> bool:
    is_constant = table.dtype == torch.float32 and not table.requires_grad and table.numel() > 0
    return is_constant and table.shape[:-1] in ((2, 1, length), (2, batch, length))


def takes(heads: Tensor, table: Tensor) -> bool:
    is_shaped = heads.ndim == 4 and fits_table(table, *heads.shape[:2]) and heads.shape[-1] == 2 * table.shape[-1]
    return is_shaped and heads.dtype in FLOATS


def forward(heads: Tensor, table: Tensor) -> tuple[Tensor, tuple[()]]:
    return _turned(heads, table, 1), ()


def backward(upstream: Sequence[Tensor], kept: Any, heads: Tensor, table: Tensor) -> tuple[Tensor]:
    return (_turned(upstream[0], table, -1),)


def _turned(heads: Tensor, table: Tensor, sign: int) -> Tensor:
    batch, length, count, width = heads.shape
    output = heads.new_empty(heads.shape)
    _turn(batch * length, count * width, heads, table, sign, output)
    return output


@Loop
def _turn(start: int, stop: int, heads: Any, table: Any, sign: int, output: Any) -> None:
    half = table.shape[-1]
    for token in range(start, stop):
        b, t = divmod(token, heads.shape[1])
        row = min(b, table.shape[1] - 1)
        for h in range(heads.shape[2]):
            for i in range(0, half, LANES):
                n = half - i
                cos, sin = load(table, (0, row, t, i), n), sign * load(table, (1, row, t, i), n)
                x, y = load(heads, (b, t, h, i), n), load(heads, (b, t, h, half + i), n)
                store(output, (b, t, h, i), n, x * cos - y * sin)
                store(output, (b, t, h, half + i), n, y * cos + x * sin)
