"""Runs a frozen reservoir over many inputs, in batches of similar length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import pad_sequences
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.models.reservoir.novelty import MOMENTS, detector_logits

CPU_BATCH, GPU_STEP_OUTPUTS = 128, 1 << 20  # a batch's series on a CPU, and its outputs in one step on a GPU
BATCH_VALUES = 1 << 22  # in a batch of very long series; one of only MIN_BATCH series may have 8 times as many
MIN_BATCH = 16  # the kernel takes as long for fewer


def padded(sequences: Sequence[np.ndarray], name: str, pad_id: int = 0) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in pad_sequences(sequences, name, pad_id).items()}


def length_batches(
    config: ReservoirAttentionConfig, device: torch.device, inputs: Sequence[Any], indices: Sequence[int] | np.ndarray
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Yields a model's arguments for `inputs[indices]`, in batches of similar length, each with its indices."""
    most = CPU_BATCH if device.type == "cpu" else max(MIN_BATCH, GPU_STEP_OUTPUTS // config.hidden_size)
    input_name = "input_values" if config.vocab_size is None else "input_ids"
    width = config.pooled_size if config.output_per_step else config.routed_size
    loaded = sorted(((np.asarray(inputs[i]), i) for i in map(int, indices)), key=lambda entry: -len(entry[0]))
    start = 0
    while start < len(loaded):
        longest = len(loaded[start][0])
        similar = sum(len(sequence) >= 0.7 * longest for sequence, _ in loaded[start : start + most])
        fitting = BATCH_VALUES / max(1, longest * width)
        count = -(-min(similar, int(fitting) + 1) // MIN_BATCH) * MIN_BATCH
        batch = loaded[start : start + min(count, max(1, int(8 * fitting)))]
        arguments = padded([sequence for sequence, _ in batch], input_name)
        if arguments["attention_mask"].all():
            del arguments["attention_mask"]
        yield [i for _, i in batch], {name: tensor.to(device) for name, tensor in arguments.items()}
        start += len(batch)


@torch.no_grad()
def pooled_batches(
    model: ReservoirAttentionClassifier, inputs: Sequence[Any]
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yields the indices of some inputs, with their poolings and their summaries."""
    model.eval()
    for indices, batch in length_batches(model.config, model.device, inputs, range(len(inputs))):
        outputs = model.model(**batch, use_cache=False, pooled_only=True)
        yield indices, outputs.pooler_output, outputs.summary


def poolings_of(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Returns the poolings and the summaries of all inputs, on the CPU."""
    poolings = torch.empty(len(inputs), model.config.pooled_size, dtype=torch.float32)
    summaries = torch.empty(len(inputs), MOMENTS * model.config.num_signals, dtype=torch.float32)
    for indices, pooling, summary in pooled_batches(model, inputs):
        poolings[indices], summaries[indices] = pooling.cpu().float(), summary.cpu()
    return poolings, summaries


def cpu_features(model: ReservoirAttentionClassifier, poolings: Tensor) -> Tensor:
    """Returns what the readout sees of `poolings`, on the CPU, since not every accelerator has float64."""
    return model.features(poolings.to(model.device)).cpu()


@torch.no_grad()
def predict(model: ReservoirAttentionClassifier, inputs: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Returns the logits, and the novelty if the model has one.

    It sums in float64, so that the other examples in a batch do not show in the last digits.
    """
    logits = torch.empty(len(inputs), model.num_labels, dtype=torch.float64)
    novelty = None if model.novelty is None else logits.new_empty(len(inputs))
    weight, bias = model.score.weight.cpu().double(), model.score.bias.cpu().double()
    for indices, poolings, summaries in pooled_batches(model, inputs):
        features = model.features(poolings)
        logits[indices] = F.linear(features.cpu().double(), weight, bias)
        if novelty is not None and model.novelty is not None:
            exact = torch.float32 if model.device.type == "mps" else torch.float64
            novelty[indices] = model.novelty(features.to(exact), summaries).cpu().double()
    if novelty is not None and model.config.normal_labels is not None:
        return detector_logits(novelty), novelty
    return model.in_target_units(logits), novelty
