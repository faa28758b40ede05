"""Builds a reservoir for the data from a preset, and fits it in closed form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.readout import ReadoutFit, fit_readout

# The slope between two tokens means nothing.
FOR_TOKENS = {"input_size": 512, "min_leak": 0.3, "num_scales": 0, "input_fraction": 0.5, "pooling": "mean"}


def label_fields(names: Sequence[str], problem_type: str) -> dict[str, Any]:
    ids = {name: index for index, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": ids, "problem_type": problem_type}


def fit_reservoir(
    inputs: Sequence[np.ndarray],
    labels: np.ndarray,
    settings: dict[str, Any],
    seed: int,
    device: Any,
    preset: str | None = None,
    **options: Any,
) -> tuple[ReservoirAttentionClassifier, ReadoutFit]:
    """`settings` are config fields, which win over the preset's. `options` are `fit_readout`'s."""
    if preset is None and "vocab_size" in settings:
        preset, settings = "reservoir-ungrouped", FOR_TOKENS | settings
    preset = preset or ("reservoir-ungrouped" if settings.get("group_size", 1) is None else "reservoir")
    config = ReservoirAttentionConfig.from_preset(preset, series=inputs, **{"wiring_seed": seed} | settings)
    model = _seeded_model(config, seed).to(device)
    may_squash = config.pooling != "shares" and "squash_features" not in settings
    return model, fit_readout(model, inputs, labels.tolist(), choose_squashing=may_squash, **options)


def _seeded_model(config: ReservoirAttentionConfig, seed: int) -> Any:
    """Builds a model for `fit_readout` to complete. Threads share torch's global generator, so it is left alone."""
    with torch.device("meta"):
        model: Any = ReservoirAttentionClassifier(config)
    generator = torch.Generator().manual_seed(seed)
    model.to_empty(device="cpu").model.units.reset_parameters(generator)
    for standardizer in (model.model.input_norm, model.feature_norm):
        standardizer.reset_parameters()
    if config.vocab_size is not None:
        model.model.embed_tokens.weight.data.normal_(generator=generator)
    return model
