"""T-Attention's temporal kernel, function projection and rotation, as one operation."""

import torch.nn.functional as F
from torch import Tensor

from ..common.dispatch import has_kernel
from ..common.positions import rotate
from .bases import BasisSettings
from .channel_weights import in_use, weights_by_role
from .projection import function_projection
from .temporal import apply_kernel, temporal_taps


@has_kernel("qkv")
def project_qkv(
    inputs: Tensor,
    history: Tensor | None,
    is_real: Tensor | None,
    reach: Tensor | None,
    table: Tensor | None,
    basis: BasisSettings,
    kernel: Tensor,
    *projection: Tensor,
) -> tuple[Tensor, ...]:
    """q, k and v, each [batch, time, channels] in at least fp32. The first four arguments are `temporal_taps`'s.

    table: the rotary table that turns each head of q and k, or None.
    kernel, projection: the stored weights of a `TemporalKernel`, and of a `FunctionProjection` in their order there.
    """
    taps, results = temporal_taps(inputs, len(kernel), history, is_real, reach), []
    for role, lags, weights in zip("qkv", in_use(kernel).unbind(1), weights_by_role(*projection), strict=True):
        result = function_projection(apply_kernel(taps, lags), *weights, basis)
        if table is not None and role != "v":
            result = rotate(result.unflatten(-1, (-1, 2 * table.shape[-1])), table).flatten(-2)
        results.append(result)
    return tuple(results)


@has_kernel("decoding")
def attend_from_token(
    inputs: Tensor,
    history: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slot: int,
    table: Tensor | None,
    basis: BasisSettings,
    *weights: Tensor,
) -> Tensor:
    """A decoding step without gradients, from `project_qkv` to the attention's output [batch, 1, channels].

    The token's key and value are written at `slot` of `keys` and `values`, [batch, heads, room, width] each.
    """
    roles = project_qkv(inputs, history, None, None, table, basis, *weights)
    query, keys[:, :, slot], values[:, :, slot] = (role.view_as(keys[:, :, 0]) for role in roles)
    output = F.scaled_dot_product_attention(query[:, :, None], keys[:, :, : slot + 1], values[:, :, : slot + 1])
    return output.reshape(inputs.shape)
