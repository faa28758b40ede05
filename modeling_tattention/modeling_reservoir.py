"""The reservoir of attention units and its readout, as Hugging Face models."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from .configuration_reservoir import ReservoirAttentionConfig
from .feature_extraction_reservoir import ReservoirAttentionFeatureExtractor  # noqa: F401  (as for the pipeline)
from .layer_reservoir import ReservoirUnits, Standardizer
from .modeling_base import PortableModel
from .ops_reservoir import Units, block_reference, queue_reference
from .ops_reservoir_fast import queue_fast
from .ops_series import (
    ReservoirState,
    add_to_pooling,
    hold_missing,
    pooled,
    pooled_per_step,
    scale_reach,
    take_steps,
    with_scales,
)
from .pipeline_reservoir import SEQUENCE_TASK  # noqa: F401  (as remote code, a model gets only what it imports)

IGNORED = -100
INPUT_LIMIT = 1e9  # the square of a far larger value would overflow float32
CHUNK_OUTPUTS = 1 << 21  # numbers that one chunk of steps gives, which bounds the memory of a pass without gradients
CHUNK_STEPS = (16, 1024)


@dataclass
class ReservoirOutput(ModelOutput):
    """Whatever is given for each step is zero at padding.

    Args:
        last_hidden_state: [batch, time, hidden_size].
        pooler_output: [batch, pooled_size], over the whole stream so far; with `output_per_step`, for each step.
        attentions: One tensor, [batch, attending units, time, context_length], with the present step last.
    """

    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    cache: ReservoirState | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


@dataclass
class ReservoirClassifierOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: ReservoirState | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class ReservoirAttentionPreTrainedModel(PortableModel):
    config: ReservoirAttentionConfig
    base_model_prefix = "model"
    main_input_name = "input_values"
    supports_gradient_checkpointing = True
    _no_split_modules = ["ReservoirAttentionModel"]
    _keep_in_fp32_modules_strict = ["input_norm", "feature_norm"]

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__(config)
        if config.vocab_size is not None:
            self.main_input_name = "input_ids"

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ReservoirUnits | Standardizer):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)  # on the scale of the outputs that share a unit with it
        else:
            super()._init_weights(module)


class ReservoirAttentionModel(ReservoirAttentionPreTrainedModel):
    """Runs the units over a series or over tokens. Pass the `cache` of one call to the next to go on with a stream.

    A padded step is skipped, wherever it is. A NaN repeats its channel's last value, or is 0 if there is none.
    The recurrence runs in float32 at least, whatever the weights' type, since its rounding errors would add up.
    """

    def __init__(self, config: ReservoirAttentionConfig) -> None:
        super().__init__(config)
        if config.vocab_size is not None:
            self.embed_tokens = nn.Embedding(config.vocab_size, cast(int, config.input_size))
        self.input_norm = Standardizer(config.routed_size)
        self.units = ReservoirUnits(config)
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
        with torch.autocast(values.device.type, enabled=False):
            state, (outputs, poolings, attentions) = self._run(values, is_real, self._start(values, cache), wanted)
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
        )

    def routed_inputs(self, **inputs: Tensor) -> Tensor:
        """What `input_norm` sees of right-padded whole sequences, as [real steps, routed_size]."""
        values, is_real = self._checked_input(**inputs)
        routed = with_scales(self._after_history(values, self._start(values, None)), self.config.num_scales)
        routed = routed[:, -values.shape[1] :]
        return routed.flatten(0, 1) if is_real is None else routed[is_real]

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

    def _start(self, values: Tensor, cache: ReservoirState | None) -> ReservoirState:
        config, (batch, _, channels) = self.config, values.shape
        history = (batch, max(1, scale_reach(config.num_scales) + config.context_length - 1), channels)
        outputs = (batch, config.context_length, config.hidden_size)
        if cache is not None:
            cache = ReservoirState(*cache)
            if (cache.inputs.shape, cache.outputs.shape) != (history, outputs):
                raise ValueError(f"the cache, of {len(cache.steps)} rows, is not of this model and a batch of {batch}")
            return cache
        zeros = values.new_zeros(batch, config.hidden_size)
        total = zeros if values.device.type == "mps" else zeros.double()
        steps = values.new_zeros(batch, dtype=torch.long)
        return ReservoirState(values.new_zeros(history), values.new_zeros(outputs), steps, total, zeros, zeros)

    def _run(
        self, values: Tensor, is_real: Tensor | None, state: ReservoirState, wanted: tuple[bool, bool, bool]
    ) -> tuple[ReservoirState, list[Tensor | None]]:
        """The final state, and those that are `wanted` of the outputs, poolings and attention weights of each step."""
        config, (batch, length, _) = self.config, values.shape
        if is_real is not None:  # real steps move to the front, so that the recurrence need not know of padding
            values = take_steps(values, (~is_real).byte().argsort(dim=1, stable=True))
        units, truncation = self.units(values.dtype), config.truncation_length if torch.is_grad_enabled() else None
        size = truncation or min(max(CHUNK_OUTPUTS // (batch * config.hidden_size), CHUNK_STEPS[0]), CHUNK_STEPS[1])
        remaining = None if is_real is None else is_real.sum(1)

        def advance(chunk: Tensor, lengths: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
            """Tensors in and tensors out, as reentrant checkpointing demands."""
            before = ReservoirState(*tensors[: len(state)])
            after, outputs, weights = self._advance(chunk, lengths, before, Units(*tensors[len(state) :]), wanted[2])
            poolings = pooled_per_step(before, outputs, config.pooling) if wanted[1] else None
            return *after, *(part for part in (outputs if wanted[0] else None, poolings, weights) if part is not None)

        pieces = []
        for start, chunk in zip(range(0, length, size), values.split(size, dim=1), strict=True):
            lengths = None if remaining is None else (remaining - start).clamp(0, chunk.shape[1])
            if truncation and start:
                state = _cut_gradients(state, lengths)
            if self.gradient_checkpointing and self.training:
                results = cast(Any, self)._gradient_checkpointing_func(advance, chunk, lengths, *state, *units)
            else:
                results = advance(chunk, lengths, *state, *units)
            state = ReservoirState(*results[: len(state)])
            pieces.append(results[len(state) :])
        joined = iter([_back_in_place(torch.cat(parts, dim=1), is_real) for parts in zip(*pieces, strict=True)])
        return state, [next(joined) if is_wanted else None for is_wanted in wanted]

    def _after_history(self, values: Tensor, state: ReservoirState) -> Tensor:
        """Before a stream's start, its first value is taken to have always held, so that it shows no false slope."""
        values = hold_missing(values, state.inputs[:, -1:]).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        history = torch.where((state.steps == 0)[:, None, None], values[:, :1], state.inputs)
        return torch.cat((history, values), dim=1)

    def _advance(
        self, values: Tensor, lengths: Tensor | None, state: ReservoirState, units: Units, output_attentions: bool
    ) -> tuple[ReservoirState, Tensor, Tensor | None]:
        """One chunk, of which each row has `lengths` real steps and then padding."""
        config, context, length = self.config, self.config.context_length, values.shape[1]
        series = self._after_history(values, state)
        routed = self.input_norm(with_scales(series, config.num_scales)[:, 1 - context - length :])
        has_begun = state.steps[:, None] + torch.arange(1 - context, length, device=values.device) >= 0
        operands, weights = (routed, state.outputs, has_begun, units), None
        if config.working_memory == "block":
            blocks, weights = block_reference(*operands)
            outputs, memory = blocks[:, :, -1], _last_steps(state.outputs[:, None], blocks, lengths)[:, 0]
        else:
            if output_attentions or torch.compiler.is_compiling():
                outputs, weights = queue_reference(*operands)
            else:
                outputs = queue_fast(*operands)
            memory = _last_steps(state.outputs, outputs, lengths)
        state = state._replace(inputs=_last_steps(series[:, :-length], series[:, -length:], lengths))
        state = add_to_pooling(state._replace(outputs=memory), outputs, lengths, config.pooling)
        return state, outputs, weights.transpose(1, 2) if output_attentions and weights is not None else None


def _last_steps(history: Tensor, steps: Tensor, lengths: Tensor | None) -> Tensor:
    """`history` [B, N, ...], moved on by each row's first `lengths` of `steps`."""
    size = history.shape[1]
    if lengths is None:
        return torch.cat((history[:, steps.shape[1] :], steps[:, -size:]), dim=1)
    index = lengths[:, None] + torch.arange(size, device=lengths.device)
    is_old = (index < size).view(*index.shape, *[1] * (steps.ndim - 2))
    old, new = take_steps(history, index.clamp(max=size - 1)), take_steps(steps, (index - size).clamp(min=0))
    return torch.where(is_old, old, new)


def _cut_gradients(state: ReservoirState, lengths: Tensor | None) -> ReservoirState:
    """A row that has ended keeps the gradient of its last output, as it would in a batch of its own."""
    outputs = state.outputs.detach()
    if lengths is not None:
        outputs = torch.where((lengths > 0)[:, None, None], outputs, state.outputs)
    return state._replace(inputs=state.inputs.detach(), outputs=outputs)


def _back_in_place(steps: Tensor, is_real: Tensor | None) -> Tensor:
    if is_real is None:
        return steps
    is_padding = ~is_real.view(*is_real.shape, *[1] * (steps.ndim - 2))
    return take_steps(steps, (is_real.cumsum(1) - 1).clamp(min=0)).masked_fill(is_padding, 0)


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
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: ReservoirState | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> ReservoirClassifierOutput:
        if misplaced := kwargs.keys() & {"state", "past_key_values"}:
            raise TypeError(f"a stream's state is passed as `cache`, not as `{min(misplaced)}`")
        outputs = self.model(
            *(input_values, attention_mask, input_ids, inputs_embeds, cache),
            *(use_cache, output_hidden_states, output_attentions),
            pooled_only=True,
            return_dict=True,
        )
        logits = self.score(self.dropout(self.features(outputs.pooler_output).to(self.score.weight.dtype)))
        return ReservoirClassifierOutput(
            loss=None if labels is None else self._loss(logits, labels, attention_mask, num_items_in_batch),
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )

    def features(self, pooler_output: Tensor) -> Tensor:
        """What the readout sees."""
        standardised = self.feature_norm(pooler_output)
        return standardised.tanh() if self.config.squash_features else standardised

    def problem_type(self, labels: Tensor) -> str:
        """The config's, which the first labels settle if it has none."""
        if self.config.problem_type is None:
            has_one_class = not labels.is_floating_point() and labels.ndim == 1 + self.config.output_per_step
            kind = "single_label_classification" if has_one_class else "multi_label_classification"
            self.config.problem_type = cast(Any, "regression" if self.num_labels == 1 else kind)
        return cast(str, self.config.problem_type)

    def _loss(self, logits: Tensor, labels: Tensor, mask: Tensor | None, num_items: Tensor | int | None) -> Tensor:
        """A sum over `num_items`, which Trainer counts over all the batches that it accumulates."""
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
        count = is_scored.sum() if num_items is None else torch.as_tensor(num_items, device=logits.device)
        return (losses * is_scored).sum() / count.clamp(min=1)
