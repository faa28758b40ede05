"""The Wiener encoder-decoder and its translation head, as Hugging Face models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin
from transformers import initialization as init
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.modeling_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPastAndCrossAttentions,
    Seq2SeqLMOutput,
    Seq2SeqModelOutput,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple, logging
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from ..common.cache import check_cache
from ..common.configuration import without_numpy
from ..common.mixing import build_context, by_name, embed, input_sizes
from ..common.operations import IGNORED, RMSNorm, at_least_fp32, per_target, sinusoidal_positions, summed_cross_entropy
from ..common.pretrained import PortableModel, accept_old_cache_name
from .block import Seq2SeqAttention, Seq2SeqBlock
from .configuration import WienerConfig
from .features import filter_length, squared_errors
from .loss import WienerLoss
from .pipeline import TranslationPipeline  # noqa: F401  (a saved config names it in this file)
from .prefix import prefix_ids, prefixed
from .relative_bias import RelativeBias, decoder_offsets
from .scores import DotScores
from .source_layout import check_packed_pairs, count_positions, document_numbers, real_tokens, source_mask

logger: Any = logging.get_logger(__name__)


class WienerPreTrainedModel(PortableModel):
    config: WienerConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Seq2SeqBlock"]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, DotScores | RelativeBias):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=self.config.hidden_size**-0.5)
        else:
            super()._init_weights(module)


class _Stack(WienerPreTrainedModel):
    """What the encoder and the decoder share: positions, blocks and a final norm."""

    def __init__(self, config: WienerConfig, depth: int, is_decoder: bool) -> None:
        super().__init__(config)
        if not is_decoder:
            self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.relative_bias = RelativeBias(config, causal=is_decoder) if config.relative_buckets else None
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.layers = nn.ModuleList(Seq2SeqBlock(config, index, is_decoder) for index in range(depth))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def _with_positions(self, embeds: Tensor, positions: Tensor) -> Tensor:
        if self.relative_bias is not None:
            return self.dropout(embeds)
        # At unit scale, as in the original Transformer. Much smaller inputs are drowned by the first updates of the
        # blocks, and the model then takes thousands of steps to find its source.
        size = self.config.hidden_size
        return self.dropout((embeds + sinusoidal_positions(positions, size, embeds.dtype)) * size**0.5)

    def _output(self, hidden_states: Tensor) -> Tensor:
        is_checked = hasattr(self.config, "converted_from") and not is_tracing(hidden_states)
        if is_checked and _computes_in_float16(hidden_states) and not hidden_states.isfinite().all():
            raise ValueError("this model's activations, which are T5's, overflow float16: use bfloat16 or float32")
        return self.norm(hidden_states)


class WienerEncoder(_Stack):
    _can_record_outputs = {"hidden_states": Seq2SeqBlock, "attentions": Seq2SeqAttention}

    def __init__(self, config: WienerConfig) -> None:
        super().__init__(config, config.encoder_layers, is_decoder=False)

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutput:
        sizes = input_sizes(input_ids, inputs_embeds, self.norm.weight)
        is_real = real_tokens(attention_mask, sizes)
        documents = None if position_ids is None else document_numbers(position_ids, is_real)
        positions = count_positions(is_real, sizes) if position_ids is None else position_ids
        hidden_states = self._with_positions(embed(self.embed_tokens, input_ids, inputs_embeds, is_real), positions)
        mask = source_mask(is_real, documents, documents)
        if self.relative_bias is not None:
            mask = self.relative_bias(positions[:, None] - positions[..., None], mask)
        for layer in self.layers:
            hidden_states = layer(hidden_states, mask, **kwargs)
        return BaseModelOutput(last_hidden_state=self._output(hidden_states))


class WienerDecoder(_Stack):
    _can_record_outputs = {
        "hidden_states": Seq2SeqBlock,
        "attentions": OutputRecorder(Seq2SeqAttention, index=1, layer_name="self_attn"),
        "cross_attentions": OutputRecorder(Seq2SeqAttention, index=1, layer_name="cross_attn"),
    }

    def __init__(self, config: WienerConfig) -> None:
        super().__init__(config, config.decoder_layers, is_decoder=True)

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None,
        embed_tokens: nn.Module,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        encoder_position_ids: Tensor | None = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        sizes = input_sizes(input_ids, inputs_embeds, self.norm.weight, prefix="decoder_")
        if cache is not None and not isinstance(cache, EncoderDecoderCache):
            raise ValueError(f"cache must be an EncoderDecoderCache, not a {type(cache).__name__}")
        if use_cache and cache is None:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        own_cache = None if cache is None else cache.self_attention_cache
        if own_cache is not None and 0 < len(own_cache.layers) < len(self.layers):
            raise ValueError(
                f"this cache has {len(own_cache.layers)} layers, but the decoder {len(self.layers)}. "
                f"Prefix tuning counts the encoder's unless it is given num_layers={len(self.layers)}"
            )
        if own_cache is not None:
            check_cache(self, own_cache)
        context = build_context(self.config, sizes, attention_mask, position_ids, own_cache)

        # Packed pairs: the n-th target document attends to the n-th source document.
        is_real = real_tokens(encoder_attention_mask, encoder_hidden_states)
        documents = None if encoder_position_ids is None else document_numbers(encoder_position_ids, is_real)
        own_documents = None if position_ids is None else document_numbers(position_ids, context.is_real)
        check_packed_pairs(documents, own_documents, own_cache)
        mask = source_mask(is_real, documents, own_documents)

        embeds = embed(embed_tokens, input_ids, inputs_embeds, context.is_real)
        hidden_states = self._with_positions(embeds, context.position_ids)
        own_mask = context.attention_mask
        if self.relative_bias is not None:
            causal = getattr(self.config, "is_causal", True) is not False
            own_mask = self.relative_bias(*decoder_offsets(own_mask, sizes, own_cache, causal))
        for layer in self.layers:
            hidden_states = layer(hidden_states, own_mask, encoder_hidden_states, mask, cache=cache, **kwargs)
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=self._output(hidden_states), cache=cache)


class WienerModel(WienerPreTrainedModel):
    """Encoder and decoder. They share one embedding, which the encoder holds."""

    def __init__(self, config: WienerConfig) -> None:
        super().__init__(config)
        self.encoder, self.decoder = WienerEncoder(config), WienerDecoder(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self.encoder.embed_tokens = value

    @accept_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Seq2SeqModelOutput:
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids, attention_mask, position_ids, inputs_embeds, **by_name(kwargs))
        elif isinstance(encoder_outputs, dict):
            encoder_outputs = BaseModelOutput(**encoder_outputs)
        else:
            encoder_outputs = BaseModelOutput(*encoder_outputs)
        decoded = self.decoder(
            decoder_input_ids,
            self.encoder.embed_tokens,
            encoder_outputs.last_hidden_state,
            attention_mask=decoder_attention_mask,
            position_ids=decoder_position_ids,
            encoder_attention_mask=attention_mask,
            encoder_position_ids=position_ids,
            cache=cache,
            inputs_embeds=decoder_inputs_embeds,
            use_cache=use_cache,
            **by_name(kwargs),
        )
        return Seq2SeqModelOutput(
            last_hidden_state=decoded.last_hidden_state,
            cache=decoded.cache,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoder_outputs.last_hidden_state,
            encoder_hidden_states=encoder_outputs.hidden_states,
            encoder_attentions=encoder_outputs.attentions,
        )


class WienerSeq2Seq(WienerPreTrainedModel, GenerationMixin):
    """Translates. Given only `labels`, the decoder's input is the labels shifted right.

    Padding may stand anywhere. Packed pairs need both `position_ids` and `decoder_position_ids`. Under the objective
    "wiener", the logits rank the embeddings by the metric, and are not calibrated probabilities.
    """

    _tied_weights_keys = {"lm_head.weight": "model.encoder.embed_tokens.weight"}
    _has_checked_prefix = False

    def __init__(self, config: WienerConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForMaskedLM"  # cross-entropy without a shift; an unknown class name would get the causal loss
        self.model = WienerModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.wiener_loss = WienerLoss(filter_scale=config.wiener_filter_scale, eps=config.hidden_size, reduction="none")
        self.post_init()

    @accept_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: EncoderDecoderCache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        if self.training and input_ids is not None and not is_tracing(input_ids) and not self._has_checked_prefix:
            self._check_prefix(input_ids, attention_mask)
        if labels is not None and decoder_input_ids is None and decoder_inputs_embeds is None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        if position_ids is not None and decoder_position_ids is not None and decoder_input_ids is not None:
            # Each packed target starts anew, although a plain shift of the labels puts the last one's end there.
            starts = decoder_position_ids == 0
            decoder_input_ids = decoder_input_ids.masked_fill(starts, self.config.decoder_start_token_id or 0)
        outputs = self.model(
            input_ids,
            attention_mask,
            decoder_input_ids,
            decoder_attention_mask,
            encoder_outputs,
            cache,
            inputs_embeds,
            decoder_inputs_embeds,
            position_ids,
            decoder_position_ids,
            use_cache,
            **by_name(kwargs),
        )
        kept = without_numpy(logits_to_keep) if labels is None else 0
        hidden_states = slice_logits_to_keep(outputs.last_hidden_state, kept)
        if self.config.logit_scale != 1:
            hidden_states = hidden_states * self.config.logit_scale
        logits = self._closeness(hidden_states) if self.config.objective == "wiener" else self.lm_head(hidden_states)
        loss = None
        if labels is not None:
            loss = self._loss(hidden_states, logits, labels.to(logits.device), num_items_in_batch)
        elif self.training and self.config.objective != "cross_entropy" and logits.requires_grad:
            logits.register_hook(_refuse_other_loss)
        passed_on = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return Seq2SeqLMOutput(loss=loss, logits=logits, **passed_on)

    def generate(self, inputs: Any = None, *args: Any, add_prefix: bool = True, **kwargs: Any) -> Any:
        """As in transformers. A converted model puts its prefix before each source that lacks it, if `add_prefix`."""
        ids, prefix = kwargs.get("input_ids") if inputs is None else inputs, prefix_ids(self.config)
        is_laid_out = any(kwargs.get(name) is not None for name in ("encoder_outputs", "position_ids"))
        if add_prefix and prefix and ids is not None and not is_laid_out:
            mask, padding = kwargs.get("attention_mask"), self.config.pad_token_id
            if mask is None:  # as transformers infers it
                mask = torch.ones_like(ids) if padding in (None, self.config.eos_token_id) else ids != padding
            if both := prefixed(prefix, ids, mask):
                logger.warning_once(
                    f"generate() put this model's prefix {self.config.prefix!r} before a source that lacked it; "
                    "add_prefix=False stops that. For training and scoring, put it before the text yourself"
                )
                inputs, kwargs["attention_mask"] = both
                kwargs.pop("input_ids", None)
        return super().generate(inputs, *args, **kwargs)

    def _check_prefix(self, input_ids: Tensor, attention_mask: Tensor | None) -> None:
        """Looks at the first batch of training only, since it waits for the device."""
        self._has_checked_prefix, prefix = True, prefix_ids(self.config)
        if prefix and prefixed(
            prefix, input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask
        ):
            logger.warning(
                f"a source in this batch lacks the prefix {self.config.prefix!r}, which translating will put before "
                "each: put it there for training too, or set config.prefix to the one that you train with"
            )

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        shifted = F.pad(labels[:, :-1], (1, 0), value=self.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.config.pad_token_id or 0)

    @force_accelerate_hooks("lm_head")  # if it is offloaded: `_targets` reads it without a call
    def _loss(self, hidden_states: Tensor, logits: Tensor, labels: Tensor, count: Any) -> Tensor:
        terms = []
        if self.config.objective != "wiener":
            terms.append(per_target(summed_cross_entropy(logits.flatten(0, 1), labels.flatten()), labels, count))
        if self.config.objective != "cross_entropy":
            is_target = labels != IGNORED
            distances = self.wiener_loss(_unit(hidden_states), self._targets()[labels * is_target])
            total = (distances * is_target).sum() * self.config.wiener_loss_weight
            terms.append(per_target(total, labels, count))
        return torch.stack(terms).sum()

    def _targets(self) -> Tensor:
        """Returns the embeddings, normalised and without a gradient, so that the loss cannot collapse them."""
        weight: Any = self.lm_head.weight  # a method, once torch has quantized the head
        return _unit(weight().dequantize() if callable(weight) else weight.detach())

    @force_accelerate_hooks("lm_head")
    def _closeness(self, hidden_states: Tensor) -> Tensor:
        """Returns logits that rank the embeddings by the Wiener metric, and spread about as dot products would."""
        size = self.config.hidden_size
        length = filter_length(size, self.config.wiener_filter_scale)
        return -size * squared_errors(_unit(hidden_states), self._targets(), length, eps=size)

    def _prefill(self, input_ids: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if generation_config.prefill_chunk_size or generation_config.guidance_scale not in (None, 1):
            raise ValueError("prefill_chunk_size and guidance_scale are for language models, not an encoder-decoder")
        return super()._prefill(input_ids, generation_config, *args, **kwargs)  # type: ignore[misc]

    def _reorder_cache(self, cache: EncoderDecoderCache, beam_idx: torch.LongTensor) -> EncoderDecoderCache:
        """Beam search moves a row only among the beams of one source, whose keys and values are the same for all."""
        cache.self_attention_cache.reorder_cache(beam_idx)
        return cache

    def _get_static_cache_init_shape(self) -> None:
        """Key features are wider than values, so a static cache must take its shapes from the first call."""


def _computes_in_float16(hidden_states: Tensor) -> bool:
    """Under autocast the hidden states stay in fp32, but what is added to them does not."""
    device = hidden_states.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return (torch.get_autocast_dtype(device) if is_cast else hidden_states.dtype) == torch.float16


def _refuse_other_loss(gradient: Tensor) -> None:
    raise RuntimeError(
        "this model's objective has the Wiener loss, but it got no labels, as under Trainer's label smoothing: "
        "give it the labels, or set objective='cross_entropy'"
    )


def _unit(vectors: Tensor) -> Tensor:
    return F.rms_norm(at_least_fp32(vectors), vectors.shape[-1:], eps=1e-12)
