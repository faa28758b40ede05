"""What the two state-space scans share: decays that end in an exact zero, and sequences cut into chunks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# A decay below exp(-50) = 2e-22 changes no result, and would lead to subnormal numbers, which are slow on a CPU.
LOWEST_LOG_DECAY = -50.0
FORGET = 2 * LOWEST_LOG_DECAY  # a log decay that erases the state


def decay_from(log_decay: Tensor) -> Tensor:
    """exp(log_decay), and exactly 0 below `LOWEST_LOG_DECAY`."""
    bounded = F.threshold(log_decay, LOWEST_LOG_DECAY - 1, LOWEST_LOG_DECAY - 1)  # a faster backward pass than clamp's
    return F.threshold(bounded.exp(), math.exp(LOWEST_LOG_DECAY), 0.0)


def fills_chunks(length: int, size: int) -> bool:
    """Whether no filling is needed. Compiled code always fills and trims, so that one graph serves every length."""
    return not torch.compiler.is_compiling() and length % size == 0


def in_chunks(sequence: Tensor, size: int) -> Tensor:
    """[batch, time, ...] → [batch, chunks, size, ...], with the last chunk filled up with zeros."""
    length = sequence.shape[1]
    chunks = (length + size - 1) // size
    if isinstance(length, torch.SymInt):  # an export's free length, which would be tied to one chunk or to several
        chunks = torch.sym_max(chunks, 2)
    if not fills_chunks(length, size):
        sequence = F.pad(sequence, (0, 0) * (sequence.ndim - 2) + (0, chunks * size - length))
    return sequence.unflatten(1, (chunks, size))


def trimmed(sequence: Tensor, length: int) -> Tensor:
    """[batch, time, ...] without the filling of its last chunk."""
    if torch.compiler.is_compiling():  # a slice would need one graph where it is contiguous, and one where it is not
        return sequence.index_select(1, torch.arange(length, device=sequence.device))
    return sequence if sequence.shape[1] == length else sequence[:, :length]


def fitted_chunk_size(chunk_size: int, length: int) -> int:
    """`chunk_size`, halved while the sequence still fits in one chunk. Compiled code keeps to one size."""
    while not torch.compiler.is_compiling() and chunk_size >= 2 * length:
        chunk_size //= 2
    return chunk_size
