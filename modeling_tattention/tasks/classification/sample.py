"""The examples on which folds are fitted and scored: as many as fit in memory, with their varied copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.batches import poolings_of
from modeling_tattention.tasks.classification.folds import Fold
from modeling_tattention.tasks.classification.motion import Variations, is_varied

MOST_VALUES = 1 << 27  # of all poolings in a sample
COPIES = 4  # varied ones of each example


@dataclass(frozen=True)
class Task:
    """What a closed form is fitted to."""

    inputs: Sequence[Any]  # standardised series, or token ids
    labels: np.ndarray  # class numbers [examples], or floats [examples, outputs]
    weights: np.ndarray  # positive
    folds: Sequence[Fold]
    channel_names: Sequence[str] | None = None
    effective_size: float | None = None  # if inputs overlap, how many their different steps would fill

    def part(self, most: int) -> tuple["Task", np.ndarray]:
        """Returns a task of at most so many examples, drawn at random, and their indices.

        Small classes stay whole, and so do the scored examples of a fold that has few.
        """
        if len(self.inputs) <= most:
            return self, np.arange(len(self.inputs))
        keys = np.random.default_rng(0).random(len(self.inputs))
        if self.labels.ndim == 1:
            sizes = np.bincount(self.labels)
            keys[sizes[self.labels] < most / (4 * len(sizes))] = 0
        for _, held in self.folds:
            keys[held] *= len(held) >= most / (4 * len(self.folds))
        chosen = np.sort(keys.argsort()[:most])
        folds = [[np.flatnonzero(np.isin(chosen, side)) for side in fold] for fold in self.folds]
        usable = [(kept, held) for kept, held in folds if len(kept) > 1 and len(held)]
        inputs = [self.inputs[index] for index in chosen]
        return Task(inputs, self.labels[chosen], self.weights[chosen], usable, self.channel_names), chosen

    @property
    def scored(self) -> np.ndarray:
        return np.concatenate([held for _, held in self.folds])

    def subsets(self, copies: int) -> list[Tensor]:
        """Marks the rows that each fold trains on, among so many copies of all examples."""
        everyone = np.arange(len(self.inputs))
        return [torch.from_numpy(np.isin(everyone, kept)).repeat(copies) for kept, _ in self.folds]


@dataclass(frozen=True)
class Sample:
    task: Task
    indices: np.ndarray  # of its examples in the whole task
    variations: Variations
    poolings: Tensor  # [N, F], of the examples as they are, which is how they are scored
    summaries: Tensor
    varied: Tensor  # [copies, N, F], which is what is trained on
    varied_summaries: Tensor

    @classmethod
    def of(cls, model: ReservoirAttentionClassifier, whole: Task, copies: int = COPIES) -> "Sample":
        """Room is left for half as many distorted copies as varied ones, or for one."""
        rows, variations = MOST_VALUES // model.config.pooled_size, Variations(model.config, whole.channel_names)
        task, indices = whole.part(rows // 3)
        poolings, summaries = poolings_of(model, task.inputs)
        if not is_varied(model.config.variation):
            return cls(task, indices, variations, poolings, summaries, poolings[None], summaries[None])
        copies, random = max(1, min(copies, int((rows / len(indices) - 1) / 1.5))), np.random.default_rng(0)
        varied = poolings_of(model, variations.varied([*task.inputs] * copies, random))
        return cls(task, indices, variations, poolings, summaries, *(x.unflatten(0, (copies, -1)) for x in varied))
