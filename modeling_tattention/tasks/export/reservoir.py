"""The reservoir's graph: from series as they were measured, or from tokens, to logits. Its loop stays a loop."""

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan

from modeling_tattention.models.reservoir.novelty import summary_of
from modeling_tattention.models.reservoir.recurrence import (
    Form,
    Units,
    block_step,
    input_slots,
    queue_step,
    route_slots,
)
from modeling_tattention.models.reservoir.series import ReservoirState, pooled
from modeling_tattention.models.reservoir.stream import Stream
from modeling_tattention.tasks.export.tracing import Tensors, TracedGraph, trace

BATCH, STEPS = 2, 3  # in the example


def reservoir_graphs(model: Any, extractor: Any) -> dict[str, TracedGraph]:
    config, reservoir = model.config, model.model
    name = "input_values" if config.vocab_size is None else "input_ids"
    with torch.no_grad():
        units = Units(*(x.clone() for x in reservoir.units(torch.float32)))

    def step(state: Tensors, lengths: Tensor, **inputs: Tensor) -> tuple[Tensors, Tensors]:
        if config.vocab_size is None:
            mean, std = (torch.tensor(x, dtype=torch.float64) for x in (extractor.mean, extractor.std))
            values = ((inputs[name] - mean) / std).float()
        else:
            values = reservoir.embed_tokens(inputs[name])
        thresholds = reservoir.thresholds.values if config.pooling == "shares" else None
        stream = (_LoopingStream if state else Stream)(config, reservoir.input_norm, thresholds)
        before = ReservoirState(**state) if state else stream._start(values, None)
        after = stream._advance(values, lengths, before, units, output_attentions=False)[0]
        summary = summary_of(after.moments, after.steps, config.input_size)
        logits, novelty = model.readout(pooled(after, config.pooling), summary)
        return {"logits": logits} | ({} if novelty is None else {"novelty": novelty}), after._asdict()

    example = torch.zeros(BATCH, STEPS, config.input_size, dtype=torch.float64)
    inputs = {name: example if config.vocab_size is None else example[..., 0].long()}
    inputs["lengths"] = torch.full((BATCH,), STEPS)
    axes = {other: {0: "batch"} for other in ("lengths", "logits", "novelty", *ReservoirState._fields)}
    return {"model": trace(model, step, inputs, lambda _: axes | {name: {0: "batch", 1: "time"}})}


class _LoopingStream(Stream):
    def recur(self, routed: Tensor, state: ReservoirState, length: int, units: Units, _: bool) -> tuple[Tensor, None]:
        form, loop = self.form, _block if self.config.working_memory == "block" else _queue
        slots = input_slots(routed, form.memory + length, units)
        times = state.steps + torch.arange(length)[:, None]  # [T, B]
        return loop(slots, times, state.outputs, routed.shape[-1], form, units).transpose(0, 1), None


def _block(slots: Tensor, times: Tensor, past: Tensor, num_inputs: int, form: Form, units: Units) -> Tensor:
    def step(rows: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        rows = block_step(route_slots(now[0], rows, num_inputs, units), rows, now[1], form, units)[0].contiguous()
        return rows, rows.clone()

    windows = slots[:, torch.arange(times.shape[0])[:, None] + torch.arange(form.context)]
    return scan(step, past, (windows.transpose(0, 1), times))[1]


def _queue(slots: Tensor, times: Tensor, past: Tensor, num_inputs: int, form: Form, units: Units) -> Tensor:
    """A traced loop copies its state at each step. So the queue is a ring with a place only for each of a unit's
    updates, its ticks. A step of rest writes to the place of the next tick, which that tick overwrites."""
    per_group, size = len(units.leak) // len(form.gaps), units.out_bias.shape[1]
    gaps, strides = (
        torch.tensor([x for x in xs for _ in range(per_group)])[:, None] for xs in (form.gaps, form.strides)
    )
    back = torch.arange(form.context - 1, -1, -1) * gaps  # [U, C], in steps
    back_ticks = back // strides
    places = 1 + (form.context - 1) * max(gap // stride for gap, stride in zip(form.gaps, form.strides, strict=True))

    def ticks(time: Tensor) -> Tensor:
        return (time[:, None, None] + strides - 1) // strides  # [B, U, 1]

    def rows(index: Tensor) -> Tensor:
        return index[..., None].expand(-1, -1, -1, size)

    def step(carried: tuple[Tensor, Tensor], now: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        (ring, y), (x, time) = carried, now
        z, tick = route_slots(x, y, num_inputs, units), ticks(time)
        ring = ring.scatter(2, rows(tick % places), z[:, :, None])
        window = ring.gather(2, rows((tick + places - back_ticks) % places))
        new = queue_step(z, window, back > time[:, None, None], y, form, units)[0]
        y = torch.where(tick * strides == time[:, None, None], new.view_as(z), y.view_as(z)).flatten(1).contiguous()
        return (ring, y), y.clone()

    refill = route_slots(slots[:, : form.memory + 1], past, num_inputs, units).transpose(1, 2)  # [B, U, M + 1, D]
    first = ticks(times[0])
    held = first - (first + places - torch.arange(places)) % places  # the tick that each place holds
    ring = refill.gather(2, rows((held * strides - times[0, :, None, None] + form.memory).clamp(0, form.memory)))
    return scan(step, (ring, past[:, -1].clone()), (slots[:, form.memory :].transpose(0, 1), times))[1]
