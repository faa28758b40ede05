"""Texts as a classifier takes them, and the logits of a language model with a classifier's head."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling_tattention.models.wiener.pipeline import source_limit
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.text.encoding import encode_texts

TOKENS_PER_BATCH = 4096


def text_limit(config: Any, tokenizer: Any) -> int:
    limit = source_limit(config.get_text_config())
    return limit if config.model_type == "t_attention" else min(limit, tokenizer.model_max_length)


def padded(inputs: Sequence[np.ndarray], pad_id: int) -> dict[str, Tensor]:
    lengths = torch.tensor(list(map(len, inputs)))
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, inputs)), True, pad_id)
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}


@torch.no_grad()
def text_logits(model: Any, tokenizer: Any, examples: Examples) -> Tensor:
    inputs, pad_id = encode_texts(tokenizer, examples, text_limit(model.config, tokenizer)), model.config.pad_token_id
    logits = torch.empty(len(inputs), model.config.num_labels, dtype=torch.float64)
    for indices in _batches(inputs, 1 if pad_id is None else TOKENS_PER_BATCH):
        batch = padded([inputs[index] for index in indices], pad_id or 0)
        output = model.eval()(**{name: values.to(model.device) for name, values in batch.items()})
        logits[indices] = output.logits.cpu().double()
    return logits


def _batches(inputs: Sequence[np.ndarray], num_tokens: int) -> Iterator[list[int]]:
    order, start = sorted(range(len(inputs)), key=lambda index: -len(inputs[index])), 0
    while start < len(order):
        yield (batch := order[start : start + max(1, num_tokens // len(inputs[order[start]]))])
        start += len(batch)
