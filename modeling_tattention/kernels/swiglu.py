"""silu(gate) ⊙ up. An item of work is one set of lanes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modeling_tattention.kernels.functions import decay
from modeling_tattention.kernels.lanes import LANES, Lanes, if_less, load, store
from modeling_tattention.kernels.launch import FLOATS, Loop, part, repays_a_launch


def takes(gate: Tensor, up: Tensor) -> bool:
    return repays_a_launch(gate) and gate.dtype == up.dtype in FLOATS and gate.shape == up.shape


def forward(gate: Tensor, up: Tensor) -> tuple[Tensor, tuple[()]]:
    output = gate.new_empty(gate.shape)
    _forward(math.ceil(gate.numel() / LANES), LANES, gate.reshape(-1), up.reshape(-1), output.view(-1))
    return output, ()


def backward(upstream: Sequence[Tensor], kept: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _backward(math.ceil(gate.numel() / LANES), LANES, *(x.reshape(-1) for x in (upstream[0], gate, up, d_gate, d_up)))
    return d_gate, d_up


@part
def _sigmoid(x: Lanes) -> Lanes:
    small = decay(-abs(x))
    return if_less(x, 0, small, 1) / (1 + small)


@Loop
def _forward(start: int, stop: int, gate: Any, up: Any, output: Any) -> None:
    for i in range(start * LANES, stop * LANES, LANES):
        n = len(gate) - i
        x = load(gate, (i,), n)
        store(output, (i,), n, x * _sigmoid(x) * load(up, (i,), n))


@Loop
def _backward(start: int, stop: int, d_output: Any, gate: Any, up: Any, d_gate: Any, d_up: Any) -> None:
    for i in range(start * LANES, stop * LANES, LANES):
        n = len(gate) - i
        x = load(gate, (i,), n)
        sigmoid = _sigmoid(x)
        grad = load(d_output, (i,), n) * sigmoid
        store(d_gate, (i,), n, grad * load(up, (i,), n) * (1 + x * (1 - sigmoid)))
        store(d_up, (i,), n, grad * x)
