"""Trains a causal language model from a recipe."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.text.tokenizer import separator_id
from modeling_tattention.data.text.windows import EvaluationWindows, TrainingWindows
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData, fingerprint
from modeling_tattention.tasks.lm.evaluate import check_context_fits, encode_enough, score
from modeling_tattention.tasks.lm.opening import with_opener
from modeling_tattention.training.compilation import compiled_if_worthwhile
from modeling_tattention.training.loading import context_length_of
from modeling_tattention.training.options import checked_options
from modeling_tattention.training.precision import try_step
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_tokenizer, starting_model, tokenizer_fields

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 6
VALIDATION_TOKENS = 32_768  # in each check during training; the final score takes the whole validation text
STEP_OVER_PASSES = 1.3  # the time of a step with its optimizer and its share of validation, over that of its two passes


def train_lm(requested: Recipe, output: str | Path, **how: Any) -> dict[str, Any]:
    """Trains, saves model and tokenizer in `output`, and returns the scores on the validation text. See `open_run`."""
    with open_run("lm", requested, output, **how) as run:
        return _train(run)


def _train(run: Run) -> dict[str, Any]:
    data = TextData(**checked_options("data", run.recipe.data, TextData))
    config = None if run.starting_model else setup.lm_config(run.recipe, data)  # finds a mistake before text is read
    train_text, eval_text = data.read(run.recipe.format_version)
    run = run.on_data(fingerprint(train_text, eval_text))
    if config is None:
        model, tokenizer = starting_model(run, AutoModelForCausalLM, data.tokenizer)
    else:
        tokenizer = new_tokenizer(data.tokenizer, train_text, config.vocab_size, run.recipe.model)
        fields = tokenizer_fields(tokenizer, run.recipe.model)
        model = TAttentionForCausalLM(setup.lm_config(run.recipe, data, **fields, ngram_length=1))  # until the plan
        tokenizer.model_max_length = model.config.max_position_embeddings
    length = data.context_length or min(setup.DEFAULT_CONTEXT_LENGTH, context_length_of(model))
    check_context_fits(model, length)

    run, opener = with_opener(run, tokenizer)
    train_tokens = encode_enough(train_text, tokenizer, opener, at_least=length + 1)
    eval_tokens = encode_enough(eval_text, tokenizer, opener, at_least=1)
    separator = separator_id(tokenizer)
    windows = TrainingWindows(train_tokens, length, run.args.train_batch_size * run.args.world_size, opener)
    run = run.planned(len(windows), MAX_DEFAULT_EPOCHS, label_names=["labels"])
    steps = _expected_steps(run, model, windows)
    if config is not None:
        model = setup.new_model(run.recipe, data, fields, run.args, windows, steps)
    may_choose = run.resumed is None and run.requested.format_version != 1 and "bf16" not in run.recipe.training
    if may_choose and (bf16 := setup.takes_bf16(model, run.args, windows, steps)) is not None:
        run = run.amended(training={"bf16": bf16}).planned(len(windows), MAX_DEFAULT_EPOCHS, label_names=["labels"])
    if isinstance(model.config, TAttentionConfig):  # `evaluate` and `generate` take the trained context from here
        model.config.max_position_embeddings = max(length, context_length_of(model))

    validation = EvaluationWindows(eval_tokens, length, separator, max(1, VALIDATION_TOKENS // length), opener)
    trainer = setup.lm_trainer(model, run.recipe.training, run.args, windows, validation, processing_class=tokenizer)
    logger.info(
        "%s: %s tokens to train on, %s to validate on; %s weights; %s%s steps on %s",
        train_text.name,
        *(f"{count:,}" for count in (len(train_tokens), len(eval_tokens), model.num_parameters())),
        *("about " * (steps < run.steps), f"{steps:,}", run.device.type),
    )
    if not run.starting_model and length < model.config.max_position_embeddings:
        logger.warning("windows of %d tokens will not prepare the model for its max_position_embeddings", length)
    # By the whole run, not what is left of it, so that a resumed run computes as an unbroken one does.
    model = run.train(
        trainer, tokenizer, compiled_if_worthwhile(trainer, steps, run.recipe.training.get("torch_compile"))
    )
    scores = score(model, eval_tokens, separator, eval_text.num_bytes, length, opener)
    return run.report(scores | run.choice_of_model(trainer.state))


def _expected_steps(run: Run, model: Any, windows: TrainingWindows) -> int:
    """Under a time limit, by trying a step."""
    if not (limit := run.recipe.training.get("max_time")):
        return run.steps
    seconds = try_step(model.to(run.args.device), setup.first_batch(model, run.args, windows))[0]
    if run.args.world_size > 1:  # the ranks must agree
        torch.distributed.broadcast(agreed := torch.tensor(seconds, device=run.args.device), src=0)
        seconds = float(agreed)
    return min(run.steps, 1 + int(limit / (seconds * STEP_OVER_PASSES * run.args.gradient_accumulation_steps)))
