"""AdamW for a pretrained model whose weights differ widely in size, as T5's do: from 0.04 to 23 in t5-small."""

from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

from modeling_tattention.training.whitening import FUSED_DEVICES

NAME = "adamw_relative"  # as a recipe's `training.optim`
LEAST_SIZE = 1e-3  # A weight of zeros must move too.
LARGEST_SIZE = 3.0  # At their full rate, T5's embeddings learn hardly better, and the model forgets more of other text.


def relative_adamw(model: nn.Module, lr: float, weight_decay: float, **settings: Any) -> torch.optim.AdamW:
    """Returns AdamW with the rate of each weight multiplied by its size, the root of its mean square.

    This is the relative step of Adafactor (Shazeer and Stern, 2018), under which T5 learned. Sizes are taken once, so
    no step waits for a GPU, and a checkpoint's rates replace them. Only matrices decay, all by the same share.
    """
    groups: list[dict[str, Any]] = [{"params": []}]  # Trainer logs the rate of the first group.
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_logarithm = name.rpartition(".")[2].startswith("log_")  # Its steps are relative already.
            size = 1.0 if is_logarithm else _size(weight.detach())
            groups.append(
                {"params": [weight], "lr": lr * size, "weight_decay": weight_decay / size * (weight.ndim > 1)}
            )
    return torch.optim.AdamW(groups, lr, fused=next(model.parameters()).device.type in FUSED_DEVICES, **settings)


def _size(weight: torch.Tensor) -> float:
    return float(weight.float().square().mean().sqrt().clamp(LEAST_SIZE, LARGEST_SIZE))


def for_trainer(args: TrainingArguments) -> tuple[Any, dict[str, Any]]:
    settings = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return lambda: relative_adamw, settings | {"lr": args.learning_rate, "weight_decay": args.weight_decay}
