"""Rotary and sinusoidal positions. Tables are computed from the positions, so no buffer can go stale or be cast."""

import torch
import torch.nn.functional as F
from torch import Tensor

SINUSOID_BASE = 10_000.0


def position_table(position_ids: Tensor, width: int, base: float, dtype: torch.dtype) -> Tensor:
    """Cosines and sines of position · base^(-2i / width): [2, *position_ids.shape, width / 2], in at least fp32."""
    exact = torch.promote_types(dtype, torch.float32)
    frequencies = 1.0 / base ** (torch.arange(0, width, 2, dtype=exact, device=position_ids.device) / width)
    angles = position_ids[..., None].to(exact) * frequencies
    return torch.stack((angles.cos(), angles.sin()))


def sinusoidal_positions(position_ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """[batch, time, width]. Divided by √width: the original Transformer scales the tokens up by that instead."""
    cos, sin = position_table(position_ids, width, SINUSOID_BASE, dtype)
    return (torch.stack((sin, cos), dim=-1).flatten(-2)[..., :width] * width**-0.5).to(dtype)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Turns channels i and i + width/2 of `heads` [batch, time, heads, width] by angle i, as Llama pairs them."""
    cos, sin = table.unsqueeze(-2).unbind()
    first, second = heads.chunk(2, dim=-1)
    turned = (torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin))
    return torch.cat(turned, dim=-1).to(heads.dtype)


def step_turns(table: Tensor) -> tuple[Tensor, Tensor]:
    """One token's rotary table as the two factors of `rotate_step`, each [batch or 1, 3, 1, 1, width]."""
    cos, sin = table.unbind()
    turns = torch.stack((torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)))
    turns = F.pad(turns.expand(-1, -1, 2, -1), (0, 0, 0, 1))[:, :, :, None, None]
    turns[0, :, 2] = 1
    return turns[0], turns[1]


def rotate_step(roles: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    """`rotate` for the q and k of one token's q, k and v, [batch, 3, heads, 1, width], in three calls."""
    return torch.addcmul(roles * turns[0], roles.roll(roles.shape[-1] // 2, -1), turns[1])


def rotate_reference(heads: Tensor, position_ids: Tensor, base: float) -> Tensor:
    width = heads.shape[-1]
    frequencies = torch.tensor([base ** (-2 * i / width) for i in range(width // 2)], dtype=heads.dtype)
    angles = position_ids[..., None, None] * frequencies
    turned = torch.complex(heads[..., : width // 2], heads[..., width // 2 :]) * torch.exp(1j * angles)
    return torch.cat((turned.real, turned.imag), dim=-1)
