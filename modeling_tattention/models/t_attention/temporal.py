"""The temporal kernel z_t = Σ_s w_s ⊙ x_{t-s}, where t-s counts only real tokens of the same document.

"Taps" are the list [x_t, x_{t-1}, …]. They are found once and shared by the query, key and value kernels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

SHORTEST_CONVOLUTION = 32  # tokens; for fewer, the taps are cheaper than setting a convolution up


def temporal_taps(
    inputs: Tensor,
    kernel_size: int,
    history: Tensor | None = None,
    is_real: Tensor | None = None,
    reach: Tensor | None = None,
) -> list[Tensor]:
    """The `kernel_size` taps of `inputs`, each [batch, time, channels]. Taps of a padded step are finite but unused.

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
    else:
        timeline = _prepend(inputs, past, history)
        earlier = [timeline[:, past - lag : -lag] for lag in range(1, kernel_size)]
        if history is None:  # as a view, it spares the backward pass a second copy
            inputs = timeline[:, past:]
    if reach is not None:
        earlier = [torch.where(reach[..., None] >= lag, tap, 0) for lag, tap in enumerate(earlier, start=1)]
    return [inputs, *earlier]


def histories(inputs: Tensor, past: int, history: Tensor | None, is_real: Tensor | None, last: int) -> Tensor:
    """The history as it stands after each of the `last` final steps: [batch, last, past, channels]."""
    batch, length, channels = inputs.shape
    if is_real is None:
        timeline = _prepend(inputs[:, -(last + past) :], past, history)
        return timeline[:, -(last + past - 1) :].unfold(1, past, 1).transpose(2, 3)
    first_slot = is_real.cumsum(1)[:, length - last :]
    slots = first_slot[..., None] + torch.arange(past, device=inputs.device)
    return _take_steps(_close_gaps(inputs, past, history, is_real), slots.flatten(1)).view(batch, last, past, channels)


def apply_kernel(taps: Sequence[Tensor], weight: Tensor) -> Tensor:
    """Σ_s weight_s ⊙ taps_s, for weight [kernel_size, channels]."""
    weights = weight.unbind()
    result = weights[0] * taps[0]
    for lag_weight, tap in zip(weights[1:], taps[1:], strict=True):
        result = torch.addcmul(result, lag_weight, tap)
    return result


def temporal_convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    history: Tensor | None = None,
    is_real: Tensor | None = None,
    reach: Tensor | None = None,
) -> Tensor:
    """The kernel on the taps of `inputs`, plus `bias`. Eagerly on a CPU, one grouped convolution saves many passes."""
    kernel_size, channels = weight.shape
    if reach is not None or not is_eager_cpu(inputs) or inputs.shape[1] < SHORTEST_CONVOLUTION:
        return apply_kernel(temporal_taps(inputs, kernel_size, history, is_real, reach), weight) + bias
    past = kernel_size - 1
    timeline = _prepend(inputs, past, history) if is_real is None else _close_gaps(inputs, past, history, is_real)
    # As a channels-last image one pixel wide: the layout whose backward pass is fast, and which needs no copy.
    image, filters = timeline[:, :, None].permute(0, 3, 1, 2), weight.flip(0).T[:, None, :, None].contiguous()
    output = F.conv2d(image, filters, bias, groups=channels).permute(0, 2, 3, 1).squeeze(2)
    return output if is_real is None else _take_steps(output, (is_real.cumsum(1) - 1).clamp(min=0))


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether each operation is a pass of its own over a CPU's memory."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def _prepend(inputs: Tensor, past: int, history: Tensor | None) -> Tensor:
    return F.pad(inputs, (0, 0, past, 0)) if history is None else torch.cat((history, inputs), dim=1)


def _close_gaps(inputs: Tensor, past: int, history: Tensor | None, is_real: Tensor) -> Tensor:
    """The history, then the real steps in order, then the padded ones: [batch, past + time, channels]."""
    real_first = torch.argsort((~is_real).to(torch.int32), dim=1, stable=True)
    return _prepend(_take_steps(inputs, real_first), past, history)


def _take_steps(sequence: Tensor, steps: Tensor) -> Tensor:
    """sequence[b, steps[b, i]]. Whole rows are copied, which is much faster than `gather` on a CPU."""
    batch, length, channels = sequence.shape
    rows = steps + length * torch.arange(batch, device=steps.device)[:, None]
    return sequence.reshape(-1, channels).index_select(0, rows.flatten()).view(batch, -1, channels)
