"""What a reservoir takes from the training data before its readout is fitted: scales and thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.models.reservoir.shares import KINDS
from modeling_tattention.tasks.classification.batches import length_batches
from modeling_tattention.tasks.classification.ridge import Rows, relevance

STATISTICS_STEPS, STATISTICS_VALUES = 200_000, 1 << 28
THRESHOLD_SERIES, THRESHOLD_STEPS = 16, 1024
# Outputs stand still wherever a series does. On a threshold that lay just there, rounding would decide every such step.
THRESHOLD_JITTER = 1e-3
# Outputs are of order 1. Dividing by a smaller spread would blow up float32's rounding.
MIN_SPREAD = 1e-3
KIND_VARIANCES = {"share": 1.0, "height": 0.7, "rises": 0.5, "timing": 0.25}  # before the data has its say
BANDS = 3  # of gaps
RELEVANCE_EXAMPLES = 1000
FEW_EXAMPLES = 300  # with more, the 16 weights that `relevance` fits to the labels hardly flatter a held-out score
FAR_FROM_ZERO = 100  # standard deviations; float32 leaves such targets five digits


@torch.no_grad()
def fit_input_statistics(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> None:
    order = np.random.default_rng(0).permutation(len(inputs)).tolist()
    if model.config.num_scales:
        _fit_scales(
            model, inputs, order[: 4 * THRESHOLD_SERIES if model.config.group_size else model.config.pooled_size]
        )
    if model.config.pooling == "shares":
        _fit_thresholds(model, [inputs[index] for index in order[:THRESHOLD_SERIES]])


def fit_targets(config: ReservoirAttentionConfig, targets: np.ndarray, scales: bool) -> np.ndarray:
    """Sets the config's `target_mean` if the targets lie far from zero, and returns what is subtracted from them.

    Gradient descent also needs them to be of order 1, so `scales` sets `target_std` if they are not.
    """
    targets = targets.astype(np.float64).reshape(len(targets), -1)
    mean, std = targets.mean(0), targets.std(0)
    is_scaled = scales and not ((std > 0.1) & (std < 10)).all()
    is_centred = is_scaled or (abs(mean) > FAR_FROM_ZERO * std).any()
    config.target_mean = mean.tolist() if is_centred else None
    config.target_std = np.where(std > 0, std, 1).tolist() if is_scaled else None
    return mean * is_centred


def _fit_scales(model: ReservoirAttentionClassifier, inputs: Sequence[Any], order: list[int]) -> None:
    """Brings the slopes and curvatures, which are tiny in a smooth series, to the scale of the values."""
    steps, sample = 0, []
    for index in order:
        sample.append(index)
        if (steps := steps + len(inputs[index])) > min(STATISTICS_STEPS, STATISTICS_VALUES // model.config.routed_size):
            break
    batches = length_batches(model.config, model.device, inputs, sample)
    routed = torch.cat([model.model.routed_inputs(**batch) for _, batch in batches])
    spread, centre = torch.std_mean(routed.T.contiguous(), dim=1, correction=0)
    model.model.input_norm.centre.copy_(centre)
    model.model.input_norm.spread.copy_(torch.where(spread > 1e-6, spread, 1))


def _fit_thresholds(model: ReservoirAttentionClassifier, sample: list[Any]) -> None:
    """Sets each threshold to its output's value at a random step of a random series."""
    random, thresholds = np.random.default_rng(model.config.wiring_seed), model.model.thresholds.values
    starts = [random.integers(max(0, len(series) - THRESHOLD_STEPS) + 1) for series in sample]
    sample = [series[start : start + THRESHOLD_STEPS] for series, start in zip(sample, starts, strict=True)]
    source = random.integers(len(sample), size=thresholds.shape)
    step = random.integers(np.array([len(series) for series in sample])[source])
    found = THRESHOLD_JITTER * random.standard_normal(thresholds.shape)
    for indices, batch in length_batches(model.config, model.device, sample, range(len(sample))):
        outputs = model.model.unpooled(**batch)
        for row, index in enumerate(indices):
            output, which = np.nonzero(source == index)
            found[output, which] += outputs[row, step[output, which], output].float().cpu().numpy()
    thresholds.copy_(torch.from_numpy(found))


def fit_feature_statistics(
    model: ReservoirAttentionClassifier, sample: Rows, by_relevance: bool = True
) -> Tensor | None:
    """Sets each pooled column's centre and spread. If labels weigh shares `by_relevance`, it returns their Grams."""
    config, poolings, grams = model.config, sample.features, None
    if config.squash_features:  # by medians, so that the middle half of the examples spans tanh's straight part
        columns, middle = poolings.T.clone(memory_format=torch.contiguous_format), (len(poolings) - 1) // 2
        columns.numpy().sort()  # numpy's vectorised sort is several times faster than torch's median
        centre = columns[:, middle].clone()
        columns.sub_(centre[:, None]).abs_().numpy().sort()
        spread = (1.5 * columns[:, middle]).clamp(min=MIN_SPREAD)
    else:
        centre = poolings.mean(0)
        spread = ((poolings - centre).square_().sum(0) / (len(poolings) - 1)).sqrt().clamp(min=MIN_SPREAD)
        if config.pooling == "shares" and by_relevance:
            spread, grams = _by_relevance(config, sample, centre, spread)
        elif config.pooling == "shares":
            spread /= _kind_variances(len(spread)).sqrt()
    model.feature_norm.centre.copy_(centre)
    model.feature_norm.spread.copy_(spread)
    return grams


def _kind_variances(size: int) -> Tensor:
    return torch.tensor([KIND_VARIANCES[kind] for kind in KINDS]).repeat_interleave(size // len(KINDS))


def _by_relevance(
    config: ReservoirAttentionConfig, sample: Rows, centre: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether values or slopes tell the classes apart, at which scale, and whether it matters when, differs from one
    data set to the next. So each kind of feature gets a weight for each band of gaps, and one for the values.
    """
    groups, each = len(config.gaps), len(centre) // len(KINDS)
    bands = torch.where(torch.tensor(config.sees_values), BANDS, torch.arange(groups) * BANDS // groups)
    blocks = (torch.arange(len(KINDS))[:, None] * (BANDS + 1) + bands.repeat_interleave(each // groups)).flatten()
    variances = _kind_variances(len(centre))
    poolings, targets, weights = (part[:: -(-len(part) // RELEVANCE_EXAMPLES)] for part in sample)
    scales, grams = variances.sqrt() / spread, torch.empty(len(KINDS) * (BANDS + 1), len(poolings), len(poolings))
    for block, gram in enumerate(grams):
        (columns,) = torch.where(blocks == block)
        part = poolings.index_select(1, columns).sub_(centre[columns]).mul_(scales[columns]).float()
        torch.mm(part, part.T, out=gram)
    variances *= relevance(grams, targets, weights)[blocks]
    return spread / (variances / variances.mean()).sqrt(), grams
