"""The T-Attention backbone, as a Hugging Face model."""

import math
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from ..common.context import MixerContext, build_context
from ..common.inputs import embed, input_sizes
from ..common.norm import RMSNorm
from ..common.positions import position_table, sinusoidal_positions
from ..common.starting import started_by_the_model
from ..curves.embedding import TimeAwareEmbedding
from ..curves.pretrained import (
    BackboneOutput,
    PreTrainedModelWithCurves,
    build_embedding,
)
from ..curves.time_update import Travel, closest_ids, start_travel
from ..mixers.cache import cached_layout, prepare_cache
from ..mixers.interface import Mixer
from ..state_space.block import StateSpaceMixer
from ..wiener.scores import DotScores
from .block import TAttentionBlock
from .channel_weights import FunctionProjection, GateAndPath, TemporalKernel
from .configuration import TAttentionConfig
from .ngram_counts import epochs_of, frequent_ngrams
from .ngrams import NgramEmbedding

accept_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
STARTS_ITSELF = TemporalKernel, FunctionProjection, GateAndPath, NgramEmbedding, DotScores, StateSpaceMixer


class TAttentionPreTrainedModel(PreTrainedModelWithCurves):
    config: TAttentionConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["TAttentionBlock"]
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": TAttentionBlock, "attentions": Mixer}
    # A scan's time scales: their rounding errors add up over the tokens that the state remembers.
    _keep_in_fp32_modules_strict = ["step_bias", "log_rate_bias", "frequency_bias"]

    def count_ngrams(self, examples: Any, epochs: Any, overlap: float | None = None) -> None:
        """Gives the frequent n-grams of the training text their rows in the table. A new model needs this to train.

        It does nothing for a model without a table, or with one that has been counted already.

        Args:
            examples: The tokenized training data, such as a `Dataset`. Each is a row of ids, or has `input_ids`. Tokens
                whose `labels` are -100 are left out, since the table spells out the n-grams that it holds.
            epochs: The `TrainingArguments`, or the number of passes over `examples`. More passes leave out more of the
                rare n-grams, by which a model would learn its text by heart.
            overlap: In how many of the examples each token stands, if they are overlapping windows. None: estimated.
        """
        table: Any = getattr(self.base_model, "embed_ngrams", None)
        if table is None or table.is_counted():
            return
        if not (hasattr(examples, "__len__") and len(examples)):
            raise ValueError("count_ngrams needs a list of examples: of a stream, give list(stream.take(30_000))")
        keys = frequent_ngrams(examples, table.length, epochs_of(epochs, len(examples)), overlap)
        table.reserve(keys, self.config.ngram_rows)
        self.config.ngram_rows = table.num_embeddings

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, STARTS_ITSELF):
            module.reset_parameters()
        elif isinstance(module, TimeAwareEmbedding):
            module.reset_parameters(self.config.initializer_range)
        else:
            super()._init_weights(module)


class TAttentionModel(TAttentionPreTrainedModel):
    """Embedding, blocks and a final norm. Positions count real tokens, unless `position_ids` says otherwise.

    - Padding may stand anywhere and hold anything.
    - Packed documents are kept apart wherever `position_ids` fall, with or without a mask or a cache. A 4D mask is
      taken as given; kernels and scans read only padding and the starts of documents from it, and refuse a tree.
    - `DynamicCache` and `StaticCache` work. To `crop` one by hand, build it with `config=model.config` and call
      `activate_past_recording()` before filling it; a crop reaches back no further than the last one. A quantized
      cache needs plain attention, and continuous batching is refused.
    - The backends are "sdpa" and "eager". `output_attentions` needs "eager", and covers only the layers that attend.
    - `is_causal=False` lets attention see later tokens, while kernels and scans still look back only. It is refused for
      packed documents, for a model without attention, and for Wiener attention's bias by distance. Cached tokens
      never see later ones.
    - With n-grams or the time update, a vector in `inputs_embeds` is taken for the closest word. That search costs as
      much as the output head.
    """

    lookback: float = 0  # the earlier tokens that kernels, scans and n-grams read

    def __init__(self, config: TAttentionConfig) -> None:
        super().__init__(config)
        self.embed_tokens = build_embedding(config)
        if config.ngram_length > 1:
            self.embed_ngrams = NgramEmbedding(config.ngram_length, config.ngram_rows or 1, config.hidden_size)
        if config.position_embedding == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        with started_by_the_model():
            blocks = [TAttentionBlock(config, index) for index in range(config.num_hidden_layers)]
        self.attends = any(block.mixer.attends for block in blocks)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_widths = sorted({block.mixer.rotary_width for block in blocks if block.mixer.rotary_width})
        kinds = config.layer_types
        self.leading_scans = next((i for i, kind in enumerate(kinds) if kind != "linear_attention"), len(kinds))
        spans = [math.inf if isinstance(block.mixer, StateSpaceMixer) else block.mixer.kernel_size for block in blocks]
        self.lookback = max(*spans, config.ngram_length) - 1
        self.gradient_checkpointing = False
        self.post_init()
        if config.update == "time":  # the curves are read outside their own call, so the whole model must gather them
            self.fsdp_plan.pop("embed_tokens", None)

    @accept_old_cache_name
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_phases: bool = False,
        **kwargs: Any,
    ) -> BackboneOutput:
        if output_phases and self.config.update != "time":
            raise ValueError("output_phases needs a model with update='time'")
        if kwargs.get("is_causal") is False and not self.attends:
            raise ValueError(f"is_causal=False needs attention, and mixers={self.config.mixers!r} has none here")
        sizes = input_sizes(input_ids, inputs_embeds, self.norm.weight)
        if position_ids is None and any(kwargs.get(name) is not None for name in ("seq_idx", "cu_seq_lens_q")):
            raise ValueError("packed documents need position_ids: seq_idx and cu_seq_lens_q are not read")
        if cache is not None:
            self._check_cache(cache)
        if use_cache or cache is not None:
            cache = prepare_cache(self.config, cache)

        depth = self.config.num_hidden_layers  # early-exit drafting lowers it
        attends = depth > self.leading_scans
        context = build_context(self.config, sizes, attention_mask, position_ids, cache, attends, self.lookback)
        hidden_states = self._add_positions(
            embed(self.embed_tokens, input_ids, inputs_embeds, context.is_real), context
        )
        travel = None
        if self.config.ngram_length > 1 or self.config.update == "time":
            ids = self._ids(input_ids, inputs_embeds, context)
        if self.config.ngram_length > 1:
            tokens = ids[..., None].long() + 1
            layout = cached_layout(tokens, self.config.ngram_length, context, cache, layer_idx=0, state_idx=1)
            hidden_states = hidden_states + self.embed_ngrams(tokens, *layout)
        if self.config.update == "time":
            travel = self._start_travel(ids)
        travels = [travel]
        for layer in islice(self.layers, depth):
            if travel is not None and layer.moves_in_time:
                hidden_states, *moved = layer(hidden_states, context, *travel, cache=cache, **kwargs)
                travel = Travel(travel.coefficients, *moved)
            else:
                hidden_states = layer(hidden_states, context, cache=cache, **kwargs)
            if output_phases:
                travels.append(travel)
        phases = tuple(travel.phases for travel in travels if travel) if output_phases else None
        return BackboneOutput(last_hidden_state=self.norm(hidden_states), cache=cache, phases=phases)

    def _ids(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, context: MixerContext) -> Tensor:
        """An embedding that comes without its id counts as the word that is closest to it."""
        if input_ids is None:
            input_ids = closest_ids(self.embed_tokens, self.config.vocab_size, cast(Tensor, inputs_embeds))
        return input_ids if context.is_real is None else input_ids * context.is_real

    @force_accelerate_hooks("embed_tokens")  # offloaded curves are read outside their own call
    def _start_travel(self, ids: Tensor) -> Travel:
        curves = cast(TimeAwareEmbedding, self.embed_tokens)
        return start_travel(curves, ids, self.config.num_phases or self.config.hidden_size)

    def _add_positions(self, embeddings: Tensor, context: MixerContext) -> Tensor:
        """Adds the positions to the embeddings or, if they are rotary, their tables to the context."""
        config, positions = self.config, context.position_ids
        if config.position_embedding == "rotary":
            for width in self.rotary_widths:
                context.rotations[width] = position_table(positions, width, config.rope_theta, embeddings.dtype)
            return embeddings
        if config.position_embedding == "sinusoidal":
            return embeddings + sinusoidal_positions(positions, config.hidden_size, embeddings.dtype)
        if context.is_real is not None:
            positions = positions * context.is_real
        if not is_tracing(positions) and int(positions.max()) >= config.max_position_embeddings:
            raise ValueError(
                f"{int(positions.max()) + 1} tokens do not fit the {config.max_position_embeddings} learned positions "
                "(max_position_embeddings)"
            )
        return embeddings + self.embed_positions(positions)
