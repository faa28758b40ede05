"""Trains a reservoir classifier in closed form: the units stay as they are, and ridge regression gives the readout."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import pad_sequences
from modeling_tattention.models.reservoir.modeling import IGNORED, ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.ridge import Ridge, fit_ridge, sigmoid_scales, softmax_scale

# Outputs of one step of a batch; on a CPU, for each thread. Fewer make calls the main cost, and more spill its cache.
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
    config: ReservoirAttentionConfig, device: torch.device, inputs: Sequence[Any], indices: Sequence[int] | np.ndarray
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """A model's arguments for `inputs[indices]`, in batches of similar length, each with its indices."""
    step_outputs = CPU_STEP_OUTPUTS * torch.get_num_threads() if device.type == "cpu" else GPU_STEP_OUTPUTS
    most = max(MIN_BATCH, step_outputs // config.hidden_size // 16 * 16)
    input_name = "input_values" if config.vocab_size is None else "input_ids"
    width = config.pooled_size if config.output_per_step else config.routed_size
    loaded = sorted(((np.asarray(inputs[i]), i) for i in map(int, indices)), key=lambda entry: -len(entry[0]))
    start = 0
    while start < len(loaded):
        longest = len(loaded[start][0])
        similar = sum(len(sequence) >= 0.7 * longest for sequence, _ in loaded[start : start + most])
        count = max(MIN_BATCH, similar // 16 * 16)  # whole vectors of the processor
        if len(loaded) - start < max(count, similar) + MIN_BATCH // 2:  # so few are not worth a batch of their own
            count = len(loaded) - start
        batch = loaded[start : start + min(count, max(1, BATCH_VALUES // max(1, longest * width)))]
        padded = pad_sequences([sequence for sequence, _ in batch], input_name)
        if padded["attention_mask"].all():
            del padded["attention_mask"]
        yield [i for _, i in batch], {name: torch.from_numpy(array).to(device) for name, array in padded.items()}
        start += len(batch)


@torch.no_grad()
def predict_logits(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> Tensor:
    model.eval()
    logits = torch.empty(len(inputs), model.num_labels)
    for indices, batch in length_batches(model.config, model.device, inputs, range(len(inputs))):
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
    batches = length_batches(model.config, model.device, inputs, sample)
    routed = torch.cat([model.model.routed_inputs(**batch) for _, batch in batches])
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
    is_all = len(poolings) < model.config.pooled_size
    return solve_readout(model, poolings, sample_labels, choose_squashing, None if is_all else batches)


@torch.no_grad()
def solve_readout(
    model: ReservoirAttentionClassifier,
    poolings: Tensor,
    sample_labels: Tensor,
    choose_squashing: bool,
    batches: Iterable[tuple[Tensor, Tensor]] | None = None,
) -> ReadoutFit:
    """`fit_readout`, from the poolings and labels of a random sample, and `batches` of all the others."""
    problem, norm = str(model.config.problem_type), model.feature_norm
    statistics = cache(partial(_feature_statistics, poolings.cpu()))

    def prepare(is_squashed: bool) -> None:
        model.config.squash_features = is_squashed
        for buffer, values in zip((norm.centre, norm.spread), statistics(is_squashed), strict=True):
            buffer.copy_(values)

    def regression(poolings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = model.features(poolings).cpu()  # not every accelerator has float64
        if problem != "single_label_classification":
            return features, labels.double().view(len(labels), model.num_labels)
        return features, F.one_hot(labels.long().view(len(labels)), model.num_labels).double()

    def fit(is_squashed: bool, more: Iterable[tuple[Tensor, Tensor]] = ()) -> tuple[Ridge, Tensor]:
        prepare(is_squashed)
        features, targets = regression(poolings, sample_labels)
        return fit_ridge(features, targets, (regression(*batch) for batch in more)), targets

    is_squashed = model.config.squash_features
    if choose_squashing:
        fits = {choice: fit(choice) for choice in (False, True)}
        is_squashed = fits[True][0].error < fits[False][0].error
    if choose_squashing and batches is None:
        prepare(is_squashed)
        ridge, targets = fits[is_squashed]
    else:
        ridge, targets = fit(is_squashed, batches or ())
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
    starts = range(0, len(order), size)
    pools = (length_batches(model.config, model.device, inputs, order[start : start + size]) for start in starts)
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


def _feature_statistics(poolings: Tensor, is_squashed: bool) -> tuple[Tensor, Tensor]:
    """The centre and the spread of each column."""
    if is_squashed:  # by medians, so that the middle half of the examples spans tanh's straight part
        columns, middle = poolings.T.clone(memory_format=torch.contiguous_format), (len(poolings) - 1) // 2
        columns.numpy().sort()  # numpy's vectorised sort is several times faster than torch's median
        centre = columns[:, middle].clone()
        columns.sub_(centre[:, None]).abs_().numpy().sort()
        spread = 1.5 * columns[:, middle]
    else:
        centre = poolings.mean(0)
        spread = ((poolings - centre).square_().sum(0) / (len(poolings) - 1)).sqrt()
    return centre, spread.clamp(min=MIN_SPREAD)
