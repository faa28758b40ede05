"""Trains a translation model from a recipe."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.pair_batches import BatchedPairs, StreamedPairs, encode_pairs
from modeling_tattention.data.tokenizer import end_every_text
from modeling_tattention.models.wiener.configuration import WienerConfig
from modeling_tattention.models.wiener.modeling import WienerSeq2Seq
from modeling_tattention.models.wiener.pipeline import apply_prefix, target_limit
from modeling_tattention.models.wiener.prefix import set_prefix
from modeling_tattention.tasks.translation.data import TrainingPairs, TranslationData, check_vocabulary
from modeling_tattention.tasks.translation.defaults import in_faster_precision, with_defaults_for
from modeling_tattention.tasks.translation.predict import score_translation, search_batch
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.loading import context_length_of
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_config, new_tokenizer, starting_model, tokenizer_fields
from modeling_tattention.training.stopping import UNLIMITED_STEPS
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 20
DEFAULT_BEAMS = 4


def train_translation(requested: Recipe, output: str | Path, **how: Any) -> dict[str, Any]:
    """Trains, saves model and tokenizer in `output`, and returns BLEU and chrF on the validation pairs."""
    with open_run("translation", requested, output, arguments_class=Seq2SeqTrainingArguments, **how) as run:
        return _train(run)


def _train(run: Run) -> dict[str, Any]:
    data = TranslationData(**checked_options("data", run.recipe.data, TranslationData))
    options = _trainer_options(run, data)
    config = None if run.starting_model else new_config(WienerConfig, run.recipe, {}, {})
    pairs = data.read()
    run = run.on_data(pairs.fingerprint())
    model, tokenizer = _existing_model(run, data) if config is None else _new_model(run.recipe, config, data, pairs)
    run = with_defaults_for(model, run)

    prefix = apply_prefix(model, tokenizer, data.prefix)
    if data.prefix is not None:
        set_prefix(model.config, tokenizer, data.prefix)

    args: Any = run.args
    generation = model.generation_config
    tokenizer.model_max_length = context_length_of(model)
    limit = min(data.max_length, tokenizer.model_max_length, target_limit(model.config))  # on either side of a pair
    generation.max_length = max(generation.max_length or 0, 1 + limit)  # a bare `generate` would stop at 20 tokens
    generation.num_beams = args.generation_num_beams or generation.num_beams
    if run.recipe.pretrained:  # a published model's settings may rule out the search that scores it at the end
        search_batch(model, tokenizer, torch.tensor([tokenizer.encode("a")]), generation.num_beams)

    check_vocabulary(tokenizer, pairs)
    encode = partial(encode_pairs, pairs.text.name, tokenizer=tokenizer, limit=limit, prefix=prefix)
    seed = args.seed if args.data_seed is None else args.data_seed
    train_set: Any = StreamedPairs(data.open_train, pairs.held_out, encode, args.train_batch_size, seed)
    callbacks: list[Any] = []
    if not data.streaming:
        train_set = BatchedPairs(_not_empty(encode(pairs.train), "training", limit), args.train_batch_size, seed)
        callbacks.append(OnEpochBegin(train_set.order_for_epoch))
    validation = _not_empty(
        encode_pairs("validation loss", pairs.validation, tokenizer, limit, prefix), "validation", limit
    )
    run = run.planned(None if data.streaming else len(train_set), MAX_DEFAULT_EPOCHS, **options)
    collator = DataCollatorForSeq2Seq(tokenizer, _without_weights(model) if args.dataloader_num_workers else model)
    run = in_faster_precision(model, run.on_faster_device(model, validation), collator, validation)
    with reported_as("training"):
        trainer = Seq2SeqTrainer(
            model,
            run.args,
            data_collator=collator,
            train_dataset=train_set,
            eval_dataset=sorted(validation, key=lambda example: len(example["labels"])),  # type: ignore[arg-type]
            processing_class=tokenizer,
            callbacks=callbacks,
        )
    logger.info(
        "%s: %s pairs to train on, %s to validate on; %s weights; %s on %s",
        pairs.text.name,
        "a stream of" if data.streaming else f"{len(train_set.examples):,}",
        *(f"{count:,}" for count in (len(validation), model.num_parameters())),
        f"{run.recipe.training['max_time']:g} s" if run.steps == UNLIMITED_STEPS else f"{run.steps:,} steps",
        run.device.type,
    )
    scores = score_translation(run.train(trainer, tokenizer), tokenizer, pairs.validation, refuse=False)
    return run.report(scores | run.choice_of_model(trainer.state))


def _new_model(
    recipe: Recipe, config: WienerConfig, data: TranslationData, pairs: TrainingPairs
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Trains or loads the tokenizer, and builds the model around it. `config` gives the vocabulary size to aim at."""
    both_sides = Corpus.from_texts(pairs.text.name, (side for pair in pairs.train for side in pair))
    tokenizer = end_every_text(new_tokenizer(data.tokenizer, both_sides, config.vocab_size, recipe.model))
    start = {"decoder_start_token_id": tokenizer.pad_token_id}
    model = WienerSeq2Seq(new_config(WienerConfig, recipe, start, tokenizer_fields(tokenizer, recipe.model)))
    model.generation_config.num_beams = DEFAULT_BEAMS
    return model, tokenizer


def _existing_model(run: Run, data: TranslationData) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    for name in run.recipe.model if run.checkpoint is None else ():
        if name.endswith("_token_id"):
            raise InputError(f"model.{name} cannot be changed with --model, which was trained with its own")
    model, tokenizer = starting_model(run, AutoModelForSeq2SeqLM, data.tokenizer)
    if tokenizer.eos_token_id not in tokenizer(text_target="a")["input_ids"]:  # the model would unlearn to stop
        tokenizer = end_every_text(tokenizer)
    return model, tokenizer


def _trainer_options(run: Run, data: TranslationData) -> dict[str, Any]:
    args: Any = run.args
    options: dict[str, Any] = {"dataloader_drop_last": False}  # it could only drop validation pairs
    if args.train_sampling_strategy != "sequential":
        raise InputError("training.train_sampling_strategy must be sequential: pairs are already shuffled by batch")
    if data.streaming and args.dataloader_num_workers > 1:
        raise InputError("training.dataloader_num_workers must be 0 or 1 for a stream, or each would repeat it")
    if data.streaming:  # batches of different lengths cannot be joined on one rank and then handed out
        options["accelerator_config"] = args.accelerator_config.to_dict() | {"dispatch_batches": False}
    if run.recipe.training.get("torch_compile"):  # never by default, since every batch has another shape
        options["torch_compile_backend"] = args.torch_compile_backend or "inductor"
    return options


def _without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """The collator only asks the model to shift labels. One that is training in 16 bits cannot be sent to a worker."""
    with torch.device("meta"):
        return type(model)(model.config)


def _not_empty(examples: list, purpose: str, limit: int) -> list:
    if not examples:
        raise InputError(f"no {purpose} pair has text on both sides within {limit} tokens (data.max_length)")
    return examples
