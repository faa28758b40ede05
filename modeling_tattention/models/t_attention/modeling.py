"""The language model. A saved config names the backbone and the other heads in this file too."""

from functools import wraps
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationMixin, StaticCache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from ..common.configuration import without_numpy
from ..common.dispatch import is_bare
from ..common.loss import IGNORED, per_target, summed_cross_entropy, summed_head_loss
from ..common.private_tables import declare_causal
from ..curves.pretrained import (
    NextTokenOutput,
    build_head,
)
from .backbone import TAttentionModel, TAttentionPreTrainedModel, accept_old_cache_name
from .classification import TAttentionForSequenceClassification, TAttentionForTokenClassification  # noqa: F401
from .configuration import TAttentionConfig


class TAttentionForCausalLM(TAttentionPreTrainedModel, GenerationMixin):
    """Predicts the next token. `labels` are shifted inside, so they may simply be `input_ids`.

    With `labels` and `skip_logits=True` only the loss is returned, and the logits are never all held at once.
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
        **kwargs: Any,
    ) -> NextTokenOutput:
        outputs = self.model(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        hidden_states = slice_logits_to_keep(outputs.last_hidden_state, without_numpy(logits_to_keep))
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
        """transformers' causal loss, by operations that have kernels."""
        targets = (F.pad(labels[..., 1:], (0, 1), value=IGNORED) if shift_labels is None else shift_labels).flatten()
        if logits is not None:
            total = summed_cross_entropy(logits.flatten(0, -2), targets.to(logits.device))
        else:
            rows, weight = hidden_states.flatten(0, -2), self.lm_head.weight
            total = summed_head_loss(rows.to(weight.device), weight, targets.to(weight.device), torch.is_grad_enabled())
        return per_target(total, targets, num_items_in_batch)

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
