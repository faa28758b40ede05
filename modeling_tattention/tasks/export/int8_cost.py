"""Judges an int8 export against the exact one: by its loss on real text, and by whether it is causal.

The text is Python's language reference, which every installation has. A model that finds it foreign has a high loss
there, which hides the cost. So the loss is also taken on what the exact model itself predicts, which needs no labels.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from modeling_tattention.tasks.export.checks import decoded
from tattention_runtime import ExportedModel
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION
from tattention_runtime.data.text.default_corpus import reference_documents
from tattention_runtime.errors import InputError
from tattention_runtime.exported.decoding import beam_search
from tattention_runtime.exported.folder import LANGUAGE, TRANSLATION
from tattention_runtime.exported.graph import TokenStream
from tattention_runtime.generation.sampling import Sampler, log_softmax
from tattention_runtime.sentences import T5_PREFIX, with_prefix

LOSS_LIMIT = 0.01  # The share by which int8 may raise the loss.
REAL_TOKENS, OWN_TOKENS, WINDOW = 2048, 256, 256
SENTENCE = 80  # The characters that a translator or a classifier reads of each paragraph.


def loss_increase(exact: ExportedModel, rounded: ExportedModel) -> float:
    """Returns the share by which the loss rises, and refuses a model in which one token moves an earlier one."""
    measure = {LANGUAGE: _of_language, TRANSLATION: _of_translation}.get(exact.description["kind"], _of_classifier)
    return float(measure(exact, rounded))


def _of_language(exact: ExportedModel, rounded: ExportedModel) -> float:
    settings = exact.description
    length = WINDOW if settings["any_length"] else max(2, min(WINDOW, settings["context_length"]))
    opening = settings["opening_ids"] or [settings["separator_id"]]
    real, own = [], []
    ids = exact._tokenizer.encode("\n".join(_paragraphs()), add_special_tokens=False)[:REAL_TOKENS]
    size = len(ids) if settings["any_length"] else length - 1
    for start in range(0, len(ids), size):
        *window, _ = tokens = opening + ids[start : start + size]
        chances = (log_softmax(model.logits(window))[range(len(window)), tokens[1:]] for model in (exact, rounded))
        real.append([-logs.sum(dtype=float) for logs in chances])
    for seed in range(OWN_TOKENS // length):
        stream, choose, tokens = TokenStream(exact._graphs["model"], length), Sampler(1, 0, 1, seed), list(opening)
        logits = []
        for _ in range(length - 1):
            logits.append(stream.step(tokens[-1]).copy())
            tokens.append(choose(logits[-1]))
        own.append(_expected_losses(np.stack(logits), rounded.logits(tokens[:-1])))
    _check_causal(rounded.logits, tokens[:-1])
    return max(_increase(losses) for losses in (real, own) if losses)


def _of_translation(exact: ExportedModel, rounded: ExportedModel) -> float:
    graphs, settings, losses = (exact._graphs["encoder"], exact._graphs["decoder"]), exact.description, []
    for source in _sentences(exact, count=32):
        target = [settings["start_id"], *beam_search(*graphs, source, len(source), 1, settings)[:-1]]
        losses.append(_expected_losses(*(decoded(model, source, target) for model in (exact, rounded))))
    _check_causal(partial(decoded, rounded, source), source)
    return _increase(losses)


def _of_classifier(exact: ExportedModel, rounded: ExportedModel) -> float:
    """A classifier reads one text at a time and answers at its end, so it has no causality to lose."""
    texts = _sentences(exact, count=128)
    expected, actual = (
        np.stack([TokenStream(model._graphs["model"], len(ids)).feed(ids) for ids in texts]).astype(float)
        for model in (exact, rounded)
    )
    if exact.description["problem_type"] == REGRESSION:  # The added squared error, against the predictions' variance.
        return np.max(np.square(actual - expected).mean(0) / (expected.var(0) + np.finfo(float).tiny))
    if exact.description["problem_type"] == MULTI_LABEL:  # Each label is a choice between its logit and zero.
        expected, actual = (np.pad(logits.reshape(-1, 1), ((0, 0), (0, 1))) for logits in (expected, actual))
    return _increase([_expected_losses(expected, actual)])


def _paragraphs() -> list[str]:
    paragraphs = (" ".join(text.split()) for document in reference_documents() for text in document.split("\n\n"))
    return [text for text in paragraphs if len(text) > 150 and text.endswith(".")][::3]


def _sentences(model: ExportedModel, count: int) -> list[list[int]]:
    prefix = model.description.get("prefix", "")
    texts = (with_prefix(T5_PREFIX if prefix is None else prefix, text[:SENTENCE]) for text in _paragraphs()[:count])
    return [model._tokenizer.encode(text)[: model.description["context_length"]] or [0] for text in texts]


def _check_causal(logits_of: Callable[[list[int]], np.ndarray], ids: list[int]) -> None:
    """Changes the later half of the tokens. Both calls are of one length, so they round alike."""
    half = (len(ids) + 1) // 2
    first, second = (logits_of(tokens)[:half] for tokens in (ids, ids[:half] + [ids[0]] * (len(ids) - half)))
    if not (moved := abs(first - second).max()) <= 1e-4:
        raise InputError(f"with --int8, later tokens would move earlier logits by {moved:.2g}: leave it out")


def _expected_losses(exact: np.ndarray, rounded: np.ndarray) -> list[float]:
    """Returns both models' summed cross-entropy, for targets that follow the exact model's probabilities."""
    log_p, log_q = (log_softmax(logits.astype(float)) for logits in (exact, rounded))
    return [-(np.exp(log_p) * logs).sum() for logs in (log_p, log_q)]


def _increase(losses: list[list[float]]) -> float:
    exact, rounded = np.sum(losses, axis=0)
    return (rounded - exact) / max(exact, np.finfo(float).tiny)
