"""The scans, one step at a time."""

import torch


def ssm_scan_reference(
    inputs,
    is_real=None,
    starts=None,
    *,
    system,
    state=None,
):
    """The recurrence, step by step."""
    modes = torch.exp(torch.complex(system.log_decay, system.angle))
    readout = torch.complex(*system.readout.unbind(-1)).conj()
    current = modes.new_zeros(len(inputs), *modes.shape) if state is None else torch.complex(*state.unbind(-1))
    outputs = []
    for t in range(inputs.shape[1]):
        before = current if starts is None else torch.where(starts[:, t, None, None], 0, current)
        after = modes * before + inputs[:, t, :, None]
        current = after if is_real is None else torch.where(is_real[:, t, None, None], after, current)
        outputs.append((readout * current).real.sum(-1) + system.skip * inputs[:, t])
    return torch.stack(outputs, dim=1), torch.view_as_real(current)


def selective_scan_reference(
    inputs,
    step,
    write,
    read,
    is_real=None,
    starts=None,
    *,
    rate,
    skip,
    state=None,
):
    """The equations, step by step."""
    batch, length, heads, width = inputs.shape
    if state is None:
        state = inputs.new_zeros(batch, heads, write.shape[-1], width)
    outputs = []
    for t in range(length):
        before = state if starts is None else torch.where(starts[:, t, None, None, None], 0, state)
        after = torch.exp(-rate * step[:, t])[..., None, None] * before
        after = after + torch.einsum("bh,bn,bhp->bhnp", step[:, t], write[:, t], inputs[:, t])
        state = after if is_real is None else torch.where(is_real[:, t, None, None, None], after, state)
        outputs.append(torch.einsum("bhnp,bn->bhp", state, read[:, t]) + skip[:, None] * inputs[:, t])
    return torch.stack(outputs, dim=1), state
