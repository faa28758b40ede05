"""From ridge regression's leave-one-out scores [N, O] to logits: a factor and an offset for each output."""

import torch
from torch import Tensor

from modeling_tattention.tasks.classification.ridge import Ridge, Rows

LEAST_FACTOR, MOST_FACTOR = 0.1, 1e3
OFFSET_FREEDOM = 3.0  # the prior's spread for an offset, over the spread of the classes' log weights
STRONG_SIGNAL = 0.4  # from about here on, a class's mean score grows no faster than its spread


def unbiased_scores(ridge: Ridge, sample: Rows, has_classes: bool) -> Tensor:
    """Returns the leave-one-out scores of classes or labels as new examples would get them.

    Leaving an example out shrinks its own class and no other, so that a small class always loses. Here each class keeps
    the share that it has in the whole data, and the spread and the mean that its score has with all its examples. For
    examples that are equally alike, the spread grows as the root of their number, and the mean's odds as their number.
    """
    weights, totals = sample.weights[:, None], ridge.mean * ridge.mass
    others = totals - weights * sample.targets
    growth, shares = (totals / others).nan_to_num(1.0).clamp(1, 2), others / (ridge.mass - weights)
    scores = ridge.mean + growth.sqrt() * (ridge.held_out - shares)
    lacking = (growth - 1) * (others > 1e-6 * weights)  # it is 0 but for an example's own class, if that has others
    if not has_classes or not lacking.any():
        return scores
    signal = (lacking * (ridge.held_out - shares)).sum() / (lacking * (1 - shares)).sum()
    signal = signal.clamp(-STRONG_SIGNAL, STRONG_SIGNAL)
    return scores + (1 - ridge.mean) * signal * (growth / (1 + (growth - 1) * signal) - growth.sqrt())


def softmax_scales(scores: Tensor, one_hot: Tensor, weights: Tensor) -> tuple[float, Tensor]:
    """Returns the factor and the offsets that make softmax(factor · scores + offsets) likeliest under `weights` [N].

    With more features than examples, ridge regression fits every example whatever its weight, so it is the offsets
    that favour a heavy class. They are free only as far as the classes' weights differ.
    """
    from scipy.optimize import minimize

    # As in Platt scaling, N right answers count for a certainty of (N + 1) / (N + 2), which keeps the factor finite.
    counts, doubt = one_hot.sum(0), 1 / (len(one_hot) + 2)
    targets = (1 - doubt) * one_hot + doubt * (1 - one_hot) / (one_hot.shape[1] - 1)
    freedom = OFFSET_FREEDOM * float((weights @ one_hot / counts)[counts > 0].log().std(correction=0))

    def loss(parameters: object) -> tuple[float, object]:
        """Returns the loss and its gradient, at the factor's log and the offsets in units of their freedom."""
        point = torch.tensor(parameters, dtype=scores.dtype)
        scaled, shifts = point[0].exp() * scores, point[1:]
        log_chances = (scaled + freedom * shifts).log_softmax(-1)
        errors = weights[:, None] * (log_chances.exp() - targets)
        gradient = torch.cat(((errors * scaled).sum()[None], freedom * errors.sum(0) + shifts))
        return float(shifts @ shifts / 2 - weights @ (targets * log_chances).sum(1)), gradient.numpy()

    bounds = [torch.tensor([LEAST_FACTOR, MOST_FACTOR]).log().tolist(), *[(None, None)] * len(counts)]
    best = torch.from_numpy(minimize(loss, [1.0] + [0.0] * len(counts), jac=True, bounds=bounds).x)
    return float(best[0].exp()), freedom * best[1:]


def sigmoid_scales(scores: Tensor, is_present: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Platt scaling: for each output, the factor and offset that make sigmoid(factor · score + offset) likeliest."""
    positives = is_present.sum(0)
    targets = torch.where(is_present > 0, (positives + 1) / (positives + 2), 1 / (len(scores) - positives + 2)).T
    design = torch.stack((scores.T, torch.ones_like(scores.T)), dim=-1)  # [O, N, 2]
    line, damping = design.new_zeros(len(design), 2, 1), 1e-6 * torch.eye(2, device=design.device)
    weighted = design.mT * weights
    for _ in range(30):  # Newton's method
        chance = (design @ line).sigmoid()
        curvature = weighted @ (chance * (1 - chance) * design) + damping
        line -= torch.linalg.solve(curvature, weighted @ (chance - targets[..., None]))
    # Where features say nothing, leaving an example out tilts its score away from its label. That is no signal.
    factor, offset = line[..., 0].unbind(1)
    return factor.clamp(min=0), torch.where(factor > 0, offset, (targets @ weights / weights.sum()).logit())
