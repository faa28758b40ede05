"""The optimizer for training from scratch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import TrainingArguments
from transformers.utils.generic import maybe_autocast

from modeling_tattention.training.whitening import FUSED_DEVICES, Bundle, bundled

NAME = "shampoo"  # as a recipe's `training.optim`
RATES = {"matrices": 2.0, "rows": 5.0, "embeddings": 1.0, "vectors": 1.0}  # as multiples of the learning rate
LARGEST_SIDE = 4096  # to whiten; beyond it, the decomposition costs more than it gains


class Shampoo(torch.optim.Optimizer):
    """Whitens the steps of a model's hidden matrices, as Muon does, for a fifth of its arithmetic.

        M = Nesterov momentum of the gradient, with its shorter side first
        U = (C + δI)^(-1/2) M, where C is a running mean of M Mᵀ; then each column of U is scaled to one size

    This is Shampoo (Gupta, Koren and Singer, 2018) on one side only. The root is taken anew only now and then, so a
    step is one product, where Muon's iteration takes fifteen. The table of n-grams gets Adagrad with one sum for each
    row, and all else gets AdamW. Frozen weights are left out. Matrices of one shape share each product, and on a GPU no
    step makes the host wait, unless the weights themselves are in 16 bits.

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
        self._bundles: dict[Tensor, Bundle] = {}  # by their first weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading ends here. It may have put the step counters on a device, from which each step would read them."""
        super().__setstate__(state)
        self._bundles = {}
        for own in self.state.values():
            if "step" in own:
                own["step"] = int(own["step"])

    def state_dict(self) -> dict[str, Any]:
        """Stores the step counters as tensors, as torch's optimizers do."""
        saved = super().state_dict()
        saved["state"] = {
            index: own | {"step": torch.tensor(float(own["step"]))} if "step" in own else own
            for index, own in saved["state"].items()
        }
        return saved

    @classmethod
    def for_trainer(cls, args: TrainingArguments) -> tuple[Any, dict[str, Any]]:
        """For `optimizer_cls_and_kwargs`, with the rate, betas, epsilon and weight decay of `args`."""
        settings = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return lambda: cls, settings | {"lr": args.learning_rate, "weight_decay": args.weight_decay}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        earlier, self._bundles = self._bundles, {}
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["kind"] == "matrices":
                self._whiten(weights, group, earlier)
            elif group["kind"] == "rows":
                for weight in weights:
                    self._move_rows(weight, group)
            else:
                self._adamw(weights, group)
        return loss

    def _whiten(self, weights: list[Tensor], group: dict[str, Any], earlier: dict[Tensor, Bundle]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                square = torch.zeros([min(weight.shape)] * 2, dtype=weight.dtype, device=weight.device)
                state.update(step=0, momentum=torch.zeros_like(weight), covariance=square, root=square)
            state["step"] += 1
        for weight in group["params"]:  # one that has left its bundle must not keep all of that in memory
            if weight.grad is None and (state := self.state.get(weight)) and state["root"]._base is not None:
                state.update({name: state[name].clone() for name in ("momentum", "covariance", "root")})
        for members in bundled(weights, self.state):
            states, bundle = [self.state[weight] for weight in members], earlier.pop(members[0], None)
            if bundle is None or not bundle.holds(states):  # as when some matrices have no gradient in this step
                bundle = Bundle(members, states)
            self._bundles[members[0]] = bundle
            with maybe_autocast(members[0].device.type, enabled=False):  # some loops step inside it
                bundle.step(group["lr"] * RATES["matrices"], group["betas"][0], group["weight_decay"])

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
            sizes = gradient.norm(dim=1, keepdim=True)
            squares = state["squares"].addcmul_(sizes, sizes, value=1 / weight.shape[1])
            weight.addcdiv_(gradient, squares.sqrt() + group["eps"], value=-rate)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        alike: dict[Any, list[Any]] = {}  # one call cannot take both sharded and whole tensors
        for weight in weights:
            if not (state := self.state[weight]):
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            state["step"] += 1
            alike.setdefault((state["step"], weight.device, weight.dtype, type(weight)), []).append(weight)
        options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        for (step, device, *_), same in alike.items():
            means, squares = ([self.state[weight][name] for weight in same] for name in ("exp_avg", "exp_avg_sq"))
            gradients = [weight.grad for weight in same]
            if device.type in FUSED_DEVICES:  # `adamw` would count for each weight, which on MPS is a launch for each
                counter = torch.full((), step, dtype=torch.float32, device=device)
                torch.ops.aten._fused_adamw_(same, gradients, means, squares, [], [counter] * len(same), **options)
            else:
                adamw(same, gradients, means, squares, [], [torch.tensor(step - 1.0) for _ in same], **options)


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
