"""The reservoir of attention units and its readout, as Hugging Face models."""

import warnings
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from ..common.pretrained import PortableModel, initialised_by_model
from .configuration import ReservoirAttentionConfig
from .feature_extractor import ReservoirAttentionFeatureExtractor  # noqa: F401  (as for the pipeline)
from .novelty import Novelty, detector_logits, summary_of
from .pipeline import SequenceClassificationPipeline  # noqa: F401  (a saved config names it in this file)
from .series import RecentSteps, ReservoirState, pooled, slide
from .stream import Stream
from .units import ReservoirUnits, Standardizer, Thresholds

IGNORED = -100


@dataclass
class ReservoirOutput(ModelOutput):
    """Whatever is given for each step is zero at padding.

    Args:
        last_hidden_state: [batch, time, hidden_size].
        pooler_output: [batch, pooled_size], over the whole stream so far; with `output_per_step`, for each step.
        attentions: One tensor, [batch, attending units, time, context_length], with the present step last.
        summary: [batch, 3 · signals], their levels and spreads over the whole stream so far. Only with `pooled_only`.
    """

    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    cache: ReservoirState | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    summary: Tensor | None = None


@dataclass
class ReservoirClassifierOutput(ModelOutput):
    """`novelty` [batch] is above 1 for a series that is unlike the training data, if the model has that score."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: ReservoirState | RecentSteps | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    novelty: Tensor | None = None


class ReservoirAttentionPreTrainedModel(PortableModel):
    config: ReservoirAttentionConfig
    base_model_prefix = "model"
    main_input_name = "input_values"
    supports_gradient_checkpointing = True
    _no_split_modules = ["ReservoirAttentionModel"]
    _keep_in_fp32_modules_strict = ["input_norm", "feature_norm", "thresholds", "novelty"]

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__(config)
        if config.vocab_size is not None:
            self.main_input_name = "input_ids"

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ReservoirUnits | Standardizer | Thresholds | Novelty):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)  # on the scale of the outputs that share a unit with it
        else:
            super()._init_weights(module)


class ReservoirAttentionModel(ReservoirAttentionPreTrainedModel):
    """Runs the units over a series or over tokens. Pass the `cache` of one call to the next to go on with a stream.

    A padded step is skipped, wherever it is. A NaN repeats its channel's last value, or is 0 if there is none.
    The recurrence runs in float32 at least, whatever the weights' type, since its rounding errors would add up.
    `torch.export` can leave the batch size free, but not the length; `tattention export` leaves both.
    """

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__(config)
        if config.vocab_size is not None:
            self.embed_tokens = nn.Embedding(config.vocab_size, cast(int, config.input_size))
        self.input_norm = Standardizer(config.routed_size)
        with initialised_by_model():
            self.units = ReservoirUnits(config)
            if config.pooling == "shares":
                self.thresholds = Thresholds(config)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: ReservoirState | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        pooled_only: bool = False,
    ) -> ReservoirOutput:
        """`pooled_only` leaves out `last_hidden_state`, whose size grows with the length."""
        config = self.config
        use_cache = cache is not None or config.use_cache if use_cache is None else use_cache
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        output_attentions = bool(config.output_attentions if output_attentions is None else output_attentions)
        values, is_real = self._checked_input(input_values, attention_mask, input_ids, inputs_embeds)
        wanted = (output_hidden_states or not pooled_only, config.output_per_step, output_attentions)
        is_checkpointed = self.gradient_checkpointing and self.training
        checkpoint = cast(Any, self)._gradient_checkpointing_func if is_checkpointed else None
        thresholds = self.thresholds.values.to(values.dtype) if config.pooling == "shares" else None
        stream, units = Stream(config, self.input_norm, thresholds, checkpoint), self.units(values.dtype)
        is_whole = cache is None and not (use_cache or any(wanted) or torch.compiler.is_compiling())
        is_frozen = not any(tensor.requires_grad for tensor in (values, *units)) or not torch.is_grad_enabled()
        if thresholds is not None and is_whole and is_frozen and config.working_memory == "queue":
            pooling, moments, steps = stream.shares(values, is_real, units)
            return ReservoirOutput(pooler_output=pooling, summary=summary_of(moments, steps, values.shape[2]))
        state, (outputs, poolings, attentions) = stream.run(values, is_real, units, cache, wanted)
        if outputs is not None:
            outputs = outputs.to(self.units.in_weight.dtype)
        # Outside training, a stream must not drag the graph of all its past along.
        kept = state if self.training else ReservoirState(*(tensor.detach() for tensor in state))
        return ReservoirOutput(
            last_hidden_state=outputs,
            pooler_output=pooled(state, config.pooling) if poolings is None else poolings,
            cache=kept if use_cache else None,
            hidden_states=(values, outputs) if output_hidden_states and outputs is not None else None,
            attentions=None if attentions is None else (attentions.transpose(1, 2),),
            summary=summary_of(state.moments, state.steps, values.shape[2]) if pooled_only else None,
        )

    def routed_inputs(self, **inputs: Tensor) -> Tensor:
        """What `input_norm` sees of right-padded whole sequences, as [real steps, routed_size]."""
        values, is_real = self._checked_input(**inputs)
        routed = Stream(self.config, self.input_norm).scales(values)
        return routed.flatten(0, 1) if is_real is None else routed[is_real]

    def unpooled(self, **inputs: Tensor) -> Tensor:
        """The outputs [batch, time, hidden_size] of right-padded whole sequences, with nothing pooled or kept."""
        values, _ = self._checked_input(**inputs)
        return Stream(self.config, self.input_norm).outputs(values, self.units(values.dtype))

    def _checked_input(
        self,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        config = self.config
        given = [tensor for tensor in (input_values, input_ids, inputs_embeds) if tensor is not None]
        if len(given) != 1:
            raise ValueError("give exactly one of input_values, input_ids and inputs_embeds")
        (values,) = given
        if input_ids is not None and config.vocab_size is None:
            raise ValueError("this model has no vocab_size, so it takes input_values and not input_ids")
        are_ids = config.vocab_size is not None and inputs_embeds is None and not values.is_floating_point()
        if values.shape[2:] != (() if are_ids else (config.input_size,)) or values.ndim < 2 or 0 in values.shape:
            form = "[batch, time]" if are_ids else f"[batch, time, channels] with input_size {config.input_size}"
            raise ValueError(f"the input must be {form} and not empty, but it is {list(values.shape)}")

        is_real = None
        if attention_mask is not None:
            is_real = attention_mask[..., -values.shape[1] :].bool()  # by convention, it may cover earlier calls too
            if is_real.shape != values.shape[:2]:
                raise ValueError(f"attention_mask is {list(attention_mask.shape)}, the input {list(values.shape)}")
        if are_ids:
            values = self.embed_tokens(values if is_real is None else values * is_real)
        values = values.to(torch.promote_types(self.units.in_weight.dtype, torch.float32))
        return values if is_real is None else values.masked_fill(~is_real[..., None], 0), is_real


class ReservoirAttentionClassifier(ReservoirAttentionPreTrainedModel):
    """A linear readout of the pooled outputs: one class, several labels or numbers, for a sequence or for each step.

    With `output_per_step`, `labels` have a time axis too, and padding and labels of -100 are not scored.
    """

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForSequenceClassification"
        self.num_labels = cast(int, config.num_labels)
        self.model = ReservoirAttentionModel(config)
        self.feature_norm = Standardizer(config.pooled_size)
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.score = nn.Linear(config.pooled_size, self.num_labels)
        self.novelty = Novelty(config) if config.novelty_classes else None
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: ReservoirState | RecentSteps | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        window: int | None = None,
        **kwargs: Any,
    ) -> ReservoirClassifierOutput:
        """With a `window`, a stream forgets: the results are those of its last so many steps, as a series alone."""
        if misplaced := kwargs.keys() & {"state", "past_key_values"}:
            raise TypeError(f"a stream's state is passed as `cache`, not as `{min(misplaced)}`")
        positions = kwargs.get("position_ids") if attention_mask is None else None  # they may fall at padding too
        if kwargs.get("is_causal") is False or (positions is not None and (positions.diff() < 0).any()):
            raise ValueError("a reservoir reads a row forwards and whole: no is_causal=False or packed position_ids")
        recent = None
        if window is not None:
            if self.config.output_per_step:
                raise ValueError("a window has one output, so it does not go with output_per_step")
            values, is_real = self.model._checked_input(input_values, attention_mask, input_ids, inputs_embeds)
            inputs_embeds, attention_mask = slide(cache, values, is_real, int(window))
            recent = RecentSteps(inputs_embeds.detach(), attention_mask)
            input_values, input_ids, cache, use_cache = None, None, None, False
        outputs = self.model(
            *(input_values, attention_mask, input_ids, inputs_embeds, cache),
            *(use_cache, output_hidden_states, output_attentions),
            pooled_only=True,
            return_dict=True,
        )
        is_learning = self.training and torch.is_grad_enabled()
        if is_learning and self.novelty is not None and any(x.requires_grad for x in self.model.parameters()):
            warnings.warn("training the units drops the novelty score; fit_readout sets it anew", stacklevel=1)
            self.drop_novelty()
        logits, novelty = self.readout(outputs.pooler_output, outputs.summary)
        return ReservoirClassifierOutput(
            loss=None if labels is None else self._loss(logits, labels, attention_mask, num_items_in_batch),
            logits=logits,
            cache=outputs.cache if recent is None else recent,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            novelty=novelty,
        )

    def features(self, pooler_output: Tensor) -> Tensor:
        """Returns the standardised pooling, which the readout sees."""
        standardised = self.feature_norm(pooler_output)
        return standardised.tanh() if self.config.squash_features else standardised

    def readout(self, pooler_output: Tensor, summary: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the logits of a pooling, and its novelty if the model has one."""
        features = self.features(pooler_output)
        novelty = None if self.novelty is None else self.novelty(features, summary)
        if novelty is not None and self.config.normal_labels is not None:
            return detector_logits(novelty), novelty
        dtype = getattr(self.score.weight, "dtype", torch.float32)  # a quantized layer's weight is a method
        return self.in_target_units(self.score(self.dropout(features.to(dtype)))), novelty

    def drop_novelty(self) -> None:
        """Forgets the novelty score, which holds only for the units that it was fitted to."""
        self.novelty = self.config.novelty_classes = self.config.false_alarm_rate = self.config.normal_labels = None

    def in_target_units(self, scores: Tensor) -> Tensor:
        """Applies the config's `target_std` and `target_mean`, if it has them, in float64 where the device has that."""
        if self.config.target_mean is None or self.config.problem_type != "regression":
            return scores
        scores = scores.float() if scores.device.type == "mps" else scores.double()
        return scores * scores.new_tensor(self.config.target_std or 1.0) + scores.new_tensor(self.config.target_mean)

    def problem_type(self, labels: Tensor) -> str:
        """Returns the config's problem type. If it has none, the first labels settle it."""
        if self.config.problem_type is None:
            has_one_class = not labels.is_floating_point() and labels.ndim == 1 + self.config.output_per_step
            kind = "single_label_classification" if has_one_class else "multi_label_classification"
            self.config.problem_type = cast(Any, "regression" if self.num_labels == 1 else kind)
        return cast(str, self.config.problem_type)

    def _loss(self, logits: Tensor, labels: Tensor, mask: Tensor | None, num_items: Tensor | int | None) -> Tensor:
        """Returns the summed loss over `num_items`, which Trainer counts over all the batches that it accumulates."""
        logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels.to(logits.device)
        problem = self.problem_type(labels)
        shape = logits.shape[:-1] if problem == "single_label_classification" else logits.shape
        if labels.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"labels for {problem} must be {list(shape)}, not {list(labels.shape)}")
        labels = labels.reshape(shape)
        is_scored = labels != IGNORED
        if self.config.output_per_step and mask is not None:
            is_scored = is_scored & mask[:, -shape[1] :].bool().view(*shape[:2], *[1] * (len(shape) - 2))
        elif problem == "regression" and not self.config.output_per_step:  # -100 is a number like any other
            is_scored = torch.ones_like(is_scored)
        labels = labels.masked_fill(~is_scored, 0)
        if problem == "single_label_classification":
            losses = F.cross_entropy(logits.movedim(-1, 1), labels.long(), reduction="none")
        else:
            measure: Any = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
            losses = measure(logits, labels.to(logits.dtype), reduction="none")
            if problem == "regression" and self.config.target_std:
                losses = losses / losses.new_tensor(self.config.target_std).square()
        count = is_scored.sum() if num_items is None else torch.as_tensor(num_items, device=logits.device)
        return ((losses * is_scored).sum() / count.clamp(min=1)).to(torch.promote_types(self.dtype, torch.float32))
