"""Reads the checkpoint that is to be converted, and says what stands in the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, find_adapter_config_file

from modeling_tattention.training.loading import no_load_report, reading_model
from tattention_runtime.errors import InputError, one_line


def read_fields(source: str) -> dict[str, Any]:
    """Returns the content of config.json. It reads no weights, so a refusal is quick."""
    with reading_model(source) as location, no_load_report():
        fields, _ = PreTrainedConfig.get_config_dict(location)
        if not (fields and isinstance(fields, dict)):
            raise InputError(f"{source}: cannot load the model (its config.json is missing or holds no fields)")
        if find_adapter_config_file(location):
            raise InputError(f"{source}: cannot be converted exactly: it holds a PEFT adapter; merge that first")
    return fields


@contextmanager
def reading_fields(source: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: its config.json is malformed ({one_line(error)})") from error


def refuse(source: str, obstacles: Iterator[str]) -> None:
    if found := list(obstacles):
        raise InputError(f"{source}: cannot be converted exactly: no support for {'; '.join(found)}")


def foreign_storage(fields: dict[str, Any], auto_class: str) -> Iterator[str]:
    """Yields the obstacles that any architecture can have."""
    if quantisation := fields.get("quantization_config") or fields.get("quantization"):
        yield f"{quantisation.get('quant_method', 'weight')} quantisation (quantization_config)"
    if {"AutoConfig", "AutoModel", auto_class} & set(fields.get("auto_map") or ()):
        yield "model code of its own (auto_map)"


def load_original(source: str, model_class: Any, family: str, dtype: Any) -> Any:
    """Loads the model with its generation config, and refuses one whose weights are not those of `model_class`."""
    with reading_model(source) as location, no_load_report():
        if Path(location, GENERATION_CONFIG_NAME).is_file():
            GenerationConfig.from_pretrained(location)  # with the model, a damaged one would be passed over in silence
        stated = model_class.config_class.from_pretrained(location)
        stated.dtype = None  # or weights that are finer than the config says would be rounded
        model, report = model_class.from_pretrained(
            location,
            config=stated,
            dtype=dtype,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    misfits = {
        "lacks the weight": report["missing_keys"],
        f"has a weight that {family} has no use for,": report["unexpected_keys"],
        "has a weight of another shape than its config gives,": [entry[0] for entry in report["mismatched_keys"]],
    }
    for fault, names in misfits.items():
        if names:
            raise InputError(f"{source}: cannot be converted exactly: it {fault} {min(names)}")
    return model
