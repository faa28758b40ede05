"""Trains a reservoir classifier from a recipe: in closed form, or with the stock Trainer."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from transformers import Trainer

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor, pad_sequences
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.balance import class_weights, weighted_loss
from modeling_tattention.tasks.classification.batches import predict_logits
from modeling_tattention.tasks.classification.classifier import (
    Classifier,
    encode_inputs,
    label_set_for,
    refuse_output_per_step,
)
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.classification.finetune import finetune_on_texts
from modeling_tattention.tasks.classification.readout import ReadoutFit, fit_readout
from modeling_tattention.tasks.classification.sizing import fit_reservoir, gradient_config, label_fields
from modeling_tattention.tasks.classification.statistics import fit_input_statistics
from modeling_tattention.training.folder import Preprocessor
from modeling_tattention.training.loading import load_config, model_kind
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_tokenizer, tokenizer_fields
from tattention_runtime.classification.labeller import reads_text, score_logits
from tattention_runtime.classification.windows import Windows, chosen_windowing, cut_windows
from tattention_runtime.data.series.examples import Examples, Expected
from tattention_runtime.data.series.labels import REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 60
DEFAULT_VOCAB_SIZE = 8000
RIDGE_OPTIONS = ("seed", "use_cpu")  # all of `training` that has a meaning without Trainer
FROM_THE_DATA = ("id2label", "label2id", "pad_token_id", "window_length", "window_stride")
FOLDS, ENOUGH_SCORED = 4, 4000  # of windows


def train_classifier(requested: Recipe, output: str | Path, resume: bool = False, **how: Any) -> dict[str, Any]:
    """Trains, saves the model in `output`, and returns its scores on validation data or by leave-one-out."""
    with open_run("classifier", _with_method(requested, resume), output, resume, **how) as run:
        config = load_config(run.starting_model) if run.starting_model else None
        return _train(run) if config is None or model_kind(config) == "reservoir" else finetune_on_texts(run, config)


def _train(run: Run) -> dict[str, Any]:
    recipe = run.recipe
    data = ClassificationData(**checked_options("data", recipe.data, ClassificationData))
    settings = _checked_settings(recipe)
    start = Classifier.load(run.starting_model, None if run.checkpoint else settings) if run.starting_model else None
    windowing = chosen_windowing(data.window, data.stride, start.model.config if start else None)
    expected = start.expects() if start else Expected(is_regression=settings.get("problem_type") == REGRESSION)
    # Other labels are welcome: they get a new readout.
    expected = replace(expected, labels=expected.labels if run.checkpoint else (), per_step=windowing is not None)

    def cut(read: Examples) -> Examples:
        return cut_windows(read, windowing, True, expected.is_regression) if windowing else read

    whole = data.read_train(expected)
    run, examples = run.on_data(whole.fingerprint(), "the data"), cut(whole)
    label_set = label_set_for(examples, settings.get("problem_type"), start.labels if start else None)
    labels, scored_on = label_set.encode(examples), "validation data"
    if (validation := data.read_eval(_like(examples, label_set, expected))) is not None:
        validation = cut(validation)
    elif split := data.split(examples, labels):
        kept, held, scored_on = split
        validation, examples, labels = examples.select(held), examples.select(kept), labels[kept]
    validation_labels = None if validation is None else label_set.encode(validation)
    if len(examples) < 2:
        raise InputError(f"{examples.where(0)}: the only example; at least two are needed")
    if data.tokenizer is not None and (start or not examples.is_text):
        raise InputError("--tokenizer is only for a new model of text")
    needs_folds = isinstance(examples, Windows) and validation is None and data.method == "ridge"
    folds = cast(Windows, examples).folds(labels, FOLDS) if needs_folds else None

    seen = examples.select(examples.disjoint()) if isinstance(examples, Windows) else examples
    preprocessor, fields = (start.preprocessor, {}) if start else _new_preprocessor(seen, settings, data.tokenizer)
    inputs = encode_inputs(preprocessor, examples)
    if examples.roles:
        logger.info("%s: %s", examples.name, examples.roles)
    logger.info("%s: %s", examples.name, _summary(examples, inputs, label_set, validation))
    if examples.is_text and data.method == "ridge" and start is None:
        logger.warning("the closed form leaves the embeddings random; on text, --method gradient is far more accurate")
    weights = class_weights(data.class_weight, labels, label_set)

    def fitted(chosen: np.ndarray) -> tuple[Any, ReadoutFit | None]:
        options: dict[str, Any] = {} if weights is None else {"sample_weight": weights[labels[chosen]]}
        if isinstance(examples, Windows):
            options["disjoint"] = examples.select(chosen).disjoint()
        some = [inputs[index] for index in chosen], labels[chosen]
        with reported_as("model"):
            return _model(run, data.method, start, settings | fields, *some, label_set, options)

    model, fit = fitted(np.arange(len(inputs)))
    classifier = Classifier(model, preprocessor)
    if not run.checkpoint:
        classifier.remember(examples.layout)
        model.config.window_length, model.config.window_stride = windowing or (None, None)

    if fit is not None:
        used = {name: value for name, value in recipe.training.items() if name in RIDGE_OPTIONS}
        run = replace(run, recipe=replace(run.recipe, training=used))
        run.save_without_trainer(model, preprocessor)
    else:
        rows = partial(_rows, model.main_input_name)
        held_out = None if validation is None else rows(encode_inputs(preprocessor, validation), validation_labels)
        run = run.planned(len(inputs), MAX_DEFAULT_EPOCHS, **({"eval_strategy": "no"} if held_out is None else {}))
        classifier.model = _descend(run, classifier, rows(inputs, labels), held_out, weights)

    logits: Any
    if validation is not None and validation_labels is not None:
        logits, labels = classifier.logits(validation), validation_labels
    elif folds is not None:
        logits, scored = _cross_validated(fitted, inputs, folds[1])
        labels, scored_on = labels[scored], folds[0]
    elif fit is not None:
        logits, labels, scored_on = fit.logits, fit.labels.numpy(), "leave-one-out"
    else:
        logits, scored_on = classifier.logits(examples), "training data"
    return run.report(score_logits(logits, labels, label_set) | {"scored_on": scored_on})


def _cross_validated(
    fitted: Callable[[np.ndarray], tuple[Any, Any]],
    inputs: list[np.ndarray],
    folds: list[tuple[np.ndarray, np.ndarray]],
) -> tuple[torch.Tensor, list[int]]:
    """Logits from models that were fitted without the inputs that they score, and the indices of those."""
    logits: list[torch.Tensor] = []
    scored: list[int] = []
    for kept, held in folds:
        if len(scored) < ENOUGH_SCORED:
            logger.info("scoring %s windows with a model fitted on %s others", f"{len(held):,}", f"{len(kept):,}")
            logits.append(predict_logits(fitted(kept)[0], [inputs[index] for index in held]))
            scored += held.tolist()
    return torch.cat(logits), scored


def _with_method(requested: Recipe, resume: bool) -> Recipe:
    """Asking for steps or a learning rate is asking for gradient descent."""
    for_trainer = [name for name in requested.training if name not in RIDGE_OPTIONS]
    if requested.preset:
        raise InputError("a classifier has no presets: it is sized to the data, or by --set model.num_units=N")
    if requested.data.get("method") == "ridge" and (for_trainer or resume):
        unused = "--resume" if resume else f"training.{for_trainer[0]}"
        raise InputError(f"{unused} has no use with --method ridge, which takes no steps; use --method gradient")
    if for_trainer and "method" not in requested.data:
        return requested.overridden_by(Recipe(data={"method": "gradient"}))
    return requested


def _checked_settings(recipe: Recipe) -> dict[str, Any]:
    settings = checked_options("model", recipe.model, ReservoirAttentionConfig)
    for name in settings.keys() & FROM_THE_DATA:
        raise InputError(f"model.{name} comes from the data, and cannot be set")
    if recipe.pretrained and "wiring_seed" in settings:
        raise InputError("model.wiring_seed cannot be changed with --model, whose wiring is saved")
    refuse_output_per_step(settings.get("output_per_step", False))
    return settings


def _like(examples: Examples, label_set: LabelSet, expected: Expected) -> Expected:
    return replace(
        expected,
        is_text=examples.is_text,
        channels=None if examples.is_text else examples.inputs[0].shape[1],
        channel_names=expected.channel_names or examples.channel_names,
        labels=label_set.names,
        layout=examples.layout,
        is_regression=label_set.problem_type == REGRESSION,
    )


def _new_preprocessor(
    examples: Examples, settings: dict[str, Any], choice: str | None
) -> tuple[Preprocessor, dict[str, Any]]:
    """With the config fields that follow from it."""
    if examples.is_text:
        text = Corpus.from_texts(examples.name, examples.inputs)
        tokenizer = new_tokenizer(choice, text, settings.get("vocab_size") or DEFAULT_VOCAB_SIZE, settings)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, tokenizer_fields(tokenizer, settings) | {"eos_token_id": tokenizer.eos_token_id}
    extractor = ReservoirAttentionFeatureExtractor.from_series(examples.inputs, examples.channel_names)
    if settings.get("input_size", extractor.feature_size) != extractor.feature_size or "vocab_size" in settings:
        raise InputError(
            f"{examples.name}: has {extractor.feature_size} channel(s); leave out model.input_size and model.vocab_size"
        )
    return extractor, {"input_size": extractor.feature_size}


def _summary(examples: Examples, inputs: list[np.ndarray], label_set: LabelSet, validation: Examples | None) -> str:
    shortest, longest = min(map(len, inputs)), max(map(len, inputs))
    length = f"{shortest:,}" + (f" to {longest:,}" if longest > shortest else "")
    if examples.is_text:
        parts = [f"{len(inputs):,} texts of {length} tokens"]
    else:
        names = f" ({', '.join(examples.channel_names[:20])})" if examples.channel_names else ""
        kind = "windows" if isinstance(examples, Windows) else "series"
        parts = [f"{len(inputs):,} {kind} of {length} steps", f"{inputs[0].shape[1]} channel(s){names}"]
        if missing := sum(int(np.isnan(series).sum()) for series in inputs):
            parts.append(f"{missing:,} missing value(s)")
    parts.append(f"{len(label_set.names)} {'classes' if label_set.problem_type == SINGLE_LABEL else 'output(s)'}")
    return ", ".join(parts) + (f"; {len(validation):,} more to validate on" if validation else "")


def _model(
    run: Run,
    method: str,
    start: Classifier | None,
    settings: dict[str, Any],
    inputs: list[np.ndarray],
    labels: np.ndarray,
    label_set: LabelSet,
    options: dict[str, Any],
) -> tuple[Any, ReadoutFit | None]:
    """Fitted, if the method is ridge, with `fit_readout`'s options."""
    fields, model = label_fields(label_set.names, label_set.problem_type), copy.deepcopy(start.model) if start else None
    if model is None and method == "ridge":
        return fit_reservoir(inputs, labels, settings | fields, run.args.seed, run.args.device, **options)
    is_new = start is None or start.labels != label_set
    if model is None:
        model = ReservoirAttentionClassifier(gradient_config(inputs, settings | fields, run.args.seed))
        fit_input_statistics(model, inputs)
    elif is_new:
        logger.warning("the data has other labels than --model, so the readout starts anew")
        model.config.update(fields)
        model.num_labels, model.score = (
            len(label_set.names),
            torch.nn.Linear(model.score.in_features, len(label_set.names)),
        )
    if method == "ridge":
        return model, fit_readout(model.to(run.args.device), inputs, labels.tolist(), **options)
    if is_new and label_set.problem_type == REGRESSION:
        model.score.bias.data.copy_(torch.from_numpy(labels.mean(0)))
    return model, None


def _rows(input_name: str, inputs: list[np.ndarray], labels: Any) -> list[dict[str, Any]]:
    return [{input_name: one, "labels": label} for one, label in zip(inputs, labels, strict=True)]


def _collate(input_name: str, rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = pad_sequences([row[input_name] for row in rows], input_name)
    labels = np.stack([row["labels"] for row in rows])
    batch["labels"] = labels if labels.ndim == 1 else labels.astype(np.float32)
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _descend(run: Run, classifier: Classifier, train_set: Any, validation: Any, weights: np.ndarray | None) -> Any:
    args, model = run.args, classifier.model
    if run.recipe.training.get("torch_compile"):
        raise InputError("training.torch_compile would unroll every step of every length; leave it out")
    if args.neftune_noise_alpha is not None and not reads_text(model.config):
        raise InputError("training.neftune_noise_alpha adds noise to embeddings, and a model of series has none")
    if args.label_smoothing_factor and classifier.labels.problem_type != SINGLE_LABEL:
        raise InputError("training.label_smoothing_factor only applies to one class for each example")
    with reported_as("training"):
        trainer = Trainer(
            model,
            args,
            data_collator=partial(_collate, model.main_input_name),
            train_dataset=train_set,
            eval_dataset=validation,
            processing_class=classifier.preprocessor,
            compute_loss_func=None if weights is None else partial(weighted_loss, weights, args.label_smoothing_factor),
        )
    logger.info("%s weights; %s steps on %s", f"{model.num_parameters():,}", f"{run.steps:,}", run.device.type)
    return run.train(trainer, classifier.preprocessor)
