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

    def unit_inputs(x, y):
        return torch.cat((x, y))[weights.route].split(size)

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
            a = a + weights.out_weight[m] @ (hidden * (1 + torch.erf(hidden / math.sqrt(2))) / 2) + weights.out_bias[m]
        leak = config.max_leak * (config.min_leak / config.max_leak) ** (u / max(1, config.num_units - 1))
        return previous + leak * (a / (a.square().mean() + 1e-6).sqrt() - previous)

    def all_units(z, window, y):
        return torch.cat([unit_output(u, z[u], [row[u] for row in window], y.split(size)[u]) for u in range(len(z))])

    zero, outputs = series.new_zeros(config.hidden_size), []
    rows = {}  # by step: the outputs so far, or the rows of the last block
    for t in range(len(series)):
        if truncation and t % truncation == 0:
            rows = {step: row.detach() for step, row in rows.items()}
        steps = range(max(0, t - context + 1), t + 1)
        window = {step: unit_inputs(inputs[step], rows.get(step - 1, zero)) for step in steps}
        renewed = steps if config.working_memory == "block" else [t]
        rows |= {step: all_units(window[step], window.values(), rows.get(step - 1, zero)) for step in renewed}
        outputs.append(rows[t])
    return torch.stack(outputs)


def _scales(series, t, num_scales):
    def mean(end, width):
        return sum(series[max(0, end - back)] for back in range(width)) / width

    channels = [series[t]]
    for d in (2**scale for scale in range(num_scales)):
        channels += [mean(t, d) - mean(t - d, d), mean(t, d) - 2 * mean(t - d, d) + mean(t - 2 * d, d)]
    return torch.cat(channels)


def pool(outputs, pooling):
    parts = {"last": [outputs[-1]], "mean": [outputs.mean(0)]}
    return torch.cat(parts.get(pooling) or [outputs.mean(0), outputs.amax(0), outputs.amin(0), outputs[-1]])
