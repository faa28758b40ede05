"""Takes a batch of series through the reservoir's units, a chunk at a time: padding, truncation and the state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.utils.generic import maybe_autocast

from .configuration import ReservoirAttentionConfig
from .novelty import MOMENTS, moments_of
from .recurrence import Form, Units, block, queue, queue_outputs
from .series import (
    ReservoirState,
    add_to_pooling,
    hold_missing,
    pooled_per_step,
    scale_reach,
    take_steps,
    with_lengths,
    with_scales,
)
from .shares import features_of, sums_of, whole_sums

INPUT_LIMIT = 1e9  # the square of a far larger value would overflow float32
CHUNK_OUTPUTS = 1 << 21  # numbers that one chunk of steps gives, which bounds the memory of a pass without gradients
CHUNK_STEPS = (16, 1024)


@dataclass
class Stream:
    """`values` are always [batch, time, channels], zero at padding, and `is_real` [batch, time] or None."""

    config: ReservoirAttentionConfig
    input_norm: Callable[[Tensor], Tensor]
    thresholds: Tensor | None = None  # for pooling by shares
    checkpoint: Callable[..., tuple[Tensor, ...]] | None = None  # calls a function, and again in the backward pass

    def __post_init__(self) -> None:
        gaps, strides = zip(*self.config.clocks, strict=True)
        self.form = Form(self.config.context_length, gaps, strides, self.config.hidden_act)

    def run(
        self,
        values: Tensor,
        is_real: Tensor | None,
        units: Units,
        cache: ReservoirState | None = None,
        wanted: tuple[bool, bool, bool] = (False, False, False),
    ) -> tuple[ReservoirState, list[Tensor | None]]:
        """Returns the final state, and each step's outputs, poolings and attention weights where they are `wanted`."""
        config, length = self.config, values.shape[1]
        state, values = self._start(values, cache), _real_first(values, is_real)
        truncation = config.truncation_length if torch.is_grad_enabled() else None
        size = truncation or self._chunk_steps(values)
        remaining = None if is_real is None else is_real.sum(1)

        def advance(chunk: Tensor, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
            """Tensors in and tensors out, as reentrant checkpointing demands."""
            before, units = ReservoirState(*tensors[: len(state)]), Units(*tensors[len(state) :])
            with maybe_autocast(chunk.device.type, enabled=False):
                after, outputs, weights = self._advance(chunk, lengths, before, units, wanted[2])
                poolings = pooled_per_step(before, outputs, config.pooling, self.thresholds) if wanted[1] else None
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

    def shares(self, values: Tensor, is_real: Tensor | None, units: Units) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the pooling, moments and steps of whole series, without a stream's state, which is far larger."""
        lengths = values.new_full(values.shape[:1], values.shape[1], dtype=torch.long)
        lengths = lengths if is_real is None else is_real.sum(1)
        with maybe_autocast(values.device.type, enabled=False):
            signals = self._signals(_real_first(values, is_real))
            routed = self.input_norm(with_scales(signals[:, 1:], self.config.num_scales))
            assert self.thresholds is not None
            pooling = features_of(whole_sums(routed, lengths, self.thresholds, self.form, *units), lengths)
        new = signals[:, -1 - values.shape[1] :]
        return pooling, moments_of(new, None if is_real is None else lengths, _sum_type(values)), lengths

    def outputs(self, values: Tensor, units: Units) -> Tensor:
        """Returns the outputs of whole sequences, which it runs in one chunk."""
        routed, start = self.input_norm(self.scales(values)), self._start(values, None)
        outputs, _ = self.recur(routed, start, values.shape[1], units, output_attentions=False)
        return outputs[:, :, -1] if self.config.working_memory == "block" else outputs

    def scales(self, values: Tensor) -> Tensor:
        """What `input_norm` sees of whole sequences: [batch, time, routed_size]."""
        return with_scales(self._signals(values)[:, 1:], self.config.num_scales)

    def _signals(self, values: Tensor) -> Tensor:
        """Returns whole sequences with their lengths, after repeats of their first step: one more than scales need."""
        signals = with_lengths(_cleaned(values, torch.zeros_like(values[:, :1])), self.config)
        return torch.cat((signals[:, :1].expand(-1, 1 + scale_reach(self.config.num_scales), -1), signals), dim=1)

    def _chunk_steps(self, values: Tensor) -> int:
        """Returns a chunk's length: enough that refilling the queue is a small part, and fixed in a traced program."""
        if torch.compiler.is_compiling():
            return CHUNK_STEPS[1]
        fitting = CHUNK_OUTPUTS // (len(values) * self.config.hidden_size)
        return min(max(fitting, CHUNK_STEPS[0], 2 * self.form.memory), CHUNK_STEPS[1])

    def _start(self, values: Tensor, cache: ReservoirState | None) -> ReservoirState:
        config, (batch, _, channels), memory = self.config, values.shape, self.form.memory
        history = (batch, max(1, scale_reach(config.num_scales) + memory + config.max_delay * config.max_gap), channels)
        outputs = (batch, memory + 1, config.hidden_size)
        if cache is not None:
            if not isinstance(cache, tuple | list):
                raise ValueError(f"a reservoir's cache is what its last call gave, not a {type(cache).__name__}")
            if len(cache) != len(ReservoirState._fields):
                raise ValueError("the cache is of a stream with a `window`, which every call must be given")
            cache = ReservoirState(*cache)
            if (cache.inputs.shape, cache.outputs.shape) != (history, outputs):
                raise ValueError(f"the cache, of {len(cache.steps)} rows, is not of this model and a batch of {batch}")
            return cache
        zeros = values.new_zeros(batch, config.hidden_size)
        total = zeros if self.thresholds is None else values.new_zeros(batch, 4, self.thresholds.numel())
        total, moments = total.to(_sum_type(values)), values.new_zeros(batch, MOMENTS, config.num_signals)
        steps = values.new_zeros(batch, dtype=torch.long)
        past = values.new_zeros(history), values.new_zeros(outputs)
        return ReservoirState(*past, steps, total, zeros, zeros, moments.to(total.dtype))

    def _after_history(self, values: Tensor, state: ReservoirState) -> Tensor:
        """Before a stream's start, its first value is taken to have always held, so that it shows no false slope."""
        values = _cleaned(values, state.inputs[:, -1:])
        history = torch.where((state.steps == 0)[:, None, None], values[:, :1], state.inputs)
        return torch.cat((history, values), dim=1)

    def recur(
        self, routed: Tensor, state: ReservoirState, length: int, units: Units, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the outputs and the attention weights of `queue` or `block`."""
        operands = routed, state.outputs, state.steps, length, self.form
        if self.config.working_memory == "block":
            return block(*operands, units)
        return queue(*operands, units) if output_attentions else (queue_outputs(*operands, *units), None)

    def _advance(
        self, values: Tensor, lengths: Tensor | None, state: ReservoirState, units: Units, output_attentions: bool
    ) -> tuple[ReservoirState, Tensor, Tensor | None]:
        """Runs one chunk, of which each row has `lengths` real steps and then padding."""
        config, length, series = self.config, values.shape[1], self._after_history(values, state)
        signals = with_lengths(series, config)
        routed = self.input_norm(with_scales(signals, config.num_scales))
        moments = state.moments + moments_of(signals[:, -1 - length :], lengths, state.moments.dtype)
        outputs, weights = self.recur(routed, state, length, units, output_attentions)
        if config.working_memory == "block":
            outputs, memory = outputs[:, :, -1], _last_steps(state.outputs[:, None], outputs, lengths)[:, 0]
        else:
            memory = _last_steps(state.outputs, outputs, lengths)
        if self.thresholds is not None:
            sums = sums_of(outputs, state.outputs[:, -1], self.thresholds, lengths, state.steps.to(state.total.dtype))
            state = state._replace(total=state.total + sums)
        state = state._replace(inputs=_last_steps(series[:, :-length], series[:, -length:], lengths))
        state = add_to_pooling(state._replace(outputs=memory, moments=moments), outputs, lengths, config.pooling)
        if weights is None or not output_attentions:
            return state, outputs, None
        return state, outputs, weights[:, : config.num_units - config.num_memory_only_units].transpose(1, 2)


def _sum_type(values: Tensor) -> torch.dtype:
    return values.dtype if values.device.type == "mps" else torch.float64


def _cleaned(values: Tensor, before: Tensor) -> Tensor:
    return hold_missing(values, before).clamp(-INPUT_LIMIT, INPUT_LIMIT)


def _real_first(values: Tensor, is_real: Tensor | None) -> Tensor:
    """Real steps move to the front, so that the recurrence need not know of padding."""
    return values if is_real is None else take_steps(values, (~is_real).byte().argsort(dim=1, stable=True))


def _last_steps(history: Tensor, steps: Tensor, lengths: Tensor | None) -> Tensor:
    """Returns the last N steps of `history` [B, N, ...] followed by each row's first `lengths` of `steps`."""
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
