"""Pictures of a model's insides: its attention weights, and T-Attention's learned functions."""

import math
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.mixers.t_attention import FunctionProjection
from modeling_tattention.models.t_attention.bases import SPAN
from modeling_tattention.models.wiener.pipeline import apply_prefix
from modeling_tattention.tasks.classification.classifier import Classifier, encode_inputs
from modeling_tattention.tasks.classification.texts import text_limit
from modeling_tattention.tasks.translation.predict import search_batch
from modeling_tattention.training.loading import context_length_of, load_config, load_model, model_kind
from modeling_tattention.training.placement import Place, placement
from tattention_runtime.data.series.schema import Layout
from tattention_runtime.errors import InputError
from tattention_runtime.plot import picture_path, save_picture
from tattention_runtime.sentences import with_prefix

MAX_TOKENS, MAX_LABELS = 1024, 48
MAX_CHANNELS, MAX_UNITS = 32, 16


class Weights(NamedTuple):
    title: str
    heads: Tensor  # [heads, queries, keys]
    queries: list[str] | None
    keys: list[str]


@torch.no_grad()
def plot_attention(
    source: str, text: str | None, data: str | None, layer: int | None, output: str, device: str
) -> None:
    """Draws each layer's mean over its heads, or every head of one `layer`."""
    path, place, kind = picture_path(output), placement(device), model_kind(load_config(source))
    if kind == "reservoir":
        if layer is not None:
            raise InputError(f"--layer does not apply to {source}, a reservoir model")
        panels = _reservoir_weights(source, text, data, place)
    elif text is None or not text.strip():
        raise InputError(f"{source} is a {kind} model: give --text")
    else:
        by_layer = (_translation_weights if kind == "translation" else _language_weights)(source, text, place)
        panels = [weights for index in _chosen(by_layer, layer, "attention", source) for weights in by_layer[index]]
        if layer is not None:
            panels = [
                weights._replace(title=f"{weights.title}, head {index}", heads=head[None])
                for weights in panels
                for index, head in enumerate(weights.heads)
            ]
    columns = min(len(panels), 3 if kind == "translation" and layer is None else 4)
    figure = Figure(figsize=(4 * columns + 1, 4 * math.ceil(len(panels) / columns)), layout="constrained")
    for number, (title, heads, queries, keys) in enumerate(panels, 1):
        axes = figure.add_subplot(math.ceil(len(panels) / columns), columns, number, title=title)
        image = axes.imshow(heads.float().mean(0).cpu().numpy(), vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        for axis, names, turn in ((axes.xaxis, keys, 90), (axes.yaxis, queries, 0)):
            if names is not None and len(names) <= MAX_LABELS:
                axis.set_ticks(range(len(names)), names, parse_math=False, size="x-small", rotation=turn)
    figure.colorbar(image, ax=figure.axes, label="weight that a query (row) gives a key (column)", aspect=40)
    save_picture(figure, path, dpi=110)


@torch.no_grad()
def plot_projections(source: str, layer: int | None, output: str, device: str) -> None:
    """Draws f_q, f_k and f_v (with its gain) for evenly spaced channels."""
    path, place = picture_path(output), placement(device)
    if "t_attention" not in getattr(load_config(source), "layer_mixers", ()):
        raise InputError(f"{source} has no t_attention layer, and so no learned functions")
    model: Any = place(load_model(source, AutoModel, dtype=torch.float32))
    projections = {index: getattr(block.mixer, "projection", None) for index, block in enumerate(model.layers)}
    found = {index: module for index, module in projections.items() if isinstance(module, FunctionProjection)}
    layers, z = _chosen(found, layer, "t_attention", source), torch.linspace(-SPAN, SPAN, 241)
    width, roles = model.config.hidden_size, found[layers[0]].roles
    figure = Figure(figsize=(4 * len(roles), 2.8 * len(layers)), layout="constrained")
    for index, row in zip(layers, figure.subplots(len(layers), len(roles), squeeze=False), strict=True):
        values = found[index]([z[:, None].to(model.device).expand(-1, width)] * len(roles), roles)
        for axes, role, value in zip(row, roles, values, strict=True):
            axes.plot(z.numpy(), value[:, :: math.ceil(width / MAX_CHANNELS)].cpu().numpy(), linewidth=0.8)
            axes.set(title=f"layer {index}: f_{role}, a line for each channel", xlabel="z")
    save_picture(figure, path, dpi=110)


def _chosen(by_layer: dict[int, Any], layer: int | None, part: str, source: str) -> list[int]:
    if not by_layer:
        raise InputError(f"{source} has no layer with {part}")
    if layer is not None and layer not in by_layer:
        raise InputError(f"layer {layer} has no {part}; these have: {', '.join(map(str, by_layer))}")
    return list(by_layer) if layer is None else [layer]


def _prepared(source: str, auto_class: Any, text: str, place: Place) -> tuple[Any, Any, Tensor]:
    model, tokenizer = load_model(source, auto_class, dtype=torch.float32), load_tokenizer(source)
    model.set_attn_implementation("eager")
    if getattr(model.config, "prefix", None):
        text = with_prefix(apply_prefix(model, tokenizer), text)
    ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
    context = text_limit(model.config, tokenizer) if auto_class is AutoModel else context_length_of(model)
    if ids.shape[1] > (limit := min(MAX_TOKENS, context)):
        raise InputError(f"--text has {ids.shape[1]} tokens, but at most {limit} can be drawn for this model")
    return place(model), tokenizer, ids.to(model.device)


def _names(tokenizer: Any, ids: Tensor) -> list[str]:
    """A character of several tokens, as most Chinese ones are in a small vocabulary, stands at the last of them."""
    names: list[str] = []
    pending: list[int] = []
    for index in ids[0].tolist():
        name = tokenizer.decode(pending := [*pending, index])
        is_partial = name[-1:] == "\ufffd" or not (name or tokenizer.is_fast)  # ByT5's drops a partial character
        pending = pending if is_partial else []
        names.append("…" if is_partial else name if name.isprintable() else repr(name))
    return names


def _language_weights(source: str, text: str, place: Place) -> dict[int, list[Weights]]:
    auto_class = AutoModelForCausalLM if model_kind(load_config(source)) == "language" else AutoModel
    model, tokenizer, ids = _prepared(source, auto_class, text, place)
    found, names = model(ids, output_attentions=True, use_cache=False).get("attentions", ()), _names(tokenizer, ids)
    mixers = getattr(model.config, "layer_mixers", ["dot_product"] * len(found))
    without = {"ssm", "selective_ssm"} | (
        set() if getattr(model.config, "t_attention_attends", True) else {"t_attention"}
    )
    layers = [index for index, mixer in enumerate(mixers) if mixer not in without]
    return {
        index: [Weights(f"layer {index}", heads[0], names, names)] for index, heads in zip(layers, found, strict=True)
    }


def _translation_weights(source: str, text: str, place: Place) -> dict[int, list[Weights]]:
    """Returns the weights for the model's own translation. A decoder's row bears the token that it predicts."""
    model, tokenizer, ids = _prepared(source, AutoModelForSeq2SeqLM, text, place)
    target = search_batch(model, tokenizer, ids, model.generation_config.num_beams, MAX_TOKENS)
    output = model(ids, decoder_input_ids=target[:, :-1], output_attentions=True, use_cache=False)
    given, read, predicted = (_names(tokenizer, part) for part in (ids, target[:, :-1], target[:, 1:]))
    by_layer: dict[int, list[Weights]] = {}
    for part, labels in {"encoder": (given, given), "decoder": (predicted, read), "cross": (predicted, given)}.items():
        for index, heads in enumerate(output[f"{part}_attentions"]):
            by_layer.setdefault(index, []).append(Weights(f"{part}, layer {index}", heads[0], *labels))
    return by_layer


def _reservoir_weights(source: str, text: str | None, data: str | None, place: Place) -> list[Weights]:
    """Returns, for evenly spaced units, each step's weights over the steps that the unit still holds."""
    classifier = Classifier.load(source)
    model, names = classifier.model, None
    if data is not None:
        examples = classifier.read(data, Layout(), needs_labels=False)
        inputs = torch.from_numpy(encode_inputs(classifier.preprocessor, examples.select([0]))[0])[None]
    elif model.config.vocab_size is None or not (text or "").strip():
        raise InputError(f"{source} needs --data, whose first example is drawn, or if it reads text, --text")
    else:
        inputs = load_tokenizer(source)(text, return_tensors="pt", verbose=False)["input_ids"]
    if model.config.vocab_size is not None:
        names = _names(classifier.preprocessor, inputs)
    if model.config.num_memory_only_units == model.config.num_units:
        raise InputError(f"{source} has no unit with attention")
    units = place(model)(inputs.to(model.device), output_attentions=True).attentions[0][0]
    gaps = [gap for gap in model.config.gaps for _ in range(model.config.group_size or len(units))]
    ages = [[f"t − {age * gap}" if age else "t" for age in reversed(range(units.shape[-1]))] for gap in gaps]
    shown = range(0, len(units), math.ceil(len(units) / MAX_UNITS))
    return [Weights(f"unit {index}", units[index, None], names, ages[index]) for index in shown]
