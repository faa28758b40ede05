"""The selective scan, in Mamba-2's form. Each head has one rate a > 0 and a matrix S for its state:

    S_t = exp(−a Δ_t) S_{t-1} + Δ_t B_t x_tᵀ        y_t = S_tᵀ C_t + D x_t

The scan returns y [batch, time, heads, width] and the last state. It takes:

    inputs x: [batch, time, heads, width]       step Δ: [batch, time, heads]
    write B, read C: [batch, time, size]        rate a, skip D: [heads]
    is_real: [batch, time], False on padding, which leaves the state as it is; None if there is none
    starts: [batch, time], True on the real steps that begin a document from a zero state; None if there is none
    state S: [batch, heads, size, width]; None for zeros
"""

import torch
from torch import Tensor

from .chunks import FORGET, decay_from, fitted_chunk_size, in_chunks, recurrence, trimmed


def selective_scan(
    inputs: Tensor,
    step: Tensor,
    write: Tensor,
    read: Tensor,
    is_real: Tensor | None = None,
    starts: Tensor | None = None,
    *,
    rate: Tensor,
    skip: Tensor,
    state: Tensor | None = None,
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    """Matrix products inside each chunk, and the recurrence from chunk to chunk."""
    batch, length, heads, width = inputs.shape
    if state is None:
        state = inputs.new_zeros(batch, heads, write.shape[-1], width)
    if is_real is not None:
        step = step * is_real[..., None]  # no time passes, so nothing decays and nothing is written
    log_decay = (-rate * step).clamp(min=FORGET)
    if starts is not None:
        log_decay = log_decay.masked_fill(starts[..., None], FORGET)

    if length == 1:
        kept = decay_from(log_decay[:, 0, :, None, None]) * state
        state = torch.addcmul(kept, write[:, 0, None, :, None], (step[..., None] * inputs).transpose(1, 2))
        return torch.addcmul((read[:, None] @ state).transpose(1, 2), skip[:, None], inputs), state

    # 1. Cut into chunks: [chunks, batch, heads, size, ...], with one `write` and `read` for all heads.
    size = fitted_chunk_size(chunk_size, length)
    inputs, step, log_decay = (
        in_chunks(x, size).transpose(0, 1).transpose(2, 3).contiguous() for x in (inputs, step, log_decay)
    )
    write, read = (in_chunks(x, size).transpose(0, 1)[:, :, None].contiguous() for x in (write, read))
    between, since_start, until_end = _decays(log_decay)

    # 2. Inside a chunk, the scan is attention without a softmax. The skip term is its diagonal.
    diagonal = torch.diag_embed(skip[:, None].expand(-1, size))
    output = torch.addcmul(diagonal, between * step[..., None, :], (read @ write.mT).tril()) @ inputs

    # 3. What each chunk adds to the state, and from that the state before each chunk.
    additions = (write * (step * until_end)[..., None]).mT @ inputs
    before, state = recurrence(since_start[..., -1, None, None], additions, state, is_complex=False, reverse=False)

    # 4. What each step reads from the state before its chunk.
    output = output + (read * since_start[..., None]) @ before
    output = output.permute(1, 0, 3, 2, 4).flatten(1, 2)
    return trimmed(output, length), state


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For chunks [..., size]: the decay from step s to step t [..., t, s], from the start to t, and from s to the end.

    Each span is summed on its own. A difference of two running sums would lose the small decays after a large one.
    """
    ones = log_decay.new_ones(log_decay.shape[-1], log_decay.shape[-1])
    up_to, later = ones.tril(), ones.tril(-1)  # [t, k]: k ≤ t; [k, s]: k > s
    between = (log_decay[..., None, :] * up_to) @ later
    return decay_from(between), decay_from(log_decay @ up_to.T), decay_from(log_decay @ later)
