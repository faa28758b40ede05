"""Wiener attention written out with a filter for every pair, for tests of its fast paths."""

import copy

import torch

from modeling_tattention import WienerConfig
from modeling_tattention.models.wiener.scores import WienerScores


def least_squares_filter(query, key, length, eps):
    """The definition, with no Fourier transform: the v that minimises ‖key ⊛ v − query‖² + eps·‖v − δ‖², reversed."""
    query, key = (torch.nn.functional.pad(x, (0, length - len(x))) for x in (query, key))
    shifts, identity = torch.stack([key.roll(-lag) for lag in range(length)]), torch.eye(length, dtype=key.dtype)
    return torch.linalg.solve(shifts @ shifts.T + eps * identity, shifts @ query + eps * identity[0])


def wiener_filter_reference(query, key, length, eps):
    q, k = torch.fft.fft(query, length), torch.fft.fft(key, length)
    return torch.fft.ifft((k * q.conj() + eps) / (k * k.conj() + eps)).real


def wiener_metric_reference(query, key, length, eps, penalty=1):
    """The metric for each pair of rows."""
    impulse = (torch.arange(length, device=query.device) == 0).to(query.dtype)
    return 0.5 * (penalty * (wiener_filter_reference(query, key, length, eps) - impulse)).norm(dim=-1)


def wiener_similarity_reference(query, key, length, eps, penalty=1):
    """The metric for all pairs, with a filter for each: [..., Tq, d] and [..., Tk, d] → [..., Tq, Tk]."""
    return wiener_metric_reference(query[..., :, None, :], key[..., None, :, :], length, eps, penalty)


def reference_attention(scores, query, key, value, allowed):
    config, (_, heads, _, width) = scores.config, query.shape
    length = width if config.wiener_filter_scale == 1 else 2 * width - 1
    lags = torch.fft.fftfreq(length, 1 / length, dtype=torch.float64)
    penalty = {
        "uniform": lambda: 1,
        "cosine": lambda: (1 + 0.5 * torch.cos(2 * torch.pi * lags / length)).sqrt(),
        "gaussian": lambda: torch.exp(-((lags / (length // 2) / 0.3) ** 2) / 2),
        "learned": lambda: scores.log_penalty.exp()[:, None, None],
    }[config.wiener_penalty]()
    if config.wiener_normalize:
        query, key = (x / (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt() for x in (query, key))
    metric = wiener_similarity_reference(query, key, length, config.wiener_eps or width, penalty)

    squared = config.wiener_metric == "squared"
    scale = config.wiener_scale or (200 if squared else 100) * width / 32
    if config.wiener_learn_scale:
        scale = scale * scores.log_scale.exp()[:, None, None]
    logits = -scale * metric ** (2 if squared else 1) / width**0.5
    if scores.distance_bias:
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        logits = logits - exact_slopes(heads)[:, None, None] * distance
    return (logits.masked_fill(~allowed, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def exact_slopes(heads):
    return torch.tensor([2 ** (-8 * (head + 1) / heads) for head in range(heads)], dtype=torch.float64)


def assert_scores_match_reference(
    form, layout, tolerance, dtype=torch.float64, device="cpu", gradients=True, length=11, first_position=0
):
    """Compares the output and every gradient, each by its relative error."""
    torch.manual_seed(0)
    causal, num_keys = layout == "causal", length if layout == "causal" else length + 2
    config = WienerConfig(hidden_size=48, num_attention_heads=3, attn_implementation="sdpa", **form)
    exact = WienerScores(config, causal, distance_bias=causal).double()
    for weight in exact.parameters():
        weight.data.normal_(0, 0.2)
    fast = copy.deepcopy(exact).to(device, dtype)
    inputs = [torch.randn(2, 3, tokens, 16).to(dtype).double() for tokens in (length, num_keys, num_keys)]
    upstream = torch.randn(2, length, 3, 16).double()
    allowed = torch.ones(2, 1, length, num_keys, dtype=torch.bool)
    allowed = allowed.tril() if causal else (torch.rand(allowed.shape) < 0.7) if layout == "masked" else allowed
    mask = allowed.to(device) if layout == "masked" else None
    positions = first_position + torch.arange(num_keys, device=device)[None]

    def results(forward, module, inputs):
        with torch.set_grad_enabled(gradients):
            output = forward(*(x.requires_grad_(gradients) for x in inputs))
        weights = [*inputs, *module.parameters()]
        return output, *(torch.autograd.grad(output, weights, upstream.to(output)) if gradients else ())

    expected = results(lambda *qkv: reference_attention(exact, *qkv, allowed), exact, [x.clone() for x in inputs])
    on_device = [x.to(device, dtype) for x in inputs]
    actual = results(lambda q, k, v: fast(q, fast.keys(k, positions), v, mask)[0], fast, on_device)
    for ours, reference in zip(actual, expected, strict=True):
        assert (ours.cpu() - reference).norm() / reference.norm() < tolerance
