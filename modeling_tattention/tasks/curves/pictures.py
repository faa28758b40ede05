"""Pictures of a curve with its words, and of a word's way along its curve through a model's layers."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModel, PreTrainedTokenizerBase

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.data.vocabulary import TokenList, Vocabulary, only_id
from modeling_tattention.models.curves.embedding import TimeAwareEmbedding
from modeling_tattention.tasks.curves.files import load_embeddings
from modeling_tattention.training.loading import context_length_of, load_config, load_model
from modeling_tattention.training.placement import placement
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.plot import picture_path, save_picture

SAMPLES = 360


@torch.no_grad()
def plot_curve(source: str, word: str, output: str) -> dict[str, Any]:
    path = picture_path(output)
    vocabulary, _, curves = load_embeddings(source)
    if curves is None:
        raise InputError(f"{source} has no curves: make them with `tattention curves fit`")
    word_id = only_id(vocabulary, word, source)
    figure = Figure(figsize=(6.5, 6), layout="constrained")
    _draw_curve(figure.subplots(), curves.float(), word_id, vocabulary)
    save_picture(figure, path)
    ids = curves.words_on_curve(word_id)
    return {"words": [vocabulary.name_of(index) for index in ids.tolist()], "phases": curves.phase_of(ids).tolist()}


@torch.no_grad()
def plot_travel(source: str, word: str, sentences: Sequence[str], output: str, device: str = "auto") -> dict[str, Any]:
    """Draws how the word moves along its curve in each sentence.

    Returns its mean phase, the root mean square of its phases' change, and the nearest word, after each layer.
    """
    path, place = picture_path(output), placement(device)
    if getattr(load_config(source), "update", None) != "time":
        raise InputError(f"{source}: words travel only in a model with the time update (--set model.update=time)")
    tokenizer = load_tokenizer(source)
    found = [_up_to_word(tokenizer, sentence, word) for sentence in sentences]
    word_id, vocabulary = found[0][-1], TokenList(tokenizer)
    if any(ids[-1] != word_id for ids in found):
        tokens = " and ".join(sorted({repr(vocabulary.name_of(ids[-1])) for ids in found}))
        raise InputError(
            f"{word!r} ends in different tokens in these sentences ({tokens}), which have different places"
        )
    model = load_model(source, AutoModel, dtype=torch.float32)
    if (length := max(map(len, found))) > context_length_of(model):
        raise InputError(f"{word!r} is token {length} of a sentence, beyond the context of {context_length_of(model)}")
    place(model)
    outputs = (model(torch.tensor([ids], device=model.device), output_phases=True, use_cache=False) for ids in found)
    ways = [torch.stack(output.phases)[:, 0, -1].cpu() for output in outputs]  # each [layers + 1, num_phases]
    curves: Any = model.get_input_embeddings().cpu()

    figure = Figure(figsize=(11, 6), layout="constrained")
    plane, by_layer = figure.subplots(ncols=2, width_ratios=(3, 2))
    project, results = _draw_curve(plane, curves, word_id, vocabulary), []
    for number, (sentence, phases) in enumerate(zip(sentences, ways, strict=True), 1):
        points = curves(torch.tensor(word_id), phases, per_channel=True)
        _draw_way(
            plane, by_layer, project(points), phases - phases[0], f"C{number}", f"{number}: {one_line(sentence, 80)}"
        )
        nearest = [vocabulary.name_of(index) for index in curves.nearest(points, 1)[1].flatten().tolist()]
        moved = (phases - phases[0]).square().mean(1).sqrt().tolist()
        results.append({"sentence": sentence, "phases": phases.mean(1).tolist(), "moved": moved, "nearest": nearest})
    plane.set_title(f"the token {vocabulary.name_of(word_id)!r} of {word!r}, after each layer", parse_math=False)
    by_layer.set(xlabel="layers passed", ylabel="change of phase in radians (mean, and middle half of the phases)")
    by_layer.xaxis.get_major_locator().set_params(integer=True)
    for label in figure.legend(loc="outside lower center").get_texts():
        label.set_parse_math(False)
    save_picture(figure, path)
    return {"token": vocabulary.name_of(word_id), "sentences": results}


def _up_to_word(tokenizer: PreTrainedTokenizerBase, sentence: str, word: str) -> list[int]:
    """Returns the ids up to the last token of the word's last occurrence. A causal model sees nothing after it."""
    if not word.strip() or word not in sentence:
        raise InputError(f"{word!r} does not occur in {one_line(sentence, 80)!r}")
    whole = [match.end() for match in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", sentence)]
    end = whole[-1] if whole else sentence.rindex(word) + len(word)  # some scripts have no spaces
    if not tokenizer.is_fast:  # and so without offsets
        return tokenizer.encode(sentence[:end], add_special_tokens=False)
    encoded = tokenizer(sentence, return_offsets_mapping=True)
    last = max(index for index, (start, stop) in enumerate(encoded["offset_mapping"]) if start < end and stop)
    return encoded["input_ids"][: last + 1]


def _draw_curve(
    axes: Axes, curves: TimeAwareEmbedding, word_id: int, vocabulary: Vocabulary
) -> Callable[[Tensor], Tensor]:
    """Draws in the plane that holds most of the curve's variance, and returns the projection onto that plane."""
    line = curves(torch.tensor(word_id), torch.linspace(0, 2 * math.pi, SAMPLES + 1))
    centre = line[:-1].mean(0)
    _, spreads, directions = torch.linalg.svd(line[:-1] - centre, full_matrices=False)

    def project(points: Tensor) -> Tensor:
        return (points - centre) @ directions[[0, min(1, len(directions) - 1)]].T

    ids = curves.words_on_curve(word_id)
    words = project(curves(ids))
    axes.plot(*project(line).T.numpy(), color="0.7")
    axes.plot(*words.T.numpy(), "o")
    for index, point in zip(ids.tolist(), words.tolist(), strict=True):
        name = vocabulary.name_of(index)
        label = name.strip() if name.strip() and name.isprintable() else repr(name)
        style: dict[str, Any] = {"weight": "bold" if index == word_id else "normal", "parse_math": False}
        axes.annotate(label, point, (5, 5), textcoords="offset points", **style)
    share = (spreads[:2].square().sum() / spreads.square().sum()).nan_to_num(1)
    axes.set(xlabel=f"the curve's two main directions: {share:.0%} of its variance", xticks=[], yticks=[])
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.12)
    return project


def _draw_way(plane: Axes, by_layer: Axes, points: Tensor, shifts: Tensor, colour: str, label: str) -> None:
    plane.plot(*points.T.numpy(), ".-", color=colour)
    for layer, point in enumerate(points[1:].tolist(), 1):
        plane.annotate(str(layer), point, (3, -10), textcoords="offset points", color=colour, size="small")
    by_layer.plot(shifts.mean(1).numpy(), "o-", color=colour, label=label)
    low, high = shifts.quantile(torch.tensor([0.25, 0.75]), dim=1).numpy()
    by_layer.fill_between(range(len(shifts)), low, high, color=colour, alpha=0.15)
