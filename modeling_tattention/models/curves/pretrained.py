"""What a Hugging Face model needs in order to hold curves where transformers expects an `nn.Embedding`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)

from ..common.configuration import without_numpy
from ..common.pretrained import PortableModel
from .embedding import TimeAwareEmbedding
from .time_update import CurveHead, resized

# With `output_phases=True`: [batch, time, num_phases] in radians, at the start and after each layer.
Phases = tuple[Tensor, ...] | None


@dataclass
class BackboneOutput(BaseModelOutputWithPast):
    phases: Phases = None


@dataclass
class NextTokenOutput(CausalLMOutputWithPast):
    phases: Phases = None


@dataclass
class SequenceLabelOutput(SequenceClassifierOutputWithPast):
    phases: Phases = None


@dataclass
class TokenLabelOutput(TokenClassifierOutput):
    phases: Phases = None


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
        """Where PEFT's prompt tuning looks first. Its next guess is a weight with a row for each word."""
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
