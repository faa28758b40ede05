"""Hugging Face models with new kinds of attention. Importing this package registers them with the Auto classes."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from .configuration_t_attention import TAttentionConfig
from .modeling_t_attention import (
    TAttentionForCausalLM,
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
    TAttentionModel,
)

__all__ = [
    "TAttentionConfig",
    "TAttentionForCausalLM",
    "TAttentionForSequenceClassification",
    "TAttentionForTokenClassification",
    "TAttentionModel",
]

AutoConfig.register(TAttentionConfig.model_type, TAttentionConfig)
AutoModel.register(TAttentionConfig, TAttentionModel)
AutoModelForCausalLM.register(TAttentionConfig, TAttentionForCausalLM)
AutoModelForSequenceClassification.register(TAttentionConfig, TAttentionForSequenceClassification)
AutoModelForTokenClassification.register(TAttentionConfig, TAttentionForTokenClassification)
