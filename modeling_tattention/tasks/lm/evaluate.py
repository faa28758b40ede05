"""Perplexity and bits per byte of a language model."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel

from modeling_tattention.data.text.corpus import read_corpus
from modeling_tattention.data.text.tokenizer import encode_corpus, load_tokenizer, separator_id
from modeling_tattention.data.text.windows import IGNORED, EvaluationWindows
from modeling_tattention.errors import InputError
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.loading import context_length_of, load_model

TOKENS_PER_BATCH = 4096
LOGITS_PER_BATCH = 1 << 26  # 256 MB in fp32


def evaluate_lm(
    source: str, data: str, context_length: int | None = None, device: str = "auto", **data_options: str | None
) -> dict[str, float]:
    chosen, corpus = choose_device(device), read_corpus(data, **data_options)
    model, tokenizer = load_model(source, AutoModelForCausalLM).to(chosen), load_tokenizer(source)
    length = context_length or context_length_of(model)
    check_context_fits(model, length)
    return score(model, encode_corpus(corpus, tokenizer), separator_id(tokenizer), corpus.num_bytes, length)


def check_context_fits(model: PreTrainedModel, length: int) -> None:
    """Only a model with a table of positions has a hard limit; the others merely get worse."""
    config, limit = model.config, context_length_of(model)
    unlimited = hasattr(config, "rope_parameters") or getattr(config, "position_embedding", "learned") != "learned"
    if length > limit and not unlimited:
        raise InputError(f"a context of {length} tokens does not fit the model's {limit} positions")


@torch.no_grad()
def score(model: PreTrainedModel, tokens: np.ndarray, separator: int, num_bytes: int, length: int) -> dict[str, float]:
    """Scores every token of the text once, in windows of `length` that do not overlap."""
    model.eval()
    batch_size = max(1, min(TOKENS_PER_BATCH, LOGITS_PER_BATCH // model.config.vocab_size) // length)
    batches = DataLoader(EvaluationWindows(tokens, length, separator), batch_size=batch_size)
    nats, count = 0.0, 0
    for batch in tqdm(batches, desc="evaluating", unit="batch", leave=False, delay=2):
        logits = model(input_ids=batch["input_ids"].to(model.device), use_cache=False).logits
        targets = batch["shift_labels"].flatten()
        nats += F.cross_entropy(logits.flatten(0, 1).float(), targets.to(logits.device), reduction="sum").item()
        count += int((targets != IGNORED).sum())
    if count == 0 or not nats / count < math.log(np.finfo(float).max):
        cause = "the text has no tokens" if count == 0 else f"the model's loss is {nats / count:g}"
        raise InputError(f"no perplexity can be given: {cause}")
    return {
        "loss": nats / count,
        "perplexity": math.exp(nats / count),
        "bits_per_byte": nats / math.log(2) / num_bytes,
        "tokens": count,
        "bytes": num_bytes,
    }
