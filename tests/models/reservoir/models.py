"""Tiny reservoirs, and data for them."""

import numpy as np
import pytest
import torch

from modeling_tattention import ReservoirAttentionClassifier, ReservoirAttentionConfig

SIZES = {"input_size": 2, "num_units": 4, "unit_size": 5, "context_length": 3, "num_labels": 3}
GROUPS = {"wiring_seed": 1, "group_size": 2, "max_gap": 2, "updates_per_gap": 1, "max_delay": 2, "num_scales": 2}
VARIANTS = {
    "default": {},
    "poster": {"pooling": "last", "min_leak": 1, "truncation_length": 3, "input_fraction": 0.01},
    "closed_form": {"pooling": "stats", "num_scales": 2, "squash_features": True},
    "block": {"working_memory": "block", "pooling": "stats", "truncation_length": 4},
    "separate": {"num_attention_only_units": 1, "num_memory_only_units": 2, "num_memories": 2},
    "no_attention": {"num_memory_only_units": 4, "context_length": 1},
    "no_memory": {"num_attention_only_units": 4, "fixed_query_key": True},
    "per_step": {"output_per_step": True, "pooling": "stats"},
    "groups": GROUPS | {"pooling": "shares", "unit_size": 4, "context_length": 4, "hidden_act": "relu"},
    "tokens": {"vocab_size": 11, "input_size": 6},
}
every_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def build(settings, dtype=torch.float32, head=ReservoirAttentionClassifier, **overrides):
    """In eval mode, with every weight and statistic perturbed."""
    torch.manual_seed(0)
    model = head(ReservoirAttentionConfig(**(SIZES | settings | overrides)))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.08 * torch.randn_like(tensor)
    return model.to(dtype).eval()


def sequences(model, batch, length, seed=1):
    random, config = torch.Generator().manual_seed(seed), model.config
    if config.vocab_size:
        return torch.randint(config.vocab_size, (batch, length), generator=random)
    return torch.randn(batch, length, config.input_size, generator=random).to(model.dtype)


def waves(count, seed=0, names=("slow", "medium", "fast"), lengths=(12, 20)):
    """Series [time, 2] of unequal lengths, whose class is their frequency, and their labels."""
    random, series, labels = np.random.default_rng(seed), [], []
    for index in range(count):
        angles = np.arange(random.integers(*lengths)) * (0.3 + index % len(names)) + random.uniform(0, 6)
        clean = np.stack((np.sin(angles), 50 + 10 * np.cos(angles)), axis=1)
        series.append((clean + 0.05 * random.normal(size=clean.shape)).round(2))
        labels.append(names[index % len(names)])
    return series, labels
