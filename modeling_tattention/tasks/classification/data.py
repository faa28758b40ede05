"""The `data` section of a classifier's recipe, and the one way from it to examples that any fitter can take."""

import logging
from dataclasses import dataclass, fields, replace

import numpy as np

from modeling_tattention.tasks.classification.balance import class_weights
from modeling_tattention.tasks.classification.copies import first_copies
from modeling_tattention.tasks.classification.folds import folds_of
from modeling_tattention.tasks.classification.novelty import FALSE_ALARM_RATE
from tattention_runtime.classification.recordings import read_series
from tattention_runtime.classification.windows import Windows, cut_windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.data.series.schema import Expected, Layout, Schema
from tattention_runtime.data.tables.table import list_names
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

METHODS = ("ridge", "gradient", "detector")
MAX_HELD_OUT = 2000
FEW_CLASSES = 10


@dataclass(frozen=True)
class ClassificationData(Layout):
    """The `data` section of a classifier's recipe.

    Args:
        holdout: The share of the examples to validate on; may be 0. None: a tenth for gradient, and none for ridge.
        holdout_with_copies: An example's copies are held out with it. Older runs resume with False, as they began.
        class_weight: "balanced", or a weight for some of the classes, as in {fall: 20}.
        false_alarm_rate: The share of held-out windows that the command may call `unknown`. With 0 it calls none so.
        normal: For a detector, the labels to train on, with commas between them, or "all".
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
    holdout_with_copies: bool = True
    class_weight: str | dict | None = None
    false_alarm_rate: float = FALSE_ALARM_RATE
    normal: str | int | list | None = None

    def __post_init__(self) -> None:
        if self.train is None:
            raise InputError("train classifier needs --train: a file, folder or Hub data set of series or texts")
        super().__post_init__()
        if self.method not in METHODS:
            raise InputError(f"unknown method {self.method!r}: choose from {', '.join(METHODS)}")
        if self.holdout is not None and not 0 <= self.holdout < 1:
            raise InputError(f"data.holdout must be at least 0 and below 1, not {self.holdout}")
        if isinstance(self.class_weight, str) and self.class_weight != "balanced":
            raise InputError(
                f"data.class_weight must be balanced, or map classes to weights, not {self.class_weight!r}"
            )
        is_detector = self.method == "detector"
        if not 0 <= self.false_alarm_rate <= 0.5 or (is_detector and not self.false_alarm_rate):
            least = "above 0" if is_detector else "at least 0"
            raise InputError(f"--false-alarm-rate must be {least} and at most 0.5, not {self.false_alarm_rate}")
        if self.normal is not None and not is_detector:
            raise InputError("--normal is for train detector")
        if self.holdout and (self.eval or self.eval_split or self.eval_config):
            raise InputError("data.holdout has no use beside --eval or --eval-split")

    @property
    def layout(self) -> Layout:
        return Layout(**{entry.name: getattr(self, entry.name) for entry in fields(Layout)})

    def read_eval(self, expected: Expected) -> Examples | None:
        """Reads the validation data. It may be in another format, so the options only apply where they fit."""
        if self.eval is None and self.eval_split is None and self.eval_config is None:
            return None
        source = self.eval or self.train
        assert source is not None
        config = self.dataset_config if self.eval_split is not None or source == self.train else None
        return read_series(source, Layout(), expected, config_name=self.eval_config or config, split=self.eval_split)

    def split(self, examples: Examples, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, str] | None:
        """Returns the indices to train on and to validate on, and what the latter are, if any are held out.

        They are whole subjects if there are any. Others come evenly from all classes, with all their copies, never a
        class's last one, and whatever the seed.
        """
        if not (self.holdout or (self.holdout is None and self.method == "gradient")):
            return None
        parts = max(2, round(1 / (self.holdout or 0.1)))
        if isinstance(examples, Windows) and not self.holdout_with_copies:
            held, folds = examples.folds(labels, parts)
        else:
            held, folds = folds_of(examples, labels, parts) if self.holdout_with_copies else ("", [])
        if folds:  # one that keeps every class, if there is one
            return *max(folds, key=lambda fold: labels.ndim > 1 or len(np.unique(labels[fold[0]]))), held
        classes = labels if labels.ndim == 1 else None
        firsts = first_copies(examples.inputs, classes) if self.holdout_with_copies else np.arange(len(labels))
        order = np.random.default_rng(0).permutation(np.unique(firsts))
        count = round(len(order) * self.holdout) if self.holdout else min(round(len(order) / 10), MAX_HELD_OUT)
        if labels.ndim == 1:
            order = order[np.argsort(labels[order], kind="stable")]
            order = order[1:][np.diff(labels[order]) == 0]
        else:
            order = order[2:]
        is_held = np.isin(firsts, order[np.linspace(0, len(order), min(count, len(order)), endpoint=False).astype(int)])
        return (np.flatnonzero(~is_held), np.flatnonzero(is_held), "validation data") if is_held.any() else None


@dataclass(frozen=True)
class Prepared:
    """The examples to train on, and what goes with them."""

    examples: Examples
    labels: np.ndarray  # class numbers [examples], or floats [examples, outputs]
    label_set: LabelSet
    class_weights: np.ndarray | None
    schema: Schema  # for the model to keep
    validation: Examples | None
    scored_on: str  # what the validation data is
    fingerprint: str  # of all that was read for training

    def announce(self) -> None:
        """Says what was read. A fitter calls this once it has nothing left to refuse."""
        examples, inputs = self.examples, self.examples.inputs
        shortest, longest = min(map(len, inputs)), max(map(len, inputs))
        length = f"{shortest:,}" + (f" to {longest:,}" if longest > shortest else "")
        if examples.is_text:
            parts = [f"{len(inputs):,} texts of {length} characters"]
        else:
            kind = "windows" if self.schema.window else "series"
            parts = [f"{len(inputs):,} {kind} of {length} steps", f"{inputs[0].shape[1]} channel(s)"]
            if missing := sum(int(np.isnan(series).sum()) for series in inputs):
                parts.append(f"{missing:,} missing value(s)")
        if self.label_set.names:
            parts.append(f"{len(self.label_set.names)} {'classes' if self.labels.ndim == 1 else 'output(s)'}")
        if examples.subjects:
            parts.append(f"{len(set(examples.subjects)):,} subject(s)")
        if self.schema.form:
            logger.info("%s: %s", examples.name, self.schema.describe())
        more = f"; {len(self.validation):,} more to validate on" if self.validation else ""
        logger.info("%s: %s%s", examples.name, ", ".join(parts), more)


def prepare(data: ClassificationData, expected: Expected, problem_type: str | None, known: LabelSet | None) -> Prepared:
    """Reads, cuts and splits the data. `expected` and the `known` labels are the starting model's, if there is one."""
    is_regression = (problem_type or (known and known.problem_type)) == REGRESSION
    expected = replace(expected, is_regression=is_regression)

    def cut(read: Examples) -> Examples:
        return cut_windows(read, True, is_regression)

    assert data.train is not None
    whole = read_series(data.train, data.layout, expected, config_name=data.dataset_config, split=data.train_split)
    examples, schema = cut(whole), _kept_schema(whole.schema, expected.schema)
    label_set = label_set_for(examples, problem_type, known)
    labels, scored_on = label_set.encode(examples), "validation data"
    if (validation := data.read_eval(_like(examples, label_set, replace(expected, schema=schema)))) is not None:
        label_set.encode(validation := cut(validation))  # finds an unknown label before any training
        if shared := sorted({*(validation.subjects or ())} & {*(examples.subjects or ())}):
            logger.warning(
                "%s: the subjects %s are trained on too, which flatters the score", validation.name, list_names(shared)
            )
    elif split := data.split(examples, labels):
        kept, held, scored_on = split
        validation, examples, labels = examples.select(held), examples.select(kept), labels[kept]
    if len(examples) < 2:
        raise InputError(f"{examples.where(0)}: the only example; at least two are needed")
    weights = class_weights(data.class_weight, labels, label_set)
    return Prepared(examples, labels, label_set, weights, schema, validation, scored_on, whole.fingerprint())


def _kept_schema(read: Schema, starting: Schema | None) -> Schema:
    """A starting model keeps its channels and its rate, and takes on the roles of the new data."""
    if starting is None:
        return read
    roles = {name: getattr(read, name) or getattr(starting, name) for name in ("label", "subject", "recording", "time")}
    return replace(
        read, **roles, left_out=starting.left_out | read.left_out, sensors=starting.sensors, steps=starting.steps
    )


def label_set_for(examples: Examples, problem_type: str | None, known: LabelSet | None) -> LabelSet:
    """Returns the `known` labels of a starting model if the data has no others, and else those of the data."""
    if known is None or problem_type not in (None, known.problem_type):
        return LabelSet.of(examples, problem_type)
    try:
        labels = known.encode(examples)
    except InputError:
        labels = (known := LabelSet.of(examples, known.problem_type)).encode(examples)
    if problem_type is None and _look_like_classes(labels, known.problem_type):
        raise InputError(
            f"{examples.name}: each example seems to have one class, but --model is for {known.problem_type}; pass "
            f"--set model.problem_type={SINGLE_LABEL}, or model.problem_type={known.problem_type} to keep it so"
        )
    return known


def _look_like_classes(labels: np.ndarray, problem_type: str) -> bool:
    if problem_type == REGRESSION:
        return labels.shape[1] == 1 and not (labels % 1).any() and len(np.unique(labels)) <= FEW_CLASSES
    return problem_type == MULTI_LABEL and bool((labels.sum(1) == 1).all())


def _like(examples: Examples, label_set: LabelSet, expected: Expected) -> Expected:
    return replace(
        expected,
        is_text=examples.is_text,
        channels=None if examples.is_text else examples.inputs[0].shape[1],
        labels=label_set.names,
        is_regression=label_set.problem_type == REGRESSION,
    )
