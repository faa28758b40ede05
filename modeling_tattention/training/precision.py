"""Whether a run on a CPU gains from bf16, which is slower than fp32 on many processors and for small models."""

import logging
import time
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

logger = logging.getLogger(__name__)

LEAST_WORK = 2e11  # weights × tokens: about 15 s of training. A shorter run would not repay the trial.
MOST_TIME, LOSS_TOLERANCE, LEAST_AGREEMENT = 0.9, 0.005, 0.99  # as shares of fp32's


def has_bf16() -> bool:
    """Whether the processor multiplies in bf16 itself. Others only imitate it."""
    found = torch.cpu.get_capabilities()
    return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def is_worth_a_trial(args: TrainingArguments, work: float) -> bool:
    """Whether a run of so many weights × tokens is on one CPU that has bf16, and long enough."""
    return args.use_cpu and args.world_size == 1 and work >= LEAST_WORK and has_bf16()


def gains_from_bf16(model: nn.Module, batch: dict[str, Any]) -> bool:
    """Whether the forward and backward pass on `batch` are clearly faster in bf16, with the same loss and gradient."""
    (seconds, loss, gradient), (our_seconds, our_loss, our_gradient) = (try_step(model, batch, bf16) for bf16 in (0, 1))
    agreement = float(torch.cosine_similarity(gradient, our_gradient, dim=0))
    is_equal = abs(our_loss - loss) <= LOSS_TOLERANCE * loss and agreement >= LEAST_AGREEMENT
    gains = is_equal and our_seconds <= MOST_TIME * seconds
    verdict = "training in bf16" if gains else "staying in fp32" if is_equal else "its results differ: staying in fp32"
    logger.info("a step in bf16 takes %.2f of the time; %s", our_seconds / seconds, verdict)
    return gains


def try_step(model: nn.Module, batch: dict[str, Any], bf16: int = False) -> tuple[float, float, torch.Tensor]:
    """Returns the least time of a few passes, their loss, and a sample of their gradient. The model is unchanged."""
    weights, was_training, times = [weight for weight in model.parameters() if weight.requires_grad], model.training, []
    model.eval()  # dropout would draw random numbers
    for _ in range(4):
        start = time.perf_counter()
        with torch.autocast(weights[0].device.type, torch.bfloat16, enabled=bool(bf16)):
            output = model(**batch, use_cache=False)
        loss = output.logits.float().square().mean() if output.loss is None else output.loss  # a batch without labels
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        sample = torch.cat([gradient.flatten()[:4096] for gradient in gradients if gradient is not None]).cpu()
        times.append(time.perf_counter() - start)
    model.train(was_training)
    return min(times), loss.item(), sample
