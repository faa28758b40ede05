"""What the two state-space scans share: decays that end in an exact zero, and sequences cut into chunks."""

import math

import torch.nn.functional as F
from torch import Tensor

# A decay below exp(-50) = 2e-22 changes no result, and would lead to subnormal numbers, which are slow on a CPU.
LOWEST_LOG_DECAY = -50.0
FORGET = 2 * LOWEST_LOG_DECAY  # a log decay that erases the state


def decay_from(log_decay: Tensor) -> Tensor:
    """exp(log_decay), and exactly 0 below `LOWEST_LOG_DECAY`."""
    return F.threshold(log_decay.clamp(min=LOWEST_LOG_DECAY - 1).exp(), math.exp(LOWEST_LOG_DECAY), 0.0)


def in_chunks(sequence: Tensor, size: int) -> Tensor:
    """[batch, time, ...] → [batch, chunks, size, ...], with the last chunk filled up with zeros."""
    if missing := -sequence.shape[1] % size:
        sequence = F.pad(sequence, (0, 0) * (sequence.ndim - 2) + (0, missing))
    return sequence.unflatten(1, (-1, size))
