"""Rotary and sinusoidal positions. Tables are computed from the positions, so no buffer can go stale or be cast."""

import torch
from torch import Tensor

from .dispatch import has_kernel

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


@has_kernel("rotation")
def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Turns channels i and i + width/2 of `heads` [batch, time, heads, width] by angle i, as Llama pairs them."""
    cos, sin = table.unsqueeze(-2).unbind()
    first, second = heads.chunk(2, dim=-1)
    turned = (torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin))
    return torch.cat(turned, dim=-1).to(heads.dtype)
