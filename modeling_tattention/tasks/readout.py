"""Trains a reservoir classifier in closed form: the units stay as they are, and ridge regression gives the readout."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_tattention.feature_extraction_reservoir import pad_sequences
from modeling_tattention.modeling_reservoir import IGNORED, ReservoirAttentionClassifier
from modeling_tattention.ops_ridge import Ridge, fit_ridge, sigmoid_scales, softmax_scale

# Outputs of one step of a batch. On a CPU, fewer make calls the main cost, and more spill out of the cache.
CPU_STEP_OUTPUTS, GPU_STEP_OUTPUTS = 64_000, 1 << 20
BATCH_VALUES = 1 << 22  # bounds a batch of very long series
MIN_BATCH = 16  # in a smaller batch, padding costs less than the steps of another batch would
STATISTICS_STEPS = 200_000
# Outputs are of order 1. Dividing by a smaller spread would blow up float32's rounding.
MIN_SPREAD = 1e-3


class ReadoutFit(NamedTuple):
    """Leave-one-out results, for all examples or, if they outnumber the features, for a random sample."""

    logits: Tensor
    labels: Tensor
    error: float  # mean squared, before calibration


def length_batches(
    model: ReservoirAttentionClassifier, inputs: Sequence[Any], indices: Sequence[int] | np.ndarray
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """The model's arguments for `inputs[indices]`, in batches of similar length, each with its indices."""
    config, is_cpu = model.config, model.device.type == "cpu"
    most = max(MIN_BATCH, (CPU_STEP_OUTPUTS if is_cpu else GPU_STEP_OUTPUTS) // config.hidden_size // 16 * 16)
    width = config.pooled_size if config.output_per_step else config.routed_size
    loaded = sorted(((np.asarray(inputs[i]), i) for i in map(int, indices)), key=lambda entry: -len(entry[0]))
    start = 0
    while start < len(loaded):
        longest = len(loaded[start][0])
        batch = loaded[start : start + min(most, max(1, BATCH_VALUES // max(1, longest * width)))]
        batch = batch[: max(MIN_BATCH, sum(len(sequence) >= 0.7 * longest for sequence, _ in batch))]
        padded = pad_sequences([sequence for sequence, _ in batch], model.main_input_name)
        if padded["attention_mask"].all():
            del padded["attention_mask"]
        yield [i for _, i in batch], {name: torch.from_numpy(array).to(model.device) for name, array in padded.items()}
        start += len(batch)


@torch.no_grad()
def predict_logits(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> Tensor:
    model.eval()
    logits = torch.empty(len(inputs), model.num_labels)
    for indices, batch in length_batches(model, inputs, range(len(inputs))):
        logits[indices] = model(**batch, use_cache=False).logits.float().cpu()
    return logits


@torch.no_grad()
def fit_input_statistics(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> None:
    """Brings the slopes and curvatures, which are tiny in a smooth series, to the scale of the values."""
    if not model.config.num_scales:
        return
    order, steps, sample = np.random.default_rng(0).permutation(len(inputs)), 0, []
    for index in map(int, order[: model.config.pooled_size]):
        sample.append(index)
        if (steps := steps + len(inputs[index])) > STATISTICS_STEPS:
            break
    routed = torch.cat([model.model.routed_inputs(**batch) for _, batch in length_batches(model, inputs, sample)])
    spread, centre = torch.std_mean(routed, dim=0, correction=0)
    model.model.input_norm.centre.copy_(centre)
    model.model.input_norm.spread.copy_(torch.where(spread > 1e-6, spread, 1))


@torch.no_grad()
def fit_readout(
    model: ReservoirAttentionClassifier, inputs: Sequence[Any], labels: Sequence[Any], *, choose_squashing: bool = False
) -> ReadoutFit:
    """Sets the model's readout by ridge regression, and leaves the model in evaluation mode.

    Each of `inputs` is a standardised series [time, channels] or a list of token ids, without padding. `labels` are
    what the model's `forward` takes. Leave-one-out picks the penalty and calibrates the probabilities.
    With `choose_squashing` it also sets the config's `squash_features`.
    Inputs are fetched a pool at a time, so memory stops growing once the examples outnumber the features.
    """
    if len(inputs) != len(labels):
        raise ValueError(f"there are {len(inputs)} inputs but {len(labels)} labels")
    model.eval()
    norm = model.model.input_norm
    if len(inputs) and not norm.centre.any():  # units that were trained with other statistics must keep them
        fit_input_statistics(model, inputs)
    batches = _pooled_batches(model, inputs, labels)
    sample: list[tuple[Tensor, Tensor]] = []
    for batch in batches:
        sample.append(batch)
        if sum(len(poolings) for poolings, _ in sample) >= model.config.pooled_size:
            break
    if sum(len(poolings) for poolings, _ in sample) < 2:
        raise ValueError("at least two labelled examples are needed")
    poolings, sample_labels = (torch.cat(parts) for parts in zip(*sample, strict=True))
    problem = str(model.config.problem_type)

    def regression(poolings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = model.features(poolings).cpu()  # not every accelerator has float64
        if problem != "single_label_classification":
            return features, labels.double().view(len(labels), model.num_labels)
        return features, F.one_hot(labels.long().view(len(labels)), model.num_labels).double()

    def fit(is_squashed: bool, more: Iterable[tuple[Tensor, Tensor]] = ()) -> tuple[Ridge, Tensor]:
        model.config.squash_features = is_squashed
        _fit_feature_statistics(model, poolings)
        features, targets = regression(poolings, sample_labels)
        return fit_ridge(features, targets, (regression(*batch) for batch in more)), targets

    is_squashed = model.config.squash_features
    if choose_squashing:
        fits = {choice: fit(choice) for choice in (False, True)}
        is_squashed = model.config.squash_features = fits[True][0].error < fits[False][0].error
    if choose_squashing and len(poolings) < model.config.pooled_size:  # the sample is all that there is
        _fit_feature_statistics(model, poolings)
        ridge, targets = fits[is_squashed]
    else:
        ridge, targets = fit(is_squashed, batches)
    factor, offset = torch.ones_like(ridge.bias), torch.zeros_like(ridge.bias)
    if problem == "single_label_classification":
        factor *= softmax_scale(ridge.held_out, targets)
    elif problem == "multi_label_classification":
        factor, offset = sigmoid_scales(ridge.held_out, targets)
    model.score.weight.copy_(ridge.weight * factor[:, None])
    model.score.bias.copy_(ridge.bias * factor + offset)
    return ReadoutFit(ridge.held_out * factor + offset, sample_labels, ridge.error)


def _pooled_batches(
    model: ReservoirAttentionClassifier, inputs: Sequence[Any], labels: Sequence[Any]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Poolings and labels, a row for each example or labelled step. The first pool is a random sample of them."""
    order, size = np.random.default_rng(0).permutation(len(inputs)), model.config.pooled_size
    pools = (length_batches(model, inputs, order[start : start + size]) for start in range(0, len(order), size))
    for indices, batch in chain.from_iterable(pools):
        poolings = model.model(**batch, use_cache=False, pooled_only=True).pooler_output
        answers = [np.asarray(labels[index]) for index in indices]
        if model.config.output_per_step:
            poolings = poolings[batch["attention_mask"].bool()] if "attention_mask" in batch else poolings.flatten(0, 1)
            targets = torch.from_numpy(np.concatenate(answers))
            if len(targets) != len(poolings):
                raise ValueError("with output_per_step, each input needs a label for each of its steps")
            problem = model.problem_type(targets[None])
        else:
            targets = torch.from_numpy(np.stack(answers))
            problem = model.problem_type(targets)
        if not (targets.isfinite().all() and poolings.isfinite().all()):
            raise ValueError("a label, or an output of the units, is not finite")
        if model.config.output_per_step or problem != "regression":
            is_scored = (targets != IGNORED).view(len(targets), -1).all(1)
            poolings, targets = poolings[is_scored.to(poolings.device)], targets[is_scored]
        yield poolings, targets


def _fit_feature_statistics(model: ReservoirAttentionClassifier, poolings: Tensor) -> None:
    if model.config.squash_features:  # by medians, so that the middle half of the examples spans tanh's straight part
        columns = poolings.T.contiguous()
        centre = columns.median(1).values
        spread = 1.5 * (columns - centre[:, None]).abs_().median(1).values
    else:
        spread, centre = torch.std_mean(poolings, dim=0)
    model.feature_norm.centre.copy_(centre)
    model.feature_norm.spread.copy_(spread.clamp(min=MIN_SPREAD))
