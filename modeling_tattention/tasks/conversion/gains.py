"""Sets the gains of a converted model's carriers, from a few built-in sentences and the original's answers to them."""

import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from modeling_tattention.models.wiener.block import Seq2SeqAttention
from tattention_runtime.errors import InputError
from tattention_runtime.sentences import with_prefix

logger = logging.getLogger(__name__)

GAINS = (1.0, 0.1)  # a and c for queries and keys of unit size; scripts/studies/pretrained_wiener.py chose them
MOST_DIVERGENCE = 0.005  # in nats a token; a model that is further from its original gets a smaller c
HALVINGS, OUTPUT_TOKENS = 12, 48
SENTENCES = (
    "The ferry leaves at 7:45, and the crossing takes about two hours.",
    "Ministers met in Brussels on Tuesday to discuss next year's budget, but reached no agreement.",
    '"We did not expect so many people," said the mayor, who had opened the new library in March.',
    "Prices rose by 3.2 per cent, which is less than most economists had predicted.",
    "Could you tell me where the nearest station is?",
    "Two children in red coats are playing with a dog on the beach.",
    "If the pain lasts for more than three days, stop taking the tablets and see a doctor.",
    "She scored twice in the second half, although her team had been a player short since the break.",
)

Batch = dict[str, Tensor]


def carriers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Seq2SeqAttention)]


@torch.no_grad()
def sample_batch(original: Any, tokenizer: Any, prefix: str) -> Batch:
    """Pairs each sentence with the original's output, and with itself, since a model may have little to say."""
    sources = [torch.tensor(tokenizer.encode(with_prefix(prefix, text), verbose=False)) for text in SENTENCES]
    input_ids, mask = _padded(sources)
    start = original.generation_config.decoder_start_token_id or original.config.pad_token_id or 0
    search: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    search |= {"max_length": OUTPUT_TOKENS, "max_new_tokens": None, "decoder_start_token_id": start}
    search |= {"cache_implementation": None, "return_dict_in_generate": False}
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())  # T5's own is too short for a deeper decoder
    outputs = original.generate(input_ids, attention_mask=mask, cache=cache, use_cache=True, **search).tolist()
    end = tokenizer.eos_token_id
    targets = [ids[: ids.index(end, 1)] if end in ids[1:] else ids for ids in outputs]
    targets += [[start, *tokenizer.encode(text, add_special_tokens=False, verbose=False)] for text in SENTENCES]
    names = "input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"
    return dict(zip(names, (*_padded(sources * 2), *_padded([torch.tensor(ids) for ids in targets])), strict=True))


@torch.no_grad()
def fit_gains(model: Any, original: Any, batch: Batch) -> float:
    """Scales each head's q and k to unit size, and halves c until the model is near enough. Returns its divergence."""
    if not (expected := log_probabilities(original, batch)).isfinite().all():
        raise InputError("the model's output is not finite; are its weights damaged?")
    a, c = model.config.wiener_carrier
    _undo_sizes(model, batch)
    for _ in range(HALVINGS):
        model.config.wiener_carrier = [a, c]
        if (found := divergence(expected, log_probabilities(model, batch))) <= MOST_DIVERGENCE:
            return found
        logger.info("a key gain of %g costs this model %.2g nats a token, so it is halved", c, found)
        c /= 2
    raise InputError(f"cannot convert this model: its predictions stay {found:.2g} nats a token from the original's")


def log_probabilities(model: Any, batch: Batch) -> Tensor:
    """Returns [real target tokens, vocabulary]."""
    return model(**batch, use_cache=False).logits[batch["decoder_attention_mask"].bool()].float().log_softmax(-1)


def divergence(expected: Tensor, actual: Tensor) -> float:
    return max(float((expected.exp() * (expected - actual)).sum(-1).mean()), 0.0)  # in this order, NaN stays NaN


def _undo_sizes(model: Any, batch: Batch) -> None:
    """Sets each gain to the reciprocal of its head's RMS, in one pass near the limit."""

    def measure(log_gain: Tensor, is_real: Tensor, module: nn.Module, inputs: Any, output: Tensor) -> None:
        squares = output[is_real.bool()].unflatten(-1, (len(log_gain), -1)).square().mean((0, 2))
        log_gain.copy_((-0.5 * squares.log()).nan_to_num(0, 0, 0).clamp(max=math.log(1e3)))  # a head may be dead

    source, target, hooks = batch["attention_mask"], batch["decoder_attention_mask"], []
    layers = [(layer.self_attn, source, source) for layer in model.model.encoder.layers]
    for layer in model.model.decoder.layers:
        layers += [(layer.self_attn, target, target), (layer.cross_attn, target, source)]
    for attention, queries, keys in layers:
        hooks.append(attention.q_proj.register_forward_hook(partial(measure, attention.scores.log_query_gain, queries)))
        hooks.append(attention.k_proj.register_forward_hook(partial(measure, attention.scores.log_key_gain, keys)))
    model.config.wiener_carrier = [1.0, 1e-6]
    model.model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()


def _padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(rows, batch_first=True), pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
