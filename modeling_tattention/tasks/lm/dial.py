"""Sizes a new language model's run by its time limit, its text and the measured speed of the machine."""

import logging
from typing import Any, NamedTuple

import torch

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.precision import try_step
from modeling_tattention.training.run import Run
from modeling_tattention.training.stopping import UNLIMITED_STEPS
from tattention_runtime.data.text.corpus import Conversations, Corpus

logger = logging.getLogger(__name__)


class Rung(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    vocab_size: int
    batch: int
    rate: float
    least_tokens: float  # to train on; with fewer, the rung below learns more in the same time


# docs/results.md has the runs behind these. The last three go on in the same proportions, and have not been run.
RUNGS = (
    Rung(2, 128, 256, 1024, 12, 4e-3, least_tokens=0),
    Rung(2, 128, 256, 2048, 12, 6e-3, least_tokens=1e6),
    Rung(3, 192, 384, 2048, 16, 4e-3, least_tokens=4e6),
    Rung(4, 192, 512, 4096, 16, 4e-3, least_tokens=10e6),
    Rung(6, 256, 768, 8192, 32, 3e-3, least_tokens=30e6),
    Rung(8, 384, 1024, 16384, 64, 2e-3, least_tokens=100e6),
    Rung(12, 576, 1536, 16384, 128, 1.5e-3, least_tokens=300e6),
)
USEFUL_PASSES, BYTES_PER_TOKEN = 2, 3  # further passes over a text are no reason for a larger model
STEP_OVER_PASSES = (
    1.15  # the time of a step with its optimizer and its share of validation, over that of its two passes
)
WIDTHS = {"hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "projection_size"}


def sized_by_time(run: Run, requested: Recipe, data: TextData, text: Corpus) -> Run:
    """Returns the run on the highest rung that its time and its text can train. What `requested` names stays."""
    is_timed = run.recipe.training.get("max_steps") == UNLIMITED_STEPS
    if not is_timed or run.resumed or run.recipe.base != "lm" or requested.preset:
        return run
    chosen = run.amended(**_entries(RUNGS[0], requested, data, text))
    vocabulary = {} if data.tokenizer in (None, "bpe") else {"vocab_size": _vocab_size(str(data.tokenizer))}
    tokens = USEFUL_PASSES * text.num_bytes / (1 if data.tokenizer == "char" else BYTES_PER_TOKEN)
    for rung in RUNGS[1:]:
        larger = run.amended(**_entries(rung, requested, data, text))
        # A rung is timed only if the text has enough tokens for it, and the quicker rung below gets through as many.
        if (
            tokens < rung.least_tokens
            or (tokens := min(tokens, _tokens_in_time(larger, data, vocabulary))) < rung.least_tokens
        ):
            break
        chosen = larger
    config, training = setup.lm_config(chosen.recipe, data, **vocabulary), chosen.recipe.training
    logger.info(
        "for this time, text and machine: width %d and depth %d, a vocabulary of %s, batches of %d and a rate of %g",
        *(
            config.hidden_size,
            config.num_hidden_layers,
            "characters" if data.tokenizer == "char" else f"{config.vocab_size:,}",
        ),
        *(training["per_device_train_batch_size"], training["learning_rate"]),
    )
    return chosen.with_arguments()


def _tokens_in_time(run: Run, data: TextData, fields: dict[str, int]) -> float:
    config = setup.lm_config(run.recipe, data, **fields, ngram_length=1)  # a table would have to be counted first
    shape = run.recipe.training["per_device_train_batch_size"], setup.window_length(run.recipe, data)
    ids = torch.randint(config.vocab_size, shape, device=run.args.device)
    seconds = seconds_per_step(
        run, TAttentionForCausalLM(config), {"input_ids": ids, "labels": ids, "skip_logits": True}
    )
    return run.recipe.training["max_time"] / seconds * ids.numel() * run.args.world_size


def seconds_per_step(run: Run, model: Any, batch: dict[str, Any]) -> float:
    """Times a step on one batch. All ranks get the same answer."""
    seconds = try_step(model.to(run.args.device), batch)[0]
    if run.args.world_size > 1:
        torch.distributed.broadcast(agreed := torch.tensor(seconds, device=run.args.device), src=0)
        seconds = float(agreed)
    return seconds * STEP_OVER_PASSES


def _entries(rung: Rung, requested: Recipe, data: TextData, text: Corpus) -> dict[str, dict[str, Any]]:
    """Returns what a rung sets in a recipe."""
    model = {"num_hidden_layers": rung.layers}
    if WIDTHS.isdisjoint(requested.model):  # they have to fit each other
        model |= {
            "hidden_size": rung.width,
            "intermediate_size": rung.mlp_width,
            "num_attention_heads": rung.width // 64,
        }
    if data.tokenizer in (None, "bpe"):
        model["vocab_size"] = rung.vocab_size
    training: dict[str, Any] = {"learning_rate": rung.rate}
    if not isinstance(text, Conversations):  # whose windows are four times as long
        training["per_device_train_batch_size"] = rung.batch
    return {
        section: {name: value for name, value in entries.items() if name not in getattr(requested, section)}
        for section, entries in (("model", model), ("training", training))
    }


def _vocab_size(tokenizer: str) -> int:
    """Of a tokenizer whose size is not ours to choose. Characters are about as many as bytes."""
    return 257 if tokenizer == "char" else len(load_tokenizer(tokenizer))
