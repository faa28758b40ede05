"""Streams a language model's text or replies, for as long as asked, without leaving the context it was trained for."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from transformers.generation import BaseStreamer

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.loading import context_length_of, load_model
from modeling_tattention.training.options import reported_as
from tattention_runtime.data.text.chat import ChatTemplate, Dialogue
from tattention_runtime.data.text.encoding import opening_id, separator_id
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

DECODING_CONTEXT = 8  # tokens


class _NewText(BaseStreamer):
    """Passes on the text of each new token as soon as it makes whole characters, across several `generate` calls."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: list[int], write: Callable[[str], object]) -> None:
        self.tokenizer, self.write, self.written = tokenizer, write, prompt[-DECODING_CONTEXT:]
        self.stream = DecodeStream(prompt, skip_special_tokens=True)
        self.unwritten: list[int] = []
        self.awaits_prompt = True

    def put(self, value: torch.Tensor) -> None:
        if not self.awaits_prompt and (text := self._text_so_far(value.flatten().tolist())):
            self.write(text)
            self.written, self.unwritten = (self.written + self.unwritten)[-DECODING_CONTEXT:], []
        self.awaits_prompt = False

    def _text_so_far(self, ids: list[int]) -> str | None:
        self.unwritten += ids
        if not self.tokenizer.is_fast:  # written in Python, as ByT5's is, and without a stream of its own
            options: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            old, new = (str(self.tokenizer.decode(self.written + more, **options)) for more in ([], self.unwritten))
            return None if new.endswith("\ufffd") else new[len(old) :]
        backend = self.tokenizer.backend_tokenizer
        try:
            return self.stream.step(backend, ids)
        except Exception:  # of no finer type: a stray byte spoils its whole run of byte tokens, the written ones too
            self.stream = DecodeStream(self.unwritten, skip_special_tokens=True)
            return backend.decode(self.unwritten, skip_special_tokens=True)

    def end(self) -> None:
        self.awaits_prompt = True


def generate_text(
    source: str,
    prompt: str,
    write: Callable[[str], object],
    max_new_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | None,
    device: str = "auto",
) -> None:
    """Calls `write` with the prompt, and then with each new piece of text. A temperature of 0 is greedy."""
    model, tokenizer = _load(source, choose_device(device))
    sampling = _seeded_sampling(temperature, top_k, top_p, seed)
    separator, opener = separator_id(tokenizer), trained_opener(source, tokenizer)
    opening = [] if opener is None or context_length_of(model) == 1 else [opener]
    ids = tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True, verbose=False)
    ids = ids if ids or opening else [separator]
    write(prompt)
    streamer = _NewText(tokenizer, opening + ids, write)
    _continue(model, opening, ids, max_new_tokens, {separator}, streamer, sampling)


def open_dialogue(
    source: str,
    max_new_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | None,
    device: str = "auto",
) -> Dialogue:
    model, tokenizer = _load(source, choose_device(device))
    if not tokenizer.chat_template:
        raise InputError(f"{source}: has no chat template; fine-tune it on conversations, or use `tattention generate`")
    template, sampling = ChatTemplate.of(tokenizer), _seeded_sampling(temperature, top_k, top_p, seed)
    stops, opener = template.stops | {separator_id(tokenizer)}, opening_id(tokenizer)

    def answer(ids: list[int], write: Callable[[str], object]) -> None:
        opening, streamer = ids[: ids[0] == opener], _NewText(tokenizer, ids, write)
        _continue(model, opening, ids[len(opening) :], max_new_tokens, stops, streamer, sampling)

    return Dialogue(template, context_length_of(model), answer)


def _load(source: str, device: torch.device) -> tuple[Any, PreTrainedTokenizerBase]:
    model: Any = load_model(source, AutoModelForCausalLM).to(device)
    if device.type == "cpu" and isinstance(model.config, TAttentionConfig) and context_length_of(model) > 2:
        # A prompt and a step, so that the notice of compiling their kernels does not break into the text.
        ids = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.no_grad():
            model.model(ids[:, :1], cache=model.model(ids, use_cache=True).cache, use_cache=True)
    return model, load_tokenizer(source)


def declared_stops(model: Any) -> set[int]:
    declared = model.generation_config.eos_token_id
    return {declared} if isinstance(declared, int) else set(declared or ())


def _seeded_sampling(temperature: float, top_k: int, top_p: float, seed: int | None) -> dict[str, Any]:
    set_seed(torch.seed() % 2**32 if seed is None else seed)
    if temperature <= 1e-6:  # as good as greedy, and it would overflow the logits
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}


def _continue(
    model: Any,
    opening: list[int],
    ids: list[int],
    max_new_tokens: int,
    stops: set[int],
    streamer: _NewText,
    sampling: dict[str, Any],
) -> None:
    """Whenever the context is full, starts again from its later half, behind the `opening`."""
    context = context_length_of(model) - len(opening)
    if len(ids) > context:
        logger.warning("the prompt has %d tokens, and the model sees only the last %d", len(ids), context)
    stops, window = stops | declared_stops(model), ids[-context:]
    while max_new_tokens > 0:
        count = min(max_new_tokens, context + 1 - len(window))  # the last token made is never an input
        inputs = torch.tensor([opening + window], device=model.device)
        with reported_as("the model's generation settings"):
            made = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=count,
                eos_token_id=sorted(stops),
                pad_token_id=min(stops),
                use_cache=True,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                streamer=streamer,
                tokenizer=streamer.tokenizer,  # for stop strings
                **sampling,
            )[0, inputs.shape[1] :].tolist()
        window = (window + made)[-max(1, context // 2) :]
        max_new_tokens = 0 if len(made) < count or made[-1] in stops else max_new_tokens - count
