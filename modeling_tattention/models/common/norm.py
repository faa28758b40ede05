"""RMSNorm, which PyTorch does not fuse on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import has_kernel


@has_kernel("norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


class RMSNorm(nn.RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the branch only for this test alone
            if type(x) is Tensor and weight is not None and self.eps is not None:
                return rms_norm(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)
