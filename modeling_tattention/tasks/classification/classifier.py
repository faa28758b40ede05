"""A trained classifier with what prepares its input: loading it, reading data for it, and its scores."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from modeling_tattention.data.series.examples import Examples, Expected, Layout
from modeling_tattention.data.series.labelled import read_examples
from modeling_tattention.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from modeling_tattention.data.text.tokenizer import load_tokenizer
from modeling_tattention.errors import InputError, one_line
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.tasks.classification.batches import predict_logits
from modeling_tattention.tasks.classification.texts import encode_texts, text_logits
from modeling_tattention.tasks.classification.windows import Windowing, cut_windows
from modeling_tattention.training.loading import load_model

NEW_LAYOUT = {"format_version": 2}  # the first release had none, and read some wide headers in another order


@dataclass
class Classifier:
    model: Any
    preprocessor: Any  # the feature extractor, or the tokenizer

    @classmethod
    def load(cls, source: str, overrides: dict[str, Any] | None = None) -> "Classifier":
        model = load_model(source, AutoModelForSequenceClassification, overrides, dtype=torch.float32)
        refuse_output_per_step(getattr(model.config, "output_per_step", False))
        if model.config.vocab_size is not None:
            return cls(model, load_tokenizer(source))
        try:
            return cls(model, ReservoirAttentionFeatureExtractor.from_pretrained(Path(source).expanduser().as_posix()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{source}: cannot load its feature extractor ({one_line(error, 200)})") from error

    @property
    def labels(self) -> LabelSet:
        return labels_of(self.model.config)

    def expects(self, needs_labels: bool = True) -> Expected:
        config, known = self.model.config, {entry.name for entry in fields(Layout)}
        saved = {name: value for name, value in getattr(config, "data_layout", {}).items() if name in known}
        is_text, is_regression = config.vocab_size is not None, self.labels.problem_type == REGRESSION
        return Expected(
            is_text=is_text,
            channels=None if is_text else config.input_size,
            channel_names=None if is_text else self.preprocessor.channel_names,
            labels=() if is_regression else self.labels.names,
            is_regression=is_regression,
            layout=Layout(**saved),
            is_first_release="format_version" not in getattr(config, "data_layout", NEW_LAYOUT),
            needs_labels=needs_labels,
        )

    def read(
        self, source: str, layout: Layout, windowing: Windowing | None, needs_labels: bool = True, **hub: Any
    ) -> Examples:
        expected = replace(self.expects(needs_labels), per_step=windowing is not None)
        examples = read_examples(source, layout, expected, **hub)
        return cut_windows(examples, windowing, needs_labels, expected.is_regression) if windowing else examples

    def remember(self, layout: Layout) -> None:
        """So that `evaluate` and `classify` need not be told the columns again."""
        given = {name: value for name, value in asdict(layout).items() if value not in (None, [])}
        self.model.config.data_layout = getattr(self.model.config, "data_layout", NEW_LAYOUT) | given

    def logits(self, examples: Examples) -> Tensor:
        if isinstance(self.model.config, ReservoirAttentionConfig):
            logits = predict_logits(self.model, encode_inputs(self.preprocessor, examples))
        else:
            logits = text_logits(self.model, self.preprocessor, examples)
        if len(failed := (~logits.isfinite().all(1)).nonzero()):
            raise InputError(
                f"{examples.where(int(failed[0]))}: the model's output is not finite; are its weights damaged?"
            )
        return logits


def labels_of(config: Any) -> LabelSet:
    problem_type = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)
    return LabelSet(problem_type, [config.id2label[index] for index in range(config.num_labels)])


def label_set_for(examples: Examples, problem_type: str | None, known: LabelSet | None) -> LabelSet:
    """The `known` one of a starting model, if the data has no other labels."""
    if known is None or problem_type not in (None, known.problem_type):
        return LabelSet.of(examples, problem_type)
    try:
        known.encode(examples)
    except InputError:
        return LabelSet.of(examples, known.problem_type)
    return known


def refuse_output_per_step(is_per_step: bool) -> None:
    if is_per_step:
        raise InputError("the command has one label for each sequence; use a model with output_per_step from Python")


def encode_inputs(preprocessor: Any, examples: Examples) -> list[np.ndarray]:
    if isinstance(preprocessor, ReservoirAttentionFeatureExtractor):
        return [preprocessor.standardize(series) for series in examples.inputs]
    return encode_texts(preprocessor, examples)


def score_logits(logits: Tensor, labels: np.ndarray, label_set: LabelSet) -> dict[str, Any]:
    from sklearn import metrics

    logits, problem_type, details = logits.double(), label_set.problem_type, {}
    if problem_type == REGRESSION:
        scores = {
            "rmse": metrics.mean_squared_error(labels, logits) ** 0.5,
            "mae": metrics.mean_absolute_error(labels, logits),
            "r2": metrics.r2_score(labels, logits) if len(labels) > 1 else 0.0,
        }
    else:
        functional, targets = torch.nn.functional, torch.from_numpy(labels)
        is_multi = problem_type == MULTI_LABEL
        predicted = (logits > 0).numpy() if is_multi else logits.argmax(1).numpy()
        loss = (functional.binary_cross_entropy_with_logits if is_multi else functional.cross_entropy)(logits, targets)
        scores = {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
            "loss": loss,
        }
        every = {"labels": range(len(label_set.names)), "zero_division": 0}
        rows = zip(label_set.names, *metrics.precision_recall_fscore_support(labels, predicted, **every), strict=True)
        details["classes"] = {
            name: {"precision": float(precision), "recall": float(recall), "examples": int(count)}
            for name, precision, recall, _, count in rows
        }
    return {name: float(value) for name, value in scores.items()} | {"examples": len(labels)} | details
