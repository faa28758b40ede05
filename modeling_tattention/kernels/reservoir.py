"""The reservoir's recurrence. A task is one group of units over sixteen series, which stays in the processor's cache.

An item of work is a thread's share of the tasks, so that it needs only one piece of scratch memory. The batch is the
innermost axis of every tensor here.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.functions import at_least
from modeling_tattention.kernels.lanes import LANES, Lanes, full, if_less, largest, load, nearest, store, total
from modeling_tattention.kernels.launch import Loop, part
from modeling_tattention.kernels.pointers import at, lanes_of, numbers_of, on_stack
from modeling_tattention.kernels.reservoir_unit import (
    attend,
    attend_backward,
    clear,
    norm_factor,
    recall,
    recall_backward,
    score,
    softmax,
)
from modeling_tattention.models.reservoir.recurrence import Form, Units

STRETCH = 16  # steps whose outputs are pooled, or written out, together
LARGEST_SIZE = 128  # of a unit, whose vectors lie on the stack, and
LONGEST_CONTEXT = 1024


def takes(inputs: Tensor, past: Tensor, steps: Tensor, length: int, form: Form, *units: Tensor) -> bool:
    batch, width = len(inputs), len(Units(*units).route)
    is_shaped = past.shape == (batch, form.memory + 1, width) and steps.shape == (batch,)
    return is_shaped and past.dtype == inputs.dtype and 0 < length <= inputs.shape[1] and fits(inputs, form, *units)


def fits(inputs: Tensor, form: Form, *tensors: Tensor) -> bool:
    units = Units(*tensors)
    count, size = units.out_bias.shape
    layers = ((size, size), (size, size), (4 * size, size), (size, 4 * size))
    shapes = [shape for rows, columns in layers for shape in ((count, rows, columns), (count, rows))]
    if [x.shape for x in units] != [*shapes, (count,), (count * size,), (count * size,)] or count % len(form.gaps):
        return False
    if inputs.ndim != 3 or not inputs.numel() or size > LARGEST_SIZE or not 0 < form.context <= LONGEST_CONTEXT:
        return False
    if [x.dtype for x in (inputs, *units)] != [torch.float32] * 10 + [torch.int64] * 2:
        return False
    if not all(0 < stride <= gap and gap % stride == 0 for gap, stride in zip(form.gaps, form.strides, strict=True)):
        return False
    sources, width = units.route - inputs.shape[2], count * size // len(form.gaps)
    is_near = (sources < 0) | (sources // width == torch.arange(count * size, device="cpu") // width)
    return bool((is_near & (units.route >= 0) & (units.delay >= 0)).all())


def forward(
    inputs: Tensor, past: Tensor, steps: Tensor, length: int, form: Form, *units: Tensor
) -> tuple[Tensor, tuple[Tensor]]:
    trace = inputs.new_empty(form.memory + 1 + length, past.shape[2], len(past))  # [M+1+T, H, B]
    trace[: form.memory + 1] = past.permute(1, 2, 0)
    lengths, nothing = inputs.new_full((len(inputs),), length), inputs.new_empty(0, 0, 0)
    advance(inputs, steps, lengths, length, form, Units(*units), trace, inputs.new_empty(0, 0), nothing)
    return trace[form.memory + 1 :].permute(2, 0, 1), (trace,)


def advance(
    inputs: Tensor,
    steps: Tensor,
    lengths: Tensor,
    length: int,
    form: Form,
    units: Units,
    trace: Tensor,
    thresholds: Tensor,
    sums: Tensor,
) -> None:
    """Goes on from the start of `trace` and fills it, unless it is empty, and counts `sums` over any `thresholds`."""
    size, width = units.out_bias.shape[1], len(units.route) // len(form.gaps)
    workers, ring = _workers(inputs, form), 1 << max(1, form.memory).bit_length()
    scratch = inputs.new_empty(
        workers, ring + STRETCH + 2 + 4 * thresholds.shape[1] + math.ceil(form.context / size), width, LANES
    )
    # The closed form's sizes get a loop of their own, in which a unit is unrolled into registers.
    is_usual = (size, form.context, form.activation) == (4, 4, "relu")
    operands = *_operands(inputs, steps, length, form, units), lengths.float(), trace, thresholds, sums, ring, scratch
    _advance(4 if is_usual else 0)(workers, len(inputs) * length * len(units.route), *operands)


def backward(
    upstream: Sequence[Tensor],
    kept: Sequence[Tensor],
    inputs: Tensor,
    past: Tensor,
    steps: Tensor,
    length: int,
    form: Form,
    *tensors: Tensor,
) -> tuple[Tensor | None, ...]:
    units, (trace,), (batch, time, num_inputs), memory = Units(*tensors), kept, inputs.shape, form.memory
    operands, workers = _operands(inputs, steps, length, form, units), _workers(inputs, form)
    (count, per_unit), groups = operands[1].shape, len(form.gaps)
    # Rows up to M hold the gradient of the slots, and the last that of the newest of `past`.
    d_slots, d_weights = torch.empty_like(trace), inputs.new_empty(math.ceil(batch / LANES), count, per_unit)
    scratch = inputs.new_empty(workers, ((2 * len(trace)) * len(units.route) + count * per_unit) // groups, LANES)
    _retreat(workers, trace.numel(), *operands, trace, upstream[0].permute(1, 2, 0), d_slots, d_weights, scratch)

    d_inputs, d_past, is_input = None, torch.zeros_like(trace[: memory + 1]), units.route < num_inputs
    d_past[:-1].index_add_(1, units.route[~is_input] - num_inputs, d_slots[:memory, ~is_input])
    d_past[-1] = d_slots[-1]
    if inputs.requires_grad:
        times = (torch.arange(time - memory - length, time, device="cpu")[:, None] - units.delay[is_input]).clamp(min=0)
        places, d_inputs = (
            (times * num_inputs + units.route[is_input]).flatten(),
            inputs.new_zeros(inputs[0].numel(), batch),
        )
        d_inputs = d_inputs.index_add_(0, places, d_slots[:-1, is_input].flatten(0, 1)).T.view_as(inputs)
    parts = d_weights.sum(0).split([weight[0].numel() for weight in units[:8]], dim=1)
    return d_inputs, d_past.permute(2, 0, 1), None, None, None, *map(Tensor.view_as, parts, units)


def _workers(inputs: Tensor, form: Form) -> int:
    return min(torch.get_num_threads(), math.ceil(len(inputs) / LANES) * len(form.gaps))


def _operands(inputs: Tensor, steps: Tensor, length: int, form: Form, units: Units) -> tuple[Any, ...]:
    weights = torch.cat([weight.flatten(1) for weight in units[:8]], dim=1)
    gaps, strides = (steps.new_tensor(values, dtype=torch.long)[:, None] for values in (form.gaps, form.strides))
    before = steps.minimum(form.context * gaps + steps % strides).float()  # [groups, B]; no more than float32 can count
    wiring = units.leak, units.route, units.delay, torch.cat((gaps, strides), dim=1)
    return inputs.permute(2, 1, 0), weights, *wiring, before, length, form.context, form.activation == "relu"


@part
def _due(steps: Lanes, stride: int) -> Lanes:
    """1 at multiples of the stride, and else 0."""
    return if_less(abs(steps - stride * nearest(steps / stride)), 0.5, 1, 0)


@part
def _fill(z: Any, y: Any, group: Any, time: int) -> None:
    """A group's slots, from its outputs `y` of the step before. It starts at slot `first`, and its series at `b`."""
    inputs, route, delay, first, width, b = group
    num_inputs, _, batch = inputs.shape
    for slot in range(width):
        source = numbers_of(route)[first + slot]
        if source < num_inputs:
            z[slot] = load(inputs, (source, max(time - numbers_of(delay)[first + slot], 0), b), batch - b)
        else:
            z[slot] = y[source - num_inputs - first]


@part
def _step(y: Any, queue: Any, window: Any, steps: Lanes, due: Lanes, units: Any, room: Any, form: Any) -> None:
    """Writes a group's outputs in the row after `y`. In short passes, so that the processor can overlap the units."""
    (weights, leak, count), (vector, hidden, shares, a), (size, context, is_relu) = units, room, form
    each, new = 10 * size * size + 7 * size, at(y, count * size)
    for u in range(count):
        score(at(weights, u * each), at(queue, u * size), window, steps, vector, at(shares, u * context), size, context)
    for u in range(count):
        softmax(at(shares, u * context), context)
    for u in range(count):
        own, column = at(weights, u * each), at(queue, u * size)
        attend(own, column, window, at(shares, u * context), vector, at(a, u * size), size, context)
    for u in range(count):
        recall(at(weights, u * each), at(a, u * size), hidden, at(new, u * size), size, is_relu)
    for u in range(count):
        factor, kept = norm_factor(at(new, u * size), size) * (due * leak[u]), 1 - due * leak[u]
        for i in range(size):
            new[u * size + i] = new[u * size + i] * factor + kept * y[u * size + i]


@part
def _read(y: Any, trace: Any, row: int, first: int, width: int, b: int) -> None:
    for slot in range(width):
        y[slot] = load(trace, (row, first + slot, b), trace.shape[2] - b)


@part
def _count(recent: Any, length: int, spans: Any, thresholds: Any, sums: Any, width: int, each: int) -> None:
    """Adds the rows after the first of `recent` to the sums of shares.py.

    For each, `spans` holds for how many steps its outputs stand, and their middle. Only a series' last is cut short.
    """
    for slot in range(width):
        for index in range(slot * each, (slot + 1) * each):
            y, threshold, found = at(recent, slot), full(thresholds[index]), at(sums, 4 * index)
            count, excess, rises, times = full(0), full(0), full(0), full(0)
            was_above = if_less(threshold, y[0], math.inf, 0)
            for row in range(length):
                y = at(y, width)
                above = if_less(threshold, y[0], spans[2 * row], 0)
                count, excess, times = count + above, excess + above * y[0], times + above * spans[2 * row + 1]
                rises, was_above = rises + if_less(was_above, above, 1, 0), above
            found[0], found[1] = found[0] + count, found[1] + (excess - count * threshold)
            found[2], found[3] = found[2] + rises, found[3] + times


@cache
def _advance(fixed_size: int) -> Loop:
    def loop(
        start: int,
        stop: int,
        inputs: Any,
        weights: Any,
        leak: Any,
        route: Any,
        delay: Any,
        clocks: Any,
        steps: Any,
        length: int,
        any_context: int,
        any_is_relu: bool,
        lengths: Any,
        trace: Any,
        thresholds: Any,
        sums: Any,
        ring: int,
        scratch: Any,
    ) -> None:
        size, context = fixed_size or len(route) // len(leak), fixed_size or any_context
        (_, time, batch), (workers, rows, width, _), each = inputs.shape, scratch.shape, thresholds.shape[1]
        memory, form = len(trace) - 1 - length if len(trace) else 0, (size, context, fixed_size > 0 or any_is_relu != 0)
        queue = at(lanes_of(scratch), start * rows * width)
        recent, found = at(queue, (ring + 1) * width), at(queue, (ring + STRETCH + 2) * width)
        room = on_stack(size), on_stack(4 * size), at(found, 4 * each * width), at(queue, ring * width)
        spans = on_stack(2 * STRETCH)
        for task in range((batch + LANES - 1) // LANES * len(clocks)):
            if not start <= task % workers < stop:
                continue
            b, number = task // len(clocks) * LANES, task % len(clocks)
            first, stride = number * width, clocks[number, 1]
            hop = 1 if len(trace) else stride  # without a trace, all series are in step, and time is counted in hops
            gap, mask = clocks[number, 0] // hop, 1
            while mask < (context - 1) * gap:  # a ring no longer than this group needs stays in the cache
                mask = 2 * mask + 1
            own = at(numbers_of(weights), first // size * weights.shape[1]), at(numbers_of(leak), first // size)
            group, units = (inputs, route, delay, first, width, b), (own[0], own[1], width // size)
            before, ends = load(steps, (number, b), batch - b), load(lengths, (b,), batch - b)
            clear(recent, width)
            clear(found, 4 * each * width)
            for row in range(max(0, memory - (context - 1) * gap), memory + 1 if len(trace) else 0):
                _read(recent, trace, row, first, width, b)
                _fill(at(queue, (row & mask) * width), recent, group, time - length - memory + row)
            hops = (int(largest(ends)) + hop - 1) // hop
            for begin in range(0, hops, STRETCH):
                end = min(begin + STRETCH, hops)
                for t in range(begin, end):
                    y, due = at(recent, (t - begin) * width), full(1) if hop == stride else _due(before + t, stride)
                    _fill(at(queue, ((memory + t) & mask) * width), y, group, time - length + t * hop)
                    if hop == stride or largest(due):
                        _step(y, queue, (memory + t, gap, mask, width), before + t, due, units, room, form)
                    else:
                        for slot in range(width):
                            y[width + slot] = y[slot]
                    span = hop - at_least(hop - at_least(ends - t * hop, 0), 0)
                    spans[2 * (t - begin)], spans[2 * (t - begin) + 1] = span, t * hop + 0.5 * (span - 1)
                _count(recent, end - begin, spans, at(numbers_of(thresholds), first * each), found, width, each)
                for t in range(begin, end if len(trace) else 0):
                    y = at(recent, (t - begin + 1) * width)
                    for slot in range(width):
                        store(trace, (memory + 1 + t, first + slot, b), batch - b, y[slot])
                for slot in range(width):
                    recent[slot] = recent[(end - begin) * width + slot]
            for index in range(width * each):
                for kind in range(4):
                    store(sums, (kind, first * each + index, b), batch - b, found[4 * index + kind])

    return Loop(loop, str(fixed_size))


@Loop
def _retreat(
    start: int,
    stop: int,
    inputs: Any,
    weights: Any,
    leak: Any,
    route: Any,
    delay: Any,
    clocks: Any,
    steps: Any,
    length: int,
    context: int,
    is_relu: bool,
    trace: Any,
    d_outputs: Any,
    d_slots: Any,
    d_weights: Any,
    scratch: Any,
) -> None:
    """Each step is computed again from the outputs, last step first."""
    size, width, per_unit = len(route) // len(leak), len(route) // len(clocks), weights.shape[1]
    (num_inputs, time, batch), rows, memory = inputs.shape, len(trace) - 1, len(trace) - 1 - length
    a, d_a, attending, recalling = on_stack(size), on_stack(size), on_stack(4 * size + context), on_stack(13 * size)
    queue = at(lanes_of(scratch), start * scratch.shape[1])
    y, d_queue = at(queue, rows * width), at(queue, (rows + 1) * width)
    d_y, d_own = at(d_queue, rows * width), at(d_queue, (rows + 1) * width)
    for task in range(len(d_weights) * len(clocks)):
        if not start <= task % len(scratch) < stop:
            continue
        b, group = task // len(clocks) * LANES, task % len(clocks)
        first, first_unit, before = group * width, group * (width // size), load(steps, (group, b), batch - b)
        clear(d_queue, (rows + 1) * width + width // size * per_unit)
        for row in range(rows):
            _read(y, trace, row, first, width, b)
            _fill(at(queue, row * width), y, (inputs, route, delay, first, width, b), time - rows + row)
        for t in range(length - 1, -1, -1):
            window, due = (memory + t, clocks[group, 0], -1, width), _due(before + t, clocks[group, 1])
            for unit in range(width // size):
                own, d_unit = at(numbers_of(weights), (first_unit + unit) * per_unit), at(d_own, unit * per_unit)
                slot, rate = unit * size, due * leak[first_unit + unit]
                for i in range(size):
                    gradient = d_y[slot + i] + load(d_outputs, (t, first + slot + i, b), batch - b)
                    d_a[i], d_y[slot + i] = gradient * rate, gradient * (1 - rate)
                score(own, at(queue, slot), window, before + t, attending, at(attending, 2 * size), size, context)
                softmax(at(attending, 2 * size), context)
                attend(own, at(queue, slot), window, at(attending, 2 * size), at(attending, size), a, size, context)
                recall_backward(own, d_unit, a, d_a, recalling, size, is_relu)
                attend_backward(own, d_unit, at(queue, slot), at(d_queue, slot), window, d_a, attending, size, context)
            for slot in range(width):
                if route[first + slot] >= num_inputs:
                    d_y[route[first + slot] - num_inputs - first] += d_queue[(memory + t) * width + slot]
        for row in range(rows + 1):
            for slot in range(width):
                store(d_slots, (row, first + slot, b), batch - b, d_queue[row * width + slot])
        for index in range(width // size * per_unit):
            d_weights[b // LANES, first_unit + index // per_unit, index % per_unit] = total(d_own[index])
