"""Hugging Face models with new kinds of attention. Importing this package registers them with the Auto classes."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_t_attention import TAttentionConfig
from .configuration_wiener import WienerConfig
from .layer_wiener_loss import WienerLoss
from .modeling_t_attention import (
    TAttentionForCausalLM,
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
    TAttentionModel,
)
from .modeling_wiener import WienerModel, WienerSeq2Seq
from .ops_wiener_features import wiener_similarity
from .pipeline_translation import TRANSLATION_TASK, TranslationPipeline

__all__ = [
    "TAttentionConfig",
    "TAttentionForCausalLM",
    "TAttentionForSequenceClassification",
    "TAttentionForTokenClassification",
    "TAttentionModel",
    "WienerConfig",
    "WienerLoss",
    "WienerModel",
    "WienerSeq2Seq",
    "wiener_similarity",
]

AutoConfig.register(TAttentionConfig.model_type, TAttentionConfig)
AutoModel.register(TAttentionConfig, TAttentionModel)
AutoModelForCausalLM.register(TAttentionConfig, TAttentionForCausalLM)
AutoModelForSequenceClassification.register(TAttentionConfig, TAttentionForSequenceClassification)
AutoModelForTokenClassification.register(TAttentionConfig, TAttentionForTokenClassification)

AutoConfig.register(WienerConfig.model_type, WienerConfig)
AutoModel.register(WienerConfig, WienerModel)
AutoModelForSeq2SeqLM.register(WienerConfig, WienerSeq2Seq)
PIPELINE_REGISTRY.register_pipeline(TRANSLATION_TASK, TranslationPipeline, pt_model=AutoModelForSeq2SeqLM, type="text")
# With this mark, a saved pipeline would demand `trust_remote_code` even from those who have the package.
delattr(TranslationPipeline, "_registered_impl")
