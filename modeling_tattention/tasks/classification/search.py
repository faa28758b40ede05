"""Sizes a reservoir to the data, and chooses among a few kinds of it by leave-one-out on the training set."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modeling_tattention.models.reservoir.configuration import MAX_SCALES, ReservoirAttentionConfig
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.joint import can_join, joint_poolings
from modeling_tattention.tasks.classification.readout import (
    ReadoutFit,
    fit_input_statistics,
    fit_readout,
    solve_readout,
)

logger = logging.getLogger(__name__)

CLOSED_FORM = {"num_units": 64, "unit_size": 10, "pooling": "stats"}
FOR_TOKENS = {"input_size": 512, "min_leak": 0.3, "pooling": "mean"}
BY_GRADIENT = {"num_units": 16, "unit_size": 16, "pooling": "stats", "classifier_dropout": 0.2}
SEARCHED = ("num_units", "num_scales", "min_leak", "input_fraction", "squash_features")
SEARCH_EXAMPLES = 1000
UNITS_PER_CHANNEL, MOST_UNITS = 16, 192
MAX_INPUT_SHARE = 0.6  # of the slots; beyond it, the reservoir grows so that outputs still circulate
MAX_ROUTED_SIZE = 1024  # many channels get fewer scales


def candidates(lengths: Sequence[int], channels: int) -> list[dict[str, Any]]:
    """Settings for classes that differ in their course as a whole, in their shapes, and in their fine texture."""
    length = float(np.median(lengths))

    def scales_up_to(lag: float) -> int:
        return max(0, min(1 + int(math.log2(max(1, lag))), MAX_SCALES, (MAX_ROUTED_SIZE // channels - 1) // 2))

    return [
        {"num_scales": 0, "min_leak": _slowest_leak(lengths), "input_fraction": 0.4 if channels == 1 else 0.7},
        {"num_scales": scales_up_to(length / 4), "min_leak": 0.1, "input_fraction": 0.6},
        {"num_scales": scales_up_to(min(length / 20, 8)), "min_leak": 0.5, "input_fraction": 0.6},
    ]


def label_fields(names: Sequence[str], problem_type: str) -> dict[str, Any]:
    ids = {name: index for index, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": ids, "problem_type": problem_type}


def sized_config(defaults: dict[str, Any], settings: dict[str, Any]) -> ReservoirAttentionConfig:
    """`settings` are the user's, and win. Unless they give `num_units`, there are enough units for the input."""
    fields = defaults | settings
    if "num_units" not in settings:
        fields["num_units"] = 1 << 30  # room for any input, so that the config can say how large that is
        probe = ReservoirAttentionConfig(**fields)
        needed = math.ceil(probe.routed_size / MAX_INPUT_SHARE / probe.unit_size)
        fields["num_units"] = max(defaults.get("num_units", ReservoirAttentionConfig.num_units), needed)
    return ReservoirAttentionConfig(**fields)


def gradient_config(inputs: Sequence[np.ndarray], settings: dict[str, Any], seed: int) -> ReservoirAttentionConfig:
    """Trained units need to be few. The slowest of them spans a typical sequence."""
    min_leak = min(_slowest_leak([len(sequence) for sequence in inputs]), settings.get("max_leak", 1))
    return sized_config(BY_GRADIENT | {"min_leak": min_leak, "wiring_seed": seed}, settings)


def _slowest_leak(lengths: Sequence[int]) -> float:
    return float(f"{1 / np.median(lengths):.2g}")


def fit_best_reservoir(
    inputs: Sequence[np.ndarray], labels: np.ndarray, settings: dict[str, Any], seed: int, device: torch.device
) -> tuple[ReservoirAttentionClassifier, ReadoutFit]:
    """`settings` are config fields, of which the search leaves alone any that it would otherwise choose."""
    configs = _candidate_configs(inputs, settings, seed)
    sample = np.sort(np.random.default_rng(seed).permutation(len(inputs))[:SEARCH_EXAMPLES])
    examples, choose_squashing = [inputs[index] for index in sample], "squash_features" not in settings

    def best_of(configs: list[ReservoirAttentionConfig]) -> tuple[ReservoirAttentionClassifier, ReadoutFit]:
        models = [_seeded_model(config, seed, device) for config in configs]
        fits = _fit_readouts(models, examples, labels[sample], choose_squashing)
        for config, fit in zip(configs, fits, strict=True):
            chosen = ", ".join(f"{name} {getattr(config, name)}" for name in SEARCHED)
            logger.info("%s: leave-one-out error %.4g", chosen, fit.error)
        return min(zip(models, fits, strict=True), key=lambda entry: entry[1].error)

    model, fit = best_of(configs)
    if len(sample) < len(inputs):
        return model, fit_readout(model, inputs, labels.tolist())
    # Channels combine in more ways than a small reservoir can sample. With many examples, a wide one costs too much.
    units = min(UNITS_PER_CHANNEL * settings.get("input_size", 0), MOST_UNITS)
    if units > model.config.num_units and not settings.keys() & {"num_units", "vocab_size"}:
        wider = copy.deepcopy(model.config)
        wider.num_units = units
        return best_of([wider])
    return model, fit


def _seeded_model(config: ReservoirAttentionConfig, seed: int, device: torch.device) -> ReservoirAttentionClassifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model: Any = ReservoirAttentionClassifier(config)
    return model.to(device).eval()


def _fit_readouts(
    models: list[ReservoirAttentionClassifier], inputs: list[np.ndarray], labels: np.ndarray, choose_squashing: bool
) -> list[ReadoutFit]:
    if len(models) == 1 or not can_join(models[0].config):
        return [fit_readout(model, inputs, labels.tolist(), choose_squashing=choose_squashing) for model in models]
    for model in models:
        fit_input_statistics(model, inputs)
    poolings, targets = joint_poolings([model.model for model in models], inputs), torch.from_numpy(labels)
    return [solve_readout(*pair, targets, choose_squashing) for pair in zip(models, poolings, strict=True)]


def _candidate_configs(
    inputs: Sequence[np.ndarray], settings: dict[str, Any], seed: int
) -> list[ReservoirAttentionConfig]:
    base = CLOSED_FORM | {"wiring_seed": seed}
    if "vocab_size" in settings:  # the slope between two tokens means nothing
        return [sized_config(base | FOR_TOKENS, settings)]
    options = candidates([len(series) for series in inputs], settings["input_size"])
    if {"num_scales", "min_leak"} <= settings.keys():
        options = options[1:2] if settings["num_scales"] else options[:1]
    configs: list[ReservoirAttentionConfig] = []
    for option in options:
        option["min_leak"] = min(option["min_leak"], settings.get("max_leak", 1))
        if "num_units" in settings:  # a reservoir of the user's size gets the scales that it has room for
            width = settings["num_units"] * settings.get("unit_size", base["unit_size"])
            option["num_scales"] = max(0, min(option["num_scales"], (width // settings["input_size"] - 1) // 2))
        if (config := sized_config(base | option, settings)) not in configs:
            configs.append(config)
    return configs
