"""Sizes a reservoir to the data, and fits it in closed form.

Series get one reservoir of small groups, with no search: see `grouped_config`. The poster's wiring, without groups, is
chosen by `group_size=None` or by a field in `OF_ONE_GROUP`. For that, three `candidates` are tried on a sample, each
with and without `squash_features`, and the lowest leave-one-out error wins. A field that the user sets is not searched.
"""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modeling_tattention.models.reservoir.configuration import MAX_SCALES, ReservoirAttentionConfig
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.readout import ReadoutFit, fit_readout

logger = logging.getLogger(__name__)

GROUPED = {"pooling": "shares", "hidden_act": "relu", "weight_gain": 3.0, "updates_per_gap": 4}
GROUP_SIZE, UNIT_SIZE, OUTPUTS = 4, 4, 1024
GAPS_IN_A_SERIES, LONGEST_GAP = 10, 128
MANY_EXAMPLES = 4096  # from here on, the readout costs more than the units, and by the square of its features
OF_GROUPS = {"group_size", "max_gap", "updates_per_gap", "max_delay", "value_fraction", "num_thresholds"}
# Before there were groups, these picked one of `candidates`. Unless a field of groups is set too, they still do.
OF_ONE_GROUP = {"num_scales", "min_leak", "max_leak", "input_fraction", "squash_features", "pooling", "working_memory"}
OF_ONE_GROUP |= {"num_attention_only_units", "num_memory_only_units", "num_memories"}  # counts, out of 64

UNGROUPED = {"num_units": 64, "unit_size": 10, "pooling": "stats"}
FOR_TOKENS = {"input_size": 512, "min_leak": 0.3, "pooling": "mean"}
BY_GRADIENT = {"num_units": 16, "unit_size": 16, "pooling": "stats", "classifier_dropout": 0.2}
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
    settings = {"series_length": _median_length(inputs)} | settings
    if settings.get("pooling") == "shares" and "vocab_size" not in settings:
        return grouped_config(inputs, settings, seed)
    min_leak = min(_slowest_leak([len(sequence) for sequence in inputs]), settings.get("max_leak", 1))
    return sized_config(BY_GRADIENT | {"min_leak": min_leak, "wiring_seed": seed}, settings)


def _median_length(inputs: Sequence[np.ndarray]) -> int:
    return round(np.median([len(series) for series in inputs]))


def _slowest_leak(lengths: Sequence[int]) -> float:
    return float(f"{1 / np.median(lengths):.2g}")


def grouped_config(inputs: Sequence[np.ndarray], settings: dict[str, Any], seed: int) -> ReservoirAttentionConfig:
    """The default for series. Several channels get twice the units, and are more often told apart by their values."""
    channels = settings["input_size"]
    size = max(
        1, settings.get("unit_size", max(UNIT_SIZE, math.ceil(channels / (settings.get("num_units") or math.inf))))
    )
    length = np.quantile([len(series) for series in inputs], 0.9)  # the slowest group must suit the long series too
    gap = min(max(1, round(length / GAPS_IN_A_SERIES)), LONGEST_GAP)
    gap = settings.get("max_gap", 1 if settings.get("working_memory") == "block" else gap)
    group = max(1, settings.get("group_size") or GROUP_SIZE)
    are_many = len(inputs) > MANY_EXAMPLES
    units = group * math.ceil(max(OUTPUTS * (1 if are_many else min(channels, 2)), 2 * channels) / size / group)
    fitted = {
        "num_units": units,
        "unit_size": size,
        "group_size": math.gcd(settings.get("num_units", units), GROUP_SIZE),
        "max_gap": gap,
        "max_delay": 3 if channels <= 3 else 1,  # many channels say more by what they do at the same time
        "num_scales": min(1 + round(math.log2(max(1, gap))), MAX_SCALES),
        "value_fraction": 0.25 if channels == 1 else 0.5,
        "num_thresholds": 1 if are_many else 2,
        "input_fraction": 0.625 if channels == 1 else 0.75,
        "min_leak": min(0.15 if channels == 1 else 0.3, settings.get("max_leak", 1)),
        "wiring_seed": seed,
    }
    return ReservoirAttentionConfig(**dict[str, Any](GROUPED | fitted | settings))


def is_grouped(settings: dict[str, Any]) -> bool:
    if settings.get("pooling") == "shares" or any(settings.get(name) is not None for name in OF_GROUPS):
        return "vocab_size" not in settings
    return not settings.keys() & {"vocab_size", "group_size", *OF_ONE_GROUP}


def fit_reservoir(
    inputs: Sequence[np.ndarray], labels: np.ndarray, settings: dict[str, Any], seed: int, device: Any, **options: Any
) -> tuple[ReservoirAttentionClassifier, ReadoutFit]:
    """`settings` are config fields, which win over those that would be chosen. `options` are `fit_readout`'s."""
    settings = {"series_length": _median_length(inputs)} | settings
    if is_grouped(settings):
        model = _seeded_model(grouped_config(inputs, settings, seed), seed, device)
        return model, fit_readout(model, inputs, labels.tolist(), **options)

    judged = np.arange(len(inputs)) if options.get("disjoint") is None else options["disjoint"]
    sample = np.sort(np.random.default_rng(seed).permutation(judged)[:SEARCH_EXAMPLES])
    examples, weights = [inputs[index] for index in sample], options.get("sample_weight")
    how: dict[str, Any] = {"choose_squashing": "squash_features" not in settings}
    how["sample_weight"] = None if weights is None else weights[sample]

    def tried(config: ReservoirAttentionConfig) -> tuple[ReservoirAttentionClassifier, ReadoutFit]:
        model = _seeded_model(config, seed, device)
        fit = fit_readout(model, examples, labels[sample].tolist(), **how)
        logger.info("%d scales, leaks from %g: leave-one-out error %.4g", config.num_scales, config.min_leak, fit.error)
        return model, fit

    model, fit = min(map(tried, _candidate_configs(inputs, settings, seed)), key=lambda entry: entry[1].error)
    if len(sample) < len(inputs):
        return model, fit_readout(model, inputs, labels.tolist(), **options)
    # Channels combine in more ways than a small reservoir can sample. With many examples, a wide one costs too much.
    units = min(UNITS_PER_CHANNEL * settings.get("input_size", 0), MOST_UNITS)
    if units > model.config.num_units and not settings.keys() & {"num_units", "vocab_size"}:
        wider = copy.deepcopy(model.config)
        wider.num_units = units
        return tried(wider)
    return model, fit


def _seeded_model(config: ReservoirAttentionConfig, seed: int, device: Any) -> ReservoirAttentionClassifier:
    """Builds a model for `fit_readout` to complete. Threads share torch's global generator, so it is left alone."""
    with torch.device("meta"):
        model: Any = ReservoirAttentionClassifier(config)
    generator = torch.Generator().manual_seed(seed)
    model.to_empty(device="cpu").model.units.reset_parameters(generator)
    for standardizer in (model.model.input_norm, model.feature_norm):
        standardizer.reset_parameters()
    if config.vocab_size is not None:
        model.model.embed_tokens.weight.data.normal_(generator=generator)
    return model.to(device).eval()


def _candidate_configs(
    inputs: Sequence[np.ndarray], settings: dict[str, Any], seed: int
) -> list[ReservoirAttentionConfig]:
    base = UNGROUPED | {"wiring_seed": seed}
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
