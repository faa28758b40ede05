"""The commands on an exported folder, without torch. Each function is named and called as that for a checkpoint."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tattention_runtime import ExportedModel
from tattention_runtime.errors import InputError
from tattention_runtime.exported.folder import LANGUAGE, RESERVOIR, TEXT_CLASSIFIER, TRANSLATION
from tattention_runtime.exported.graph import LONGEST_PIECE, TokenStream
from tattention_runtime.generation.prompter import Messages, Writer
from tattention_runtime.generation.sampling import Sampler, log_softmax

if TYPE_CHECKING:  # each function imports its own part of `data`, so that `generate` starts at once
    from .labeller import ExportedLabeller


def load(source: str, device: str, *kinds: str) -> ExportedModel:
    if device not in ("auto", "cpu"):
        raise InputError(f"--device {device}: an exported model runs on the CPU; give the checkpoint instead")
    model = ExportedModel(source)
    model._require(*kinds)
    return model


def load_writer(source: str, device: str, is_chat: bool, max_new_tokens: int, **options: Any) -> Writer:
    model = load(source, device, LANGUAGE)
    choose = Sampler(*(options.pop(name) for name in ("temperature", "top_k", "top_p", "seed")))
    if is_chat:
        model._prompter.require_template()

    def answer(prompt: str | Messages, write: Callable[[str], object]) -> None:
        text = model._prompter.begin(prompt, max_new_tokens, is_greedy=choose.is_greedy, **options)
        for piece in text.pieces(model._reader, choose):
            write(piece)

    return answer


def evaluate_lm(
    source: str, data: str, context_length: int | None, device: str, per_document: str | None = None, **options: Any
) -> dict[str, float]:
    from tqdm import tqdm

    from tattention_runtime.data.text.corpus import read_corpus
    from tattention_runtime.data.text.windows import IGNORED
    from tattention_runtime.document_scores import place_for_scores, write_document_scores
    from tattention_runtime.lm_scoring import held_out_documents, lm_scores, scoring_windows

    output = place_for_scores(per_document, data)
    model, corpus = load(source, device, LANGUAGE), read_corpus(data, takes_conversations=True, **options)
    length, opener = context_length or model._context, [*model.description["opening_ids"], None][0]
    model._check_fits(length or 0)
    documents = held_out_documents(corpus, model._tokenizer, opener)
    windows = scoring_windows(documents, length, opener)
    nats, counts = np.zeros(len(windows)), np.zeros(len(windows), int)
    total = int((windows.spans[:, 2] - windows.spans[:, 0]).sum())
    with tqdm(total=total, desc="evaluating", unit="token", unit_scale=True, leave=False, delay=2) as progress:
        for index in range(len(windows)):
            window = windows[index]
            stream = TokenStream(model._graphs["model"], len(window["input_ids"]))
            for start in range(0, stream.capacity, LONGEST_PIECE):
                ids, targets = (window[name][start : start + LONGEST_PIECE] for name in ("input_ids", "shift_labels"))
                scored = np.flatnonzero(targets != IGNORED)
                nats[index] -= log_softmax(stream.feed(ids, every_token=True))[scored, targets[scored]].sum(dtype=float)
                counts[index] += len(scored)
                progress.update(len(ids))
    scores = lm_scores(float(nats.sum()), int(counts.sum()), documents.num_bytes)
    if output:
        write_document_scores(output, corpus, windows, nats, counts)
    return scores


def translate_file(source: str, path: str | None, num_beams: int | None, device: str, **how: Any) -> list[str]:
    from tattention_runtime.data.parallel.pairs import read_lines

    return load(source, device, TRANSLATION).translate(read_lines(path), num_beams, **how)


def evaluate_translation(
    source: str, data: str, target: str | None, num_beams: int | None, device: str, **options: Any
) -> dict[str, Any]:
    from tattention_runtime.data.parallel.pairs import read_parallel
    from tattention_runtime.data.parallel.scores import translation_scores

    how = {name: options.pop(name) for name in ("whole_lines", "prefix") if name in options}
    model, pairs = load(source, device, TRANSLATION), list(read_parallel(data, target, **options))
    translations = model.translate([pair.source for pair in pairs], num_beams, **how)
    return translation_scores(translations, [pair.target for pair in pairs])


def load_labeller(source: str, device: str) -> "ExportedLabeller":
    from .labeller import ExportedLabeller

    return ExportedLabeller(load(source, device, RESERVOIR, TEXT_CLASSIFIER))
