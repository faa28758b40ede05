"""Hugging Face models with new kinds of attention. Importing this package registers them with the Auto classes."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Idle OpenMP threads spin for so long that, on a busy machine, a step takes many times longer. Read when torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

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

from .configuration.recipe import load_preset
from .kernels import choice
from .models.common import operations
from .models.common.configuration import VersionedConfig
from .models.common.mixing import AttentionMixer, Mixer
from .models.common.private_tables import declare_built_in
from .models.curves.embedding import TimeAwareEmbedding
from .models.mixers.t_attention import BASES, TAttention
from .models.mixers.wiener import WienerAttention
from .models.reservoir.configuration import ReservoirAttentionConfig
from .models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from .models.reservoir.modeling import ReservoirAttentionClassifier, ReservoirAttentionModel
from .models.reservoir.pipeline import SEQUENCE_TASK, SequenceClassificationPipeline
from .models.t_attention.bases import Basis
from .models.t_attention.configuration import MIXERS, TAttentionConfig
from .models.t_attention.modeling import (
    TAttentionForCausalLM,
    TAttentionForSequenceClassification,
    TAttentionForTokenClassification,
    TAttentionModel,
)
from .models.wiener.configuration import WienerConfig
from .models.wiener.features import wiener_similarity
from .models.wiener.loss import WienerLoss
from .models.wiener.modeling import WienerModel, WienerSeq2Seq
from .models.wiener.pipeline import TRANSLATION_TASK, TranslationPipeline
from .tasks.classification.readout import fit_readout
from .training.adapters import lora_config
from .training.optimizer import Shampoo

if TYPE_CHECKING:
    from .tasks.classification.estimator import (
        ReservoirAttentionDetector,
        ReservoirAttentionEstimator,
        ReservoirAttentionRegressor,
    )
    from .tasks.classification.events import EventFinder
    from .tasks.conversion.convert import convert_model
    from .tasks.metrics import load_metric
    from .tasks.train import train

__all__ = [
    "BASES",
    "MIXERS",
    "AttentionMixer",
    "Basis",
    "EventFinder",
    "Mixer",
    "ReservoirAttentionClassifier",
    "ReservoirAttentionConfig",
    "ReservoirAttentionDetector",
    "ReservoirAttentionEstimator",
    "ReservoirAttentionFeatureExtractor",
    "ReservoirAttentionModel",
    "ReservoirAttentionRegressor",
    "Shampoo",
    "TAttention",
    "TAttentionConfig",
    "TAttentionForCausalLM",
    "TAttentionForSequenceClassification",
    "TAttentionForTokenClassification",
    "TAttentionModel",
    "TimeAwareEmbedding",
    "WienerAttention",
    "WienerConfig",
    "WienerLoss",
    "WienerModel",
    "WienerSeq2Seq",
    "convert_model",
    "fit_readout",
    "load_metric",
    "lora_config",
    "train",
    "wiener_similarity",
]
# Only those who use these names wait for Trainer, scikit-learn, evaluate or Llama to load.
_LOADED_ON_USE = {
    "EventFinder": "classification.events",
    "ReservoirAttentionDetector": "classification.estimator",
    "ReservoirAttentionEstimator": "classification.estimator",
    "ReservoirAttentionRegressor": "classification.estimator",
    "convert_model": "conversion.convert",
    "load_metric": "metrics",
    "train": "train",
}

AutoConfig.register(TAttentionConfig.model_type, TAttentionConfig)
AutoModel.register(TAttentionConfig, TAttentionModel)
AutoModelForCausalLM.register(TAttentionConfig, TAttentionForCausalLM)
AutoModelForSequenceClassification.register(TAttentionConfig, TAttentionForSequenceClassification)
AutoModelForTokenClassification.register(TAttentionConfig, TAttentionForTokenClassification)

AutoConfig.register(WienerConfig.model_type, WienerConfig)
AutoModel.register(WienerConfig, WienerModel)
AutoModelForSeq2SeqLM.register(WienerConfig, WienerSeq2Seq)
PIPELINE_REGISTRY.register_pipeline(TRANSLATION_TASK, TranslationPipeline, pt_model=AutoModelForSeq2SeqLM, type="text")
declare_built_in(TranslationPipeline)

AutoConfig.register(ReservoirAttentionConfig.model_type, ReservoirAttentionConfig)
AutoModel.register(ReservoirAttentionConfig, ReservoirAttentionModel)
AutoModelForSequenceClassification.register(ReservoirAttentionConfig, ReservoirAttentionClassifier)
AutoFeatureExtractor.register(ReservoirAttentionConfig, ReservoirAttentionFeatureExtractor)
PIPELINE_REGISTRY.register_pipeline(
    SEQUENCE_TASK, SequenceClassificationPipeline, pt_model=AutoModelForSequenceClassification
)
declare_built_in(SequenceClassificationPipeline)

# The models travel in checkpoints without these two, so they cannot import them.
operations.fast_paths = choice
VersionedConfig.load_preset = staticmethod(load_preset)


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE:
        return getattr(import_module(f"{__name__}.tasks.{_LOADED_ON_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
