"""The second stage of distillation: the whole model learns to give the original's next-token distribution."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, default_data_collator

from modeling_tattention.tasks.conversion.layers import divergence
from tattention_runtime.data.text.encoding import opening_id, separator_id
from tattention_runtime.data.text.windows import IGNORED, EvaluationWindows


@dataclass
class WindowBatches:
    """Collates windows. If the tokenizer starts every text with a token, so does each window: attention rests on it."""

    tokenizer: PreTrainedTokenizerBase  # under this name, Trainer saves it in each checkpoint
    length: int

    def __call__(self, windows: list[Any]) -> dict[str, Tensor]:
        batch = default_data_collator(windows)
        if (opener := opening_id(self.tokenizer)) is not None:
            batch["input_ids"][:, 0] = opener
            batch["shift_labels"][batch["shift_labels"] == opener] = IGNORED
        return batch

    def sample(self, tokens: np.ndarray, num_tokens: int) -> list[dict[str, np.ndarray]]:
        """Returns evenly spaced windows, of about `num_tokens` in all."""
        spare = (len(tokens) - 2) % self.length if len(tokens) - 2 > self.length else 0  # it would be a padded window
        whole = tokens[: len(tokens) - spare]
        windows = EvaluationWindows(
            whole, self.length, separator_id(self.tokenizer), math.ceil(num_tokens / self.length)
        )
        return [windows[index] for index in range(len(windows))]

    def inputs(self, tokens: np.ndarray, num_tokens: int) -> Tensor:
        """Returns the ids of a sample, [windows, time]."""
        return self(self.sample(tokens, num_tokens))["input_ids"]


class DistillationTrainer(Trainer):
    """The loss is KL(teacher ‖ model). The text's own next tokens play no part, so the model does not adapt to it."""

    loss_is_scaled_for_ga = False

    def __init__(self, teacher: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.teacher = teacher

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        with torch.no_grad(), self.accelerator.autocast():
            expected = _predictions(self.teacher, inputs["input_ids"])
        loss = divergence(expected, _predictions(model, inputs["input_ids"]))
        return (loss, {}) if return_outputs else loss


@torch.no_grad()
def compare(teacher: PreTrainedModel, student: PreTrainedModel, batches: Iterable[dict[str, Tensor]]) -> dict[str, Any]:
    """Returns both perplexities, and the divergence in nats a token."""
    student.eval()
    nats, count = torch.zeros(3), 0
    for batch in batches:
        ids, targets = batch["input_ids"].to(student.device), batch["shift_labels"].to(student.device)
        scored = targets != IGNORED
        expected, predicted = (_predictions(model, ids)[scored] for model in (teacher, student))
        losses = [F.nll_loss(each, targets[scored], reduction="sum") for each in (predicted, expected)]
        nats += torch.stack([*losses, divergence(expected, predicted) * len(expected)]).cpu()
        count += len(expected)
    loss, original_loss, mean_divergence = nats / count
    return {
        "perplexity": float(loss.exp()),
        "original_perplexity": float(original_loss.exp()),
        "divergence": float(mean_divergence),
        "tokens": count,
    }


def _predictions(model: nn.Module, ids: Tensor) -> Tensor:
    """Returns log-probabilities, [batch, time, vocabulary]."""
    return model(input_ids=ids, use_cache=False).logits.log_softmax(dim=-1, dtype=torch.float32)
