"""Cuts a stream of token ids into windows for next-token prediction."""

import math

import numpy as np
import torch
from torch.utils.data import Dataset

IGNORED = -100
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, are spread evenly however many are taken


def _example(inputs: np.ndarray, targets: np.ndarray) -> dict[str, torch.Tensor]:
    # `shift_labels` lets the last position of a window learn too; Trainer needs `labels` to ask for a loss at all.
    input_ids = torch.from_numpy(inputs)
    return {"input_ids": input_ids, "labels": input_ids, "shift_labels": torch.from_numpy(targets)}


class TrainingWindows(Dataset):
    """Windows that tile the stream, read as a ring. Each epoch cuts it at other places.

    Their number is rounded up to whole batches, so that a compiled model sees a single shape.
    """

    def __init__(self, tokens: np.ndarray, length: int, batch_size: int) -> None:
        self.tokens, self.length, self.offset = tokens, length, 0
        self.ring = len(tokens) - 1  # the stream starts and ends with the same separator
        self.count = batch_size * math.ceil(self.ring / (length * batch_size))

    def cut_for_epoch(self, epoch: int) -> None:
        self.offset = int(epoch * GOLDEN_FRACTION % 1 * self.length)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        positions = self.offset + range(self.count)[index] * self.length + np.arange(self.length + 1)
        window = self.tokens[positions % self.ring].astype(np.int64)
        return _example(window[:-1], window[1:])


class EvaluationWindows(Dataset):
    """Windows in which each token of the text is a target once; separators are not text, and are never targets.

    With `at_most`, an evenly spaced sample of those windows.
    """

    def __init__(self, tokens: np.ndarray, length: int, separator: int, at_most: int | None = None) -> None:
        self.tokens, self.separator = tokens, separator
        self.length = min(length, len(tokens) - 2)
        self.starts = range(0, len(tokens) - 2, self.length)
        if at_most is not None:
            self.starts = self.starts[:: math.ceil(len(self.starts) / at_most)]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = np.full(self.length + 1, self.separator, np.int64)
        text = self.tokens[self.starts[index] :][: self.length + 1]
        window[: len(text)] = text
        return _example(window[:-1], np.where(window[1:] == self.separator, IGNORED, window[1:]))
