"""Trains a causal language model from a recipe."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, default_data_collator, set_seed

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.configuration.recipe import Recipe, load_preset
from modeling_tattention.data.corpus import Corpus, read_corpus
from modeling_tattention.data.tokenizer import encode_corpus, load_tokenizer, separator_id, train_tokenizer
from modeling_tattention.data.windows import EvaluationWindows, TrainingWindows
from modeling_tattention.errors import InputError
from modeling_tattention.tasks.callbacks import OnEpochBegin
from modeling_tattention.tasks.compilation import compiled_if_worthwhile
from modeling_tattention.tasks.lm_evaluation import check_context_fits, score
from modeling_tattention.tasks.loading import context_length_of, load_language_model
from modeling_tattention.tasks.options import checked_options, reported_as
from modeling_tattention.tasks.run_folder import METRICS_FILE, RunFolder
from modeling_tattention.tasks.training import (
    complete_recipe,
    fit_schedule,
    run_trainer,
    steps_per_epoch,
    training_arguments,
)

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 128
DEFAULT_VOCAB_SIZE = 1024
MAX_CHARACTERS = 16_384
MIN_DEFAULT_STEPS, MAX_DEFAULT_EPOCHS = 50, 6  # with more passes over a small text, the model only learns it by heart
DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES = 0.1, 2_000_000
VALIDATION_TOKENS = 32_768  # in each check during training; the final score takes the whole validation text


@dataclass(kw_only=True)
class TextData:
    """The `data` section of an lm recipe."""

    train: str | None = None
    eval: str | None = None
    column: str | None = None
    dataset_config: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    holdout: float | None = None
    tokenizer: str | None = None
    context_length: int | None = None

    def __post_init__(self) -> None:
        if self.context_length is not None and self.context_length < 2:
            raise InputError(f"data.context_length must be at least 2, not {self.context_length}")

    def read(self) -> tuple[Corpus, Corpus]:
        """The training and the validation text."""
        corpus = read_corpus(self.train, column=self.column, config_name=self.dataset_config, split=self.train_split)
        if self.eval is None and self.eval_split is None:
            default = min(DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES / corpus.num_bytes)
            return corpus.split(default if self.holdout is None else self.holdout)
        source = self.eval or self.train
        config_name = self.dataset_config if source == self.train else None
        validation = read_corpus(source, column=self.column, config_name=config_name, split=self.eval_split)
        if validation.fingerprint() == corpus.fingerprint():
            logger.warning("the validation text is the training text, so its scores say nothing about new text")
        return corpus, validation


def train_lm(requested: Recipe, output: str | Path, resume: bool = False, overwrite: bool = False) -> dict[str, float]:
    """Trains, saves model and tokenizer in `output`, and returns the scores on the validation text."""
    # 1. Everything that can be refused is checked before anything is written.
    folder = RunFolder(output)
    checkpoint, done_steps, resumed = (*folder.last_checkpoint(), folder.saved_recipe()) if resume else (None, 0, None)
    if not (resume or overwrite):
        folder.refuse_if_used()
    recipe = complete_recipe("lm", requested, resumed)
    data = TextData(**checked_options("data", recipe.data, TextData))
    args = training_arguments(recipe.training, folder)
    config = None if checkpoint or recipe.pretrained else _new_config(recipe, data)
    train_text, eval_text = data.read()
    recipe.data_fingerprint = f"{train_text.fingerprint()[:32]}-{eval_text.fingerprint()[:32]}"

    set_seed(args.seed)
    if config is not None:
        model, tokenizer = _new_model(config, recipe, data, train_text)
    elif resumed is not None:
        _check_same_run(recipe, resumed)
        model, tokenizer = load_language_model(str(checkpoint)), load_tokenizer(str(checkpoint))
    else:
        model, tokenizer = _pretrained_model(recipe, data)
    length = data.context_length or min(DEFAULT_CONTEXT_LENGTH, context_length_of(model))
    check_context_fits(model, length)

    train_tokens, eval_tokens = encode_corpus(train_text, tokenizer), encode_corpus(eval_text, tokenizer)
    if len(train_tokens) - 2 <= length:
        raise InputError(
            f"{train_text.name}: too short: its training part has {len(train_tokens) - 2} tokens, and one window "
            f"needs {length + 1}; add text or lower data.context_length"
        )
    separator = separator_id(tokenizer)
    windows = TrainingWindows(train_tokens, length, args.train_batch_size * args.world_size)
    if not resume and not {"max_steps", "num_train_epochs"} & requested.training.keys():
        enough = max(MIN_DEFAULT_STEPS, MAX_DEFAULT_EPOCHS * steps_per_epoch(args, len(windows)))
        args.max_steps = recipe.training["max_steps"] = min(args.max_steps, enough)
    steps = fit_schedule(args, len(windows))
    with reported_as("training"):
        trainer = Trainer(
            model,
            args,
            data_collator=default_data_collator,
            train_dataset=windows,
            eval_dataset=EvaluationWindows(eval_tokens, length, separator, max(1, VALIDATION_TOKENS // length)),
            processing_class=tokenizer,
            callbacks=[OnEpochBegin(windows.cut_for_epoch)],
        )

    # 2. Train. Trainer would take one step more from a checkpoint that is already at the end.
    logger.info(
        "%s: %s tokens to train on, %s to validate on; %s weights; %s steps on %s",
        train_text.name,
        *(f"{count:,}" for count in (len(train_tokens), len(eval_tokens), model.num_parameters(), steps)),
        args.device.type,
    )
    if trainer.is_world_process_zero():
        folder.begin(recipe, after_step=done_steps)
    if done_steps < steps:
        with compiled_if_worthwhile(trainer, steps, length, recipe.training.get("torch_compile")):
            run_trainer(trainer, folder, checkpoint)
    else:
        logger.info("the run is already at step %d; raise --max-steps to train on", done_steps)

    # 3. Save, then score.
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    model.config.use_cache = model.generation_config.use_cache = True  # Trainer switched it off
    if trainer.is_world_process_zero():
        folder.save_model(model, tokenizer)
        logger.info("saved the model in %s", folder.path)
    metrics = score(model, eval_tokens, separator, eval_text.num_bytes, length)
    if trainer.is_world_process_zero():
        (folder.path / METRICS_FILE).write_text(json.dumps(metrics, indent=2) + "\n")
    return metrics


def _new_config(recipe: Recipe, data: TextData) -> TAttentionConfig:
    options = (load_preset(recipe.preset) if recipe.preset else {}) | recipe.model
    options.setdefault("max_position_embeddings", data.context_length or DEFAULT_CONTEXT_LENGTH)
    options.setdefault("vocab_size", MAX_CHARACTERS if data.tokenizer == "char" else DEFAULT_VOCAB_SIZE)
    with reported_as("model"):
        return TAttentionConfig(**checked_options("model", options, TAttentionConfig))


def _new_model(
    config: TAttentionConfig, recipe: Recipe, data: TextData, text: Corpus
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if data.tokenizer in (None, "bpe", "char"):
        tokenizer = train_tokenizer(text, "char" if data.tokenizer == "char" else "bpe", config.vocab_size)
        config.vocab_size = _rows_for(tokenizer)
    else:
        tokenizer = load_tokenizer(data.tokenizer)
        if recipe.model.get("vocab_size", _rows_for(tokenizer)) != _rows_for(tokenizer):
            raise InputError(
                f"model.vocab_size is {config.vocab_size}, but {data.tokenizer} has {len(tokenizer)} tokens"
            )
        config.vocab_size = _rows_for(tokenizer)
    config.bos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
    config.eos_token_id = separator_id(tokenizer)
    return TAttentionForCausalLM(config), tokenizer


def _pretrained_model(recipe: Recipe, data: TextData) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    assert recipe.pretrained is not None
    if data.tokenizer in ("bpe", "char"):
        raise InputError(f"--model keeps its own tokenizer, so a new {data.tokenizer} tokenizer cannot be trained")
    # In fp32, since small updates vanish in 16-bit weights.
    model = load_language_model(recipe.pretrained, recipe.model, dtype=torch.float32)
    tokenizer = load_tokenizer(data.tokenizer or recipe.pretrained)
    if _rows_for(tokenizer) > model.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {model.config.vocab_size}")
    return model, tokenizer


def _rows_for(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _check_same_run(recipe: Recipe, resumed: Recipe) -> None:
    """Training options may change on resuming; the model and the text may not."""

    def fixed(run: Recipe) -> dict[str, object]:
        return {
            "the text": run.data_fingerprint,
            "the preset": run.preset,
            "--model": run.pretrained,
            **{f"data.{name}": run.data.get(name) for name in ("tokenizer", "context_length")},
            **{f"model.{name}": run.model.get(name) for name in recipe.model},
        }

    for name, value in fixed(recipe).items():
        if value != fixed(resumed)[name]:
            raise InputError(f"cannot resume: {name} is not what the run began with; use --model for a new run from it")
