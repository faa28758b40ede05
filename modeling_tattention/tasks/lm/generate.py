"""Streams a language model's text or replies, for as long as asked, without leaving the context it was trained for."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from transformers.generation import BaseStreamer

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.tasks.lm.opening import trained_opener
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.loading import context_length_of, load_model
from modeling_tattention.training.options import reported_as
from tattention_runtime.data.text.encoding import separator_id
from tattention_runtime.generation import Continuation, Messages, Prompter, Writer


class _Streamer(BaseStreamer):
    """Writes the text of each token that one call of `generate` makes."""

    def __init__(self, text: Continuation, write: Callable[[str], object]) -> None:
        self.text, self.write, self.has_seen_prompt = text, write, False

    def put(self, value: torch.Tensor) -> None:
        if self.has_seen_prompt and (piece := "".join(map(self.text.add, value.flatten().tolist()))):
            self.write(piece)
        self.has_seen_prompt = True

    def end(self) -> None:
        pass


def load_writer(source: str, device: str, is_chat: bool, max_new_tokens: int, **sampling: Any) -> Writer:
    """Returns a function that continues a text or replies to messages, and passes on each new piece of text."""
    model, tokenizer = _load(source, choose_device(device))
    opening = [] if (opener := trained_opener(source, tokenizer)) is None else [opener]
    prompter = Prompter(tokenizer, context_length_of(model), opening, separator_id(tokenizer), declared_stops(model))
    options = _seeded_sampling(**sampling)
    if is_chat:
        prompter.require_template()

    def answer(prompt: str | Messages, write: Callable[[str], object]) -> None:
        text = prompter.begin(prompt, max_new_tokens)
        for ids, steps in text.windows():
            inputs = torch.tensor([ids], device=model.device)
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
                    streamer=_Streamer(text, write),
                    tokenizer=tokenizer,  # for stop strings
                    **options,
                )

    return answer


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
