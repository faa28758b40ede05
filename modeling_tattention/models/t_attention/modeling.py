"""The T-Attention language model: its block, its backbone, and its three heads."""

import copy
import math
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, PreTrainedConfig, StaticCache
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from ..common.cache import cached_layout, cached_tokens, check_cache, prepare_cache
from ..common.mixing import Mixer, MixerContext, allowed_pairs, build_context, by_name, embed, input_sizes
from ..common.operations import (
    IGNORED,
    RMSNorm,
    SwiGLU,
    dropped,
    is_bare,
    is_on_host,
    per_target,
    position_table,
    sinusoidal_positions,
    summed_cross_entropy,
    summed_head_loss,
)
from ..common.pretrained import accept_old_cache_name, initialised_by_model
from ..common.private_tables import declare_causal
from ..common.temporal import GateAndPath, NgramEmbedding, TemporalKernel
from ..curves.embedding import TimeAwareEmbedding
from ..curves.language_model import (
    PreTrainedModelWithCurves,
    Travel,
    advance,
    build_embedding,
    build_head,
    closest_ids,
    start_travel,
)
from ..mixers.state_space import StateSpaceMixer
from ..mixers.t_attention import FunctionProjection
from ..wiener.scores import DotScores
from .configuration import ANY_LENGTH, MIXERS, TAttentionConfig
from .matches import FARTHEST, CopyGate, EvidenceLayer, Matches, matches_in_batch
from .ngram_counts import count_ngrams

SELF_INITIALISING = (
    TemporalKernel,
    FunctionProjection,
    GateAndPath,
    NgramEmbedding,
    EvidenceLayer,
    CopyGate,
    DotScores,
    StateSpaceMixer,
)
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


class TAttentionBlock(GradientCheckpointingLayer):
    """h ← h + mixer(norm(h)); h ← h + mlp(norm(h)).

    Under the time update, t_attention gives a step Δt instead, and h ← h + f(t + Δt) − f(t) for the token's curve f.
    Such a block also takes and gives the tensors of a `Travel`, one by one, so that activation checkpointing sees them.
    """

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = MIXERS[config.layer_mixers[layer_idx]](config, layer_idx)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, config.intermediate_size)
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.moves_in_time = config.update == "time" and self.mixer.name == "t_attention"

    def forward(
        self, hidden_states: Tensor, context: MixerContext, *travel: Tensor, cache: Cache | None = None, **kwargs: Any
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        mixed, _ = self.mixer(self.input_layernorm(hidden_states), context, cache=cache, **kwargs)
        update, moved = dropped(self.dropout, mixed), None
        if travel:
            moved, update = advance(Travel(*travel), update)
        hidden_states = hidden_states + update
        hidden_states = hidden_states + dropped(self.dropout, self.mlp(self.post_attention_layernorm(hidden_states)))
        return hidden_states if moved is None else (hidden_states, moved.phases, moved.points)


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

    count_ngrams = count_ngrams

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, SELF_INITIALISING):
            module.reset_parameters()
        elif isinstance(module, TimeAwareEmbedding):
            module.reset_parameters(self.config.initializer_range)
        else:
            super()._init_weights(module)


class TAttentionModel(TAttentionPreTrainedModel):
    """Embedding, blocks and a final norm. Positions count real tokens, unless `position_ids` says otherwise.

    - Padding may stand anywhere and hold anything.
    - Packed documents are kept apart wherever `position_ids` fall, with or without a mask or a cache. A 4D mask is
      taken as given, within the sliding window. Temporal kernels, scans and matches read only padding and the starts
      of documents from it, so they refuse one that hides tokens within a document.
    - Matches are found in the input, in the cache, and in `earlier_ids` [batch, any length]: the ids that stood before
      the input, with negative numbers for none. So a model can learn a long memory from short windows.
    - Under a sliding window, time and memory are linear in the length, and a `DynamicCache` stops growing. The "eager"
      backend, a 4D mask and a `StaticCache` still cost as much as without the window.
    - `DynamicCache` and `StaticCache` work. To `crop` one by hand, build it with `config=model.config` and call
      `activate_past_recording()` before filling it; a crop reaches back no further than the last one. A quantized
      cache needs plain attention, and continuous batching is refused.
    - The backends are "sdpa" and "eager". `output_attentions` needs "eager", and covers only the layers that attend.
    - `is_causal=False` lets attention see all tokens, whatever the sliding window, while temporal kernels, scans and
      matches still look back only. It is refused for packed documents, for a model without attention, and for Wiener
      attention's bias by distance. Cached tokens never see later ones.
    - With n-grams, matches or the time update, a vector in `inputs_embeds` is taken for the closest word. That search
      costs as much as the output head.
    """

    lookback: float = 0  # the earlier tokens that temporal kernels, scans, n-grams and matches read

    def __init__(self, config: TAttentionConfig) -> None:
        super().__init__(config)
        self.embed_tokens = build_embedding(config)
        if config.ngram_length > 1:
            self.embed_ngrams = NgramEmbedding(config.ngram_length, config.ngram_rows or 1, config.hidden_size)
        if config.match_reach:
            with initialised_by_model():
                self.matches = Matches(config.hidden_size)
        if config.position_embedding == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        with initialised_by_model():
            blocks = [TAttentionBlock(config, index) for index in range(config.num_hidden_layers)]
        self.attends = any(block.mixer.attends for block in blocks)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_widths = sorted({block.mixer.rotary_width for block in blocks if block.mixer.rotary_width})
        kinds = config.layer_types
        self.leading_scans = next((i for i, kind in enumerate(kinds) if kind != "linear_attention"), len(kinds))
        spans = [math.inf if isinstance(block.mixer, StateSpaceMixer) else block.mixer.kernel_size for block in blocks]
        self.lookback = max(*spans, config.ngram_length, config.remembered_tokens) - 1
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
        earlier_ids: Tensor | None = None,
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
            check_cache(self, cache)
        if use_cache or cache is not None:
            cache = prepare_cache(self.config, cache)

        depth = self.config.num_hidden_layers  # early-exit drafting lowers it
        attends = depth > self.leading_scans
        context = build_context(self.config, sizes, attention_mask, position_ids, cache, attends, self.lookback)
        hidden_states = embed(self.embed_tokens, input_ids, inputs_embeds, context.is_real)
        hidden_states = self._add_positions(hidden_states, context, from_zero=position_ids is None and cache is None)
        travel = followers = None
        if self.config.ngram_length > 1 or self.config.match_reach or self.config.update == "time":
            ids = self._ids(input_ids, inputs_embeds, context)
        if self.config.match_reach:
            found = self._find_matches(ids, earlier_ids, context, cache)
            recalled, followers = self.matches.read(self.embed_tokens, *found, hidden_states.dtype)
            hidden_states = hidden_states + recalled.to(hidden_states)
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
        hidden_states = self.norm(hidden_states)
        if followers is not None:
            hidden_states = self.matches.copy(self.embed_tokens, followers, hidden_states)
        return BackboneOutput(last_hidden_state=hidden_states, cache=cache, phases=phases)

    def _find_matches(
        self, ids: Tensor, earlier_ids: Tensor | None, context: MixerContext, cache: Cache | None
    ) -> tuple[Tensor, Tensor]:
        config, is_real, in_document = self.config, context.is_real, context.reach
        if hasattr(cache, "is_stream"):
            return cast(Any, cache).find_matches(ids, config)
        tokens = ids.int() + 1 if is_real is None else (ids.int() + 1) * is_real
        size, has_gaps = config.remembered_tokens, is_real is not None
        if earlier_ids is not None:
            if earlier_ids.ndim != 2 or len(earlier_ids) != len(ids) or earlier_ids.is_floating_point():
                raise ValueError(f"earlier_ids must be ids of shape [{len(ids)}, any], not {list(earlier_ids.shape)}")
            earlier = (earlier_ids[:, -size:].to(tokens) + 1).clamp(min=0)
            has_gaps = has_gaps or is_tracing(earlier) or not is_on_host(earlier)  # sorting costs less than a wait
            has_gaps = has_gaps or bool(((earlier[:, :-1] > 0) & (earlier[:, 1:] == 0)).any())
            if cache is None or cache.get_seq_length() == 0:  # otherwise the cache has them already
                tokens = torch.cat((earlier, tokens), dim=1)
        tokens = cached_tokens(tokens, size, has_gaps, cache, config.number_of_conv_states - 1)
        if in_document is not None:  # a row's first document goes on in the earlier ids
            in_document = torch.where(in_document == cast(Tensor, context.rank), FARTHEST, in_document)
        return matches_in_batch(tokens, is_real, in_document, ids.shape[1], config)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Gives the table of n-grams its stored size, which a resumed run may have counted otherwise, or not at all."""
        owners = state_dict.get(f"{prefix}embed_ngrams.owners")
        if owners is not None and self.config.ngram_length > 1 and len(owners) != self.embed_ngrams.num_embeddings:
            self.embed_ngrams.clear(len(owners))
            self.config.ngram_rows = len(owners)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _ids(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, context: MixerContext) -> Tensor:
        """An embedding that comes without its id counts as the word that is closest to it."""
        if input_ids is None:
            input_ids = closest_ids(self.embed_tokens, self.config.vocab_size, cast(Tensor, inputs_embeds))
        return input_ids if context.is_real is None else input_ids * context.is_real

    @force_accelerate_hooks("embed_tokens")  # offloaded curves are read outside their own call
    def _start_travel(self, ids: Tensor) -> Travel:
        curves = cast(TimeAwareEmbedding, self.embed_tokens)
        return start_travel(curves, ids, self.config.num_phases or self.config.hidden_size)

    def _add_positions(self, embeddings: Tensor, context: MixerContext, from_zero: bool) -> Tensor:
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
        surely_fits = from_zero and positions.shape[1] <= config.max_position_embeddings
        if not (surely_fits or is_tracing(positions)) and int(positions.max()) >= config.max_position_embeddings:
            raise ValueError(
                f"{int(positions.max()) + 1} tokens do not fit the {config.max_position_embeddings} learned positions "
                "(max_position_embeddings)"
            )
        return embeddings + self.embed_positions(positions)


class TAttentionForCausalLM(TAttentionPreTrainedModel, GenerationMixin):
    """Predicts the next token. `labels` are shifted inside, so they may simply be `input_ids`.

    With `labels` and `skip_logits=True` only the loss is returned, and where the package is installed, the logits are
    never all held at once.
    """

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _fsdp_plan = {"lm_head": "keep_full_weight"}

    def __init__(self, config: TAttentionConfig) -> None:
        super().__init__(config)
        declare_causal(config.model_type, type(self))
        self.loss_type = "ForCausalLM"  # otherwise guessed from the class name, which a subclass changes
        self.model = TAttentionModel(config)
        self.lm_head = build_head(config, self.model.embed_tokens)
        self.post_init()

    @accept_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool = False,
        earlier_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> NextTokenOutput:
        arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds
        outputs = self.model(*arguments, use_cache=use_cache, earlier_ids=earlier_ids, **by_name(kwargs))
        kept = int(logits_to_keep) if isinstance(logits_to_keep, np.integer) else logits_to_keep
        hidden_states = slice_logits_to_keep(outputs.last_hidden_state, kept)
        if labels is not None and isinstance(attention_mask, Tensor) and attention_mask.shape == labels.shape:
            # Under left padding, collators keep the label of a row's first token, which padding would have to predict.
            labels = labels.masked_fill(F.pad(attention_mask[:, :-1] == 0, (1, 0)).to(labels.device), IGNORED)
        is_stock = labels is not None and self.loss_function is ForCausalLMLoss and "ignore_index" not in kwargs
        is_linear = skip_logits and is_bare(self.lm_head, nn.Linear) and self.lm_head.bias is None
        logits: Any = None if is_stock and is_linear else self.lm_head(hidden_states)
        loss = None
        if is_stock:
            loss = self._loss(hidden_states, logits, cast(Tensor, labels), **kwargs)
        elif labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return NextTokenOutput(
            loss=loss,
            logits=None if skip_logits and labels is not None else logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            phases=outputs.phases,
        )

    def _loss(
        self,
        hidden_states: Tensor,
        logits: Tensor | None,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **_: Any,
    ) -> Tensor:
        """Computes transformers' causal loss, by operations that have compiled kernels."""
        targets = (F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shift_labels is None else shift_labels).flatten()
        if logits is not None:
            total = summed_cross_entropy(logits.flatten(0, -2), targets.to(logits.device))
        else:
            rows, weight = hidden_states.flatten(0, -2), self.lm_head.weight
            total = summed_head_loss(rows.to(weight.device), weight, targets.to(weight.device), torch.is_grad_enabled())
        return per_target(total, targets, num_items_in_batch)

    @wraps(GenerationMixin.generate)
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        # transformers goes on from each row's last column, so padding on the right is moved to the left, and back.
        ids, mask = kwargs.pop("input_ids", inputs), kwargs.get("attention_mask")
        if not (isinstance(mask, Tensor) and mask.ndim == 2) or mask[:, -1].all():
            return super().generate(ids, *args, **kwargs)
        if (cache := kwargs.get("cache", kwargs.get("past_key_values"))) is not None and cache.get_seq_length():
            raise ValueError(
                "after a cache that holds tokens, each row must end in a real one: pad before the new tokens"
            )
        order = torch.arange(len(mask), device=mask.device)[:, None], mask.int().argsort(dim=1, stable=True)
        for name in ("attention_mask", "inputs_embeds", "position_ids"):
            if (value := kwargs.get(name)) is not None:
                kwargs[name] = value.expand(len(mask), *value.shape[1:])[order]
        result = super().generate(None if ids is None else ids[order], *args, **kwargs)
        if ids is not None:
            sequences = result if isinstance(result, Tensor) else result.sequences
            sequences[:, : ids.shape[1]] = ids.repeat_interleave(len(sequences) // len(ids), dim=0)
        return result

    @wraps(GenerationMixin.prepare_inputs_for_generation)  # `generate` reads the signature
    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)
        cache, mask, positions = (inputs.get(name) for name in ("cache", "attention_mask", "position_ids"))
        is_static_state = isinstance(cache, StaticCache) and all(cache.is_linear)
        if is_static_state and isinstance(mask, Tensor) and mask.ndim == 2 and positions is not None:
            # Without attention the stock mask grows with each token, and a compiled step would be traced again.
            new_real = mask[:, -positions.shape[1] :].clone(memory_format=torch.contiguous_format)
            inputs["attention_mask"] = {"linear_attention": new_real}
        return inputs

    def _get_static_cache_init_shape(self) -> None:
        """Mixers differ in what they cache, so a static cache must take its shapes from the first call."""


class TAttentionForSequenceClassification(TAttentionPreTrainedModel):
    """Scores the last real token: by `attention_mask`, or without one by `config.pad_token_id`.

    That token has to see the whole text, so this model has no sliding window. If the config was meant for any length,
    its window becomes the `max_position_embeddings`.
    """

    def __init__(self, config: TAttentionConfig) -> None:
        if config.sliding_window:
            config = copy.copy(config)
            if config.max_position_embeddings == ANY_LENGTH:
                config.max_position_embeddings = config.attention_span
            config.sliding_window = None
        super().__init__(config)
        self.loss_type = "ForSequenceClassification"
        self.num_labels = cast(int, config.num_labels)
        self.model = TAttentionModel(config)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)
        self.post_init()

    @accept_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> SequenceLabelOutput:
        arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds
        outputs = self.model(*arguments, use_cache=use_cache, **by_name(kwargs))
        logits = self.score(self.dropout(self._last_real(outputs.last_hidden_state, input_ids, attention_mask)))
        loss = None
        if labels is not None:
            loss = self.loss_function(
                labels=labels, pooled_logits=logits.float(), config=self.config, num_items_in_batch=num_items_in_batch
            )
            if num_items_in_batch is not None and self.config.problem_type != "single_label_classification":
                # These stock losses are means over the micro-batch, which gradient accumulation would add up.
                loss = loss * labels.numel() / num_items_in_batch
        return SequenceLabelOutput(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            phases=outputs.phases,
        )

    def _last_real(self, hidden_states: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        batch, length, _ = hidden_states.shape
        if attention_mask is not None:
            real_keys = attention_mask if attention_mask.ndim == 2 else allowed_pairs(attention_mask).any(dim=1)
            is_real = real_keys[:, -length:].bool()
        elif input_ids is not None and self.config.pad_token_id is not None:
            is_real = input_ids != self.config.pad_token_id
        else:
            return hidden_states[:, -1]
        device = hidden_states.device
        last = (torch.arange(length, device=device) * is_real.to(device)).argmax(dim=1)
        return hidden_states[torch.arange(batch, device=device), last]


class TAttentionForTokenClassification(TAttentionPreTrainedModel):
    """Scores every token, from itself and what comes before it."""

    def __init__(self, config: TAttentionConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForTokenClassification"
        self.num_labels = cast(int, config.num_labels)
        self.model = TAttentionModel(config)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.score = nn.Linear(config.hidden_size, self.num_labels)
        self.post_init()

    @accept_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> TokenLabelOutput:
        arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds
        outputs = self.model(*arguments, use_cache=use_cache, **by_name(kwargs))
        logits = self.score(self.dropout(outputs.last_hidden_state))
        loss = None if labels is None else self.loss_function(logits, labels, self.config, **kwargs)
        return TokenLabelOutput(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            phases=outputs.phases,
        )
