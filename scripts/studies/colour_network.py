"""A CNN of 1,590 weights, trained for several seeds at once, since one alone is bound by the overhead of each call.

    convolution 2 × 2, stride 2, to 12 channels; ReLU; the same to 16; ReLU; the mean of each quadrant; linear

Kernels do not overlap, so with the pixels in the right order each layer is one batched matrix product.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = ((4 * 3, 12), (4 * 12, 16), (4 * 16, 10))  # inputs and outputs
SIZE_MULTIPLE = 8


def in_patch_order(images: Tensor) -> Tensor:
    """[images, size, size, 3] → [images, pixels, 3]: by quadrant, then 4 × 4 cell, then 2 × 2 patch, then pixel."""
    side = (2, images.shape[1] // SIZE_MULTIPLE, 2, 2)
    return images.reshape(-1, *side, *side, 3).permute(0, 1, 5, 2, 6, 3, 7, 4, 8, 9).flatten(1, -2)


class Networks(nn.Module):
    """One independent network for each seed, started as torch starts a convolution."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        # Not the seed itself, from which a random transform draws its matrix.
        self.generators = [torch.Generator().manual_seed(2**31 + seed) for seed in seeds]
        self.weights = nn.ParameterList([self._uniform(inputs, outputs, inputs) for inputs, outputs in LAYERS])
        self.biases = nn.ParameterList([self._uniform(1, outputs, inputs) for inputs, outputs in LAYERS])

    def _uniform(self, rows: int, columns: int, fan_in: int) -> Tensor:
        draws = torch.stack([torch.rand(rows, columns, generator=generator) for generator in self.generators])
        return (2 * draws - 1) / math.sqrt(fan_in)

    def forward(self, images: Tensor) -> Tensor:
        """[networks, images, pixels in patch order, 3] → logits, [networks, images, classes]."""
        quadrants = self._layer(1, self._layer(0, images).relu_()).relu_()
        return self._layer(2, quadrants.view(*images.shape[:2], 4, -1, quadrants.shape[-1]).mean(3))

    def _layer(self, index: int, inputs: Tensor) -> Tensor:
        weight = self.weights[index]
        return torch.baddbmm(self.biases[index], inputs.reshape(len(weight), -1, weight.shape[1]), weight)

    def fit(self, images: Tensor, labels: Tensor, epochs: int, batch: int, rate: float) -> None:
        """Adam with linear decay, on the first `len(labels)` of each network's images, in an order of its own."""
        optimizer = torch.optim.Adam(self.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * math.ceil(len(labels) / batch))
        first_rows = torch.arange(len(images), device=images.device)[:, None] * images.shape[1]
        for _ in range(epochs):
            orders = torch.stack([torch.randperm(len(labels), generator=generator) for generator in self.generators])
            for chosen in orders.to(images.device).split(batch, dim=1):
                inputs = images.flatten(0, 1).index_select(0, (first_rows + chosen).flatten())
                logits = self(inputs.unflatten(0, chosen.shape))
                loss = F.cross_entropy(logits.flatten(0, 1), labels[chosen].flatten(), reduction="sum")
                optimizer.zero_grad()
                (loss / chosen.shape[1]).backward()
                optimizer.step()
                schedule.step()

    @torch.no_grad()
    def accuracies(self, images: Tensor, labels: Tensor) -> list[float]:
        guesses = torch.cat([self(part).argmax(-1) for part in images.split(256, dim=1)], dim=1)
        return (guesses == labels).double().mean(1).tolist()
