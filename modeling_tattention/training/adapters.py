"""LoRA settings for our models."""

from typing import Any

from transformers import PreTrainedModel

from modeling_tattention.models.common.configuration import without_numpy

_TASK_TYPES = {"SequenceClassification": "SEQ_CLS", "TokenClassification": "TOKEN_CLS"}


def lora_config(model: PreTrainedModel, **options: Any) -> Any:
    """A `peft.LoraConfig` that adapts the model's matrices, and trains its head and T-Attention's per-channel weights
    in full. `options` override any field.
    """
    from peft import LoraConfig

    config = model.config
    if not getattr(config, "lora_targets", None):
        raise ValueError(f"LoRA needs a T-Attention or Wiener model; {type(model).__name__} has no layers to adapt")
    task = _TASK_TYPES.get(str(getattr(model, "loss_type", "")).removeprefix("For"))
    if model.can_generate():
        task = "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
    defaults = {"task_type": task, "target_modules": config.lora_targets}
    per_channel = ["mixer.kernel", "mixer.projection"] if "t_attention" in getattr(config, "layer_mixers", ()) else []
    per_channel += ["mixer.gate_and_path"] if getattr(config, "gate_and_path", False) else []
    if per_channel:
        defaults["modules_to_save"] = per_channel
    return LoraConfig(**defaults | without_numpy(options))
