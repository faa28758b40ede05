"""The time-invariant scan. Each channel has a few complex modes λ with |λ| < 1, and one complex state s for each:

    s_t = λ s_{t-1} + x_t        y_t = Σ_modes Re(conj(c) s_t) + D x_t

which is also the convolution of x with the kernel K_k = Σ_modes Re(conj(c) λ^k). The scan returns
y [batch, time, channels] and the last state. Complex numbers are held as [..., modes, 2], real part first, since
torch.compile generates no code for complex dtypes.

    inputs x: [batch, time, channels]
    is_real: [batch, time], False on padding, which leaves the state as it is; None if there is none
    starts: [batch, time], True on the real steps that begin a document from a zero state; None if there is none
    state s: [batch, channels, modes, 2]; None for zeros
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .chunks import conjugate, decay_from, fills_chunks, fitted_chunk_size, in_chunks, multiply, recurrence, trimmed


class DiagonalSystem(NamedTuple):
    log_decay: Tensor  # log |λ|, [channels, modes]
    angle: Tensor  # arg λ, [channels, modes]
    readout: Tensor  # c, [channels, modes, 2]
    skip: Tensor  # D, [channels]


def ssm_scan(
    inputs: Tensor,
    is_real: Tensor | None = None,
    starts: Tensor | None = None,
    *,
    system: DiagonalSystem,
    state: Tensor | None = None,
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    """Convolves inside each chunk, and runs the recurrence from chunk to chunk. `chunk_size` is a power of two."""
    batch, length, channels = inputs.shape
    if state is None:
        state = inputs.new_zeros(batch, *system.readout.shape)
    if length == 1:
        return _one_step(inputs, is_real, starts, system, state)

    size = fitted_chunk_size(chunk_size, length)
    if is_real is None and not fills_chunks(length, size):
        is_real = torch.ones_like(inputs[..., 0], dtype=torch.bool)
    powers = _powers(system, torch.arange(size + 1, device=inputs.device))  # [channels, size + 1, modes, 2]
    kernel = (powers[:, :size] * system.readout[:, None]).sum((2, 3)) + F.pad(system.skip[:, None], (0, size - 1))
    toeplitz = F.pad(kernel, (size - 1, 0)).unfold(1, size, 1).flip(2)  # [channels, t, s]: K_{t-s}

    # 1. Every chunk of every row becomes a column, [channels, size, columns], with its real steps first.
    columns = _as_columns(inputs, size)
    begins = None if starts is None else _as_columns(starts[..., None], size)
    if is_real is not None:
        real = _as_columns(is_real[..., None], size)
        real_first = torch.argsort((~real).to(torch.int32), dim=1, stable=True)
        columns = _reorder(torch.where(real, columns, 0), real_first)
        begins = None if begins is None else _reorder(begins, real_first)
    document = None if begins is None else begins.cumsum(1)  # 0: the one that the chunk before ended in

    # 2. The convolution inside each chunk.
    output = toeplitz @ columns if document is None else _convolve_by_document(toeplitz, columns, document)

    # 3. What each chunk adds to the state, and how it turns and shrinks the state before it.
    across = powers[:, size:]
    if document is not None:
        columns = columns * (document == document[:, -1:])
    if is_real is not None:
        count = real.sum(1)[0]
        columns = _reorder(columns, (torch.arange(size, device=inputs.device)[None, :, None] + count) % size)
        across = powers.index_select(1, count)
    if document is not None:
        across = across * (document[0, -1, :, None, None] == 0)
    additions = (columns.mT @ powers[:, :size].flip(1).flatten(2)).unflatten(2, (-1, 2))

    # 4. The state before each chunk, [chunks, batch, channels, modes, 2], and what each step reads from it.
    factors, additions = (x.transpose(0, 1).unflatten(0, (-1, batch)) for x in (across.expand_as(additions), additions))
    before, state = recurrence(factors, additions, state, is_complex=True, reverse=False)
    reading = multiply(conjugate(powers[:, 1:]), system.readout[:, None]).flatten(2)
    carried = reading @ before.flatten(0, 1).flatten(2).transpose(0, 1).contiguous().mT
    output = output + (carried if document is None else carried * (document == 0))

    if is_real is not None:
        output = _reorder(output, (real.cumsum(1) - 1).clamp(min=0))
    output = _transposed(output.flatten(1)).view(size, -1, batch, channels).transpose(0, 2).flatten(1, 2)
    return trimmed(output, length), state


def _one_step(
    inputs: Tensor, is_real: Tensor | None, starts: Tensor | None, system: DiagonalSystem, state: Tensor
) -> tuple[Tensor, Tensor]:
    before = state if starts is None else torch.where(starts[..., None, None], 0, state)
    modes = _polar(system.log_decay, system.angle)
    after = multiply(modes, before) + F.pad(inputs[:, 0, :, None, None], (0, 1))
    state = after if is_real is None else torch.where(is_real[..., None, None], after, state)
    return torch.addcmul((state * system.readout).sum((2, 3))[:, None], system.skip, inputs), state


def _convolve_by_document(toeplitz: Tensor, columns: Tensor, document: Tensor) -> Tensor:
    """`toeplitz @ columns`, without the pairs of steps from different documents.

    A mask over pairs would need a matrix for every channel and column. But two steps on either side of a boundary share
    a document only if each shares it with the boundary, which is one mask on the inputs and one on the outputs. So
    blocks of 2, 4, 8, … steps each pass their first half on to their second.
    """
    output, half = toeplitz[:, :1, :1] * columns, 1
    while half < columns.shape[1]:
        sources, _ = columns.unflatten(1, (-1, 2, half)).unbind(2)  # [channels, blocks, half, columns]
        first, second = document.unflatten(1, (-1, 2, half)).unbind(2)
        boundary = first[:, :, -1:]
        passed = toeplitz[:, None, half : 2 * half, :half] @ (sources * (first == boundary))
        output = output + F.pad(passed * (second == boundary), (0, 0, half, 0)).flatten(1, 2)
        half *= 2
    return output


def _as_columns(sequence: Tensor, size: int) -> Tensor:
    """[batch, time, channels] → [channels, size, chunks · batch]."""
    steps = in_chunks(sequence, size).transpose(0, 2).flatten(0, 2)
    return _transposed(steps).unflatten(1, (size, -1))


def _transposed(matrix: Tensor) -> Tensor:
    """A contiguous transpose. Passing through a vector makes the gradient contiguous too, as a CPU's `bmm` wants."""
    return matrix.flatten().view(matrix.shape).T.contiguous()


def _reorder(columns: Tensor, steps: Tensor) -> Tensor:
    return columns.gather(1, steps.expand_as(columns))


def _polar(log_length: Tensor, angle: Tensor) -> Tensor:
    return decay_from(log_length)[..., None] * torch.stack((angle.cos(), angle.sin()), dim=-1)


def _powers(system: DiagonalSystem, exponents: Tensor) -> Tensor:
    """λ^k: [channels, exponents, modes, 2]."""
    return _polar(system.log_decay[:, None] * exponents[:, None], system.angle[:, None] * exponents[:, None])
