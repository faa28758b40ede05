"""What a language model does with curves: holds them as its embedding, ties its head to them, and moves along them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils.generic import maybe_autocast

from ..common.configuration import without_numpy
from ..common.operations import at_least_fp32
from ..common.pretrained import PortableModel
from .embedding import TimeAwareEmbedding
from .fourier import curve_points, phase_steps


class Travel(NamedTuple):
    """Each token's place on its own curve, as it passes from block to block. All is in at least fp32."""

    coefficients: Tensor  # [batch, time, count, hidden]
    phases: Tensor  # [batch, time, num_phases]
    points: Tensor  # [batch, time, hidden]: f(phases)


def start_travel(curves: TimeAwareEmbedding, input_ids: Tensor, num_phases: int) -> Travel:
    coefficients, phases = curves._coefficients_of(input_ids), curves.phase_of(input_ids)[..., None]
    # Not a call of the module, whose hooks, such as NEFTune's noise, have already acted on the hidden state.
    points = F.embedding(input_ids, curves.weight) if curves.is_exact else curve_points(coefficients, phases)
    return Travel(coefficients, phases.repeat(1, 1, num_phases), points.to(phases.dtype))


def advance(travel: Travel, mixed: Tensor) -> tuple[Travel, Tensor]:
    """t ← t + Δt, where a mixer's output gives Δt. Also returns the move, f(t + Δt) − f(t)."""
    phases = travel.phases + phase_steps(mixed.to(travel.phases.dtype), travel.phases.shape[-1])
    points = curve_points(travel.coefficients, phases)
    return Travel(travel.coefficients, phases, points), (points - travel.points).to(mixed.dtype)


@torch.no_grad()
def closest_ids(table: nn.Module, num_words: int, embeddings: Tensor) -> Tensor:
    """Returns the id of the word that is nearest to each embedding."""
    if isinstance(table, TimeAwareEmbedding) and not table.weight.is_meta:
        words = table._table(table._dtype).to(table._dtype)
    else:  # by a call, which gathers a sharded or offloaded table and applies an adapter
        words = at_least_fp32(table(torch.arange(num_words, device=embeddings.device)))
    centre = words.mean(0)  # a common offset would drown small distances in rounding
    words = words - centre
    with maybe_autocast(words.device.type, enabled=False):
        return F.linear(embeddings.to(words.dtype) - centre, words, -words.square().sum(1) / 2).argmax(-1)


class CurveHead(nn.Module):
    """The output head that is tied to curves with fewer knots than words."""

    def __init__(self, curves: TimeAwareEmbedding) -> None:
        super().__init__()
        self.weight = curves.weight
        self.at_words = curves._at_words  # a method, so that the curves are not saved twice

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows = hidden_states.flatten(0, -2)
        if len(rows) >= rows.shape[1]:
            return F.linear(hidden_states, self.at_words(self.weight))
        # For a few tokens, as in decoding, it is cheaper to interpolate their scores than the vectors.
        return self.at_words(self.weight @ rows.T).T.contiguous().unflatten(0, hidden_states.shape[:-1])


@torch.no_grad()
def resized(curves: TimeAwareEmbedding, vectors: Tensor, apart: bool) -> TimeAwareEmbedding:
    """Returns curves for `vectors`, whose rows are the old words that are kept, and then any new ones.

    New words get new curves, one each if `apart`, so no old word or curve changes. An exact curve that loses words is
    spread over the rest.
    """
    width, num_words, num_old = curves.words_per_curve, len(vectors), curves.num_embeddings
    weight, slots, sizes = curves.weight.detach(), curves.slots[:num_words], curves.sizes
    if num_words > num_old:
        tours = [tour.tolist() for tour in torch.arange(num_words - num_old).split(1 if apart else width)]
        new = TimeAwareEmbedding._through(vectors[num_old:].cpu(), tours, width, curves.num_harmonics).to(weight.device)
        weight, slots = torch.cat((weight, new.weight)), torch.cat((slots, new.slots + len(sizes) * width))
        sizes = torch.cat((sizes, new.sizes))
    else:
        kept, curve, counts = (slots // width).unique(return_inverse=True, return_counts=True)
        if curves.is_exact:
            position = slots.argsort().argsort() - (counts.cumsum(0) - counts)[curve]
            weight, slots, sizes = weight[:num_words].clone(), curve * width + position, counts
        else:
            weight = weight.unflatten(0, (len(sizes), -1))[kept].flatten(0, 1)
            slots, sizes = curve * width + slots % width, sizes[kept]
    result = TimeAwareEmbedding._holding(weight, slots, sizes, width, curves.num_harmonics)
    return result.requires_grad_(curves.weight.requires_grad)


def build_embedding(config: PreTrainedConfig) -> nn.Module:
    sizes = config.vocab_size, config.hidden_size
    if config.curve_length is None:
        return nn.Embedding(*sizes)  # no padding_idx: the pad token is often the end of text too, which must learn
    return TimeAwareEmbedding(*sizes, config.curve_length, config.num_harmonics, config.num_curves)


def build_head(config: PreTrainedConfig, embedding: nn.Module) -> nn.Module:
    if config.tie_word_embeddings and isinstance(embedding, TimeAwareEmbedding) and not embedding.is_exact:
        return CurveHead(embedding)
    return nn.Linear(config.hidden_size, config.vocab_size, bias=False)


class PreTrainedModelWithCurves(PortableModel):
    @property
    def embeddings(self) -> nn.Module:
        """PEFT's prompt tuning looks here for the embedding. Otherwise it takes any weight with a row for each word."""
        return nn.ModuleDict({"word_embeddings": self.base_model.get_submodule(self._input_embed_layer)})

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Curves may come or go. The config and a tied head follow, so that the model is saved as it runs."""
        if not any(isinstance(module, TimeAwareEmbedding) for module in (value, self.get_input_embeddings())):
            return super().set_input_embeddings(value)
        config, sizes = self.config, (value.num_embeddings, value.embedding_dim)
        if sizes != (config.vocab_size, config.hidden_size):
            raise ValueError(
                f"the embedding has {sizes[0]} words of width {sizes[1]}, but the model has {config.vocab_size} of "
                f"width {config.hidden_size}; resize_token_embeddings changes the vocabulary"
            )
        if config.update == "time" and not isinstance(value, TimeAwareEmbedding):
            raise ValueError("update='time' needs curves: give TimeAwareEmbedding.from_vectors(embedding.weight)")
        fields = {name: getattr(value, name, None) for name in ("words_per_curve", "num_harmonics", "num_curves")}
        type(config).from_dict(config.to_dict() | fields)  # refuses before anything has changed
        config.update(fields)
        self._place(value)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        curves = self.get_input_embeddings()
        new_num_tokens, pad_to_multiple_of = without_numpy((new_num_tokens, pad_to_multiple_of))
        if not isinstance(curves, TimeAwareEmbedding):
            return super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        self._place(nn.Embedding.from_pretrained(curves._table().detach(), not curves.weight.requires_grad))
        try:  # the stock way chooses the new size, draws the new words and resizes a head of its own
            vectors = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing).weight
            if len(vectors) != curves.num_embeddings:
                # Words that all start at the mean would share a curve that is a point, and could not move along it.
                curves = resized(curves, vectors.detach(), apart=mean_resizing and self.config.update == "time")
                self.config.num_curves = curves.num_curves
        finally:
            self._place(curves)
        return curves

    def _place(self, embedding: Any) -> None:
        super().set_input_embeddings(embedding)
        if self.config.tie_word_embeddings and self.get_output_embeddings() is not None:
            with torch.device("meta"):  # its weight is about to be replaced
                self.set_output_embeddings(build_head(self.config, embedding))
            self.tie_weights()
