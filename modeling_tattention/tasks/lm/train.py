"""Trains a causal language model from a recipe."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase, Trainer, default_data_collator

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.text.corpus import Corpus, read_corpus
from modeling_tattention.data.text.tokenizer import separator_id
from modeling_tattention.data.text.windows import EvaluationWindows, TrainingWindows
from modeling_tattention.errors import InputError
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.models.t_attention.modeling import TAttentionForCausalLM
from modeling_tattention.tasks.lm.evaluate import check_context_fits, encode_enough, score
from modeling_tattention.tasks.lm.opening import with_opener
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.compilation import compiled_if_worthwhile
from modeling_tattention.training.loading import context_length_of
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_config, new_tokenizer, starting_model, tokenizer_fields

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 128
DEFAULT_VOCAB_SIZE = 1024
MAX_CHARACTERS = 16_384
MAX_DEFAULT_EPOCHS = 6
DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES = 0.1, 2_000_000
VALIDATION_TOKENS = 32_768  # in each check during training; the final score takes the whole validation text


@dataclass(kw_only=True)
class TextData:
    """The `data` section of an lm recipe."""

    train: str | None = None
    eval: str | None = None
    column: str | None = None
    dataset_config: str | None = None
    eval_config: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    holdout: float | None = None
    tokenizer: str | None = None
    context_length: int | None = None
    bos: bool | None = None  # see opening.py

    def __post_init__(self) -> None:
        if self.context_length is not None and self.context_length < 2:
            raise InputError(f"data.context_length must be at least 2, not {self.context_length}")
        if self.holdout is not None and (self.eval or self.eval_split or self.eval_config):
            raise InputError("data.holdout cannot be used with --eval or --eval-split, which name the validation text")

    def read(self) -> tuple[Corpus, Corpus]:
        """The training and the validation text."""
        corpus = read_corpus(self.train, column=self.column, config_name=self.dataset_config, split=self.train_split)
        if self.eval is None and self.eval_split is None and self.eval_config is None:
            default = min(DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES / corpus.num_bytes)
            return corpus.split(default if self.holdout is None else self.holdout)
        source = self.eval or self.train
        config_name = self.eval_config or (self.dataset_config if source == self.train else None)
        validation = read_corpus(source, column=self.column, config_name=config_name, split=self.eval_split)
        if validation.fingerprint() == corpus.fingerprint():
            logger.warning("the validation text is the training text, so its scores say nothing about new text")
        return corpus, validation


def fingerprint(train_text: Corpus, eval_text: Corpus) -> str:
    return f"{train_text.fingerprint()[:32]}-{eval_text.fingerprint()[:32]}"


def train_lm(requested: Recipe, output: str | Path, **how: Any) -> dict[str, float]:
    """Trains, saves model and tokenizer in `output`, and returns the scores on the validation text. See `open_run`."""
    with open_run("lm", requested, output, **how) as run:
        return _train(run)


def _train(run: Run) -> dict[str, float]:
    data = TextData(**checked_options("data", run.recipe.data, TextData))
    if not run.starting_model:
        _new_config(run.recipe, data)  # finds a mistake before the text is read
    train_text, eval_text = data.read()
    run = run.on_data(fingerprint(train_text, eval_text))
    model, tokenizer, length = _model(run, data, train_text)
    run, opener = with_opener(run, tokenizer)
    train_tokens = encode_enough(train_text, tokenizer, opener, at_least=length + 1)
    eval_tokens = encode_enough(eval_text, tokenizer, opener, at_least=1)
    separator = separator_id(tokenizer)
    windows = TrainingWindows(train_tokens, length, run.args.train_batch_size * run.args.world_size, opener)
    run = run.planned(len(windows), MAX_DEFAULT_EPOCHS)
    with reported_as("training"):
        trainer = Trainer(
            model,
            run.args,
            data_collator=default_data_collator,
            train_dataset=windows,
            eval_dataset=EvaluationWindows(eval_tokens, length, separator, max(1, VALIDATION_TOKENS // length), opener),
            processing_class=tokenizer,
            callbacks=[OnEpochBegin(windows.cut_for_epoch)],
        )
    logger.info(
        "%s: %s tokens to train on, %s to validate on; %s weights; %s steps on %s",
        train_text.name,
        *(f"{count:,}" for count in (len(train_tokens), len(eval_tokens), model.num_parameters(), run.steps)),
        run.device.type,
    )
    if not run.starting_model and length < model.config.max_position_embeddings:
        logger.warning("windows of %d tokens will not prepare the model for its max_position_embeddings", length)
    # By the whole run, not what is left of it, so that a resumed run computes as an unbroken one does.
    compiled = compiled_if_worthwhile(trainer, run.steps, length, run.recipe.training.get("torch_compile"))
    model = run.train(trainer, tokenizer, compiled)
    return run.report(score(model, eval_tokens, separator, eval_text.num_bytes, length, opener))


def _model(run: Run, data: TextData, text: Corpus) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, int]:
    """The model to train, its tokenizer, and the length of its windows."""
    if run.starting_model:
        model, tokenizer = starting_model(run, AutoModelForCausalLM, data.tokenizer)
    else:
        tokenizer = new_tokenizer(data.tokenizer, text, _new_config(run.recipe, data).vocab_size, run.recipe.model)
        model = TAttentionForCausalLM(_new_config(run.recipe, data, **tokenizer_fields(tokenizer, run.recipe.model)))
        tokenizer.model_max_length = model.config.max_position_embeddings
    length = data.context_length or min(DEFAULT_CONTEXT_LENGTH, context_length_of(model))
    check_context_fits(model, length)
    if isinstance(model.config, TAttentionConfig):  # `evaluate` and `generate` take the trained context from here
        model.config.max_position_embeddings = max(length, context_length_of(model))
    return model, tokenizer, length


def _new_config(recipe: Recipe, data: TextData, **fields: Any) -> TAttentionConfig:
    defaults = {
        "max_position_embeddings": data.context_length or DEFAULT_CONTEXT_LENGTH,
        "vocab_size": MAX_CHARACTERS if data.tokenizer == "char" else DEFAULT_VOCAB_SIZE,
    }
    return new_config(TAttentionConfig, recipe, defaults, fields)
