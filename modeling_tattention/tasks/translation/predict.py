"""Translates lines in batches, and scores translations with sacreBLEU."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForSeq2SeqLM, PreTrainedTokenizerBase

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.wiener.pipeline import max_output_length, translate_with
from modeling_tattention.models.wiener.prefix import as_given
from modeling_tattention.training.loading import load_model
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.placement import placement
from tattention_runtime.data.parallel.pairs import Pair, read_lines, read_parallel
from tattention_runtime.data.parallel.scores import translation_scores

TOKENS_PER_BATCH = 4096  # source tokens times beams


def translate_file(source: str, path: str | None, num_beams: int | None, device: str = "auto", **how: Any) -> list[str]:
    """Translates the file at `path`, or standard input for None."""
    place, (model, tokenizer), lines = placement(device), _load(source), read_lines(path)
    return translate(place(model, _tokens_in(lines)), tokenizer, lines, num_beams, **how)


def evaluate_translation(
    source: str,
    data: str,
    target: str | None,
    num_beams: int | None,
    device: str = "auto",
    whole_lines: bool = False,
    prefix: str | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    place, pairs = placement(device), list(read_parallel(data, target, **data_options))
    model, tokenizer = _load(source)
    place(model, _tokens_in([pair.source for pair in pairs]))
    return score_translation(model, tokenizer, pairs, num_beams=num_beams, prefix=prefix, whole_lines=whole_lines)


def _load(source: str) -> tuple[Any, PreTrainedTokenizerBase]:
    return load_model(source, AutoModelForSeq2SeqLM), load_tokenizer(source)


def _tokens_in(lines: Sequence[str]) -> int:
    """Estimates the tokens that a search reads: a token has about four characters, and a search about four beams."""
    return sum(map(len, lines))


def score_translation(model: Any, tokenizer: Any, pairs: Sequence[Pair], **how: Any) -> dict[str, Any]:
    translations = translate(model, tokenizer, [pair.source for pair in pairs], **how)
    return translation_scores(translations, [pair.target for pair in pairs])


@torch.no_grad()
def translate(
    model: Any,
    tokenizer: Any,
    lines: Sequence[str],
    num_beams: int | None = None,
    prefix: str | None = None,
    **how: Any,
) -> list[str]:
    """Returns a translation for each line. `how` holds options of `translate_lines`."""
    model.eval()
    num_beams = num_beams or model.generation_config.num_beams or 1

    def search(sources: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
        for batch in tqdm(_batches(sources, num_beams), "translating", unit="batch", leave=False, delay=2):
            inputs = torch.tensor([sources[index] for index in batch], device=model.device)
            outputs = search_batch(model, tokenizer, inputs, num_beams)
            yield from zip(batch, outputs.tolist(), strict=True)

    return translate_with(search, model, tokenizer, lines, prefix, **how)


def search_batch(
    model: Any, tokenizer: Any, inputs: torch.Tensor, num_beams: int | None, most: int = sys.maxsize
) -> Any:
    """Returns the best translation of each row, of at `most` so many tokens with the start token."""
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
            **as_given(model.config),
        )


def _batches(sources: list[list[int]], num_beams: int) -> list[list[int]]:
    """Groups sources of equal length, so that nothing is padded and no translation depends on another."""
    batches, indices = [], sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for length, group in groupby(indices, key=lambda index: len(sources[index])):
        while batch := list(islice(group, max(1, TOKENS_PER_BATCH // (length * num_beams)))):
            batches.append(batch)
    return batches
