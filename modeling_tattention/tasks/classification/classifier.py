"""A trained classifier with what prepares its input: loading it, reading data for it, and its scores."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.tasks.classification.batches import predict
from modeling_tattention.tasks.classification.texts import row_logits, text_limit
from modeling_tattention.training.loading import load_model
from modeling_tattention.training.placement import placement
from tattention_runtime.arrays import frame_schema
from tattention_runtime.classification.labeller import Labeller, reads_text
from tattention_runtime.classification.texts import encode_texts, text_logits
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.results import Outputs
from tattention_runtime.data.series.schema import Schema
from tattention_runtime.data.series.stored import as_stored
from tattention_runtime.errors import InputError, one_line


@dataclass
class Classifier(Labeller):
    model: Any
    preprocessor: Any  # the feature extractor, or the tokenizer

    @classmethod
    def load(cls, source: str, overrides: dict[str, Any] | None = None) -> "Classifier":
        model = load_model(source, AutoModelForSequenceClassification, overrides, dtype=torch.float32)
        refuse_output_per_step(getattr(model.config, "output_per_step", False))
        if reads_text(model.config):
            return cls(model, load_tokenizer(source))
        try:
            return cls(model, ReservoirAttentionFeatureExtractor.from_pretrained(Path(source).expanduser().as_posix()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{source}: cannot load its feature extractor ({one_line(error, 200)})") from error

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def channel_names(self) -> list[str] | None:
        return getattr(self.preprocessor, "channel_names", None)

    def remember(self, schema: Schema) -> None:
        """Keeps the schema with the model, for all later reading to apply."""
        self.model.config.data_layout = as_stored(schema)
        if isinstance(self.preprocessor, ReservoirAttentionFeatureExtractor):
            self.preprocessor.schema = frame_schema(self.model.config.data_layout)

    def raw_outputs(self, examples: Examples) -> Outputs:
        if isinstance(self.model.config, ReservoirAttentionConfig):
            logits, novelty = predict(self.model, encode_inputs(self.preprocessor, examples))
            return logits.numpy(), None if novelty is None else novelty.numpy()
        run, limit = partial(row_logits, self.model), text_limit(self.config, self.preprocessor)
        return text_logits(run, self.preprocessor, examples, limit, self.labels.problem_type), None


def refuse_output_per_step(is_per_step: bool) -> None:
    if is_per_step:
        raise InputError("the command has one label for each sequence; use a model with output_per_step from Python")


def encode_inputs(preprocessor: Any, examples: Examples) -> list[np.ndarray]:
    if isinstance(preprocessor, ReservoirAttentionFeatureExtractor):
        return [preprocessor.standardize(series) for series in examples.inputs]
    return encode_texts(preprocessor, examples)


def load_labeller(source: str, device: str) -> Classifier:
    place, classifier = placement(device), Classifier.load(source)
    place(classifier.model)
    return classifier
