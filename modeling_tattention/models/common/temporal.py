"""The layers that read each token's last few predecessors: the temporal kernel, the gate and path, and n-grams.

The "taps" of a sequence are the list [x_t, x_{t-1}, …], where t-s counts only real tokens of the same document. A
"temporal kernel" is a convolution over them; it has nothing to do with the compiled kernels of the `kernels` folder.
The argument `layout` is always (history, is_real, reach), which tell `temporal_taps` where to find the taps.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .operations import at_least_fp32, call_with_adapters, has_kernel, is_on_host, weighted_sum
from .pretrained import init_if_standalone

# Per-channel weights need about five times the learning rate of a matrix. Adam's step does not depend on a weight's
# scale, so storing a fifth of each and multiplying in use gives them that under one rate. Checkpoints depend on it.
CHANNEL_SCALE = 5.0
KERNEL_NOISE = 0.2
SHORTEST_CONVOLUTION = 32  # tokens; for fewer, the taps are cheaper than setting a convolution up

# Checkpoints depend on this hash of n-grams. Every product fits in 63 bits.
PRIME, STRIDE, SCATTER = 2**31 - 1, 1_000_003, 48_271
# A row's owner is the key of the n-gram that it serves, or one of these. Only stored models have rows that serve any.
ANY, NONE, UNCOUNTED = -1, -2, -3
MOST_ROWS, ROWS_PER_NGRAM = 65_536, 3


def temporal_taps(
    inputs: Tensor,
    kernel_size: int,
    history: Tensor | None = None,
    is_real: Tensor | None = None,
    reach: Tensor | None = None,
) -> list[Tensor]:
    """Returns the `kernel_size` taps of `inputs`, each [batch, time, channels]. Those of padding mean nothing.

    history: [batch, kernel_size - 1, channels], the last real inputs before these, oldest first; None for zeros.
    is_real: [batch, time], False on padding; None if there is none.
    reach: [batch, time], how many earlier tokens belong to each token's document; None for all of them.
    """
    past = kernel_size - 1
    if past == 0:
        return [inputs]
    if is_real is not None:
        timeline = _close_gaps(inputs, past, history, is_real)
        own_slot = past + (is_real.cumsum(1) - 1).clamp(min=0)
        earlier = [_take_steps(timeline, own_slot - lag) for lag in range(1, kernel_size)]
    elif torch.compiler.is_compiling() or is_on_host(inputs):
        timeline = _prepend(inputs, past, history)
        earlier = [timeline[:, past - lag : -lag] for lag in range(1, kernel_size)]
    else:  # the same views, whose backward pass takes fewer calls
        inputs, *earlier = _prepend(inputs, past, history).unfold(1, kernel_size, 1).unbind(-1)[::-1]
    if reach is not None:
        earlier = [torch.where(reach[..., None] >= lag, tap, 0) for lag, tap in enumerate(earlier, start=1)]
    return [inputs, *earlier]


def apply_kernels(taps: Sequence[Tensor], weight: Tensor) -> Tensor:
    """Σ_s weight_s ⊙ taps_s for each role of weight [kernel_size, roles, channels]: [batch, time, roles, channels]."""
    return weighted_sum((tap.unsqueeze(-2) for tap in taps), weight)


def of_roles(weight: Tensor, all_roles: str, roles: str) -> Tensor:
    """Returns the part of weight [count, all roles, channels] that belongs to `roles`, which stand side by side."""
    first = all_roles.index(roles)
    return weight if roles == all_roles else weight[:, first : first + len(roles)]


def by_role(stacked: Tensor) -> list[Tensor]:
    """Splits [..., roles, channels]. Unlike those of `unbind`, its results may be edited in place, as by a hook."""
    return list(stacked.flatten(-2).unsafe_chunk(stacked.shape[-2], -1))


def scaled(weight: Tensor) -> Tensor:
    """Returns a stored per-channel weight at its true scale, in at least fp32, as 16 bits are too rough for bases."""
    return at_least_fp32(weight) * CHANNEL_SCALE


class TemporalKernel(nn.Module):
    """z_t = Σ_s w_s ⊙ x_{t-s}, once for each role ("q", "k", "v")."""

    def __init__(self, roles: str, kernel_size: int, channels: int) -> None:
        super().__init__()
        self.roles = roles
        self.weight = nn.Parameter(torch.empty(kernel_size, len(roles), channels))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        # Keys start on the previous token and the rest on the current one: an induction head in a single layer.
        start = KERNEL_NOISE * torch.randn(self.weight.shape, device=self.weight.device)
        for index, role in enumerate(self.roles):
            start[1 if role == "k" and len(start) > 1 else 0, index] += 1
        init.copy_(self.weight, start / CHANNEL_SCALE)

    def forward(self, taps: Sequence[Tensor], roles: str) -> list[Tensor]:
        """Returns one [batch, time, channels] tensor, in at least fp32, for each of `roles`."""
        return by_role(apply_kernels(taps, scaled(of_roles(self.weight, self.roles, roles))))

    def extra_repr(self) -> str:
        return f"roles={self.roles}, kernel_size={self.weight.shape[0]}, channels={self.weight.shape[2]}"


class GateAndPath(nn.Module):
    """y ⊙ (1 + g ⊙ x_t) + Σ_s w_s ⊙ x_{t-s}, for a mixer's input x and output y. It starts as y.

    The gate lets a token choose what it takes from attention, and the path spares attention the last few tokens.
    """

    def __init__(self, kernel_size: int, channels: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(channels))
        self.path = nn.Parameter(torch.empty(kernel_size, channels))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        init.zeros_(self.gate)
        init.zeros_(self.path)

    def forward(self, mixed: Tensor, inputs: Tensor, *layout: Any) -> Tensor:
        history, is_real, reach = layout
        return filter_in_time(inputs, history, is_real, reach, self.path, mixed, self.gate).to(inputs.dtype)


def gated_with_path(module: GateAndPath | None, mixed: Tensor, inputs: Tensor, layout: Sequence[Any]) -> Tensor:
    return mixed if module is None else call_with_adapters(module, mixed, inputs, *layout)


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
    taps = temporal_taps(inputs, len(weight), history, is_real, reach)
    if mixed is None or gate is None:
        return weighted_sum(taps, scaled(weight))
    weights = at_least_fp32(torch.cat((weight, gate[None])))
    return mixed.add(weighted_sum((*taps, at_least_fp32(mixed) * inputs), weights), alpha=CHANNEL_SCALE)


def ngram_keys(tokens: Tensor, length: int, *layout: Tensor | None) -> Tensor:
    """Returns [batch, time, length - 1]: a number for the last two tokens, one for the last three, and so on.

    tokens [batch, time, 1] are ids plus one, so that 0 is no token. `layout` is as for `temporal_taps`.
    """
    key, *earlier = temporal_taps(tokens, length, *layout)
    keys = []
    for tap in earlier:
        key = (tap + 1).add(key, alpha=STRIDE) % PRIME
        keys.append(key)
    return torch.cat(keys, dim=-1)


class NgramEmbedding(nn.Embedding):
    """The sum of the rows of a token's n-grams. Rows start at zero, and each serves the n-gram it is reserved for.

    With a small vocabulary, a model spends most of its layers on spelling words and recalling phrases. This hashed
    table holds those for the price of a lookup.
    """

    owners: Tensor

    def __init__(self, length: int, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.length, self.was_counted = length, False
        self.register_buffer("owners", torch.full((rows,), UNCOUNTED, dtype=torch.int32))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        if hasattr(self, "owners"):  # not yet when `nn.Embedding` calls this
            init.constant_(self.owners, UNCOUNTED)

    def is_counted(self) -> bool:
        """Whether the rows have their owners. A yes is remembered, so that training does not wait for the device."""
        self.was_counted = self.was_counted or (not self.owners.is_meta and int(self.owners[0]) != UNCOUNTED)
        return self.was_counted

    def train(self, mode: bool = True) -> Self:
        self.is_counted()  # loading ends with this call, and a compiled forward pass could not find out itself
        return super().train(mode)

    def clear(self, rows: int) -> None:
        """Makes this an uncounted table of `rows` zeros. The parameter stays the same, as an optimizer may hold it."""
        self.num_embeddings, self.was_counted = rows, False
        self.owners, zeros = self.owners.new_full((rows,), UNCOUNTED), self.weight.new_zeros(rows, self.embedding_dim)
        # While an earlier graph lives, autograd sums each gradient to the old shape. Only a new dtype makes it forget.
        self.weight.grad, self.weight.data = None, zeros.new_empty(0, dtype=torch.complex64)
        self.weight.data = zeros

    def reserve(self, keys: Tensor, rows: int | None) -> None:
        """Clears the table, and lets each row serve the first of `keys` that is hashed to it. None sizes it to them."""
        self.clear(rows or min(MOST_ROWS, 1 + ROWS_PER_NGRAM * len(keys)))
        ranks = torch.arange(len(keys))
        first = torch.full((self.num_embeddings,), len(keys)).scatter_reduce(0, self._rows(keys), ranks, "amin")
        self.owners, self.was_counted = F.pad(keys, (0, 1), value=NONE)[first].to(self.owners), True

    def forward(self, tokens: Tensor, *layout: Tensor | None) -> Tensor:
        keys = ngram_keys(tokens, self.length, *layout)
        rows = self._rows(keys)
        owners = self.owners[rows]
        is_served = (owners == keys) | (owners == ANY)
        total = (F.embedding(rows, self.weight, sparse=self.sparse) * is_served[..., None]).sum(-2)
        if not self.was_counted and self.training and total.requires_grad:
            total.register_hook(self._require_counts)
        return total

    def _require_counts(self, gradient: Tensor) -> None:
        if not (self.owners.is_meta or self.is_counted()):
            raise RuntimeError(
                "this model's table of n-grams is not ready for training: first call "
                "model.count_ngrams(examples, training_arguments), or build the model with ngram_length=1"
            )

    def _rows(self, keys: Tensor) -> Tensor:
        return keys * SCATTER % PRIME % self.num_embeddings


def histories(inputs: Tensor, past: int, history: Tensor | None, is_real: Tensor | None, last: int) -> Tensor:
    """Returns the history as it stands after each of the `last` final steps: [batch, last, past, channels]."""
    batch, length, channels = inputs.shape
    if is_real is None:
        timeline = _prepend(inputs[:, -(last + past) :], past, history)
        return timeline[:, -(last + past - 1) :].unfold(1, past, 1).transpose(2, 3)
    first_slot = is_real.cumsum(1)[:, length - last :]
    slots = first_slot[..., None] + torch.arange(past, device=inputs.device)
    return _take_steps(_close_gaps(inputs, past, history, is_real), slots.flatten(1)).view(batch, last, past, channels)


def temporal_convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    history: Tensor | None = None,
    is_real: Tensor | None = None,
    reach: Tensor | None = None,
) -> Tensor:
    """Applies a temporal kernel and adds `bias`. Eagerly on a CPU, one grouped convolution saves many passes."""
    kernel_size, channels = weight.shape
    if reach is not None or not is_eager_cpu(inputs) or inputs.shape[1] < SHORTEST_CONVOLUTION:
        return weighted_sum(temporal_taps(inputs, kernel_size, history, is_real, reach), weight) + bias
    past = kernel_size - 1
    timeline = _prepend(inputs, past, history) if is_real is None else _close_gaps(inputs, past, history, is_real)
    # As a channels-last image one pixel wide: the memory format whose backward pass is fast, and which needs no copy.
    image, filters = timeline[:, :, None].permute(0, 3, 1, 2), weight.flip(0).T[:, None, :, None].contiguous()
    output = F.conv2d(image, filters, bias, groups=channels).permute(0, 2, 3, 1).squeeze(2)
    return output if is_real is None else _take_steps(output, (is_real.cumsum(1) - 1).clamp(min=0))


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether each operation is a pass of its own over a CPU's memory."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def _prepend(inputs: Tensor, past: int, history: Tensor | None) -> Tensor:
    return F.pad(inputs, (0, 0, past, 0)) if history is None else torch.cat((history, inputs), dim=1)


def _close_gaps(inputs: Tensor, past: int, history: Tensor | None, is_real: Tensor) -> Tensor:
    """Joins the history, the real steps in order, and the padded ones: [batch, past + time, channels]."""
    real_first = torch.argsort((~is_real).to(torch.int32), dim=1, stable=True)
    return _prepend(_take_steps(inputs, real_first), past, history)


def _take_steps(sequence: Tensor, steps: Tensor) -> Tensor:
    """Returns sequence[b, steps[b, i]]. Whole rows are copied, which is much faster than `gather` on a CPU."""
    batch, length, channels = sequence.shape
    rows = steps + length * torch.arange(batch, device=steps.device)[:, None]
    return sequence.reshape(-1, channels).index_select(0, rows.flatten()).view(batch, -1, channels)
