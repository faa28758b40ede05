"""Cuts token ids into windows for next-token prediction."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .encoding import EncodedDocuments

IGNORED, NO_TOKEN = -100, -1  # as a label, and among `earlier_ids`
SORTED_BATCHES, LEAST_GROUPS = 50, 8  # a group of so many batches is sorted by length
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, are spread evenly however many are taken


def _example(
    window: np.ndarray, targets: np.ndarray, opener: int | None, earlier: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns a window's inputs and labels.

    A model that is trained with an `opener` (BOS) needs it in every window, unless the window goes on from `earlier`.
    """
    input_ids, shift_labels = window[:-1].copy(), targets.copy()
    if opener is not None and not earlier and opener not in window[:2] and len(input_ids) > 1:
        input_ids[0], shift_labels[0] = opener, IGNORED
    # `shift_labels` lets the last position of a window learn too; Trainer needs `labels` to ask for a loss at all.
    return {"input_ids": input_ids, "labels": input_ids, "shift_labels": shift_labels} | earlier


def _earlier(tokens: np.ndarray, start: int, memory: int) -> dict[str, np.ndarray]:
    """Returns the `memory` tokens before `start`, for a model that looks for matches among them."""
    if not memory:
        return {}
    earlier_ids = np.full(memory, NO_TOKEN, np.int32)
    earlier_ids[max(0, memory - start) :] = tokens[max(0, start - memory) : start]
    return {"earlier_ids": earlier_ids}


class TrainingWindows:
    """Windows that tile the stream, read as a ring. Each epoch cuts it at other places.

    Their number is rounded up to whole batches, so that a compiled model sees a single shape.
    """

    def __init__(
        self, tokens: np.ndarray, length: int, batch_size: int, opener: int | None = None, memory: int = 0
    ) -> None:
        self.tokens, self.length, self.opener, self.memory, self.offset = tokens, length, opener, memory, 0
        self.ring = len(tokens) - int(tokens[0] == tokens[-1])  # one separator is enough where the ends meet
        self.count = batch_size * math.ceil(self.ring / (length * batch_size))

    def cut_for_epoch(self, epoch: int) -> None:
        self.offset = int(epoch * GOLDEN_FRACTION % 1 * self.length)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        positions = self.offset + range(self.count)[index] * self.length + np.arange(self.length + 1)
        window = self.tokens[positions % self.ring].astype(np.int64)
        earlier = _earlier(self.tokens, positions[0] % self.ring, self.memory)
        return _example(window, window[1:], self.opener, earlier)


class EvaluationWindows:
    """Windows like those of training, for a quick look at the loss. `at_most` limits them to an evenly spaced sample.

    Each token of the text is a target once; separators and openers are not text, and never are.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        length: int,
        separator: int,
        at_most: int | None = None,
        opener: int | None = None,
        memory: int = 0,
    ) -> None:
        self.tokens, self.separator, self.opener, self.memory = tokens, separator, opener, memory
        self.length = min(length, len(tokens) - 2)
        self.overlap = int(opener is not None and self.length > 1)  # the opener takes a place in each window
        self.starts = range(0, len(tokens) - 2 - self.overlap, self.length - self.overlap)
        if at_most is not None:
            self.starts = self.starts[:: math.ceil(len(self.starts) / at_most)]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        window = np.full(self.length + 1, self.separator, np.int64)
        text = self.tokens[self.starts[index] :][: self.length + 1]
        window[: len(text)] = text
        targets = np.where((window[1:] == self.separator) | (window[1:] == self.opener), IGNORED, window[1:])
        if self.starts[index] > 0:
            targets[: self.overlap] = IGNORED  # the window before has scored it
        return _example(window, targets, self.opener, _earlier(self.tokens, self.starts[index], self.memory))


class DocumentWindows:
    """A window for each document or conversation, in which each of its targets is one once. The longest comes first.

    A document that is too long goes on in windows that repeat the last `overlap` tokens of the one before, as context.
    By default that is half a window. `at_most` limits the windows to an evenly spaced sample.
    """

    def __init__(
        self,
        encoded: EncodedDocuments,
        length: int,
        opener: int | None = None,
        at_most: int | None = None,
        overlap: int | None = None,
        memory: int = 0,
    ) -> None:
        self.tokens, self.is_target, self.length = encoded.tokens, encoded.is_target, max(2, length)
        self.opener = opener if self.tokens[0] == opener and self.length > 3 and not memory else None
        self.starts, overlap = [0, *encoded.ends], overlap or self.length // 2
        spans = []  # where a window starts, where its targets may start, where it ends, and its document
        for document, (start, end) in enumerate(pairwise(self.starts)):
            first = start + 1
            while first < end:
                stop = min(end, start + self.length)
                if len(targets := np.flatnonzero(self.is_target[first:stop])):
                    spans.append((start, first, first + targets[-1] + 1, document))
                start, first = stop - overlap, stop
        self.spans = np.array(spans[:: math.ceil(len(spans) / at_most) if at_most else 1]).reshape(-1, 4)
        self.order = np.argsort(self.spans[:, 0] - self.spans[:, 2], kind="stable")
        self.memory = min(memory, max((start - self.starts[document] for start, *_, document in spans), default=0))

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start, first, stop, document = self.spans[self.order[index]]
        input_ids = self.tokens[start:stop].astype(np.int64)
        labels = np.where(self.is_target[start:stop] * (np.arange(start, stop) >= first), input_ids, IGNORED)
        if self.opener is not None:
            input_ids[0] = self.opener
        earlier = _earlier(self.tokens[self.starts[document] :], start - self.starts[document], self.memory)
        return {"input_ids": input_ids, "labels": labels, "shift_labels": np.append(labels[1:], IGNORED)} | earlier


class TrainingConversations(DocumentWindows):
    """Windows that are to be read in order: each epoch shuffles them into batches of similar length."""

    def __init__(
        self, encoded: EncodedDocuments, length: int, batch_size: int, opener: int | None, seed: int, memory: int = 0
    ) -> None:
        super().__init__(encoded, length, opener, memory=memory)
        self.batch_size, self.seed = batch_size, seed
        self.cut_for_epoch(0)

    def cut_for_epoch(self, epoch: int) -> None:
        self.order = dealt_by_length(self.spans[:, 2] - self.spans[:, 0], self.batch_size, self.seed, epoch)


def dealt_by_length(lengths: np.ndarray, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Returns shuffled indices in whole batches of similar length. Unlike Trainer's, they are the same on resuming."""
    random = np.random.default_rng([seed, epoch])
    order = np.resize(random.permutation(len(lengths)), batch_size * math.ceil(len(lengths) / batch_size))
    # With little data, every epoch would have nearly the same batches, and each of them might be of one class.
    sorted_together = batch_size * min(SORTED_BATCHES, max(1, len(order) // batch_size // LEAST_GROUPS))
    order = order[np.lexsort((lengths[order], np.arange(len(order)) // sorted_together))]
    return random.permutation(order.reshape(-1, batch_size)).flatten()


def stacked(windows: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Stacks windows into a batch. Padding needs no mask, since it comes after every target."""
    batch = {}
    for name, first in windows[0].items():
        shape = len(windows), max(len(window[name]) for window in windows)
        batch[name] = np.full(shape, 0 if name == "input_ids" else IGNORED, first.dtype)
        for row, window in zip(batch[name], windows, strict=True):
            row[: len(window[name])] = window[name]
    return batch
