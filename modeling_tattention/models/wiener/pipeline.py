"""The translation pipeline, which transformers no longer has, and what it must know of any translation model."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import Pipeline

from tattention_runtime.errors import InputError
from tattention_runtime.sentences import T5_PREFIX, output_limit, prefix_needed, translate_lines

from ..common.configuration import without_numpy
from .prefix import as_given

# transformers refuses the old name, "translation", even when a pipeline is registered under it.
TRANSLATION_TASK = "text-translation"
_LANGUAGE_SETTINGS = ("forced_bos_token_id", "decoder_start_token_id")


def source_limit(config: Any) -> int:
    """Returns the most tokens that the encoder reads."""
    if hasattr(config, "encoder"):  # a composite config
        config = config.encoder.get_text_config()
    return getattr(config, "max_position_embeddings", None) or 1024


def target_limit(config: Any) -> int:
    """Returns the decoder's number of positions. Ours has no table of them, and so no limit."""
    positions = getattr(getattr(config, "decoder", config), "max_position_embeddings", None)
    return positions if positions and config.model_type != "wiener" else sys.maxsize


def max_output_length(config: Any, source_tokens: int) -> int:
    """Returns the `max_length` for `generate`, which counts the start token."""
    return min(1 + output_limit(source_tokens), target_limit(config))


def translate_with(search: Any, model: Any, tokenizer: Any, lines: Any, prefix: str | None, **how: Any) -> list[str]:
    """Runs `translate_lines` with the model's limits, stop tokens and prefix."""
    stops = model.generation_config.eos_token_id
    stops = np.ravel(tokenizer.eos_token_id if stops is None else stops).tolist()
    how |= {"prefix": apply_prefix(model, tokenizer, prefix), "positions": target_limit(model.config)}
    return translate_lines(search, tokenizer, lines, source_limit(model.config), stops, **how)


def apply_prefix(model: Any, tokenizer: Any, prefix: str | None = None) -> str:
    """Returns the text to put before each sentence: `prefix`, or else `config.prefix`. "" stands for none.

    M2M100, NLLB and mBART take their languages as special tokens. For them the prefix is two language codes, which
    are set in the tokenizer and the generation config.
    """
    prefix = getattr(model.config, "prefix", None) if prefix is None else prefix
    if prefix is None and (example := _needed_prefix(model, tokenizer)):
        raise prefix_needed(model.name_or_path, example)
    if not (prefix and hasattr(tokenizer, "src_lang")):
        return prefix or ""
    codes, known = prefix.split(), _language_tokens(tokenizer)
    if len(codes) != 2 or not known.keys() >= set(codes):
        example = " ".join(list(known)[:2])
        raise InputError(f'--prefix must be the model\'s codes of the source and target language, such as "{example}"')
    tokenizer.src_lang, tokenizer.tgt_lang = codes
    tokenizer.init_kwargs |= {"src_lang": codes[0], "tgt_lang": codes[1]}  # what the tokenizer saves
    opens_target = tokenizer(text_target="a")["input_ids"][0] == known[codes[1]]  # the first mBART puts it last
    setattr(model.generation_config, _LANGUAGE_SETTINGS[not opens_target], known[codes[1]])
    return ""


def _needed_prefix(model: Any, tokenizer: Any) -> str | None:
    """Returns an example of a prefix, if the model cannot translate without one."""
    config, generation = model.config, model.generation_config
    if getattr(config, "converted_from", None):
        return T5_PREFIX
    if "t5" in config.model_type or config.model_type == "switch_transformers":
        # The first releases fine-tuned without a prefix. Their models are known by the two limits that they set.
        is_fine_tuned = tokenizer.model_max_length == source_limit(config) and generation.max_length
        return None if is_fine_tuned else T5_PREFIX
    if len(targets := getattr(tokenizer, "supported_language_codes", ())) > 1:  # a Marian with several target languages
        return min(targets)
    if hasattr(tokenizer, "src_lang"):
        known = _language_tokens(tokenizer)
        if not any(getattr(generation, name) in known.values() for name in _LANGUAGE_SETTINGS):
            return " ".join(list(known)[:2])
    return None


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    """Returns the id of each language code, such as "fr", "fr_XX" or "fra_Latn"."""
    special = {token: index for token, index in tokenizer.get_added_vocab().items() if token[0].isalpha()}
    return getattr(tokenizer, "lang_code_to_id", None) or special


class TranslationPipeline(Pipeline):
    """Text → {"translation_text": ...}, sentence by sentence unless `whole_lines`.

    `prefix` replaces the model's own, and other keywords go to `generate`. An over-long sentence is refused.
    """

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor = _load_feature_extractor = _load_video_processor = _load_processor

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Returns a list of results even for a single text."""
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs  # an array or a column of texts
        kwargs = without_numpy(kwargs | {"batch_size": kwargs.get("batch_size") or self._batch_size or 1})
        kwargs["sentences_per_batch"] = kwargs["batch_size"]
        results = [] if isinstance(inputs, list) and not inputs else super().__call__(inputs, *args, **kwargs)
        return [results] if isinstance(results, dict) else results

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        return {}, options, {}

    def preprocess(self, input_: Any, **_: Any) -> Any:
        if not isinstance(input_, str):
            raise TypeError(f"the input must be text, not {type(input_).__name__}")
        return {"text": input_}

    def _forward(self, input_tensors: dict[str, Any], **options: Any) -> Any:
        """Of several returned sequences, the n-th result joins the n-th of each sentence."""
        texts, size = input_tensors["text"], options.pop("sentences_per_batch", 1)
        how = {"prefix": options.pop("prefix", None), "whole_lines": options.pop("whole_lines", False)}
        found: dict[tuple[int, ...], list[list[int]]] = {}
        ranked: list[list[str]] = []

        def search(sources: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
            new = sorted({tuple(ids) for ids in sources} - found.keys(), key=lambda ids: (len(ids), ids))
            for batch in (new[start : start + size] for start in range(0, len(new), size)):
                found.update(zip(batch, self._generate(batch, options), strict=True))
            return enumerate(found[tuple(ids)][len(ranked)] for ids in sources)

        lines = [texts] if isinstance(texts, str) else texts  # a list if the pipeline has batched them
        while len(ranked) < len(next(iter(found.values()), [None])):
            ranked.append(translate_with(search, self.model, self.tokenizer, lines, **how))
        by_text = list(zip(*ranked, strict=True))
        return {"translations": by_text[0] if isinstance(texts, str) else by_text}

    def _generate(self, sources: list[tuple[int, ...]], options: dict[str, Any]) -> list[list[list[int]]]:
        """Returns the ids of each sequence that `generate` gives for each source."""
        assert self.tokenizer is not None
        rows = {"input_ids": [list(ids) for ids in sources]}
        inputs = self.tokenizer.pad(rows, padding_side="right", return_tensors="pt", verbose=False).to(self.device)
        if not options.keys() & {"max_new_tokens", "max_length", "generation_config"}:
            length = max_output_length(self.model.config, inputs["input_ids"].shape[1])
            # A forced end would hide that a translation was stopped.
            options = {"max_length": length, "max_new_tokens": None, "forced_eos_token_id": None} | options
        options = as_given(self.model.config) | options | {"return_dict_in_generate": False}
        sequences = self.model.generate(**inputs, **options)  # type: ignore[operator]
        return sequences.view(len(sources), -1, sequences.shape[-1]).tolist()

    def postprocess(self, model_outputs: Any, **_: Any) -> Any:
        results = [{"translation_text": text} for text in model_outputs["translations"]]
        return results[0] if len(results) == 1 else results
