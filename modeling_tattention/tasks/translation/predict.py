"""Translates lines in batches, and scores translations with sacreBLEU."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, PreTrainedTokenizerBase

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.wiener.pipeline import max_output_length
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.loading import context_length_of, load_model
from modeling_tattention.training.options import reported_as
from tattention_runtime.data.parallel.pairs import Pair, read_lines, read_parallel
from tattention_runtime.data.parallel.scores import translation_scores
from tattention_runtime.data.parallel.translating import translate_lines

TOKENS_PER_BATCH = 4096  # source tokens times beams


def translate_file(
    source: str, path: str | None, num_beams: int | None, device: str = "auto", whole_lines: bool = False
) -> list[str]:
    """`path` None is standard input."""
    model, tokenizer = _load(source, choose_device(device))
    return translate(model, tokenizer, read_lines(path), num_beams, by_sentence=not whole_lines)


def evaluate_translation(
    source: str, data: str, target: str | None, num_beams: int | None, device: str = "auto", **data_options: Any
) -> dict[str, Any]:
    chosen, pairs = choose_device(device), list(read_parallel(data, target, **data_options))
    return score_translation(*_load(source, chosen), pairs, num_beams)


def _load(source: str, device: torch.device) -> tuple[Any, PreTrainedTokenizerBase]:
    return load_model(source, AutoModelForSeq2SeqLM).to(device), load_tokenizer(source)


def score_translation(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    pairs: Sequence[Pair],
    num_beams: int | None = None,
    skip_long: bool = False,
) -> dict[str, Any]:
    translations = translate(model, tokenizer, [pair.source for pair in pairs], num_beams, skip_long)
    return translation_scores(translations, [pair.target for pair in pairs])


@torch.no_grad()
def translate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    lines: Sequence[str],
    num_beams: int | None = None,
    skip_long: bool = False,
    by_sentence: bool = False,
) -> list[str]:
    """One line for each line, empty for an empty one. An over-long line is an error, or with `skip_long` left empty."""
    model.eval()
    num_beams = num_beams or model.generation_config.num_beams or 1
    stops = np.ravel(model.generation_config.eos_token_id or tokenizer.eos_token_id).tolist()

    def search(sources: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
        for batch in _batches(sources, num_beams):
            inputs = torch.tensor([sources[index] for index in batch], device=model.device)
            outputs = search_batch(model, tokenizer, inputs, num_beams)
            yield from zip(batch, outputs.tolist(), strict=True)

    return translate_lines(search, tokenizer, lines, context_length_of(model), stops, skip_long, by_sentence)


def search_batch(
    model: Any, tokenizer: Any, inputs: torch.Tensor, num_beams: int | None, most: int = sys.maxsize
) -> Any:
    """The best translation of each row, in at `most` so many tokens with the start token."""
    with reported_as("the model's generation settings"):
        return model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            num_beams=num_beams or 1,
            do_sample=False,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=True,
            max_length=min(most, max_output_length(model.config, inputs.shape[1])),
            max_new_tokens=None,
            forced_eos_token_id=None,  # it would hide that a translation was stopped
            tokenizer=tokenizer,  # for stop strings
        )


def _batches(sources: list[list[int]], num_beams: int) -> list[list[int]]:
    """Texts of equal length, so that nothing is padded and one's translation does not depend on the others."""
    by_length: dict[int, list[int]] = {}
    for index, ids in enumerate(sources):
        by_length.setdefault(len(ids), []).append(index)
    sizes = {length: max(1, TOKENS_PER_BATCH // (length * num_beams)) for length in by_length}
    return [
        indices[start : start + sizes[length]]
        for length, indices in sorted(by_length.items())
        for start in range(0, len(indices), sizes[length])
    ]
