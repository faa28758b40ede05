"""Trains a translation model from a recipe."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from modeling_tattention import WienerConfig, WienerSeq2Seq
from modeling_tattention.configuration.recipe import Recipe, load_preset
from modeling_tattention.data.parallel.batches import BatchedPairs, StreamedPairs, encode_pairs
from modeling_tattention.data.text.corpus import Corpus
from modeling_tattention.data.text.tokenizer import end_every_text
from modeling_tattention.errors import InputError
from modeling_tattention.models.wiener.pipeline import source_limit
from modeling_tattention.tasks.translation.data import TrainingPairs, TranslationData
from modeling_tattention.tasks.translation.predict import score_translation
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run
from modeling_tattention.training.starting_point import starting_model, tokenizer_for

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 20
DEFAULT_BEAMS = 4


def train_translation(
    requested: Recipe, output: str | Path, resume: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Trains, saves model and tokenizer in `output`, and returns BLEU and chrF on the validation pairs."""
    run = Run("translation", requested, output, resume, overwrite, Seq2SeqTrainingArguments)
    recipe, args = run.recipe, run.args
    data = TranslationData(**checked_options("data", recipe.data, TranslationData))
    config = None if run.starting_model else _new_config(recipe)
    pairs = data.read()
    run.record_data(pairs.fingerprint())
    if config is None:
        model, tokenizer = _existing_model(run, data)
    else:
        model, tokenizer = _new_model(config, recipe, data, pairs)
    _fit_arguments(run, requested, model, data)

    data.max_length = _settle_lengths(model, tokenizer, data)
    encode = partial(encode_pairs, pairs.text.name, tokenizer=tokenizer, limit=data.max_length)
    seed = args.seed if args.data_seed is None else args.data_seed
    train_set: Any = StreamedPairs(pairs.one_pass, encode, args.train_batch_size, seed)
    callbacks: list[Any] = []
    if not data.streaming:
        train_set = BatchedPairs(_not_empty(encode(pairs.train), "training", data), args.train_batch_size, seed)
        callbacks.append(OnEpochBegin(train_set.order_for_epoch))
    validation = _not_empty(
        encode_pairs("validation", pairs.validation, tokenizer, data.max_length), "validation", data
    )
    steps = run.plan(None if data.streaming else len(train_set), MAX_DEFAULT_EPOCHS)
    with reported_as("training"):
        trainer = Seq2SeqTrainer(
            model,
            args,
            data_collator=DataCollatorForSeq2Seq(tokenizer, model),
            train_dataset=train_set,
            eval_dataset=sorted(validation, key=lambda example: len(example["labels"])),  # type: ignore[arg-type]
            processing_class=tokenizer,
            callbacks=callbacks,
        )
    logger.info(
        "%s: %s pairs to train on, %s to validate on; %s weights; %s steps on %s",
        pairs.text.name,
        "a stream of" if data.streaming else f"{len(train_set.examples):,}",
        *(f"{count:,}" for count in (len(validation), model.num_parameters(), steps)),
        args.device.type,
    )
    metrics = score_translation(run.train(trainer, tokenizer), tokenizer, pairs.validation, skip_long=True)
    run.save_metrics(metrics)
    return metrics


def _new_config(recipe: Recipe) -> WienerConfig:
    options = (load_preset(recipe.preset, WienerConfig.model_type) if recipe.preset else {}) | recipe.model
    with reported_as("model"):
        return WienerConfig(**checked_options("model", options, WienerConfig))


def _new_model(
    config: WienerConfig, recipe: Recipe, data: TranslationData, pairs: TrainingPairs
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    both_sides = Corpus.from_texts(pairs.text.name, (side for pair in pairs.train for side in pair))
    tokenizer = end_every_text(tokenizer_for(config, recipe, data.tokenizer, both_sides))
    config.pad_token_id = tokenizer.pad_token_id
    config.decoder_start_token_id = recipe.model.get("decoder_start_token_id", tokenizer.pad_token_id)
    with reported_as("model"):
        model = WienerSeq2Seq(config)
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


def _settle_lengths(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: TranslationData) -> int:
    """The most tokens on either side of a training pair."""
    tokenizer.model_max_length = source_limit(model.config)
    limit = min(data.max_length, tokenizer.model_max_length)
    # A bare `generate` would stop at 20 tokens.
    model.generation_config.max_length = max(model.generation_config.max_length or 0, 1 + limit)
    return limit


def _fit_arguments(run: Run, requested: Recipe, model: PreTrainedModel, data: TranslationData) -> None:
    args: Any = run.args
    if getattr(model.config, "objective", "cross_entropy") != "cross_entropy":
        # With label smoothing, Trainer keeps the labels from the model and computes cross-entropy by itself.
        if requested.training.get("label_smoothing_factor"):
            raise InputError(f"training.label_smoothing_factor would replace the objective {model.config.objective!r}")
        args.label_smoothing_factor = run.recipe.training["label_smoothing_factor"] = 0.0
    if args.train_sampling_strategy != "sequential":
        raise InputError("training.train_sampling_strategy must be sequential: pairs are already shuffled by batch")
    if data.streaming and args.dataloader_num_workers > 1:
        raise InputError("training.dataloader_num_workers must be 0 or 1 for a stream, or each would repeat it")
    if data.streaming:  # batches of different lengths cannot be joined on one rank and then handed out
        args.accelerator_config.dispatch_batches = False
    if args.generation_num_beams is not None:
        model.generation_config.num_beams = args.generation_num_beams
    if run.recipe.training.get("torch_compile"):  # never by default, since every batch has another shape
        args.torch_compile, args.torch_compile_backend = True, args.torch_compile_backend or "inductor"


def _not_empty(examples: list, purpose: str, data: TranslationData) -> list:
    if not examples:
        raise InputError(f"no {purpose} pair has text on both sides within {data.max_length} tokens (data.max_length)")
    return examples
