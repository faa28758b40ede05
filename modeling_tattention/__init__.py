"""Hugging Face models with new kinds of attention. Importing this package registers them with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transformers import (
    AutoConfig,
    AutoFeatureExtractor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_reservoir import ReservoirAttentionConfig
from .configuration_t_attention import TAttentionConfig
from .configuration_wiener import WienerConfig
from .feature_extraction_reservoir import ReservoirAttentionFeatureExtractor
from .layer_curves import TimeAwareEmbedding
from .layer_wiener_loss import WienerLoss
from .modeling_reservoir import ReservoirAttentionClassifier, ReservoirAttentionModel
from .modeling_t_attention import (
    TAttentionForCausalLM,
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
    TAttentionModel,
)
from .modeling_wiener import WienerModel, WienerSeq2Seq
from .ops_wiener_features import wiener_similarity
from .pipeline_reservoir import SEQUENCE_TASK, SequenceClassificationPipeline
from .pipeline_translation import TRANSLATION_TASK, TranslationPipeline
from .tasks.adapters import lora_config
from .tasks.readout import fit_readout

if TYPE_CHECKING:
    from .tasks.convert import convert_model
    from .tasks.estimator import ReservoirAttentionEstimator

__all__ = [
    "ReservoirAttentionClassifier",
    "ReservoirAttentionConfig",
    "ReservoirAttentionEstimator",
    "ReservoirAttentionFeatureExtractor",
    "ReservoirAttentionModel",
    "TAttentionConfig",
    "TAttentionForCausalLM",
    "TAttentionForSequenceClassification",
    "TAttentionForTokenClassification",
    "TAttentionModel",
    "TimeAwareEmbedding",
    "WienerConfig",
    "WienerLoss",
    "WienerModel",
    "WienerSeq2Seq",
    "convert_model",
    "fit_readout",
    "lora_config",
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

AutoConfig.register(ReservoirAttentionConfig.model_type, ReservoirAttentionConfig)
AutoModel.register(ReservoirAttentionConfig, ReservoirAttentionModel)
AutoModelForSequenceClassification.register(ReservoirAttentionConfig, ReservoirAttentionClassifier)
AutoFeatureExtractor.register(ReservoirAttentionConfig, ReservoirAttentionFeatureExtractor)
PIPELINE_REGISTRY.register_pipeline(
    SEQUENCE_TASK, SequenceClassificationPipeline, pt_model=AutoModelForSequenceClassification
)
delattr(SequenceClassificationPipeline, "_registered_impl")


def __getattr__(name: str) -> Any:
    """Only those who use these wait for scikit-learn, or for Llama, to load."""
    if module := {"ReservoirAttentionEstimator": "estimator", "convert_model": "convert"}.get(name):
        return getattr(import_module(f"{__name__}.tasks.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
