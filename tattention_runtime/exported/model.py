"""An exported folder, for programs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tattention_runtime.errors import InputError
from tattention_runtime.generation.prompter import Messages, Prompter
from tattention_runtime.generation.sampling import Sampler, whole_number

from .decoding import GraphReader, beam_search
from .folder import (
    DESCRIPTION_FILE,
    LANGUAGE,
    RESERVOIR,
    TEXT_CLASSIFIER,
    TOKENIZER_FILE,
    TRANSLATION,
    damaged,
    read_description,
)
from .graph import Graph, TokenStream
from .tokenizer import PlainTokenizer

if TYPE_CHECKING:  # each task imports its own part of `data`, so that `generate` starts at once
    from tattention_runtime.data.series.examples import Examples
    from tattention_runtime.data.series.results import Outputs


class ExportedModel:
    """Runs a folder that `tattention export` wrote, on a CPU. One object may serve several Python threads.

    Its `description` is the content of export.json. It loads no torch, and refuses a damaged folder. A pickle of it
    holds the folder's path, and loads the model again from there.

    Args:
        folder: The exported folder.
        threads: For each call. None: OMP_NUM_THREADS, or else one for each core.
    """

    def __init__(self, folder: str | PathLike, threads: int | None = None) -> None:
        self.description = description = read_description(folder, verify=True)
        self._folder, self._threads = Path(folder).expanduser().resolve(), threads and whole_number("threads", threads)
        try:
            names = ("encoder", "decoder") if description["kind"] == TRANSLATION else ("model",)
            self._graphs = {name: Graph(self._folder, description["graphs"][name], self._threads) for name in names}
            self._tokenizer: Any = description["tokenizer"] and PlainTokenizer(self._folder, description["tokenizer"])
            self._check_sizes()
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise damaged(self._folder / DESCRIPTION_FILE, repr(error)) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._threads), self.description

    def __setstate__(self, description: dict[str, Any]) -> None:
        if description["checksums"] != self.description["checksums"]:
            raise InputError(f"{self._folder} holds another export than when this model was pickled")
        self.description = description

    def generate(self, prompt: str | Messages = "", max_new_tokens: int = 200, **sampling: Any) -> str:
        """Returns the whole text that `stream` yields."""
        return "".join(self.stream(prompt, max_new_tokens, **sampling))

    def stream(
        self,
        prompt: str | Messages = "",
        max_new_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float | None = None,
        heal: bool = True,
    ) -> Iterator[str]:
        """Continues a text, or replies to messages of "role" and "content", piece by piece. Temperature 0 is greedy.

        The result ends before the first `stop` text. The `repetition_penalty` covers the last 64 tokens; None is
        1.1 for a text that is sampled from a model with matches, and otherwise 1. With `heal`, a text may end within a
        token. A prompt that goes on from the one before costs only its new tokens.
        """
        self._require(LANGUAGE)
        choose, count = Sampler(temperature, top_k, top_p, seed), whole_number("max_new_tokens", max_new_tokens)
        prompt = _texts([prompt])[0] if isinstance(prompt, str) else _messages(prompt)
        text = self._prompter.begin(prompt, count, stop, repetition_penalty, heal, choose.is_greedy)
        return text.pieces(self._reader, choose)

    def translate(
        self, lines: Sequence[str], num_beams: int | None = None, whole_lines: bool = False, prefix: str | None = None
    ) -> list[str]:
        """Translates each line, sentence by sentence unless `whole_lines`. A `prefix` replaces the model's own."""
        from tqdm import tqdm

        from tattention_runtime.sentences import output_limit, prefix_needed, translate_lines

        self._require(TRANSLATION)
        settings, graphs = self.description, (self._graphs["encoder"], self._graphs["decoder"])
        if (beams := settings["num_beams"] if num_beams is None else whole_number("num_beams", num_beams)) < 1:
            raise InputError(f"num_beams must be at least 1, not {beams}")

        def search(sources: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
            for index, ids in enumerate(tqdm(sources, "translating", unit="sentence", leave=False, delay=2)):
                yield index, [settings["start_id"], *beam_search(*graphs, ids, output_limit(len(ids)), beams, settings)]

        limits = settings["context_length"], settings["stop_ids"]
        if (prefix := settings["prefix"] if prefix is None else prefix) is None:
            raise prefix_needed(self._folder)
        return translate_lines(search, self._tokenizer, _texts(lines), *limits, prefix=prefix, whole_lines=whole_lines)

    def classify(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        """Gives each text, or series of [time, channels], a "label" or "labels" with "probabilities", or "values".

        If the model has that score, a series also gets its "novelty".
        """
        from tattention_runtime.data.series.examples import Examples
        from tattention_runtime.data.series.labels import LabelSet
        from tattention_runtime.data.series.results import results_of

        self._require(RESERVOIR, TEXT_CLASSIFIER)
        if not self._tokenizer and getattr(inputs, "shape", ())[1:] == (1,):  # each step would pass for a series
            raise InputError("expected a list of series, but this is one series: put it in a list")
        inputs = [text.strip() for text in _texts(inputs)] if self._tokenizer else list(inputs)
        outputs = self._label_outputs(Examples("the input", [f"item {i}" for i in range(len(inputs))], inputs))
        return results_of(*outputs, LabelSet(self.description["problem_type"], self.description["labels"]))

    def logits(self, input_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """A language model's scores for the token after each of `input_ids`: [tokens, vocabulary]."""
        self._require(LANGUAGE)
        graph, ids = self._graphs["model"], np.asarray(input_ids)
        size = graph.outputs["logits"]["shape"][-1]
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or not 0 <= ids.min() <= ids.max() < size:
            raise InputError(f"input_ids must be one row of whole numbers from 0 to {size - 1}")
        self._check_fits(len(ids))
        return TokenStream(graph, len(ids)).feed(ids, every_token=True)

    def _check_sizes(self) -> None:
        """Finds the parts that cannot belong together, which is all that shows in an export without checksums."""
        settings = self.description
        width = self._graphs["decoder" if settings["kind"] == TRANSLATION else "model"].outputs["logits"]["shape"][-1]
        if "labels" in settings and len(settings["labels"]) != width:
            raise damaged(self._folder / DESCRIPTION_FILE, f"the model has {width} labels")
        vocabulary = settings["reading"]["vocab_size"] if "labels" in settings else width
        if vocabulary and self._tokenizer.size > vocabulary:
            raise damaged(self._folder / TOKENIZER_FILE, f"the model has only {vocabulary:,} tokens")

    def _require(self, *kinds: str) -> None:
        if (kind := self.description["kind"]) not in kinds:
            raise InputError(f"{self._folder}: a {kind} model, but this needs a {' or '.join(kinds)} model")

    def _check_fits(self, length: int) -> None:
        if length > (limit := self.description["max_length"] or length):
            raise InputError(f"a context of {length} tokens does not fit the model's {limit} positions")

    @cached_property
    def _prompter(self) -> Prompter:
        names = "opening_ids", "separator_id", "stop_ids", "has_matches"
        return Prompter(self._tokenizer, self._context, *(self.description[name] for name in names))

    @cached_property
    def _reader(self) -> GraphReader:
        return GraphReader(self._graphs["model"], self.description["any_length"])

    @property
    def _context(self) -> int | None:
        return None if self.description["any_length"] else self.description["context_length"]

    def _label_outputs(self, examples: "Examples") -> "Outputs":
        from tattention_runtime.classification.texts import encode_texts, piece_length, text_logits

        from .series import checked_series, reservoir_outputs

        graph, settings = self._graphs["model"], self.description
        if not examples.inputs:
            return np.empty((0, len(settings["labels"]))), None
        if settings["kind"] == TEXT_CLASSIFIER:

            def run(rows: list[np.ndarray]) -> np.ndarray:
                return np.stack([TokenStream(graph, len(ids)).feed(ids) for ids in rows])

            length = piece_length(settings["context_length"], settings["max_length"] is not None)
            return text_logits(run, self._tokenizer, examples, length, settings["problem_type"]), None
        if self._tokenizer:
            return reservoir_outputs(graph, encode_texts(self._tokenizer, examples))
        channels = graph.inputs["input_values"]["shape"][-1]
        inputs = [checked_series(one, channels, settings, examples.where(i)) for i, one in enumerate(examples.inputs)]
        return reservoir_outputs(graph, inputs)


def _messages(prompt: Any) -> Messages:
    from tattention_runtime.data.text.conversations import ROLES

    if not prompt or not all(isinstance(one, dict) and isinstance(one.get("content"), str) for one in prompt):
        raise InputError(f'expected a text, or messages like {{"role": ..., "content": ...}}, not {prompt!r:.60}')
    if unknown := [one.get("role") for one in prompt if one.get("role") not in (*ROLES, "tool")]:
        raise InputError(f"unknown role {unknown[0]!r:.60}; the roles are {', '.join(ROLES)} and tool")
    _texts([one["content"] for one in prompt])
    return prompt


def _texts(inputs: Sequence[Any]) -> list[str]:
    texts = list(inputs)
    is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")  # its items would be the columns' names
    if isinstance(inputs, str) or is_table or not all(isinstance(text, str) for text in texts):
        raise InputError(f"expected a list of texts, not {inputs!r:.60}")
    for text in filter(re.compile("[\ud800-\udfff]").search, texts):  # as Python passes on undecodable bytes
        raise InputError(f"not valid text, since it holds half of a surrogate pair: {text!r:.60}")
    return texts
