"""RMSNorm. An item of work is a row, or in the backward pass a block of rows with a weight gradient of its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.lanes import LANES, full, load, store, total
from modeling_tattention.kernels.launch import FLOATS, Loop

BLOCK = 64


def takes(x: Tensor, weight: Tensor, eps: float) -> bool:
    return x.numel() > 0 and x.dtype == weight.dtype in FLOATS and weight.ndim == 1 and x.shape[-1:] == weight.shape


def forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, tuple[()]]:
    output, width = x.new_empty(x.shape), weight.numel()
    _forward(x.numel() // width, width, x.reshape(-1), weight, float(eps), output.view(-1))
    return output, ()


def backward(upstream: Sequence[Tensor], kept: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    width = len(weight)
    blocks = math.ceil(x.numel() / width / BLOCK)
    d_x, d_weight = x.new_empty(x.shape), x.new_zeros(blocks, width, dtype=torch.float32)
    _backward(blocks, BLOCK * width, upstream[0].reshape(-1), x.reshape(-1), weight, float(eps), d_x.view(-1), d_weight)
    return d_x, d_weight.sum(0)


@Loop
def _forward(start: int, stop: int, x: Any, weight: Any, eps: float, output: Any) -> None:
    width = len(weight)
    for row in range(start * width, stop * width, width):
        squares = full(0)
        for c in range(0, width, LANES):
            value = load(x, (row + c,), width - c)
            squares += value * value
        scale = 1 / math.sqrt(total(squares) / width + eps)
        for c in range(0, width, LANES):
            n = width - c
            store(output, (row + c,), n, load(x, (row + c,), n) * scale * load(weight, (c,), n))


@Loop
def _backward(start: int, stop: int, d_y: Any, x: Any, weight: Any, eps: float, d_x: Any, d_weight: Any) -> None:
    width = len(weight)
    for block in range(start, stop):
        for row in range(block * BLOCK * width, min(len(x), (block + 1) * BLOCK * width), width):
            squares = along = full(0)
            for c in range(0, width, LANES):
                n = width - c
                value = load(x, (row + c,), n)
                squares += value * value
                along += value * load(d_y, (row + c,), n) * load(weight, (c,), n)
            scale = 1 / math.sqrt(total(squares) / width + eps)
            pull = total(along) * scale / width
            for c in range(0, width, LANES):
                n = width - c
                unit, grad = load(x, (row + c,), n) * scale, load(d_y, (row + c,), n)
                store(d_x, (row + c,), n, (grad * load(weight, (c,), n) - unit * pull) * scale)
                store(d_weight, (block, c), n, load(d_weight, (block, c), n) + grad * unit)
