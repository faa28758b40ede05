"""RMSNorm with a quicker training step on a CPU, where PyTorch fuses LayerNorm but not RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import can_fuse, needs_plain_backward, plain_gradients


class RMSNorm(nn.RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips the branch only for this test alone
            if torch.is_grad_enabled() and can_fuse() and _are_plain(x, weight) and self.eps is not None:
                return _Norm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


def _are_plain(x: Tensor, weight: Tensor) -> bool:
    if type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        return False
    return x.is_cpu and x.dtype == weight.dtype and x.element_size() >= 4 and x.shape[-1:] == weight.shape


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.eps = eps
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        if needs_plain_backward([upstream]):
            return *plain_gradients(lambda x, w: F.rms_norm(x, w.shape, w, ctx.eps), (x, weight), upstream), None
        # LayerNorm's kernel, told that each mean is 0. It still subtracts the gradient of that mean, which is put back.
        wanted = [True, ctx.needs_input_grad[1], False]
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale.contiguous(), weight, None, wanted
        )
        with torch.autocast("cpu", enabled=False):
            return x_grad.add_((upstream @ weight)[..., None] * scale, alpha=1 / len(weight)), weight_grad, None
