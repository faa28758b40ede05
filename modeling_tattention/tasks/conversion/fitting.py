"""The first stage of distillation: one block after another learns to give the original's hidden states."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.conversion.layers import after_mixer, after_mlp, by_window, embed_windows

MIXER_STEPS = 64  # of one window each
WARMUP_STEPS = 4
CHANNEL_RATE = 0.03
MATRIX_RATE = 0.03  # as a share of the matrix's standard deviation
# The ridge penalty, in units of one token's total feature energy. A kept block has less to mend, so more is noise.
SWAPPED_RIDGE, KEPT_RIDGE = 1.6, 10.0


def fit_layers(
    teacher: TAttentionForCausalLM, student: TAttentionForCausalLM, layers: Collection[int], windows: Tensor
) -> None:
    """A block reads the student's own states and aims at the teacher's, so it also mends the errors below it."""
    wanted, teacher_context = embed_windows(teacher, windows)
    _, context = embed_windows(student, windows[:1])
    states = wanted
    for index in tqdm(range(len(student.model.layers)), "fitting layers", leave=False, delay=2):
        original, block = teacher.model.layers[index], student.model.layers[index]
        wanted_mixed = by_window(partial(after_mixer, original, teacher_context), wanted)
        wanted = by_window(partial(after_mlp, original), wanted_mixed)
        if index < min(layers):
            states = wanted
            continue
        if index in layers:
            _fit_mixer(block, context, states, wanted_mixed)
        states = by_window(partial(after_mixer, block, context), states)
        _fit_mlp(block, states, wanted, SWAPPED_RIDGE if index in layers else KEPT_RIDGE)
        states = by_window(partial(after_mlp, block), states)


def _relative_error(states: Tensor, wanted: Tensor) -> Tensor:
    """Returns the squared error relative to each state's size, or the first token's huge states would dominate."""
    return ((states - wanted).square().sum(-1) / _energy(wanted)).mean()


def _energy(states: Tensor) -> Tensor:
    return states.square().sum(-1).clamp(min=1e-12)  # an untrained token's embedding may be zero


@torch.enable_grad()
def _fit_mixer(block: Any, context: MixerContext, states: Tensor, wanted: Tensor) -> None:
    matrices = {id(module.weight) for module in block.mixer.modules() if isinstance(module, nn.Linear)}

    def rate_of(weight: Tensor) -> float:
        return MATRIX_RATE * float(weight.detach().std()) if id(weight) in matrices else CHANNEL_RATE

    groups = [{"params": [weight], "lr": rate_of(weight)} for weight in block.mixer.parameters()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12)  # a relative error has tiny gradients
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1) * (1 - step / MIXER_STEPS)
    )
    for step in range(MIXER_STEPS):
        window = [step % len(states)]
        _relative_error(after_mixer(block, context, states[window]), wanted[window]).backward()
        optimizer.step()
        schedule.step()
        block.zero_grad()


@torch.no_grad()
def _fit_mlp(block: Any, states: Tensor, wanted: Tensor, ridge: float) -> None:
    """Ridge regression of what is still missing on the MLP's features, added to its output matrix.

    Attention writes across channels, which a per-channel mixer cannot imitate; the MLP behind it can take that over.
    """
    mlp = block.mlp
    gram = states.new_zeros(mlp.down_proj.in_features, mlp.down_proj.in_features)
    moments = states.new_zeros(mlp.down_proj.in_features, mlp.down_proj.out_features)
    for window, target in zip(states, wanted, strict=True):  # [time, hidden]
        normalised = block.post_attention_layernorm(window)
        features = F.silu(mlp.gate_proj(normalised)) * mlp.up_proj(normalised)
        scale = _energy(target).rsqrt()[:, None]
        features, missing = features * scale, (target - window - mlp.down_proj(features)) * scale
        gram.addmm_(features.T, features)  # in place, so in fp32 under autocast too
        moments.addmm_(features.T, missing)
    gram.diagonal().add_(ridge * gram.trace() / states.shape[:2].numel())
    mlp.down_proj.weight += torch.linalg.solve(gram, moments).T
