"""The translation pipeline, which transformers no longer has."""

import sys
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline
from transformers.utils import logging

from tattention_runtime.sentences import TooLongError, encode_line, join_sentences, output_limit

from ..common.configuration import without_numpy

logger = logging.get_logger(__name__)

# transformers refuses the old name, "translation", even when a pipeline is registered under it.
TRANSLATION_TASK = "text-translation"


def source_limit(config: Any) -> int:
    if hasattr(config, "encoder"):  # a composite config
        config = config.encoder.get_text_config()
    return getattr(config, "max_position_embeddings", None) or 1024


def target_limit(config: Any) -> int:
    """Other libraries' decoders may have a table of positions. Ours has none."""
    positions = getattr(getattr(config, "decoder", config), "max_position_embeddings", None)
    return positions if positions and config.model_type != "wiener" else sys.maxsize


def max_output_length(config: Any, source_tokens: int) -> int:
    """With the start token, as `generate` counts."""
    return min(1 + output_limit(source_tokens), target_limit(config))


class TranslationPipeline(ChunkPipeline):
    """Text → {"translation_text": ...}, sentence by sentence unless `whole_lines`. Other keywords go to `generate`.

    An over-long text is refused, never cut.
    """

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor = _load_feature_extractor = _load_video_processor = _load_processor

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A list of results even for a single text."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs  # an array or a column of texts
        kwargs = without_numpy(kwargs | {"batch_size": kwargs.get("batch_size") or self._batch_size})
        results = [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, *args, **kwargs)
        return [results] if isinstance(results, dict) else results

    def _sanitize_parameters(self, whole_lines: bool | None = None, **options: Any) -> tuple[dict, dict, dict]:
        return {} if whole_lines is None else {"whole_lines": whole_lines}, options, {}

    def preprocess(self, input_: Any, **options: Any) -> Any:
        if not isinstance(input_, str):
            raise TypeError(f"the input must be text, not {type(input_).__name__}")
        assert self.tokenizer is not None
        by_sentence = not options.get("whole_lines")
        try:
            sources = encode_line(self.tokenizer, input_, source_limit(self.model.config), by_sentence)
        except TooLongError as length:
            raise ValueError(f"the text has {length}: split it into shorter texts") from None
        for number, source in enumerate(sources or [self.tokenizer.encode("")], 1):
            ids, marks = torch.tensor([source]), {"is_blank": not sources, "is_last": number >= len(sources)}
            yield {"input_ids": ids, "attention_mask": torch.ones_like(ids), **marks}

    def _forward(self, input_tensors: dict[str, Any], **options: Any) -> Any:
        marks, model = {name: input_tensors.pop(name) for name in ("is_blank", "is_last")}, self.model
        if not options.keys() & {"max_new_tokens", "max_length", "generation_config"}:
            options["max_length"] = max_output_length(model.config, input_tensors["input_ids"].shape[1])
            options.setdefault("forced_eos_token_id", None)  # it would hide that a translation was stopped
        options["return_dict_in_generate"] = False
        sequences: torch.Tensor = model.generate(**input_tensors, **options)  # type: ignore[operator]
        if output_limit(sequences.shape[-1]) < input_tensors["input_ids"].shape[1]:
            logger.warning("a translation is far shorter than its source, and may leave text out")
        return {"sequences": sequences.view(len(input_tensors["input_ids"]), -1, sequences.shape[-1]), **marks}

    def postprocess(self, model_outputs: Any, **_: Any) -> Any:
        """Of several returned sequences, the n-th result joins the n-th of each sentence."""
        texts = [[self._text(ids, part["is_blank"]) for ids in part["sequences"][0]] for part in model_outputs]
        results = [{"translation_text": join_sentences(list(parts))} for parts in zip(*texts, strict=True)]
        return results[0] if len(results) == 1 else results

    def _text(self, sequence: torch.Tensor, is_blank: bool) -> str:
        assert self.tokenizer is not None
        if not is_blank and self.tokenizer.eos_token_id not in sequence[1:]:
            logger.warning("a translation was stopped at %d tokens, before its end", len(sequence) - 1)
        return "" if is_blank else str(self.tokenizer.decode(sequence, skip_special_tokens=True)).strip()
