"""Builds a reservoir for the data from a preset, and fits it in closed form, as a classifier or as a detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.held_out import HeldOutFit, best_variation, fit_on_folds
from modeling_tattention.tasks.classification.motion import Variations, find_axes, is_varied
from modeling_tattention.tasks.classification.novelty import fit_novelty, has_novelty
from modeling_tattention.tasks.classification.readout import ReadoutFit, fit_readout
from modeling_tattention.tasks.classification.ridge import Rows
from modeling_tattention.tasks.classification.sample import Sample, Task
from modeling_tattention.tasks.classification.statistics import fit_feature_statistics, fit_input_statistics
from tattention_runtime.data.series.labels import NORMAL, SINGLE_LABEL, UNKNOWN

LEAN_EXAMPLES = 1000  # with more, or with varied copies, folds cost too much for the largest readout
FEWEST_HELD_OUT = 8  # examples, to set a threshold of `unknown` on
TRIAL_UNITS = 64  # of the small reservoir that tries the variations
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
    model = new_reservoir(inputs, settings, seed, device, preset)
    return model, fit_readout(model, inputs, labels.tolist(), choose_squashing=may_squash(model, settings), **options)


def may_squash(model: ReservoirAttentionClassifier, settings: dict[str, Any]) -> bool:
    return model.config.pooling != "shares" and "squash_features" not in settings


def new_reservoir(
    inputs: Sequence[np.ndarray],
    settings: dict[str, Any],
    seed: int,
    device: Any,
    preset: str | None,
    lean: bool = False,
) -> ReservoirAttentionClassifier:
    if preset is None and "vocab_size" in settings:
        preset, settings = "reservoir-ungrouped", FOR_TOKENS | settings
    preset = preset or ("reservoir-ungrouped" if settings.get("group_size", 1) is None else "reservoir")
    config = ReservoirAttentionConfig.from_preset(preset, inputs, lean, **{"wiring_seed": seed} | settings)
    return _seeded_model(config, seed).to(device).eval()


def axis_fields(extractor: ReservoirAttentionFeatureExtractor, settings: dict[str, Any], finds: bool) -> dict[str, Any]:
    """Returns the config fields for the axes that the user has set, or else that it `finds` or a variation needs."""
    axes = settings.get("axes")
    if axes is None and (finds or is_varied(settings.get("variation"))):
        axes = find_axes(extractor.channel_names, extractor.feature_size)
    return {"axes": axes, "channel_mean": extractor.mean, "channel_std": extractor.std} if axes else {}


def reservoir_for_folds(
    task: Task, settings: dict[str, Any], seed: int, device: Any, preset: str | None = None
) -> ReservoirAttentionClassifier:
    """Returns a reservoir without a readout yet, with the variation that suits the task's folds."""
    lean = bool(settings.get("axes")) or len(task.inputs) > LEAN_EXAMPLES
    model = new_reservoir(task.inputs, settings, seed, device, preset, lean)
    config, random = model.config, np.random.default_rng(0)
    if config.axes and config.variation is None:
        trial = task
        if task.labels.ndim == 1 and not task.labels.any():  # one class can only be told from its distortions
            trial = _with_distortions(task.part(LEAN_EXAMPLES)[0], Variations(config, task.channel_names), random)
        names = "axes", "channel_mean", "channel_std", "problem_type"
        fields = {name: getattr(config, name) for name in names} | {"num_units": TRIAL_UNITS}
        fields["num_labels"] = trial.labels.max() + 1 if trial.labels.ndim == 1 else trial.labels.shape[1]
        small = new_reservoir(trial.inputs, fields, seed, device, None, lean=True)
        fit_input_statistics(small, _varied_sample(small, trial, "mirrored"))
        config.variation = best_variation(small, trial)
    fit_input_statistics(model, _varied_sample(model, task, config.variation))
    return model


def fit_classifier(model: ReservoirAttentionClassifier, task: Task, rate: float, choose_squashing: bool) -> HeldOutFit:
    """Fits the readout, and the novelty for a false alarm `rate`."""
    model.drop_novelty()
    fit = fit_on_folds(model, task, sample := Sample.of(model, task), choose_squashing)
    if has_novelty(model):
        fit_novelty(model, sample, rate, fit.penalty)
    return fit


def fit_detector(
    task: Task, settings: dict[str, Any], seed: int, device: Any, rate: float, preset: str | None = None
) -> tuple[ReservoirAttentionClassifier, torch.Tensor]:
    """Returns a model with only a novelty, and that of held-out examples. The task's labels are kinds of normal."""
    settings = {"normal_labels": []} | settings | label_fields([NORMAL, UNKNOWN], SINGLE_LABEL)
    model = reservoir_for_folds(task, settings | {"false_alarm_rate": rate}, seed, device, preset)
    sample = Sample.of(model, task)
    fit_feature_statistics(model, Rows(sample.varied[0], *[torch.empty(0)] * 2), by_relevance=False)
    model.score.weight.data.zero_()
    model.score.bias.data.zero_()
    return model, fit_novelty(model, sample, rate)


def _varied_sample(model: ReservoirAttentionClassifier, task: Task, variation: str | None) -> Sequence[np.ndarray]:
    model.config.variation = variation
    inputs = task.part(LEAN_EXAMPLES)[0].inputs
    return Variations(model.config, task.channel_names).varied(inputs, np.random.default_rng(3))


def _with_distortions(task: Task, variations: Variations, random: np.random.Generator) -> Task:
    count, inputs = len(task.inputs), [*task.inputs, *variations.distorted(task.inputs, random)]
    folds = [(np.r_[kept, kept + count], np.r_[held, held + count]) for kept, held in task.folds]
    is_distorted = np.arange(2 * count) // count
    return replace(task, inputs=inputs, labels=is_distorted, weights=np.tile(task.weights, 2), folds=folds)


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
