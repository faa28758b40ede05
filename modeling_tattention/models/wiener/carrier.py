"""Wiener scores around a carrier, which contain the dot product as a limit. A converted model has them.

The carrier b is a chirp, with |B|² = eps at every frequency. The circular filter is taken between b + a·q and b + c·k,
for small gains a and c. With P = |B + c·K|², ρ = (P − eps) / (P + eps), and m as in features.py,

    score = −(2·eps / ac) · ‖v − δ‖² = −Σ m · (1 − ρ²) · |a·Q − c·K|² / 2ac

Its term −Σ m · |a·Q|² / 2ac is the same for every key, and the softmax ignores it. The rest is φ(q)·ψ(k) for

    φ(q) = [ |Q|²,             Q,               1                          ]
    ψ(k) = [ m·ρ² · a / 2c,    m·(1 − ρ²)·K,    −Σ m·(1 − ρ²)·|K|² · c / 2a ]

ρ is of the order of c, so as c vanishes only q·k is left. In this form no large terms cancel, so 16 bits suffice.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.utils.generic import maybe_autocast
from transformers.utils.import_utils import is_tracing

from ..common.operations import at_least_fp32
from .features import frequency_shares, spectrum
from .scores import WienerScores


class CarrierScores(WienerScores):
    """Each head learns a factor on both of the config's gains, which conversion sets to undo the size of its q and k.

    The gains stay outside the matrices, so a learning rate that suits the original model suits these too.
    """

    def __init__(self, config: PreTrainedConfig, causal: bool) -> None:
        super().__init__(config, causal)
        self.initial_scale = self.width**0.5  # the limit is q·k itself, as T5 has it
        self.log_query_gain = nn.Parameter(torch.zeros(self.num_heads))
        self.log_key_gain = nn.Parameter(torch.zeros(self.num_heads))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.zeros_(self.log_query_gain)
        init.zeros_(self.log_key_gain)

    def gains(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a and c, [heads, 1] each."""
        learned = self.log_query_gain, self.log_key_gain
        a, c = (x.to(like.dtype).exp()[:, None] * y for x, y in zip(learned, self.config.wiener_carrier, strict=True))
        return a, c

    def keys(self, key: Tensor, position_ids: Tensor | None = None) -> Tensor:
        rows = at_least_fp32(key.transpose(1, 2))
        with maybe_autocast(key.device.type, enabled=False):
            (a, c), (twice_carrier, shares) = self.gains(rows), _constants(self.width, self.eps, rows)
            shares, ratio = shares * self._scale(rows)[:, None], a / c
            real, imaginary = spectrum(rows, self.width).unbind(-2)
            power = real * real + imaginary * imaginary
            excess = c * (c * power + real * twice_carrier[0] + imaginary * twice_carrier[1])  # P − eps
            lost = shares * (excess / (excess + 2 * self.eps)).square()
            kept = shares - lost
            constant = (kept * power).sum(-1, keepdim=True) * (-0.5 / ratio)
            return self._joined([lost * (0.5 * ratio), kept * real, kept * imaginary, constant], None, key)


def _constants(width: int, eps: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns 2·B as [real and imaginary part, frequencies], and m."""
    return (_build_constants if is_tracing(like) else _cached_constants)(width, eps, like.dtype, like.device)


def _build_constants(width: int, eps: float, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = torch.arange(width // 2 + 1, device=device)
    phases = (frequencies * frequencies % width).to(dtype) * (2 * math.pi / width)  # real where a real signal's must be
    return torch.stack((phases.cos(), phases.sin())) * (2 * eps**0.5), frequency_shares(width, phases)


@lru_cache(maxsize=32)
def _cached_constants(width: int, eps: float, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # or constants first needed for inference could never be trained through
        return _build_constants(width, eps, dtype, device)
