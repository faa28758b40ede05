"""The writes into PEFT's and transformers' private tables, for which neither has a public way."""

import sys

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def offer_lora_targets(model_type: str, targets: list[str]) -> None:
    """Lets a `LoraConfig` do without `target_modules`. PEFT is optional, and may be imported after this package."""
    if targets and (peft := sys.modules.get("peft.utils.constants")):
        peft.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, targets)


def declare_causal(model_type: str, model_class: type) -> None:
    """Trainer's label smoothing shifts the labels only for the class names listed here; any other learns to copy."""
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"{model_type}.{model_class.__name__}"] = model_class.__name__


def offer_architecture(model_class: type) -> None:
    """`transformers serve` looks for a config's `architectures` only in transformers itself."""
    # transformers imports itself anew when a processor is first needed, and the server holds the module from before.
    server = sys.modules.get("transformers.cli.serving.model_manager")
    for module in (sys.modules["transformers"], getattr(server, "transformers", sys.modules["transformers"])):
        setattr(module, model_class.__name__, model_class)


def declare_built_in(pipeline_class: type) -> None:
    """Removes the mark of registering, with which a saved pipeline demands `trust_remote_code` from everyone."""
    delattr(pipeline_class, "_registered_impl")
