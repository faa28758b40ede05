"""Streams a language model's text or replies, for as long as asked, without leaving the context that it can use."""

import inspect
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from transformers.generation import BaseStreamer

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.tasks.lm.evaluate import memory_of, reads_any_length
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.loading import context_length_of, load_model
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.placement import Place, placement
from tattention_runtime.data.text.encoding import separator_id
from tattention_runtime.generation.continuation import Continuation
from tattention_runtime.generation.prompter import Messages, Prompter, Writer
from tattention_runtime.generation.reader import Reader, State
from tattention_runtime.generation.sampling import COLDEST, Sampler

PIECE = 1024  # tokens of a prompt in one call, for a model that reads any length
# The fields of a generation config that the command sets itself, or that do not change the text.
PLAIN_SETTINGS = {"bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"}
PLAIN_SETTINGS |= {"do_sample", "temperature", "top_k", "top_p", "num_beams", "num_return_sequences"}
PLAIN_SETTINGS |= {"output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"}


class ModelReader(Reader):
    """A state's memory is the model's cache or, for the rare model that returns none, the ids themselves."""

    def __init__(self, model: Any) -> None:
        super().__init__(PIECE if reads_any_length(model.config) else sys.maxsize)
        self.model, self.suppressed = model, model.generation_config.suppress_tokens or []
        self.options = dict.fromkeys(inspect.signature(model.forward).parameters.keys() & {"logits_to_keep"}, 1)

    def advance(self, state: State | None, ids: Sequence[int]) -> State:
        memory, length = ([], 0) if state is None else (deepcopy(state.memory), state.length)
        for start in range(0, len(ids), self.piece):
            memory, logits = self._call(memory, ids[start : start + self.piece])
        return State(memory, length + len(ids), logits)

    def stepper(self, state: State, steps: int) -> Callable[[int], np.ndarray]:
        return lambda token: self._call(state.memory, [token])[1]

    @torch.no_grad()
    def _call(self, memory: Any, ids: Sequence[int]) -> tuple[Any, np.ndarray]:
        ids, cache = ([*memory, *ids], {}) if isinstance(memory, list) else (ids, {"cache": memory})
        output = self.model(torch.tensor([ids], device=self.model.device), use_cache=True, **cache, **self.options)
        logits = output.logits[0, -1].float().cpu().numpy()
        logits[self.suppressed] = -np.inf
        return output.get("cache", ids), logits


class _Streamer(BaseStreamer):
    """Joins a continuation to one call of `generate`: it writes the text of each token, penalises and stops."""

    def __init__(self, text: Continuation, write: Callable[[str], object]) -> None:
        self.text, self.write, self.has_seen_prompt = text, write, False

    def put(self, value: torch.Tensor) -> None:
        for token in value.flatten().tolist() if self.has_seen_prompt else ():
            if self.text.count and (piece := self.text.add(token)):
                self.write(piece)
        self.has_seen_prompt = True

    def end(self) -> None:
        pass

    def penalise(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.text.penalised(scores[0].cpu().numpy()))[None].to(scores)

    def has_ended(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([not self.text.count], device=ids.device)


def load_writer(
    source: str,
    device: str,
    is_chat: bool,
    max_new_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | None,
    **completion: Any,
) -> Writer:
    """Returns a function that continues a text or replies to messages, and passes on each new piece of text.

    `completion` has the options of `Prompter.begin`. A model that reads any length is decoded as its export is, since a
    step of `generate` copies all earlier ids. Other models, and further settings of a generation config, need that.
    """
    model, tokenizer = _load(source, placement(device))
    opening = [] if (opener := trained_opener(source, tokenizer)) is None else [opener]
    context = None if reads_any_length(model.config) else context_length_of(model)
    copies = bool(memory_of(model.config)) and model.generation_config.repetition_penalty is None
    prompter = Prompter(tokenizer, context, opening, separator_id(tokenizer), declared_stops(model), copies)
    reader, choose = ModelReader(model), Sampler(temperature, top_k, top_p, seed)
    is_plain = context is None and model.generation_config.to_diff_dict().keys() <= PLAIN_SETTINGS
    options = _seeded_sampling(temperature, top_k, top_p, seed) | {"tokenizer": tokenizer}  # for its own stop strings
    if completion.get("repetition_penalty") is not None:
        options["repetition_penalty"] = 1.0  # in place of the model's own
    if is_chat:
        prompter.require_template()

    def answer(prompt: str | Messages, write: Callable[[str], object]) -> None:
        text = prompter.begin(prompt, max_new_tokens, is_greedy=choose.is_greedy, **completion)
        if is_plain:
            for piece in text.pieces(reader, choose):
                write(piece)
            return
        text.heal(reader, choose)
        for ids, steps in text.windows():
            cached = {"cache": reader.read(ids[:-1]).memory} if context is None and len(ids) > 1 else {}
            _generate(model, ids, steps, _Streamer(text, write), options | cached)
        if rest := text.finish():
            write(rest)

    return answer


def _generate(model: Any, ids: list[int], steps: int, streamer: _Streamer, options: dict[str, Any]) -> None:
    inputs, text = torch.tensor([ids], device=model.device), streamer.text
    with reported_as("the model's generation settings"):
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=steps,
            eos_token_id=sorted(text.stops),
            pad_token_id=min(text.stops),
            use_cache=True,
            num_beams=1,
            num_return_sequences=1,
            streamer=streamer,
            logits_processor=[streamer.penalise] * (text.penalty != 1),
            stopping_criteria=[streamer.has_ended],
            **options | ({"cache_implementation": None} if "cache" in options else {}),
        )


def _load(source: str, place: Place) -> tuple[Any, PreTrainedTokenizerBase]:
    model: Any = place(load_model(source, AutoModelForCausalLM))
    if model.device.type == "cpu" and isinstance(model.config, TAttentionConfig) and context_length_of(model) > 2:
        # A prompt and a step, so that the notice of compiling their kernels does not break into the text.
        ids = torch.zeros(1, 2, dtype=torch.long)
        with torch.no_grad():
            model.model(ids[:, :1], cache=model.model(ids, use_cache=True).cache, use_cache=True)
    return model, load_tokenizer(source)


def declared_stops(model: Any) -> set[int]:
    declared = model.generation_config.eos_token_id
    return {declared} if isinstance(declared, int) else set(declared or ())


def _seeded_sampling(temperature: float, top_k: int, top_p: float, seed: int | None) -> dict[str, Any]:
    set_seed(torch.seed() % 2**32 if seed is None else seed)
    if temperature <= COLDEST:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}
