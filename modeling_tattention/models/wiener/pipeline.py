"""The translation pipeline, which transformers no longer has."""

from typing import Any

import torch
from transformers import Pipeline
from transformers.utils import logging

logger = logging.get_logger(__name__)

# transformers refuses the old name, "translation", even when a pipeline is registered under it.
TRANSLATION_TASK = "text-translation"


def output_limit(source_tokens: int) -> int:
    """More tokens than any real translation of the source has; only a model that is stuck in a loop gets there."""
    return 3 * source_tokens + 16


def source_limit(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or 1024


class TranslationPipeline(Pipeline):
    """Text → {"translation_text": ...}. Keywords go to `generate`. An over-long text is refused, never cut."""

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor = _load_feature_extractor = _load_video_processor = _load_processor

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A list of results even for a single text."""
        results = [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, *args, **kwargs)
        return [results] if isinstance(results, dict) else results

    def _sanitize_parameters(self, **generate_options: Any) -> tuple[dict, dict, dict]:
        return {}, generate_options, {}

    def preprocess(self, input_: Any, **_: Any) -> dict[str, Any]:
        if not isinstance(input_, str):
            raise TypeError(f"the input must be text, not {type(input_).__name__}")
        assert self.tokenizer is not None
        encoded = self.tokenizer(input_.strip(), split_special_tokens=True, verbose=False, return_tensors="pt")
        length, limit = encoded["input_ids"].shape[1], source_limit(self.model.config)
        if length > limit:
            raise ValueError(f"the text has {length} tokens, but the model takes {limit}: split it into sentences")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")} | {"is_blank": not input_.strip()}

    def _forward(self, input_tensors: dict[str, Any], **options: Any) -> Any:
        is_blank, model = input_tensors.pop("is_blank"), self.model
        if not options.keys() & {"max_new_tokens", "max_length", "generation_config"}:
            options["max_length"] = 1 + output_limit(input_tensors["input_ids"].shape[1])
        options["return_dict_in_generate"] = False
        sequences: torch.Tensor = model.generate(**input_tensors, **options)  # type: ignore[operator]
        grouped = sequences.view(len(input_tensors["input_ids"]), -1, sequences.shape[-1])
        return {"sequences": grouped, "is_blank": is_blank}

    def postprocess(self, model_outputs: Any, **_: Any) -> Any:
        assert self.tokenizer is not None
        results = []
        for sequence in model_outputs["sequences"][0]:
            if not model_outputs["is_blank"] and self.tokenizer.eos_token_id not in sequence[1:]:
                logger.warning("a translation was stopped at %d tokens, before its end", len(sequence) - 1)
            text = "" if model_outputs["is_blank"] else self.tokenizer.decode(sequence, skip_special_tokens=True)
            results.append({"translation_text": str(text).strip()})
        return results[0] if len(results) == 1 else results
