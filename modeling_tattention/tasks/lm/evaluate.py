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
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.loading import context_length_of, load_model
from modeling_tattention.training.placement import placement
from modeling_tattention.training.shapes import in_usual_lengths
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.data.text.encoding import EncodedDocuments
from tattention_runtime.data.text.windows import IGNORED, DocumentWindows, EvaluationWindows, stacked
from tattention_runtime.document_scores import place_for_scores, write_document_scores
from tattention_runtime.errors import InputError
from tattention_runtime.lm_scoring import held_out_documents, lm_scores, scoring_windows

logger = logging.getLogger(__name__)

TOKENS_PER_BATCH = 4096
LOGITS_PER_BATCH = 1 << 26  # 256 MB in fp32
STATES_PER_WINDOW = 1 << 24  # tokens times width, of which a layer holds a few dozen copies
QUADRATIC_WINDOW = 8192  # tokens, for a model that holds a mask or a score for each pair of them


def evaluate_lm(
    source: str,
    data: str,
    context_length: int | None = None,
    device: str = "auto",
    per_document: str | None = None,
    **data_options: Any,
) -> dict[str, float]:
    output = place_for_scores(per_document, data)
    place, corpus = placement(device), read_corpus(data, takes_conversations=True, **data_options)
    model, tokenizer = load_model(source, AutoModelForCausalLM), load_tokenizer(source)
    if context_length is not None:
        check_context_fits(model.config, context_length)
    opener = trained_opener(source, tokenizer)
    documents = held_out_documents(corpus, tokenizer, opener)
    if context_length:  # the user wants scores for exactly so much context, so nothing is remembered
        windows = scoring_windows(documents, context_length, opener)
    else:
        longest = int(np.diff(documents.ends, prepend=0).max())
        windows = windows_for(model.config, documents, opener, _default_length(model, longest))
    nats, counts = window_losses(place(model, len(documents.tokens)), windows)
    scores = lm_scores(float(nats.sum()), int(counts.sum()), documents.num_bytes)
    if output:
        write_document_scores(output, corpus, windows, nats, counts)
    return scores


def windows_for(
    config: PreTrainedConfig, documents: EncodedDocuments, opener: int | None, length: int
) -> DocumentWindows:
    """Returns the windows that a model is scored in: whole documents if it reads any length, else `length` tokens."""
    return scoring_windows(documents, None if reads_any_length(config) else length, opener, memory_of(config))


def reads_any_length(config: PreTrainedConfig) -> bool:
    return getattr(config, "reads_any_length", False)


def memory_of(config: PreTrainedConfig) -> int:
    """Returns how many `earlier_ids` the model can use."""
    return getattr(config, "remembered_tokens", 0)


def _default_length(model: PreTrainedModel, num_tokens: int) -> int:
    """Chooses the window by the model's sizes and not by free memory, so that every machine gives the same score."""
    config, context = model.config.get_text_config(), context_length_of(model)
    affordable = max(1, STATES_PER_WINDOW // getattr(config, "hidden_size", 1))
    if getattr(config, "sliding_window", None) or config._attn_implementation == "eager":
        affordable = min(affordable, QUADRATIC_WINDOW)
    if affordable < min(context, num_tokens) and not reads_any_length(model.config):
        message = "scoring in windows of %d tokens to save memory; --context-length %d takes the model's whole context"
        logger.warning(message, affordable, context)
    return min(context, affordable)


def hard_limit(config: PreTrainedConfig) -> float:
    """Returns the longest context that the model can take. Only a table of learned positions sets a limit."""
    config = config.get_text_config()
    unlimited = hasattr(config, "rope_parameters") or getattr(config, "position_embedding", "learned") != "learned"
    return math.inf if unlimited else source_limit(config)


def check_context_fits(config: PreTrainedConfig, length: int) -> None:
    if length > (limit := hard_limit(config)):
        raise InputError(f"a context of {length} tokens does not fit the model's {limit} positions")


def score_windows(
    model: PreTrainedModel, windows: EvaluationWindows | DocumentWindows, num_bytes: int
) -> dict[str, float]:
    """Scores each target of the windows once. `num_bytes` is the length of the text that they cover."""
    nats, counts = window_losses(model, windows)
    return lm_scores(float(nats.sum()), int(counts.sum()), num_bytes)


@torch.no_grad()
def window_losses(
    model: PreTrainedModel, windows: EvaluationWindows | DocumentWindows
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the summed loss of each window, in nats, and the number of its targets."""
    model.eval()
    positions = max(1, LOGITS_PER_BATCH // model.config.get_text_config().vocab_size)
    tokens, start = min(TOKENS_PER_BATCH, positions), 0
    nats, counts = np.zeros(len(windows)), np.zeros(len(windows), int)
    with tqdm(total=len(windows), desc="evaluating", unit="window", leave=False, delay=2) as progress:
        while start < len(windows):
            size = max(1, tokens // len(windows[start]["input_ids"]))  # no later window is longer
            rows = range(len(windows))[start : start + size]
            batch = {name: torch.from_numpy(x) for name, x in stacked([windows[row] for row in rows]).items()}
            batch = in_usual_lengths(batch, model.config) if model.device.type == "mps" else batch
            targets, _ = batch.pop("shift_labels"), batch.pop("labels")
            counts[rows] = (targets != IGNORED).sum(1).numpy()
            for logits in _successive_logits(model, batch, tokens if reads_any_length(model.config) else positions):
                wanted, targets = targets[:, : logits.shape[1]], targets[:, logits.shape[1] :]
                losses = F.cross_entropy(
                    logits.flatten(0, 1).float(), wanted.flatten().to(logits.device), reduction="none"
                )
                nats[rows] += losses.view_as(wanted).cpu().double().sum(1).numpy()
            start += size
            progress.update(len(rows))
    return nats, counts


def _successive_logits(model: PreTrainedModel, batch: dict[str, Tensor], positions: int) -> Iterator[Tensor]:
    """Yields the logits of a batch from left to right, if the model allows it in parts of `positions`."""
    ids = batch.pop("input_ids").to(model.device)
    inputs: dict[str, Any] = {name: x.to(model.device) for name, x in batch.items()}
    if ids.shape[1] > positions and reads_any_length(model.config):
        for part in ids.split(positions, dim=1):
            output = model(input_ids=part, use_cache=True, **inputs)
            inputs = {"cache": output.cache}
            yield output.logits
    elif ids.shape[1] > positions and not inputs and _head_runs_apart(model, ids[:1, :3]):
        yield from _logits_in_parts(model, ids, positions)
    else:
        yield _logits(model, ids, **inputs)


def _logits(model: PreTrainedModel, ids: Tensor, **inputs: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=False, **inputs).logits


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
    """Whether `_logits_in_parts` is right for the model. A rare one has no head module, or reshapes its logits."""
    try:
        return torch.equal(next(_logits_in_parts(model, ids, ids.shape[1])), _logits(model, ids))
    except (AttributeError, IndexError, RuntimeError, ValueError):
        return False
