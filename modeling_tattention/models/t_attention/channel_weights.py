"""Per-channel weights: the temporal kernel, the gate and path, and the learned functions that stand in for Q, K, V."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ..common.dispatch import has_kernel
from ..common.starting import start_if_alone
from .bases import BasisSettings
from .projection import function_projection
from .temporal import apply_kernel, temporal_taps

# Per-channel weights need about five times the learning rate of a matrix. Adam's step does not depend on a weight's
# scale, so storing a fifth of each and multiplying in use gives them that under one rate. Checkpoints depend on it.
CHANNEL_SCALE = 5.0
KERNEL_NOISE = 0.2


def in_use(weight: Tensor) -> Tensor:
    """A stored per-channel weight at its true scale, in at least fp32: bases and kernels are too rough in 16 bits."""
    return (weight if weight.element_size() >= 4 else weight.float()) * CHANNEL_SCALE


def weights_by_role(
    slope: Tensor, bias: Tensor, coefficients: Tensor, gain: Tensor
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each role's slope, bias and coefficients in use. The last role is the value, which takes the gain."""
    gains = F.pad(in_use(gain)[None], (0, 0, len(slope) - 1, 0), value=1.0)
    every_role = in_use(torch.cat((slope[None], bias[None], coefficients))) * gains
    return [(own[0], own[1], own[2:]) for own in every_role.unbind(1)]


@has_kernel("temporal")
def filter_in_time(
    inputs: Tensor,
    history: Tensor | None,
    is_real: Tensor | None,
    reach: Tensor | None,
    weight: Tensor,
    mixed: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    """Σ_s weight_s ⊙ x_{t-s}, plus mixed ⊙ (1 + gate ⊙ x_t) if those are given, in at least fp32.

    The first four arguments are `temporal_taps`'s. weight [kernel_size, channels] and gate [channels] are as stored.
    """
    result = apply_kernel(temporal_taps(inputs, len(weight), history, is_real, reach), in_use(weight))
    return result if mixed is None or gate is None else torch.addcmul(result + mixed, mixed, in_use(gate) * inputs)


class GateAndPath(nn.Module):
    """y ⊙ (1 + g ⊙ x_t) + Σ_s w_s ⊙ x_{t-s}, for a mixer's input x and output y. It starts as y.

    The gate lets a token choose what it takes from attention, and the path spares attention the last few tokens.
    """

    def __init__(self, kernel_size: int, channels: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(channels))
        self.path = nn.Parameter(torch.empty(kernel_size, channels))
        start_if_alone(self)

    def reset_parameters(self) -> None:
        init.zeros_(self.gate)
        init.zeros_(self.path)

    def forward(self, mixed: Tensor, inputs: Tensor, *layout: Any) -> Tensor:
        history, is_real, reach = layout
        return filter_in_time(inputs, history, is_real, reach, self.path, mixed, self.gate).to(inputs.dtype)


class TemporalKernel(nn.Module):
    """z_t = Σ_s w_s ⊙ x_{t-s}, once for each role ("q", "k", "v")."""

    def __init__(self, roles: str, kernel_size: int, channels: int) -> None:
        super().__init__()
        self.roles = roles
        self.weight = nn.Parameter(torch.empty(kernel_size, len(roles), channels))
        start_if_alone(self)

    def reset_parameters(self) -> None:
        # Keys start on the previous token and the rest on the current one: an induction head in a single layer.
        start = KERNEL_NOISE * torch.randn(self.weight.shape, device=self.weight.device)
        for index, role in enumerate(self.roles):
            start[1 if role == "k" and len(start) > 1 else 0, index] += 1
        init.copy_(self.weight, start / CHANNEL_SCALE)

    def forward(self, taps: Sequence[Tensor], roles: str) -> list[Tensor]:
        """One [batch, time, channels] tensor, in at least fp32, for each of `roles`."""
        weights = in_use(self.weight).unbind(1)
        return [apply_kernel(taps, weights[self.roles.index(role)]) for role in roles]

    def extra_repr(self) -> str:
        return f"roles={self.roles}, kernel_size={self.weight.shape[0]}, channels={self.weight.shape[2]}"


class FunctionProjection(nn.Module):
    """f(z) = g ⊙ z + b + Σ_k c_k ⊙ φ_k(z), once for each role; the value is also multiplied by the output gain.

    The gain belongs after the attention, but it commutes with it, and folding it into the value's weights saves a pass
    over the output.
    """

    def __init__(self, roles: str, basis: BasisSettings, channels: int, initial_gain: float) -> None:
        super().__init__()
        self.roles, self.basis, self.initial_gain = roles, basis, initial_gain
        self.slope = nn.Parameter(torch.empty(len(roles), channels))
        self.bias = nn.Parameter(torch.empty(len(roles), channels))
        self.coefficients = nn.Parameter(torch.empty(basis.size, len(roles), channels))
        self.gain = nn.Parameter(torch.empty(channels))
        start_if_alone(self)

    def reset_parameters(self) -> None:
        init.constant_(self.slope, 1 / CHANNEL_SCALE)
        init.zeros_(self.bias)
        init.zeros_(self.coefficients)
        init.constant_(self.gain, self.initial_gain / CHANNEL_SCALE)

    def forward(self, inputs: Sequence[Tensor], roles: str) -> list[Tensor]:
        """`inputs` and the results hold one [batch, time, channels] tensor for each of `roles`."""
        weights = weights_by_role(self.slope, self.bias, self.coefficients, self.gain)
        return [
            function_projection(z, *weights[self.roles.index(role)], self.basis)
            for z, role in zip(inputs, roles, strict=True)
        ]

    def extra_repr(self) -> str:
        return f"roles={self.roles}, basis={self.basis.name}, num_basis={self.basis.size}, channels={len(self.gain)}"
