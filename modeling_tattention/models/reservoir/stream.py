"""Takes a batch of series through the reservoir's units, a chunk at a time: padding, truncation and the state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .configuration import ReservoirAttentionConfig
from .recurrence import Units, block_reference, queue_reference
from .recurrence_fast import queue_fast
from .series import (
    ReservoirState,
    add_to_pooling,
    hold_missing,
    pooled_per_step,
    scale_reach,
    take_steps,
    with_scales,
)

INPUT_LIMIT = 1e9  # the square of a far larger value would overflow float32
CHUNK_OUTPUTS = 1 << 21  # numbers that one chunk of steps gives, which bounds the memory of a pass without gradients
CHUNK_STEPS = (16, 1024)


@dataclass
class Stream:
    """`values` are always [batch, time, channels], zero at padding, and `is_real` [batch, time] or None."""

    config: ReservoirAttentionConfig
    input_norm: Callable[[Tensor], Tensor]
    checkpoint: Callable[..., tuple[Tensor, ...]] | None = None  # calls a function, and again in the backward pass

    def run(
        self,
        values: Tensor,
        is_real: Tensor | None,
        units: Units,
        cache: ReservoirState | None = None,
        wanted: tuple[bool, bool, bool] = (False, False, False),
    ) -> tuple[ReservoirState, list[Tensor | None]]:
        """The final state, and those that are `wanted` of the outputs, poolings and attention weights of each step."""
        config, (batch, length, _) = self.config, values.shape
        state = self._start(values, cache)
        if is_real is not None:  # real steps move to the front, so that the recurrence need not know of padding
            values = take_steps(values, (~is_real).byte().argsort(dim=1, stable=True))
        truncation = config.truncation_length if torch.is_grad_enabled() else None
        size = truncation or min(max(CHUNK_OUTPUTS // (batch * config.hidden_size), CHUNK_STEPS[0]), CHUNK_STEPS[1])
        remaining = None if is_real is None else is_real.sum(1)

        def advance(chunk: Tensor, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
            """Tensors in and tensors out, as reentrant checkpointing demands."""
            before, units = ReservoirState(*tensors[: len(state)]), Units(*tensors[len(state) :])
            with torch.autocast(chunk.device.type, enabled=False):
                after, outputs, weights = self._advance(chunk, lengths, before, units, wanted[2])
                poolings = pooled_per_step(before, outputs, config.pooling) if wanted[1] else None
            return *after, *(part for part in (outputs if wanted[0] else None, poolings, weights) if part is not None)

        pieces = []
        for start, chunk in zip(range(0, length, size), values.split(size, dim=1), strict=True):
            lengths = None if remaining is None else (remaining - start).clamp(0, chunk.shape[1])
            if truncation and start:
                state = _cut_gradients(state, lengths)
            if self.checkpoint:
                results = self.checkpoint(advance, chunk, lengths, *state, *units)
            else:
                results = advance(chunk, lengths, *state, *units)
            state = ReservoirState(*results[: len(state)])
            pieces.append(results[len(state) :])
        joined = iter([_back_in_place(torch.cat(parts, dim=1), is_real) for parts in zip(*pieces, strict=True)])
        return state, [next(joined) if is_wanted else None for is_wanted in wanted]

    def scales(self, values: Tensor) -> Tensor:
        """What `input_norm` sees of whole sequences: [batch, time, routed_size]."""
        series = self._after_history(values, self._start(values, None))
        return with_scales(series, self.config.num_scales)[:, -values.shape[1] :]

    def _start(self, values: Tensor, cache: ReservoirState | None) -> ReservoirState:
        config, (batch, _, channels) = self.config, values.shape
        history = (batch, max(1, scale_reach(config.num_scales) + config.context_length - 1), channels)
        outputs = (batch, config.context_length, config.hidden_size)
        if cache is not None:
            cache = ReservoirState(*cache)
            if (cache.inputs.shape, cache.outputs.shape) != (history, outputs):
                raise ValueError(f"the cache, of {len(cache.steps)} rows, is not of this model and a batch of {batch}")
            return cache
        zeros = values.new_zeros(batch, config.hidden_size)
        total = zeros if values.device.type == "mps" else zeros.double()
        steps = values.new_zeros(batch, dtype=torch.long)
        return ReservoirState(values.new_zeros(history), values.new_zeros(outputs), steps, total, zeros, zeros)

    def _after_history(self, values: Tensor, state: ReservoirState) -> Tensor:
        """Before a stream's start, its first value is taken to have always held, so that it shows no false slope."""
        values = hold_missing(values, state.inputs[:, -1:]).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        history = torch.where((state.steps == 0)[:, None, None], values[:, :1], state.inputs)
        return torch.cat((history, values), dim=1)

    def _advance(
        self, values: Tensor, lengths: Tensor | None, state: ReservoirState, units: Units, output_attentions: bool
    ) -> tuple[ReservoirState, Tensor, Tensor | None]:
        """One chunk, of which each row has `lengths` real steps and then padding."""
        config, context, length = self.config, self.config.context_length, values.shape[1]
        series = self._after_history(values, state)
        routed = self.input_norm(with_scales(series, config.num_scales)[:, 1 - context - length :])
        has_begun = state.steps[:, None] + torch.arange(1 - context, length, device=values.device) >= 0
        operands, weights = (routed, state.outputs, has_begun, units), None
        if config.working_memory == "block":
            blocks, weights = block_reference(*operands)
            outputs, memory = blocks[:, :, -1], _last_steps(state.outputs[:, None], blocks, lengths)[:, 0]
        else:
            if output_attentions or torch.compiler.is_compiling():
                outputs, weights = queue_reference(*operands)
            else:
                outputs = queue_fast(*operands)
            memory = _last_steps(state.outputs, outputs, lengths)
        state = state._replace(inputs=_last_steps(series[:, :-length], series[:, -length:], lengths))
        state = add_to_pooling(state._replace(outputs=memory), outputs, lengths, config.pooling)
        return state, outputs, weights.transpose(1, 2) if output_attentions and weights is not None else None


def _last_steps(history: Tensor, steps: Tensor, lengths: Tensor | None) -> Tensor:
    """`history` [B, N, ...], moved on by each row's first `lengths` of `steps`."""
    size = history.shape[1]
    if lengths is None:
        return torch.cat((history[:, steps.shape[1] :], steps[:, -size:]), dim=1)
    index = lengths[:, None] + torch.arange(size, device=lengths.device)
    is_old = (index < size).view(*index.shape, *[1] * (steps.ndim - 2))
    old, new = take_steps(history, index.clamp(max=size - 1)), take_steps(steps, (index - size).clamp(min=0))
    return torch.where(is_old, old, new)


def _cut_gradients(state: ReservoirState, lengths: Tensor | None) -> ReservoirState:
    """A row that has ended keeps the gradient of its last output, as it would in a batch of its own."""
    outputs = state.outputs.detach()
    if lengths is not None:
        outputs = torch.where((lengths > 0)[:, None, None], outputs, state.outputs)
    return state._replace(inputs=state.inputs.detach(), outputs=outputs)


def _back_in_place(steps: Tensor, is_real: Tensor | None) -> Tensor:
    if is_real is None:
        return steps
    is_padding = ~is_real.view(*is_real.shape, *[1] * (steps.ndim - 2))
    return take_steps(steps, (is_real.cumsum(1) - 1).clamp(min=0)).masked_fill(is_padding, 0)
