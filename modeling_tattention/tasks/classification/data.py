"""The `data` section of a classifier's recipe."""

from dataclasses import dataclass, fields

import numpy as np

from tattention_runtime.classification.windows import Windows
from tattention_runtime.data.series.examples import Examples, Expected, Layout
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.errors import InputError

METHODS = ("ridge", "gradient")
MAX_HELD_OUT = 2000


@dataclass(frozen=True)
class ClassificationData(Layout):
    """The `data` section of a classifier's recipe.

    Args:
        holdout: The share of the examples to validate on; may be 0. None: a tenth for gradient, and none for ridge.
        class_weight: "balanced", or a weight for some of the classes, as in {fall: 20}.
    """

    train: str | None = None
    eval: str | None = None
    dataset_config: str | None = None
    eval_config: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    tokenizer: str | None = None
    method: str = "ridge"
    holdout: float | None = None
    window: int | None = None
    stride: int | None = None
    class_weight: str | dict | None = None

    def __post_init__(self) -> None:
        if self.train is None:
            raise InputError("train classifier needs --train: a file or Hub data set of labelled series or texts")
        if self.method not in METHODS:
            raise InputError(f"unknown method {self.method!r}: choose from {', '.join(METHODS)}")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise InputError(f"data.holdout must be at least 0 and below 1, not {self.holdout}")
        for name in ("window", "stride"):
            if (steps := getattr(self, name)) is not None and steps < 1:
                raise InputError(f"data.{name} must be at least 1, not {steps}")
        if isinstance(self.class_weight, str) and self.class_weight != "balanced":
            raise InputError(
                f"data.class_weight must be balanced, or map classes to weights, not {self.class_weight!r}"
            )
        if self.holdout and (self.eval or self.eval_split or self.eval_config):
            raise InputError("data.holdout has no use beside --eval or --eval-split")

    @property
    def layout(self) -> Layout:
        return Layout(**{entry.name: getattr(self, entry.name) for entry in fields(Layout)})

    def read_train(self, expected: Expected) -> Examples:
        assert self.train is not None
        return read_examples(self.train, self.layout, expected, self.dataset_config, self.train_split)

    def read_eval(self, expected: Expected) -> Examples | None:
        """It may be in another format than the training data, so the options only apply where they fit."""
        if self.eval is None and self.eval_split is None and self.eval_config is None:
            return None
        source = self.eval or self.train
        assert source is not None
        config = self.dataset_config if self.eval_split is not None or source == self.train else None
        return read_examples(source, Layout(), expected, self.eval_config or config, self.eval_split)

    def split(self, examples: Examples, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, str] | None:
        """If some examples are held out: the indices to train on and to validate on, and what the latter are."""
        if not (self.holdout or (self.holdout is None and self.method == "gradient")):
            return None
        if isinstance(examples, Windows):
            held, folds = examples.folds(labels, max(2, round(1 / (self.holdout or 0.1))))
            return *folds[0], held
        is_held = self.held_out(labels)
        return (np.flatnonzero(~is_held), np.flatnonzero(is_held), "validation data") if is_held.any() else None

    def held_out(self, labels: np.ndarray) -> np.ndarray:
        """Which examples to validate on: evenly from all classes, never a class's last one, and whatever the seed."""
        count = round(len(labels) * (self.holdout or 0))
        if self.holdout is None and self.method == "gradient":
            count = min(round(len(labels) / 10), MAX_HELD_OUT)
        order = np.random.default_rng(0).permutation(len(labels))
        if labels.ndim == 1:
            order = order[np.argsort(labels[order], kind="stable")]
            order = order[1:][np.diff(labels[order]) == 0]
        else:
            order = order[2:]
        is_held = np.zeros(len(labels), bool)
        is_held[order[np.linspace(0, len(order), min(count, len(order)), endpoint=False).astype(int)]] = True
        return is_held
