"""The reservoir as its equations state it: one sequence, one unit and one step at a time."""

import math

import torch


def reservoir_outputs(model, series):
    """[time, channels] → [time, hidden_size], for a `ReservoirAttentionModel` in float64."""
    config, weights = model.config, model.units
    size, context, truncation = config.unit_size, config.context_length, config.truncation_length
    inputs = [
        (_scales(series, t, config.num_scales) - model.input_norm.centre) / model.input_norm.spread
        for t in range(len(series))
    ]

    group = config.group_size or config.num_units
    delays = weights.delay.tolist() if config.group_size else [0] * config.hidden_size

    def unit_inputs(t, y):
        heard = {delay: torch.cat((inputs[max(0, t - delay)], y)) for delay in set(delays)}
        return torch.stack([heard[delay][i] for i, delay in zip(weights.route, delays, strict=True)]).split(size)

    def unit_output(u, z, window, previous):
        a = z
        if u < config.num_units - config.num_memory_only_units:
            query = (weights.query_key_weight[u] @ z + weights.query_key_bias[u])[:size]
            keys = torch.stack(
                [(weights.query_key_weight[u] @ row + weights.query_key_bias[u])[size:] for row in window]
            )
            values = torch.stack([weights.value_weight[u] @ row + weights.value_bias[u] for row in window])
            a = a + (keys @ query / math.sqrt(size)).softmax(0) @ values
        if u >= config.num_attention_only_units:
            m = (u - config.num_attention_only_units) % len(weights.in_weight)
            hidden = weights.in_weight[m] @ a + weights.in_bias[m]
            gate = hidden > 0 if config.hidden_act == "relu" else (1 + torch.erf(hidden / math.sqrt(2))) / 2
            a = a + weights.out_weight[m] @ (hidden * gate) + weights.out_bias[m]
        leak = config.max_leak * (config.min_leak / config.max_leak) ** (u % group / max(1, group - 1))
        leak = 1 - (1 - leak) ** config.clocks[u // group][1]
        return previous + leak * (a / (a.square().mean() + 1e-6).sqrt() - previous)

    def all_units(z, t, slots, y):
        is_due = torch.tensor([t % stride == 0 for _, stride in config.clocks]).repeat_interleave(group * size)
        held = [range(t, -1, -config.gaps[u // group])[:context] for u in range(len(z))]
        windows = [[slots[step][u] for step in steps] for u, steps in enumerate(held)]
        new = torch.cat([unit_output(u, z[u], window, y.split(size)[u]) for u, window in enumerate(windows)])
        return torch.where(is_due, new, y)

    zero, outputs = series.new_zeros(config.hidden_size), []
    rows = {}  # by step: the outputs so far, or the rows of the last block
    for t in range(len(series)):
        if truncation and t % truncation == 0:
            rows = {step: row.detach() for step, row in rows.items()}
        steps = range(max(0, t - (context - 1) * config.max_gap), t + 1)
        slots = {step: unit_inputs(step, rows.get(step - 1, zero)) for step in steps}
        renewed = steps if config.working_memory == "block" else [t]
        rows |= {step: all_units(slots[step], t, slots, rows.get(step - 1, zero)) for step in renewed}
        outputs.append(rows[t])
    return torch.stack(outputs)


def _scales(series, t, num_scales):
    def mean(end, width):
        return sum(series[max(0, end - back)] for back in range(width)) / width

    channels = [series[t]]
    for d in (2**scale for scale in range(num_scales)):
        channels += [mean(t, d) - mean(t - d, d), mean(t, d) - 2 * mean(t - d, d) + mean(t - 2 * d, d)]
    return torch.cat(channels)


def pool(outputs, model):
    if model.config.pooling == "shares":
        return _shares(outputs, model.thresholds.values)
    parts = {"last": [outputs[-1]], "mean": [outputs.mean(0)]}.get(model.config.pooling)
    return torch.cat(parts or [outputs.mean(0), outputs.amax(0), outputs.amin(0), outputs[-1]])


def _shares(outputs, thresholds):
    """Outputs are 0 before the first step. Being above a threshold has the slope of a sigmoid."""
    length = len(outputs)
    over = torch.stack([(y[:, None] - thresholds).flatten() for y in (0 * outputs[0], *outputs)])
    smooth = torch.sigmoid(10 * over)
    above = (over > 0) + smooth - smooth.detach()
    share, place = above[1:].mean(0), (2 * torch.arange(length).double() + 1) / length - 1
    height = over[1:].clamp(min=0).mean(0) / (share + 0.01)
    return torch.cat((share, height, (above[1:] * (1 - above[:-1])).mean(0), place @ above[1:] / length))
