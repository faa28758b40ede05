"""Perplexity and bits per byte of a language model."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from modeling_tattention.data.text.chat import ChatTemplate
from modeling_tattention.data.text.corpus import Conversations, Corpus, read_corpus
from modeling_tattention.data.text.encoding import encode_conversations, encode_corpus, separator_id
from modeling_tattention.data.text.tokenizer import ensure_chat_template, load_tokenizer
from modeling_tattention.data.text.windows import IGNORED, ConversationWindows, EvaluationWindows, stacked
from modeling_tattention.errors import InputError
from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.loading import context_length_of, load_model

logger = logging.getLogger(__name__)

TOKENS_PER_BATCH = 4096
LOGITS_PER_BATCH = 1 << 26  # 256 MB in fp32
STATES_PER_WINDOW = 1 << 24  # tokens times width, of which a layer holds a few dozen copies
QUADRATIC_WINDOW = 8192  # tokens, for a model that holds a mask or a score for each pair of them


def evaluate_lm(
    source: str, data: str, context_length: int | None = None, device: str = "auto", **data_options: Any
) -> dict[str, float]:
    chosen, corpus = choose_device(device), read_corpus(data, takes_conversations=True, **data_options)
    model, tokenizer = load_model(source, AutoModelForCausalLM).to(chosen), load_tokenizer(source)
    if context_length is not None:
        check_context_fits(model.config, context_length)
    opener = trained_opener(source, tokenizer)
    if isinstance(corpus, Conversations):
        if not tokenizer.chat_template:
            logger.warning("%s has no chat template, so it is scored with the one that training would give it", source)
        ensure_chat_template(tokenizer, opener)
        encoded = encode_conversations(corpus, ChatTemplate.of(tokenizer), separator_id(tokenizer))
        length = context_length or _default_length(model, int(np.diff(encoded.ends, prepend=0).max()))
        return score_windows(model, ConversationWindows(encoded, length, opener), encoded.num_bytes)
    tokens = encode_enough(corpus, tokenizer, opener, at_least=1)
    length = context_length or _default_length(model, len(tokens) - 2)
    return score(model, tokens, separator_id(tokenizer), corpus.num_bytes, length, opener)


def _default_length(model: PreTrainedModel, num_tokens: int) -> int:
    """By sizes and not by free memory, so that a score is the same on every machine."""
    config, context = model.config.get_text_config(), context_length_of(model)
    affordable = max(1, STATES_PER_WINDOW // getattr(config, "hidden_size", 1))
    if getattr(config, "sliding_window", None) or config._attn_implementation == "eager":
        affordable = min(affordable, QUADRATIC_WINDOW)
    if affordable < min(context, num_tokens):
        message = "scoring in windows of %d tokens to save memory; --context-length %d takes the model's whole context"
        logger.warning(message, affordable, context)
    return min(context, affordable)


def encode_enough(text: Corpus, tokenizer: PreTrainedTokenizerBase, opener: int | None, at_least: int) -> np.ndarray:
    tokens = encode_corpus(text, tokenizer, opener)
    if (count := len(tokens) - 2) < at_least:
        advice = "add text or lower data.context_length" if count else "the tokenizer leaves nothing of it"
        raise InputError(f"{text.name}: too short: {count} tokens, and one window needs {at_least}; {advice}")
    return tokens


def hard_limit(config: PreTrainedConfig) -> float:
    """Of the context. Only a model with a table of positions has one; the others merely get worse."""
    config = config.get_text_config()
    unlimited = hasattr(config, "rope_parameters") or getattr(config, "position_embedding", "learned") != "learned"
    return math.inf if unlimited else source_limit(config)


def check_context_fits(config: PreTrainedConfig, length: int) -> None:
    if length > (limit := hard_limit(config)):
        raise InputError(f"a context of {length} tokens does not fit the model's {limit} positions")


def score(
    model: PreTrainedModel, tokens: np.ndarray, separator: int, num_bytes: int, length: int, opener: int | None = None
) -> dict[str, float]:
    """Scores every token of the text once, in windows of `length` that do not overlap."""
    return score_windows(model, EvaluationWindows(tokens, length, separator, opener=opener), num_bytes)


@torch.no_grad()
def score_windows(
    model: PreTrainedModel, windows: EvaluationWindows | ConversationWindows, num_bytes: int
) -> dict[str, float]:
    model.eval()
    positions = max(1, LOGITS_PER_BATCH // model.config.get_text_config().vocab_size)
    length, indices = len(windows[0]["input_ids"]), range(len(windows))  # no later window is longer
    size = max(1, min(TOKENS_PER_BATCH, positions) // length)
    in_parts = length > positions and _head_runs_apart(model, torch.tensor(windows[0]["input_ids"][None, :3]))
    nats, count = 0.0, 0
    for start in tqdm(indices[::size], desc="evaluating", unit="batch", leave=False, delay=2):
        batch = stacked([windows[index] for index in indices[start : start + size]])
        ids, targets = torch.from_numpy(batch["input_ids"]), torch.from_numpy(batch["shift_labels"])
        parts = _logits_in_parts(model, ids, positions) if in_parts else [_logits(model, ids)]
        for logits, wanted in zip(parts, targets.split(positions if in_parts else length, dim=1), strict=True):
            wanted = wanted.flatten().to(logits.device)
            nats += F.cross_entropy(logits.flatten(0, 1).float(), wanted, reduction="sum").item()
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


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits


def _logits_in_parts(model: Any, ids: Tensor, positions: int) -> Iterator[Tensor]:
    """Runs the body once, and the head on a few `positions` at a time.

    Some models scale or cap what their head gives. So each part is slipped into a whole forward pass of one token.
    """
    states: list[Tensor] = []  # [batch, time, hidden]

    def logits_from(ids: Tensor, head_input: Callable[[Tensor], Tensor]) -> Tensor:
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: head_input(given[0])):
            return _logits(model, ids)

    def keep(hidden_states: Tensor) -> Tensor:
        states.append(hidden_states)
        return hidden_states[:, :1]

    logits_from(ids, keep)
    for part in states[0].split(positions, dim=1):
        yield logits_from(ids[:, :1], lambda _: part)  # noqa: B023


def _head_runs_apart(model: PreTrainedModel, ids: Tensor) -> bool:
    """False for the rare model that has no head module, bypasses it, or reshapes its logits."""
    try:
        return torch.equal(next(_logits_in_parts(model, ids, ids.shape[1])), _logits(model, ids))
    except (AttributeError, IndexError, RuntimeError, ValueError):
        return False
