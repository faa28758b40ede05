"""Runs a language model with a classifier's head on texts of any length, in bounded memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import Trainer
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.tasks.classification.batches import padded
from tattention_runtime.classification.texts import piece_length
from tattention_runtime.data.series.labels import REGRESSION, SINGLE_LABEL

TOKENS_PER_BATCH, TOKENS_PER_BACKWARD = 4096, 16384


def text_limit(config: Any, tokenizer: Any) -> int:
    """Returns the most tokens that the model reads at once."""
    limit = getattr(config, "attention_span", None) or source_limit(config.get_text_config())
    if config.model_type == "t_attention":
        return piece_length(limit, config.position_embedding == "learned")
    return piece_length(min(limit, tokenizer.model_max_length), is_hard_limit=True)


@torch.no_grad()
def row_logits(model: Any, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [rows, outputs] for rows of token ids, which it runs in batches of similar length."""
    pad_id, order = model.config.pad_token_id, sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    logits, start = np.empty((len(inputs), model.config.num_labels)), 0
    while start < len(order):
        count = 1 if pad_id is None else max(1, TOKENS_PER_BATCH // len(inputs[order[start]]))
        indices, start = order[start : start + count], start + count
        batch = padded([inputs[index] for index in indices], "input_ids", pad_id or 0)
        output = model.eval()(**{name: values.to(model.device) for name, values in batch.items()})
        logits[indices] = output.logits.cpu().double().numpy()
    return logits


class PieceTrainer(Trainer):
    """Trains on batches that have a row for each piece of a text, and in `pieces` the number of rows of each text."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        bare = self.accelerator.unwrap_model(model)

        def forward(input_ids: Tensor, attention_mask: Tensor, pieces: Tensor, **_: Any) -> SequenceClassifierOutput:
            rows = max(1, TOKENS_PER_BACKWARD // input_ids.shape[1])
            *earlier, last = zip(input_ids.split(rows), attention_mask.split(rows), strict=True)
            # Only the last rows keep their activations. They alone pass the wrapper, which syncs ranks once a step.
            parts = [checkpoint(_logits, bare, *part, use_reentrant=False) for part in earlier]
            texts = torch.cat([*parts, _logits(model, *last)]).split(pieces.tolist())
            logits: Any = torch.stack([joined(text, bare.config.problem_type) for text in texts])
            return SequenceClassifierOutput(logits=logits)

        return super().compute_loss(forward, inputs, *args, **kwargs)  # type: ignore[arg-type]


def _logits(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    return model(input_ids=input_ids, attention_mask=attention_mask).logits


def joined(logits: Tensor, problem_type: str) -> Tensor:
    """Returns `joined_logits`, with the gradient of a soft maximum: at first, nothing tells which piece matters."""
    if problem_type == REGRESSION or len(logits) == 1:
        return logits.mean(0)
    logits = logits - logits.mean(1, keepdim=True) if problem_type == SINGLE_LABEL else logits
    soft = logits.logsumexp(0)
    return soft + (logits.amax(0) - soft).detach()
