"""The optimizer for training from scratch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import TrainingArguments

NAME = "shampoo"  # as a recipe's `training.optim`
RATES = {"matrices": 2.0, "rows": 5.0, "embeddings": 1.0, "vectors": 1.0}  # as multiples of the learning rate
LARGEST_SIDE = 4096  # to whiten; beyond it, the decomposition costs more than it gains
EARLY_STEPS = 20  # in which the gradients change quickly
COVARIANCE_DECAY, COVARIANCE_EVERY, DAMPING = 0.9, 2, 1e-3


class Shampoo(torch.optim.Optimizer):
    """Whitens the steps of a model's hidden matrices, as Muon does, for a fifth of its arithmetic.

        M = Nesterov momentum of the gradient, with its shorter side first
        U = (C + δI)^(-1/2) M, where C is a running mean of M Mᵀ; then each column of U is scaled to one size

    This is Shampoo (Gupta, Koren and Singer, 2018) on one side only. The root is taken anew only now and then, so a
    step is one product, where Muon's iteration takes fifteen. The table of n-grams gets Adagrad with one sum for each
    row, and all else gets AdamW. Frozen weights are left out.

    For Trainer and TRL: `Trainer(model, args, ..., optimizer_cls_and_kwargs=Shampoo.for_trainer(args))`.
    `Seq2SeqTrainer` has no such argument, so set the attribute of that name. It works with gradient accumulation, LoRA,
    DDP and FSDP2, under which each matrix is gathered for its step.

    Args:
        lr: AdamW's rate, for which 4e-3 suits a small new model. The other parts take fixed multiples of it.
        betas, eps: AdamW's. The first beta is also the matrices' momentum.
        weight_decay: For matrices and embeddings.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 4e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.05,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("Shampoo takes the model, not its parameters: it must tell matrices from embeddings")
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"need {lr=}, {eps=} and {weight_decay=} of at least 0, and {betas=} from 0 to below 1")
        kinds = _kinds_of_weights(model)
        lr, weight_decay = float(lr), float(weight_decay)  # a state with NumPy's numbers would not load
        groups = [
            {"params": weights, "kind": kind, "weight_decay": weight_decay * (kind in ("matrices", "embeddings"))}
            for kind in RATES
            if (weights := [weight for weight in kinds if kinds[weight] == kind and weight.requires_grad])
        ]
        super().__init__(groups, {"lr": lr, "betas": tuple(map(float, betas)), "eps": float(eps)})

    @classmethod
    def for_trainer(cls, args: TrainingArguments) -> tuple[Any, dict[str, Any]]:
        """For `optimizer_cls_and_kwargs`, with the rate, betas, epsilon and weight decay of `args`."""
        settings = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return lambda: cls, settings | {"lr": args.learning_rate, "weight_decay": args.weight_decay}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["kind"] in ("matrices", "rows"):
                for weight in weights:
                    (self._whiten if group["kind"] == "matrices" else self._move_rows)(weight, group)
            else:  # one call cannot take both sharded and whole tensors
                for kind in {type(weight) for weight in weights}:
                    self._adamw([weight for weight in weights if type(weight) is kind], group)
        return loss

    def _whiten(self, weight: Any, group: dict[str, Any]) -> None:
        state, side, (outputs, inputs) = self.state[weight], min(weight.shape), weight.shape
        if not state:
            square = torch.zeros(side, side, dtype=weight.dtype, device=weight.device)
            state.update(
                step=torch.zeros(()), momentum=torch.zeros_like(weight), covariance=square, root=square.clone()
            )
        step, beta, rate = int(state["step"].add_(1)), group["betas"][0], group["lr"] * RATES["matrices"]
        momentum = _whole(weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - beta), beta))
        momentum = momentum.T if outputs > inputs else momentum  # [side, longer side]
        if step <= EARLY_STEPS or step % COVARIANCE_EVERY == 0:
            state["covariance"].addmm_(momentum, momentum.T, beta=COVARIANCE_DECAY)
        if step <= 4 or step % max(EARLY_STEPS, side // 10) == 0:  # so that its cost grows as a step's does
            state["root"].copy_(_inverse_root(state["covariance"]))
        update = momentum.T @ state["root"] if outputs > inputs else state["root"] @ momentum
        sizes = update.float().square().sum(int(outputs > inputs), keepdim=True).add_(1e-30).rsqrt_()
        update *= sizes * math.sqrt(side / inputs)  # as large as an orthogonal matrix with Muon's scale
        weight.mul_(1 - rate * group["weight_decay"]).sub_(_sharded_like(weight, update), alpha=rate)

    def _move_rows(self, weight: Any, group: dict[str, Any]) -> None:
        """A row without a gradient stays as it is, so sparse and dense gradients give the same."""
        state, gradient, rate = self.state[weight], weight.grad, group["lr"] * RATES["rows"]
        if not state:
            state["squares"] = torch.zeros_like(weight[:, :1])
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            squares = state["squares"].index_add_(0, rows, values.square().mean(1, keepdim=True))[rows]
            weight.index_add_(0, rows, values / (squares.sqrt() + group["eps"]), alpha=-rate)
        else:
            squares = state["squares"].add_(gradient.norm(dim=1, keepdim=True).square() / weight.shape[1])
            weight.addcdiv_(gradient, squares.sqrt() + group["eps"], value=-rate)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                zeros = torch.zeros_like(weight)
                self.state[weight].update(step=torch.zeros(()), exp_avg=zeros, exp_avg_sq=zeros.clone())
        means, squares, steps = ([self.state[w][name] for w in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            weights,
            [weight.grad for weight in weights],
            means,
            squares,
            [],
            steps,
            fused=weights[0].is_cpu or None,  # elsewhere it would want the steps on the device
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "weight_decay", "eps")},
        )


def _kinds_of_weights(model: nn.Module) -> dict[Any, str]:
    """Names, not classes, tell the parts apart, since a checkpoint's own source has classes of its own."""
    kinds: dict[Any, str] = dict.fromkeys(model.parameters(), "vectors")
    for name, module in model.named_modules():
        parts, weight = name.split("."), module._parameters.get("weight")
        if weight is None or weight.ndim != 2:
            continue
        if "embed_ngrams" in parts and isinstance(module, nn.Embedding):
            kinds[weight] = "rows"
        elif isinstance(module, nn.Embedding) or {"lm_head", "score", "classifier"} & set(parts):
            kinds[weight] = "embeddings"
        elif isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's linear layer
            is_hidden = kinds[weight] != "embeddings" and 1 < min(weight.shape) <= LARGEST_SIDE
            kinds[weight] = "matrices" if is_hidden else "embeddings"
    return kinds


def _inverse_root(covariance: Tensor) -> Tensor:
    """Up to a factor. A gradient that is not finite leaves weights that are not, as under any optimizer."""
    matrix = covariance.to("cpu" if covariance.is_mps else covariance.device, torch.float32)
    values, vectors = torch.linalg.eigh((matrix / matrix.diagonal().mean()).nan_to_num(0, 0, 0))
    return vectors * (values.clamp(min=0) + DAMPING).rsqrt() @ vectors.T


def _whole(tensor: Any) -> Tensor:
    """Under FSDP2, gathered from the ranks."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _sharded_like(weight: Any, whole: Tensor) -> Tensor:
    if not hasattr(weight, "full_tensor"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
