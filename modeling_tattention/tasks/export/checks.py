"""Runs a sample through a model and through its exported folder, in calls of several sizes that hand their state on."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from modeling_tattention.models.wiener.prefix import as_given
from tattention_runtime import ExportedModel
from tattention_runtime.errors import InputError
from tattention_runtime.exported.folder import LANGUAGE, RESERVOIR, TRANSLATION
from tattention_runtime.exported.graph import TokenStream

SAMPLE = "The old ferry left at 7:45, and two children on the quay waved until it was out of sight. “Is it far?”"
OWN_TOKENS = 24  # The model continues the sample, since its own tokens are typical of it whatever its language.
REPEATED_TOKENS = 128
SERIES, STEPS = 9, 40
TOLERANCE = 1e-4  # It is relative to the largest logit, or to 1 if all are smaller.

Pair = tuple[np.ndarray, np.ndarray]  # the model's logits and the folder's, [cases, scores] each


@torch.no_grad()
def both_logits(model: Any, preprocessor: Any, exported: ExportedModel) -> Pair:
    settings = exported.description
    if not settings["tokenizer"]:
        return _of_series(model, preprocessor, exported)
    ids = preprocessor.encode(SAMPLE, split_special_tokens=True, verbose=False)
    if ids != exported._tokenizer.encode(SAMPLE):
        raise InputError(f"cannot export {type(preprocessor).__name__}, which does more than its tokenizer.json says")
    ids = ids[: settings["context_length"]]
    if settings["kind"] == TRANSLATION:
        target = _continued(model, ids, OWN_TOKENS)
        expected = model(torch.tensor([ids]), decoder_input_ids=torch.tensor([target])).logits[0]
        return expected.numpy(), decoded(exported, ids, target, _parts(len(target)))
    if settings["kind"] == RESERVOIR:
        return _of_reservoir(model, exported, {"input_ids": torch.tensor([ids])}, np.array([ids], np.int64))
    graph, is_language = exported._graphs["model"], settings["kind"] == LANGUAGE
    if is_language:
        ids = _continued(model, ids, min(OWN_TOKENS, settings["context_length"] - len(ids)))
    ids = _with_repeats(ids, model.config, settings["max_length"])
    stream, parts = TokenStream(graph, len(ids)), _parts(len(ids))
    if is_language:
        return model(torch.tensor([ids])).logits[0].numpy(), np.concatenate([stream.feed(ids[p], True) for p in parts])
    prefixes = [torch.tensor([ids[: part.stop]]) for part in parts]
    expected = torch.cat([model(prefix, torch.ones_like(prefix)).logits for prefix in prefixes])
    return expected.numpy(), np.stack([stream.feed(ids[part]) for part in parts])


def float_error(config: Any, expected: np.ndarray, actual: np.ndarray) -> float:
    """Returns the largest difference. Rounding can tip a case over a threshold, so there the median is judged."""
    if not np.isfinite(expected).all():
        raise InputError("the model's output is not finite; are its weights damaged?")
    errors = abs(expected - actual).max(1)
    has_thresholds = getattr(config, "pooling", None) == "shares" or getattr(config, "basis", None) == "haar"
    size = max(1, abs(expected - (getattr(config, "target_mean", None) or 0)).max())
    if not (error := np.median(errors) if has_thresholds else errors.max()) <= TOLERANCE * size:
        raise InputError(f"cannot export this model: the result's logits are off by {error:.2g}")
    return float(errors.max())


def _parts(length: int) -> list[slice]:
    cuts = sorted({min(cut, length) for cut in (0, 1, 2, 9, 10, length // 2, length - 1, length)})
    return [slice(*pair) for pair in pairwise(cuts)]


def _with_repeats(ids: list[int], config: Any, limit: int | None) -> list[int]:
    """For a model with a memory, adds excerpts of the sample until it outruns the window, and then a new document."""
    if not (config.sliding_window or config.match_reach):
        return ids
    random, longer = np.random.default_rng(0), list(ids)
    while len(longer) < len(ids) + (config.sliding_window or 0) + REPEATED_TOKENS:
        longer += ids[random.integers(len(ids)) :][: random.integers(1, OWN_TOKENS)]
    if config.separator_token_id is not None:
        longer += [config.separator_token_id, *ids[:OWN_TOKENS] * 2]
    return longer[:limit]


def _continued(model: Any, ids: list[int], count: int) -> list[int]:
    given = torch.tensor([ids])
    options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    if not count:
        return ids
    options |= {"return_dict_in_generate": False, "max_new_tokens": count, "max_length": None}  # a saved one warns
    return model.generate(given, attention_mask=torch.ones_like(given), **options, **as_given(model.config))[0].tolist()


def decoded(exported: ExportedModel, source: list[int], target: list[int], parts: Sequence[slice] = ()) -> np.ndarray:
    """Returns the logits [tokens, vocabulary] along `target`, fed in `parts`. A second beam holds it in reverse."""
    decoder, beams = exported._graphs["decoder"], np.array([target, target[::-1]], np.int64)
    attended, _ = exported._graphs["encoder"].run({}, input_ids=np.array([source], np.int64))
    state, found = decoder.first_state(len(beams)), []
    for part in parts or [slice(0, None)]:
        position = np.array(part.start, np.int64)
        outputs, state = decoder.run(state, input_ids=beams[:, part], position=position, **attended)
        found.append(outputs["logits"][0])
    return np.concatenate(found)


def _of_series(model: Any, extractor: Any, exported: ExportedModel) -> Pair:
    """Feeds random walks with gaps, on the scale of the training data."""
    random, shape = np.random.default_rng(0), (SERIES, STEPS, len(extractor.mean))
    values = extractor.mean + random.normal(size=shape).cumsum(1) * STEPS**-0.5 * extractor.std
    values[random.random(shape) < 0.05] = np.nan
    return _of_reservoir(model, exported, extractor(values, return_tensors="pt", is_chunk=True), values)


def _of_reservoir(model: Any, exported: ExportedModel, inputs: Any, raw: np.ndarray) -> Pair:
    graph, name = exported._graphs["model"], model.main_input_name
    state, expected, found = graph.first_state(len(raw)), [], []
    for part in _parts(raw.shape[1]):
        outputs, state = graph.run(state, lengths=np.full(len(raw), part.stop - part.start), **{name: raw[:, part]})
        found.append(outputs["logits"])
        expected.append(model(**{name: inputs[name][:, : part.stop]}).logits.numpy())
    return np.concatenate(expected), np.concatenate(found)
