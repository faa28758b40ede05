"""The heads that classify a text, or each of its tokens."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils import can_return_tuple

from ..common.layout import allowed_pairs
from ..curves.pretrained import (
    SequenceLabelOutput,
    TokenLabelOutput,
)
from .backbone import TAttentionModel, TAttentionPreTrainedModel, accept_old_cache_name
from .configuration import TAttentionConfig


class TAttentionForSequenceClassification(TAttentionPreTrainedModel):
    """Scores the last real token: by `attention_mask`, or without one by `config.pad_token_id`."""

    def __init__(self, config: TAttentionConfig) -> None:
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
        logits = self.score(self.dropout(outputs.last_hidden_state))
        loss = None if labels is None else self.loss_function(logits, labels, self.config, **kwargs)
        return TokenLabelOutput(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            phases=outputs.phases,
        )
