"""The graphs of the models that read tokens with attention or a scan: the backbone's heads, and translation."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from modeling_tattention.models.curves.language_model import CurveHead
from modeling_tattention.tasks.export.operators import exported_operators, last_steps
from modeling_tattention.tasks.export.stream_cache import StreamCache
from modeling_tattention.tasks.export.tracing import Axes, Tensors, TracedGraph, trace

TOKENS, BEAMS, SOURCE_TOKENS = 2, 3, 5  # in the examples


def backbone_graphs(model: Any) -> dict[str, TracedGraph]:
    """Returns the graph of a language model or a text classifier, which reads one row."""
    in_place: set[str] = set()

    def step(state: Tensors, input_ids: Tensor, position: Tensor, num_logits: Any = None) -> tuple[Tensors, Tensors]:
        cache = StreamCache(position, state, model.config.sliding_window)
        hidden_states = model.model(input_ids, cache=cache, stream=(cache, in_place)).last_hidden_state
        if cache.window is not None:
            kept = torch.tensor(cache.window - 1)
            cache.after |= {name: last_steps(cache.after[name], kept, axis=2) for name in cache.added}
        if num_logits is None:
            return {"logits": model.score(hidden_states[:, -1])}, cache.after
        return {"logits": model.lm_head(last_steps(hidden_states, num_logits))}, cache.after

    inputs = {"input_ids": torch.zeros(1, TOKENS, dtype=torch.long), "position": torch.tensor(0)}
    axes = {"input_ids": {1: "tokens"}}
    if model.can_generate():
        inputs["num_logits"], axes["logits"] = torch.tensor(TOKENS), {1: "num_logits"}
    if isinstance(head := getattr(model, "lm_head", None), CurveHead):  # the runtime would interpolate for each token
        model.lm_head = nn.Linear(model.config.hidden_size, model.config.vocab_size, bias=False)
        model.lm_head.weight.data = head.at_words(head.weight.detach())
    for layer in model.model.layers:
        layer.mixer.caches_input = False  # the same function, and an exported model need not save that memory
    with exported_operators(model.config):
        graph = trace(model, step, inputs, lambda state: axes | _growing(state, {}))
    graph.in_place = in_place
    return {"model": graph}


def translation_graphs(model: Any) -> dict[str, TracedGraph]:
    """The encoder reads one source, and gives the keys and values that all of the decoder's beams attend to."""
    encoder, decoder = model.model.encoder, model.model.decoder
    pairs = [(f"source_keys_{index}", f"source_values_{index}") for index in range(len(decoder.layers))]

    def encode(_: Tensors, input_ids: Tensor) -> tuple[Tensors, Tensors]:
        source, outputs = encoder(input_ids).last_hidden_state, dict[str, Tensor]()
        for names, layer in zip(pairs, decoder.layers, strict=True):
            outputs.update(zip(names, layer.cross_attn.keys_and_values(source), strict=True))
        return outputs, {}

    def decode(state: Tensors, input_ids: Tensor, position: Tensor, **source: Tensor) -> tuple[Tensors, Tensors]:
        own = StreamCache(position, state)
        cache: Any = EncoderDecoderCache(own, DynamicCache([(input_ids.new_zeros(1, 1, 1, 1),) * 2] * len(pairs)))
        for layer, (keys, values) in zip(cache.cross_attention_cache.layers, pairs, strict=True):
            layer.keys, layer.values = source[keys], source[values]
        sizes = source[pairs[0][1]][:, 0]  # of the encoder's output, only the length is still needed
        return {"logits": model(decoder_input_ids=input_ids, encoder_outputs=(sizes,), cache=cache).logits}, own.after

    sources: Axes = {name: {2: "source_tokens"} for names in pairs for name in names}
    with exported_operators(model.config):
        inputs = {"input_ids": torch.zeros(1, SOURCE_TOKENS, dtype=torch.long)}
        first = trace(model, encode, inputs, lambda _: {"input_ids": {1: "source_tokens"}, **sources})
        inputs = {"input_ids": torch.zeros(BEAMS, TOKENS, dtype=torch.long), "position": torch.tensor(0)}
        inputs |= {name: x.contiguous() for name, x in first.outputs.items()}
        axes = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "logits")} | dict(sources)
        second = trace(model, decode, inputs, lambda state: axes | _growing(state, {0: "batch"}))
    return {"encoder": first, "decoder": second}


def _growing(state: Tensors, others: dict[int, str]) -> dict[str, Any]:
    return {name: others | {2: "past"} for name in state if name.startswith(("keys_", "values_"))}
