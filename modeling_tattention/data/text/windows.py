"""Cuts a stream of token ids into windows for next-token prediction."""

import math

import numpy as np
import torch
from torch.utils.data import Dataset

IGNORED = -100
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, are spread evenly however many are taken


def _example(window: np.ndarray, targets: np.ndarray, opener: int | None) -> dict[str, torch.Tensor]:
    """A model whose texts all open with one token rests its attention on it, and is lost in a window without."""
    input_ids, shift_labels = torch.tensor(window[:-1]), torch.tensor(targets)
    if opener is not None and opener not in window[:2] and len(input_ids) > 1:
        input_ids[0], shift_labels[0] = opener, IGNORED
    # `shift_labels` lets the last position of a window learn too; Trainer needs `labels` to ask for a loss at all.
    return {"input_ids": input_ids, "labels": input_ids, "shift_labels": shift_labels}


class TrainingWindows(Dataset):
    """Windows that tile the stream, read as a ring. Each epoch cuts it at other places.

    Their number is rounded up to whole batches, so that a compiled model sees a single shape.
    """

    def __init__(self, tokens: np.ndarray, length: int, batch_size: int, opener: int | None = None) -> None:
        self.tokens, self.length, self.opener, self.offset = tokens, length, opener, 0
        self.ring = len(tokens) - int(tokens[0] == tokens[-1])  # one separator is enough where the ends meet
        self.count = batch_size * math.ceil(self.ring / (length * batch_size))

    def cut_for_epoch(self, epoch: int) -> None:
        self.offset = int(epoch * GOLDEN_FRACTION % 1 * self.length)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        positions = self.offset + range(self.count)[index] * self.length + np.arange(self.length + 1)
        window = self.tokens[positions % self.ring].astype(np.int64)
        return _example(window, window[1:], self.opener)


class EvaluationWindows(Dataset):
    """Windows in which each token of the text is a target once; separators and openers are not text, and never are.

    With `at_most`, an evenly spaced sample of those windows.
    """

    def __init__(
        self, tokens: np.ndarray, length: int, separator: int, at_most: int | None = None, opener: int | None = None
    ) -> None:
        self.tokens, self.separator, self.opener = tokens, separator, opener
        self.length = min(length, len(tokens) - 2)
        self.overlap = int(opener is not None and self.length > 1)  # the opener takes a place in each window
        self.starts = range(0, len(tokens) - 2 - self.overlap, self.length - self.overlap)
        if at_most is not None:
            self.starts = self.starts[:: math.ceil(len(self.starts) / at_most)]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = np.full(self.length + 1, self.separator, np.int64)
        text = self.tokens[self.starts[index] :][: self.length + 1]
        window[: len(text)] = text
        targets = np.where((window[1:] == self.separator) | (window[1:] == self.opener), IGNORED, window[1:])
        if self.starts[index] > 0:
            targets[: self.overlap] = IGNORED  # the window before has scored it
        return _example(window, targets, self.opener)
