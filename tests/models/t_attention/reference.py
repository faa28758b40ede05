"""The T-Attention mixer written out from its equations, for tests of its fast paths."""

import math

import torch

from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.common.operations import position_table
from tests.contract.models import build
from tests.models.t_attention.reference_bases import TERMS


def rotate_reference(heads, position_ids, base):
    width = heads.shape[-1]
    frequencies = torch.tensor([base ** (-2 * i / width) for i in range(width // 2)], dtype=heads.dtype)
    angles = position_ids[..., None, None] * frequencies
    turned = torch.complex(heads[..., : width // 2], heads[..., width // 2 :]) * torch.exp(1j * angles)
    return torch.cat((turned.real, turned.imag), dim=-1)


def temporal_kernel_reference(inputs, weight, is_real, starts_document):
    """The whole kernel, token by token; zero at padded steps."""
    result = torch.zeros_like(inputs)
    for row in range(inputs.shape[0]):
        newest_first = []
        for step in range(inputs.shape[1]):
            if is_real[row, step]:
                newest_first = [inputs[row, step], *([] if starts_document[row, step] else newest_first)]
                result[row, step] = sum(w * x for w, x in zip(weight, newest_first, strict=False))
    return result


def function_projection_reference(z, slope, bias, coefficients, basis):
    terms = [TERMS[basis.name](z, k, basis) for k in range(basis.size)]
    return slope * z + bias + sum(coefficients[k] * terms[k] for k in range(basis.size))


def resample_channels_reference(heads, size):
    width = heads.shape[-1]
    matrix = heads.new_zeros(width, size)
    for target in range(size):
        if size >= width:
            source = min(max((target + 0.5) * width / size - 0.5, 0), width - 1)
            matrix[:, target] = (1 - (torch.arange(width, dtype=heads.dtype) - source).abs()).clamp(min=0)
        else:
            first, end = target * width // size, math.ceil((target + 1) * width / size)
            matrix[first:end, target] = math.sqrt(width / size) / (end - first)
    return heads @ matrix


def reference_mixer(mixer, inputs):
    batch, length, hidden = inputs.shape
    config, weights = mixer.config, mixer.projection
    everywhere = torch.ones(batch, length, dtype=torch.bool)
    query, key, value = (
        function_projection_reference(
            temporal_kernel_reference(inputs, 5 * mixer.kernel.weight[:, role], everywhere, ~everywhere),
            5 * weights.slope[role],
            5 * weights.bias[role],
            5 * weights.coefficients[:, role],
            weights.basis,
        ).view(batch, length, config.num_attention_heads, -1)
        for role in range(3)
    )
    width = (config.projection_size or hidden) // config.num_attention_heads
    query, key = (
        rotate_reference(resample_channels_reference(heads, width), torch.arange(length)[None], config.rope_theta)
        for heads in (query, key)
    )
    scores = torch.einsum("bqhc,bkhc->bhqk", query, key) / width**0.5
    scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
    return 5 * weights.gain * torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), value).flatten(2)


def assert_mixer_matches_reference(settings, tolerance, dtype=torch.float64, device="cpu", prepare=lambda mixer: mixer):
    """Compares the output and every gradient, each by its relative error."""
    exact = build(settings, dtype=torch.float64).model.layers[0].mixer
    fast = build(settings, dtype=dtype).model.layers[0].mixer.to(device)
    inputs, upstream = torch.randn(2, 3, 19, exact.config.hidden_size).double()
    positions = torch.arange(19, device=device)[None]
    table = position_table(positions, fast.rotary_width, fast.config.rope_theta, dtype)
    context = MixerContext(positions, rotations={fast.rotary_width: table})

    def results(forward, mixer, inputs):
        output = forward(inputs.requires_grad_())
        return output, *torch.autograd.grad(output, [inputs, *mixer.parameters()], upstream.to(output))

    expected = results(lambda x: reference_mixer(exact, x), exact, inputs.clone())
    actual = results(lambda x: prepare(fast)(x, context)[0], fast, inputs.to(device, dtype))
    for ours, reference in zip(actual, expected, strict=True):
        assert (ours.cpu() - reference).norm() / reference.norm() < tolerance
