"""Shampoo's step for matrices. A GPU waits for each operator call, so many matrices share every call."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd

EARLY_STEPS = 20  # in which the gradients change quickly
COVARIANCE_DECAY, COVARIANCE_EVERY, DAMPING = 0.9, 2, 1e-3
# Without gradients, a covariance fades into subnormal numbers, whose rounding gives it negative eigenvalues.
LEAST_VARIANCE = 1e-30
FUSED_DEVICES = ("cpu", "cuda", "mps", "meta")  # on the last, calls can be counted without a GPU
# The most weights in a bundle. On a CPU it should stay in the cache, and on a GPU its copies should cost little memory.
CPU_BUNDLE, GPU_BUNDLE = 1 << 20, 1 << 25
LEAST_SCALED, ROOT_TOLERANCE = 0.1, 1e-6  # see `root_by_iteration`

State = dict[str, Any]


class _Stack(NamedTuple):
    """The matrices of one shape, as slices of their bundle's tensors."""

    shape: tuple[int, int, int]  # [matrices, outputs, inputs]
    entries: slice  # of the flat momentum
    covariance: Tensor  # [matrices, side, side]
    root: Tensor
    sizes: Tensor  # of the update's columns: [matrices, outputs, 1] if it is tall, else [matrices, 1, inputs]


class Bundle:
    """Matrices with the same shorter side, dtype, device and number of steps, sorted by shape.

    Their states become views of the bundle's tensors, so the optimizer still saves a state for each weight.
    """

    def __init__(self, weights: Sequence[Tensor], states: Sequence[State]) -> None:
        self.weights, self.states, self.side = list(weights), list(states), min(weights[0].shape)
        self.covariance, self.root = (
            self._joined(name).view(-1, self.side, self.side) for name in ("covariance", "root")
        )
        self.momentum = None if _is_sharded(weights[0]) else self._joined("momentum")
        # An update is as large as an orthogonal matrix with Muon's scale.
        shrinking = [self.root.new_full([max(w.shape)], math.sqrt(w.shape[1] / self.side)) for w in weights]
        self.shrinking = torch.cat(shrinking).to(torch.promote_types(self.root.dtype, torch.float32))
        self.sizes, self.stacks = torch.empty_like(self.shrinking), []
        first = entry = 0
        for (outputs, inputs), same in groupby(weight.shape for weight in weights):
            count = len(list(same))
            own, entries = slice(first, first + count), slice(entry, entry + count * outputs * inputs)
            sizes = self.sizes[entries.start // self.side : entries.stop // self.side]
            sizes = sizes.view(count, -1, 1) if outputs > inputs else sizes.view(count, 1, -1)
            self.stacks.append(_Stack((count, outputs, inputs), entries, self.covariance[own], self.root[own], sizes))
            first, entry = own.stop, entries.stop

    def _joined(self, name: str) -> Tensor:
        flat = torch.cat([state[name].flatten() for state in self.states])
        for state, part in zip(self.states, flat.split([state[name].numel() for state in self.states]), strict=True):
            state[name] = part.view(state[name].shape)
        return flat

    def holds(self, states: Sequence[State]) -> bool:
        """Whether these are its states, and nothing has loaded or moved them since."""
        return len(states) == len(self.states) and all(
            state is own and state["root"]._base is self.root._base
            for state, own in zip(states, self.states, strict=True)
        )

    def step(self, rate: float, beta: float, weight_decay: float) -> None:
        step, ahead = self.states[0]["step"], self._nesterov_momentum(beta)
        momenta = [ahead[stack.entries].view(stack.shape) for stack in self.stacks]
        if step <= EARLY_STEPS or step % COVARIANCE_EVERY == 0:
            with _without_tf32():
                for stack, momentum in zip(self.stacks, momenta, strict=True):
                    wide = momentum.mT if _is_tall(momentum) else momentum
                    stack.covariance.baddbmm_(wide, wide.mT, beta=COVARIANCE_DECAY)
        if step <= 4 or step % steps_between_roots(self.side) == 0:
            self.root.copy_(inverse_root(self.covariance))
        updates = [
            torch.bmm(momentum, stack.root) if _is_tall(momentum) else torch.bmm(stack.root, momentum)
            for stack, momentum in zip(self.stacks, momenta, strict=True)
        ]
        for stack, update in zip(self.stacks, updates, strict=True):
            _measure_columns(update, stack.sizes)
        self.sizes.mul_(self.shrinking).add_(1e-15)
        scaled = [one for stack, update in zip(self.stacks, updates, strict=True) for one in update.div_(stack.sizes)]
        self._descend(scaled, rate, weight_decay)

    def _nesterov_momentum(self, beta: float) -> Tensor:
        """Returns it for all matrices, flat. Under FSDP2, each rank keeps its share of the momentum."""
        gradients: list[Any] = [weight.grad for weight in self.weights]
        if self.momentum is None:
            pairs = zip(gradients, self.states, strict=True)
            shares = [gradient.lerp(state["momentum"].lerp_(gradient, 1 - beta), beta) for gradient, state in pairs]
            return torch.cat([share.full_tensor().flatten() for share in shares])
        flat = torch.cat([gradient.flatten() for gradient in gradients]) if gradients[1:] else gradients[0].flatten()
        self.momentum.lerp_(flat, 1 - beta)
        return flat.lerp_(self.momentum, beta) if gradients[1:] else flat.lerp(self.momentum, beta)

    def _descend(self, updates: list[Tensor], rate: float, weight_decay: float) -> None:
        """Plain SGD on the updates is the decay and the step. Its fused form is one call, on MPS too."""
        first = self.weights[0]
        if is_sharded := _is_sharded(first):
            updates = list(map(_sharded_like, self.weights, updates))
        is_plain = not is_sharded and first.element_size() >= 4 and all(w.is_contiguous() for w in self.weights)
        options: Any = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
        options["fused"] = is_plain and first.device.type in FUSED_DEVICES and not first.is_meta  # which lacks this one
        options["foreach"] = not options["fused"]
        sgd(self.weights, updates, [None] * len(updates), lr=rate, weight_decay=weight_decay, **options)
        torch.autograd.graph.increment_version(self.weights)  # which the fused form does not do


def bundled(weights: Sequence[Tensor], states: dict[Tensor, State]) -> Iterator[list[Tensor]]:
    """Divides the matrices into those that can share a bundle."""
    alike: dict[Any, list[Tensor]] = {}
    for weight in sorted(weights, key=lambda weight: weight.shape):
        key = min(weight.shape), weight.dtype, weight.device, type(weight), states[weight]["step"]
        alike.setdefault(key, []).append(weight)
    for same in alike.values():
        most, start, total = CPU_BUNDLE if is_on_host(same[0]) else GPU_BUNDLE, 0, 0
        for index, weight in enumerate(same):
            if total and total + weight.numel() > most:
                yield same[start:index]
                start, total = index, 0
            total += weight.numel()
        yield same[start:]


def steps_between_roots(side: int) -> int:
    """Grows with the side, so that the roots' cost grows as a step's does."""
    return max(EARLY_STEPS, side // 10)


def is_on_host(tensor: Tensor) -> bool:
    """Whether operator calls on it, and reading its values, cost no waiting."""
    return tensor.is_cpu


def inverse_root(covariance: Tensor) -> Tensor:
    """Returns (C + δI)^(-1/2) for each of [matrices, side, side], up to a factor.

    A gradient that is not finite leaves weights that are not, as under any optimizer.
    """
    matrices = covariance.float()
    variances = matrices.diagonal(dim1=1, dim2=2).mean(1).clamp_(min=LEAST_VARIANCE)
    matrices = (matrices / variances.view(-1, 1, 1)).nan_to_num_(0, 0, 0)
    # Rounded to 16 bits, a covariance has negative eigenvalues beyond the damping, and the iteration would diverge.
    if not is_on_host(covariance) and covariance.element_size() >= 4:
        return root_by_iteration(matrices)
    values, vectors = torch.linalg.eigh(matrices.cpu() if matrices.is_mps else matrices)
    return vectors * (values[:, None].clamp(min=0) + DAMPING).rsqrt() @ vectors.mT


def root_by_iteration(matrices: Tensor) -> Tensor:
    """Takes coupled Newton-Schulz steps on matrices whose diagonals have a mean of 1.

    `eigh` makes the host wait for its error code, and MPS lacks it. Here, the number of steps follows from the side.
    Y → A^(1/2) and Z → A^(-1/2), while the square roots of ZY's eigenvalues rise from [low, 1] to 1. Each step first
    stretches that range (Chen and Chow's scaling), but sends no value near 0, where it would lose its digits.
    """
    side = matrices.shape[-1]
    identity = torch.eye(side, device=matrices.device).expand_as(matrices)
    largest = 1.01 * (side + DAMPING)  # the trace bounds the eigenvalues
    y, z, low = (
        identity.add(matrices, alpha=1 / DAMPING).mul_(DAMPING / largest),
        identity,
        math.sqrt(DAMPING / largest),
    )
    with _without_tf32():
        while 1 - low > ROOT_TOLERANCE:
            least = max(low, LEAST_SCALED)
            stretch = math.sqrt(3 / (1 + least + least**2))
            factor = torch.baddbmm(identity, z, y, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
            y, z, low = torch.bmm(y, factor), torch.bmm(factor, z), 1.5 * stretch * low - 0.5 * (stretch * low) ** 3
    return z


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its ten bits would not resolve the damping."""
    products = torch.backends.cuda.matmul
    if is_rounding := products.fp32_precision == "tf32":
        products.fp32_precision = "ieee"
    try:
        yield
    finally:
        if is_rounding:  # where it only followed torch's general setting, it must go on following that
            products.fp32_precision = "none"
            if products.fp32_precision != "tf32":
                products.fp32_precision = "tf32"


def _measure_columns(update: Tensor, sizes: Tensor) -> None:
    """Writes the norms along the shorter side into `sizes`."""
    if is_on_host(update) and not _is_tall(update):  # where a norm across rows is not vectorised
        torch.sum(update.to(sizes.dtype).square(), 1, keepdim=True, out=sizes).sqrt_()
    else:
        torch.linalg.vector_norm(update, dim=1 + _is_tall(update), keepdim=True, dtype=sizes.dtype, out=sizes)


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]


def _is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "full_tensor")


def _sharded_like(weight: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
