"""Trains a causal language model from a recipe."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoModelForCausalLM

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.tokenizer import for_chat, pad_on_the_left
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.tasks.lm import setup
from modeling_tattention.tasks.lm.data import TextData, fingerprint
from modeling_tattention.tasks.lm.dial import follows_the_dial, seconds_per_step, sized_by_time
from modeling_tattention.tasks.lm.evaluate import (
    check_context_fits,
    hard_limit,
    memory_of,
    reads_any_length,
    score_windows,
    windows_for,
)
from modeling_tattention.tasks.lm.generate import declared_stops
from modeling_tattention.tasks.lm.opening import with_opener
from modeling_tattention.training.compilation import compiled_if_worthwhile
from modeling_tattention.training.loading import context_length_of
from modeling_tattention.training.options import checked_options
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_tokenizer, starting_model, tokenizer_fields
from tattention_runtime.data.text.chat import ChatTemplate
from tattention_runtime.data.text.corpus import Conversations
from tattention_runtime.data.text.encoding import EncodedDocuments, encode_conversations, separator_id, split_documents
from tattention_runtime.data.text.windows import (
    DocumentWindows,
    EvaluationWindows,
    TrainingConversations,
    TrainingWindows,
)
from tattention_runtime.lm_scoring import encode_enough

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 6
VALIDATION_TOKENS = 32_768  # in each check during training; the final score takes the whole validation text
# The windows come in whole batches, so `drop_last` could only drop validation text.
TRAINER_OPTIONS = {"label_names": ["labels"], "dataloader_drop_last": False}


def train_lm(requested: Recipe, output: str | Path, **how: Any) -> dict[str, Any]:
    """Trains, saves model and tokenizer in `output`, and returns the scores on the validation text. See `open_run`."""
    with open_run("lm", requested, output, **how) as run:
        return _train(run, requested)


class _Examples(NamedTuple):
    windows: setup.Windows
    sample: Callable[[int], Any]  # at most so many windows of the validation text
    validation: EncodedDocuments
    options: dict[str, Any]  # Trainer's arguments that follow from them
    summary: str
    stops: set[int]  # the tokens that end a reply


def _train(run: Run, requested: Recipe) -> dict[str, Any]:
    data = TextData(**checked_options("data", run.recipe.data, TextData))
    config: Any = None if run.starting_model else setup.lm_config(run.recipe, data)  # finds a mistake before reading
    train_text, eval_text = data.read(takes_conversations=True)
    run, is_chat = run.on_data(fingerprint(train_text, eval_text)), isinstance(train_text, Conversations)
    if is_chat and not run.recipe.pretrained:
        data = replace(data, context_length=setup.window_length(run.recipe, data, setup.DEFAULT_CHAT_LENGTH))
    is_dialled = follows_the_dial(run, requested)
    if run.starting_model:
        model, tokenizer = starting_model(run, AutoModelForCausalLM, data.tokenizer)
        config = model.config
    else:
        run = sized_by_time(run, requested, data, train_text) if is_dialled else run
        vocab_size = setup.lm_config(run.recipe, data).vocab_size
        tokenizer = new_tokenizer(data.tokenizer, train_text, vocab_size, run.recipe.model)
        fields = (tokenizer_fields if is_chat else setup.text_fields)(tokenizer, run.recipe.model)
        config = setup.lm_config(run.recipe, data, **fields)
        tokenizer.model_max_length = config.max_position_embeddings
    if run.recipe.pretrained:
        length = data.context_length or _fine_tuning_length(run, config, is_chat)
        _suit_the_data(config, run.recipe, length, None if is_chat else separator_id(tokenizer))
    else:
        length = setup.window_length(run.recipe, data)
    check_context_fits(config, length)

    run, opener = with_opener(run, tokenizer)
    tokenizer = for_chat(tokenizer, opener) if is_chat else tokenizer
    pad_on_the_left(tokenizer)
    cut = _conversations if is_chat else _text
    examples = cut(run.args, train_text, eval_text, tokenizer, length, opener, memory_of(config))
    windows, options = examples.windows, {**TRAINER_OPTIONS, **examples.options}
    run = run.planned(len(windows), MAX_DEFAULT_EPOCHS, **options)
    is_timed = run.recipe.training.get("max_time")
    if not run.starting_model and (is_timed or run.may_move):  # a stand-in: the table of n-grams is sized by the steps
        model = TAttentionForCausalLM(setup.lm_config(run.recipe, data, **fields, ngram_length=1))
    if run.may_move:
        run = run.on_faster_device(model, windows, **setup.training_options(model))
    steps = _steps_in_time(run, model, windows) if is_timed else run.steps
    if is_dialled and steps > (enough := run.steps_for(len(windows), MAX_DEFAULT_EPOCHS)):
        message = "the text is too small for that time, so the run ends by step %s; --max-steps sets another limit"
        logger.info(message, f"{enough:,}")
        run, steps = (
            run.amended(training={"max_steps": enough}).planned(len(windows), MAX_DEFAULT_EPOCHS, **options),
            enough,
        )
    if not run.starting_model:
        model = setup.new_model(run.recipe, data, fields, run.args, windows, steps)
    may_choose = not run.resumed and "bf16" not in run.recipe.training
    if may_choose and (bf16 := setup.takes_bf16(model, run.args, windows, steps)) is not None:
        run = run.amended(training={"bf16": bf16}).planned(len(windows), MAX_DEFAULT_EPOCHS, **options)
    if isinstance(model.config, TAttentionConfig):  # `evaluate` and `generate` take the trained context from here
        model.config.max_position_embeddings = max(length, model.config.max_position_embeddings)
        if is_chat:
            tokenizer.model_max_length = model.config.max_position_embeddings
    if examples.stops - (known := declared_stops(model)):
        model.generation_config.eos_token_id = sorted(known | examples.stops)

    validation = examples.sample(max(1, VALIDATION_TOKENS // length))
    trainer = setup.lm_trainer(model, run.recipe.training, run.args, windows, validation, processing_class=tokenizer)
    logger.info(
        "%s: %s; %s weights; %s%s steps on %s",
        *(train_text.name, examples.summary, f"{model.num_parameters():,}"),
        *("about " * (steps < run.steps), f"{steps:,}", run.device.type),
    )
    if not run.starting_model and length < context_length_of(model):
        logger.warning("data.context_length trains only %d of the positions that the model attends to", length)
    # By the whole run, not what is left of it, so that a resumed run computes as an unbroken one does.
    forced = run.recipe.training.get("torch_compile")
    varies = is_chat and forced is None  # in length, from batch to batch
    model = run.train(trainer, tokenizer, None if varies else compiled_if_worthwhile(trainer, steps, forced))
    whole = windows_for(model.config, examples.validation, opener, length)
    scores = score_windows(model, whole, examples.validation.num_bytes)
    return run.report(scores | run.choice_of_model(trainer.state))


def _fine_tuning_length(run: Run, config: Any, is_chat: bool) -> int:
    context = source_limit(config.get_text_config())
    if not is_chat:
        return config.attention_span if reads_any_length(config) else min(setup.DEFAULT_CONTEXT_LENGTH, context)
    may_grow = isinstance(config, TAttentionConfig) and hard_limit(config) > context
    is_named = "max_position_embeddings" in run.recipe.model
    return setup.DEFAULT_CHAT_LENGTH if may_grow and not is_named else min(setup.DEFAULT_CHAT_LENGTH, context)


def _suit_the_data(config: Any, recipe: Recipe, length: int, separator: int | None) -> None:
    """Lets our model's attention span the windows that it is fine-tuned on, and its matches end with a document.

    In a conversation the separator may end each turn, and a reply must still match its prompt.
    """
    if reads_any_length(config) and "sliding_window" not in recipe.model:
        config.sliding_window = max(config.sliding_window, length)
    if memory_of(config) and "separator_token_id" not in recipe.model:
        config.separator_token_id = separator


def _text(
    args: Any, train: Any, held_out: Any, tokenizer: Any, length: int, opener: int | None, memory: int
) -> _Examples:
    tokens = encode_enough(train, tokenizer, opener, at_least=length + 1)
    eval_tokens = encode_enough(held_out, tokenizer, opener, at_least=1)
    windows = TrainingWindows(tokens, length, args.train_batch_size * args.world_size, opener, memory)
    sample = partial(EvaluationWindows, eval_tokens, length, separator_id(tokenizer), opener=opener, memory=memory)
    validation = split_documents(eval_tokens, held_out.num_bytes, separator_id(tokenizer), opener)
    summary = f"{len(tokens):,} tokens to train on, {len(eval_tokens):,} to validate on"
    return _Examples(windows, sample, validation, {}, summary, set())


def _conversations(
    args: Any, train: Any, held_out: Any, tokenizer: Any, length: int, opener: int | None, memory: int
) -> _Examples:
    template = ChatTemplate.of(tokenizer)
    if not template.stops:
        logger.warning("no special token ends a reply in this chat template, so the model may not learn when to stop")
    ours, theirs = (encode_conversations(part, template, separator_id(tokenizer)) for part in (train, held_out))
    windows = TrainingConversations(ours, length, args.train_batch_size * args.world_size, opener, args.seed, memory)
    summary = (
        f"{len(ours.ends):,} conversations to train on, {len(theirs.ends):,} to validate on; "
        f"the assistant has {int(ours.is_target.sum()):,} of {len(ours.tokens):,} tokens"
    )
    sample = partial(DocumentWindows, theirs, length, opener, memory=memory)
    options = {"train_sampling_strategy": "sequential"}
    return _Examples(windows, sample, theirs, options, summary, template.stops)


def _steps_in_time(run: Run, model: Any, windows: setup.Windows) -> int:
    """Estimates how many steps fit in the time limit, by timing one."""
    seconds = seconds_per_step(run, model, setup.first_batch(model.to(run.args.device), run.args, windows))
    return min(run.steps, 1 + int(run.recipe.training["max_time"] / seconds / run.args.gradient_accumulation_steps))
