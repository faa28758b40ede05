"""One small model of each kind, with a batch for it."""

import torch

from tests.contract.models import MODELS, build, build_seq2seq, tokens
from tests.models.reservoir import models as reservoirs

KINDS = ("t_attention", "wiener", "reservoir")


def sample(kind, head=None, **settings):
    options = {} if head is None else {"head": head}
    if kind == "t_attention":
        model = build(MODELS["hybrid"] | {"update": "time"} | settings, **options)
        return model, {"input_ids": tokens(4, 6), "labels": tokens(4, 6)}
    if kind == "wiener":
        return build_seq2seq(settings, **options), {"input_ids": tokens(4, 6), "labels": tokens(4, 5, seed=2)}
    model = reservoirs.build(settings, **options)
    return model, {"input_values": reservoirs.sequences(model, 4, 6), "labels": torch.tensor([0, 2, 1, 1])}
