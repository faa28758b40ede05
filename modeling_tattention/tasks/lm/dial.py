"""Sizes a new language model's run by its time limit, its text and the measured speed of the machine."""

import logging
import math
from typing import Any, NamedTuple

import torch

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData
from modeling_tattention.training.devices import CPU, memory_taken
from modeling_tattention.training.placement import SHORT, Verdict, is_out_of_memory
from modeling_tattention.training.precision import try_step
from modeling_tattention.training.run import SHORT_TIME, Run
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
# The time of a step with its optimizer and its share of validation, over that of its two passes.
STEP_OVER_PASSES = 1.15
# On a GPU the batch is doubled while that gains so much speed and leaves so many steps. The last rung has 18,000.
LEAST_GAIN, LEAST_STEPS = 1.25, 4000
MEMORY_SHARE = 0.6  # for the two passes; the rest is for the optimizer, the table of n-grams and validation
BATCH = "per_device_train_batch_size"
WIDTHS = {"hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "projection_size"}


class _Plan(NamedTuple):
    run: Run
    height: int  # the index of its rung
    tokens: float  # that it gets through in the time


def follows_the_dial(run: Run, requested: Recipe) -> bool:
    is_timed = run.recipe.training.get("max_steps") == UNLIMITED_STEPS
    return is_timed and not (run.resumed or run.starting_model or requested.preset) and run.recipe.base == "lm"


def sized_by_time(run: Run, requested: Recipe, data: TextData, text: Corpus) -> Run:
    """Returns the run on the highest rung that its time and its text can train. What `requested` names stays.

    If the device is open, the run takes the one that gets higher, or through more tokens on the same rung.
    """
    vocabulary = {} if data.tokenizer in (None, "bpe") else {"vocab_size": _vocab_size(str(data.tokenizer))}
    if run.may_move and run.recipe.training["max_time"] < SHORT_TIME:
        run = run.on_device(Verdict(CPU, SHORT).announced())
    if run.may_move:
        plans = [_climb(run.on_device(device), requested, data, text, vocabulary) for device in (CPU, run.device)]
        chosen = max(plans, key=lambda plan: (plan.height, plan.tokens)).run
        Verdict(chosen.device, "in a trial, it trained more in the time").announced()
    else:
        chosen = _climb(run, requested, data, text, vocabulary).run
    config, training = setup.lm_config(chosen.recipe, data, **vocabulary), chosen.recipe.training
    logger.info(
        "for this time, text and machine: width %d and depth %d, a vocabulary of %s, batches of %d and a rate of %g",
        *(
            config.hidden_size,
            config.num_hidden_layers,
            "characters" if data.tokenizer == "char" else f"{config.vocab_size:,}",
        ),
        *(training[BATCH], training["learning_rate"]),
    )
    return chosen.with_arguments()


def _climb(run: Run, requested: Recipe, data: TextData, text: Corpus, vocabulary: dict[str, int]) -> _Plan:
    useful = USEFUL_PASSES * text.num_bytes / (1 if data.tokenizer == "char" else BYTES_PER_TOKEN)
    plans: list[_Plan] = []
    for height, rung in enumerate(RUNGS):
        # A rung is timed only if the text has enough tokens for it, and the quicker rung below gets through as many.
        if plans and min(useful, plans[-1].tokens) < rung.least_tokens:
            break
        entries = _entries(rung, requested, data, text)
        may_widen = run.device != CPU and BATCH in entries["training"]
        sized, tokens = _timed(run.amended(**entries), data, vocabulary, useful if may_widen else 0)
        if plans and (tokens < rung.least_tokens or not tokens):
            break
        plans.append(_Plan(sized, height, tokens))
    return plans[-1]


def _timed(run: Run, data: TextData, fields: dict[str, int], useful: float) -> tuple[Run, float]:
    """Returns the run with its batch, and the tokens that it gets through: none, if it does not fit in memory.

    A GPU takes little longer for a larger batch, so that is doubled as far as the `useful` tokens allow.
    """
    size, length = run.recipe.training[BATCH], setup.window_length(run.recipe, data)
    tokens, memory = _trial(run, data, fields, size)
    while 0 < 2 * memory <= MEMORY_SHARE:
        least = LEAST_STEPS * 2 * size * length * run.args.world_size * run.args.gradient_accumulation_steps
        if min(useful, 2 * tokens) < least:
            break
        more, memory = _trial(run, data, fields, 2 * size)
        if more < max(least, LEAST_GAIN * tokens):
            break
        size, tokens = 2 * size, more
    return run.amended(training={BATCH: size}), tokens


def _trial(run: Run, data: TextData, fields: dict[str, int], size: int) -> tuple[float, float]:
    """Returns the tokens that batches of `size` get through, and their share of a GPU's memory. All ranks agree."""
    model, batch = setup.stand_in(run.recipe, data, size, **fields)
    seconds, memory = math.inf, 0.0

    def step() -> None:
        nonlocal seconds
        seconds = _seconds(run, model, batch)

    if run.device == CPU:
        step()
    else:
        try:
            taken, available = memory_taken(run.device, step)
            memory = max(1, taken) / max(1, available)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            memory = math.inf
    seconds, memory = _largest_of_ranks(run, seconds, memory)
    tokens = run.recipe.training["max_time"] / seconds * batch["input_ids"].numel() * run.args.world_size
    return tokens if memory <= MEMORY_SHARE else 0, memory


def seconds_per_step(run: Run, model: Any, batch: dict[str, Any]) -> float:
    """Times a step on one batch. All ranks get the same answer."""
    return _largest_of_ranks(run, _seconds(run, model, batch))[0]


def _seconds(run: Run, model: Any, batch: dict[str, Any]) -> float:
    inputs = {name: value.to(run.args.device) if torch.is_tensor(value) else value for name, value in batch.items()}
    return try_step(model.to(run.args.device), inputs, run.args.bf16)[0] * STEP_OVER_PASSES


def _largest_of_ranks(run: Run, *numbers: float) -> list[float]:
    if run.args.world_size == 1:
        return list(numbers)
    torch.distributed.all_reduce(
        agreed := torch.tensor(numbers, device=run.args.device), torch.distributed.ReduceOp.MAX
    )
    return agreed.tolist()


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
        training[BATCH] = rung.batch
    return {
        section: {name: value for name, value in entries.items() if name not in getattr(requested, section)}
        for section, entries in (("model", model), ("training", training))
    }


def _vocab_size(tokenizer: str) -> int:
    """Of a tokenizer whose size is not ours to choose. Characters are about as many as bytes."""
    return 257 if tokenizer == "char" else len(load_tokenizer(tokenizer))
