"""Runs several reservoirs over the same series as one wider reservoir.

A step of a few dozen series is too small to share among threads, and much of its time goes into calls.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionModel
from modeling_tattention.models.reservoir.recurrence import Units
from modeling_tattention.models.reservoir.series import pooled
from modeling_tattention.models.reservoir.stream import Stream
from modeling_tattention.tasks.classification.readout import length_batches


def can_join(config: ReservoirAttentionConfig) -> bool:
    """Split units must come first and last, which they would not in a joint reservoir."""
    has_split_units = config.num_attention_only_units or config.num_memory_only_units
    return not (has_split_units or config.output_per_step or config.vocab_size)


@torch.no_grad()
def joint_poolings(models: Sequence[ReservoirAttentionModel], inputs: Sequence[np.ndarray]) -> list[Tensor]:
    """Each model's `pooler_output`. They may differ in their number of units, scales, leaks, wiring and weights."""
    config = copy.copy(max((model.config for model in models), key=lambda config: config.num_scales))
    config.num_units = sum(model.config.num_units for model in models)
    widths, device = [model.config.hidden_size for model in models], models[0].device

    def input_norm(scales: Tensor) -> Tensor:
        """Fewer scales are the first channels of more."""
        return torch.cat([model.input_norm(scales[..., : model.config.routed_size]) for model in models], dim=-1)

    stream, units = Stream(config, input_norm), _joint_units(models)
    poolings = torch.empty(len(inputs), config.pooled_size, device=device)
    for indices, batch in length_batches(config, device, inputs, range(len(inputs))):
        is_real = batch["attention_mask"].bool() if "attention_mask" in batch else None
        state, _ = stream.run(batch["input_values"].float(), is_real, units)
        poolings[indices] = pooled(state, config.pooling)
    return [part.flatten(1) for part in poolings.unflatten(1, (-1, sum(widths))).split(widths, dim=2)]


def _joint_units(models: Sequence[ReservoirAttentionModel]) -> Units:
    """Their route leads into [the inputs of each model ; the outputs of each model]."""
    parts, first_input, first_output = [], 0, sum(model.config.routed_size for model in models)
    for model in models:
        units, num_inputs = model.units(torch.float32), model.config.routed_size
        shift = torch.where(units.route < num_inputs, first_input, first_output - num_inputs)
        parts.append(units._replace(route=units.route + shift))
        first_input, first_output = first_input + num_inputs, first_output + model.config.hidden_size
    return Units(*map(torch.cat, zip(*parts, strict=True)))
