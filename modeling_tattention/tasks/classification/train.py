"""Trains a classifier from a recipe: a reservoir in closed form or by gradient descent, or a language model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, Trainer

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.models.reservoir.configuration import ReservoirAttentionConfig
from modeling_tattention.models.reservoir.feature_extractor import ReservoirAttentionFeatureExtractor
from modeling_tattention.models.reservoir.modeling import ReservoirAttentionClassifier
from modeling_tattention.tasks.classification.balance import weighted_loss
from modeling_tattention.tasks.classification.batches import padded
from modeling_tattention.tasks.classification.classifier import Classifier, encode_inputs, refuse_output_per_step
from modeling_tattention.tasks.classification.data import ClassificationData, Prepared, prepare
from modeling_tattention.tasks.classification.detector import fit_normal
from modeling_tattention.tasks.classification.finetune import finetune
from modeling_tattention.tasks.classification.folds import LEAVE_ONE_OUT, SERIES, Fold, dealt_folds, folds_of
from modeling_tattention.tasks.classification.motion import Variations, described, is_varied
from modeling_tattention.tasks.classification.novelty import FALSE_ALARM_RATE, fit_novelty, has_novelty
from modeling_tattention.tasks.classification.readout import fit_readout
from modeling_tattention.tasks.classification.sample import COPIES, Sample, Task
from modeling_tattention.tasks.classification.sizing import (
    FEWEST_HELD_OUT,
    axis_fields,
    fit_classifier,
    fit_reservoir,
    label_fields,
    may_squash,
    reservoir_for_folds,
)
from modeling_tattention.tasks.classification.statistics import fit_input_statistics, fit_targets
from modeling_tattention.training.loading import load_config, model_kind
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run, open_run
from modeling_tattention.training.starting_point import new_tokenizer, tokenizer_fields
from tattention_runtime.classification.labeller import labels_of, score_logits
from tattention_runtime.classification.unknown import with_alarms
from tattention_runtime.classification.windows import STRETCHES, Windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from tattention_runtime.data.series.schema import Expected
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.errors import InputError
from tattention_runtime.exported.folder import RESERVOIR, TEXT_CLASSIFIER

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 60
DEFAULT_VOCAB_SIZE = 8000
RIDGE_OPTIONS = ("seed", "use_cpu")  # all of `training` that has a meaning without Trainer
FROM_THE_DATA = (
    "id2label",
    "label2id",
    "pad_token_id",
    "window_length",
    "window_stride",
    "target_mean",
    "target_std",
    "channel_mean",
    "channel_std",
    "novelty_classes",
    "false_alarm_rate",
    "normal_labels",
)
TRAINED_PRESETS = ("reservoir-gradient", "reservoir-poster")  # the first is the default
FINETUNING_RATE = 1e-4

HeldOut = tuple[Any, np.ndarray, list[str] | None, str]  # logits, their labels and subjects, and what the examples are


def train_classifier(requested: Recipe, output: str | Path, resume: bool = False, **how: Any) -> dict[str, Any]:
    """Trains, saves the model in `output`, and returns its scores on examples that it was not trained on."""
    with open_run("classifier", _with_method(requested, resume), output, resume, **how) as run:
        return _train(run)


def train_detector(requested: Recipe, output: str | Path, **how: Any) -> dict[str, Any]:
    """Trains an anomaly detector on normal examples alone, and saves it in `output`."""
    return train_classifier(requested.overridden_by(Recipe(data={"method": "detector"})), output, **how)


def _train(run: Run) -> dict[str, Any]:
    source, options = run.starting_model, checked_options("data", run.recipe.data, ClassificationData)
    data, config = ClassificationData(**options), load_config(source) if source else None
    kind = RESERVOIR if config is None else model_kind(config)
    settings = _checked_settings(run, data, None if kind == RESERVOIR else config)
    if data.method == "detector":
        detector, scores = fit_normal(run, data, settings)
        return _saved(run, detector).report(scores)
    start = Classifier.load(source, None if run.checkpoint else settings) if source and kind == RESERVOIR else None
    known = labels_of(config) if config and kind in (RESERVOIR, TEXT_CLASSIFIER) else None
    expected = start.expects() if start else Expected(is_text=None if kind == RESERVOIR else True)
    expected = expected if run.checkpoint else replace(expected, labels=())  # other labels get a new head
    problem_type = known.problem_type if run.checkpoint and known else settings.get("problem_type")
    prepared = prepare(data, expected, problem_type, known)
    run, label_set, held_out = run.on_data(prepared.fingerprint, "the data"), prepared.label_set, None
    if run.args.label_smoothing_factor and label_set.problem_type != SINGLE_LABEL:
        raise InputError("training.label_smoothing_factor only applies to one class for each example")
    if data.false_alarm_rate not in (0, FALSE_ALARM_RATE) and not _may_be_unknown(prepared):
        raise InputError("--false-alarm-rate is for the classes of windows: no other classifier answers `unknown`")

    if kind != RESERVOIR:
        run, classifier = finetune(run, prepared, settings, known)
    else:
        classifier, fields = _reservoir(start, prepared, settings, data.tokenizer, known != label_set)
        if data.method == "ridge":
            run, held_out = _solve(run, classifier, prepared, fields, data.false_alarm_rate)
        else:
            run = _descend(run, classifier, prepared, fields, known != label_set)
            _refit_novelty(run, classifier, prepared, data.false_alarm_rate)

    notes, novelty = {}, None
    if variation := getattr(classifier.config, "variation", None):
        notes["variation"] = described(variation)
    if prepared.validation is not None or held_out is None:
        scored = prepared.validation or prepared.examples
        kind = prepared.scored_on if prepared.validation else "training data"
        logits, novelty = classifier.outputs(scored)
        held_out = logits, label_set.encode(scored), scored.subjects, kind
    elif held_out[3] != LEAVE_ONE_OUT:
        notes["chosen_on"] = "the same folds"
    logits, labels, subjects, scored_on = held_out
    if not len(labels):
        return run.report({"examples": 0, "scored_on": "nothing, since no class has two different examples"})
    scores = with_alarms(score_logits(logits, labels, label_set, subjects), classifier, labels, novelty)
    return run.report(scores | {"scored_on": scored_on} | notes)


def _with_method(requested: Recipe, resume: bool) -> Recipe:
    """Asking for steps, a learning rate or a preset whose units are trained is asking for gradient descent."""
    for_trainer = [name for name in requested.training if name not in RIDGE_OPTIONS]
    if requested.data.get("method") in ("ridge", "detector") and (for_trainer or resume):
        unused = "--resume" if resume else f"training.{for_trainer[0]}"
        if requested.data["method"] == "detector":
            raise InputError(f"{unused} has no use for a detector, which takes no steps")
        raise InputError(f"{unused} has no use with --method ridge, which takes no steps; use --method gradient")
    if (for_trainer or requested.preset in TRAINED_PRESETS) and "method" not in requested.data:
        return requested.overridden_by(Recipe(data={"method": "gradient"}))
    return requested


def _checked_settings(run: Run, data: ClassificationData, language_model: PreTrainedConfig | None) -> dict[str, Any]:
    """Returns the config fields that the user has set, for a reservoir or else for the `language_model`."""
    recipe = run.recipe
    for name in recipe.model.keys() & FROM_THE_DATA:
        raise InputError(f"model.{name} comes from the data, and cannot be set")
    if language_model is not None:
        unfit = {"--method ridge": data.method == "ridge", "--tokenizer": data.tokenizer}
        for flag in filter(unfit.get, unfit):
            raise InputError(f"{flag} does not apply to --model {recipe.pretrained}, which is fine-tuned as it is")
        if data.window or data.stride:
            raise InputError("--window and --stride are for recordings, but the model reads text")
        return checked_options("model", recipe.model, type(language_model))
    for name in recipe.model.keys() & {"wiring_seed", "axes"} if recipe.pretrained else ():
        raise InputError(f"model.{name} cannot be changed with --model, whose wiring is saved")
    if recipe.training.get("torch_compile"):
        raise InputError("training.torch_compile would unroll every step of every length; leave it out")
    refuse_output_per_step(recipe.model.get("output_per_step", False))
    return checked_options("model", recipe.model, ReservoirAttentionConfig)


def _reservoir(
    start: Classifier | None, prepared: Prepared, settings: dict[str, Any], tokenizer: str | None, has_new_labels: bool
) -> tuple[Classifier, dict[str, Any]]:
    """Returns the starting classifier, or a new preprocessor without a model yet; and the config fields so far."""
    examples, label_set = prepared.examples, prepared.label_set
    if tokenizer is not None and (start or not examples.is_text):
        raise InputError("--tokenizer is only for a new model of text")
    fields = label_fields(label_set.names, label_set.problem_type)
    fields["window_length"], fields["window_stride"] = prepared.schema.window, prepared.schema.stride
    if start is None:
        seen = examples.select(examples.disjoint()) if isinstance(examples, Windows) else examples
        preprocessor, sizes = _new_preprocessor(seen, settings, tokenizer)
        return Classifier(None, preprocessor), settings | sizes | fields
    start.model.drop_novelty()
    if has_new_labels:
        logger.warning("the data has other labels than --model, so the readout starts anew")
        start.model.num_labels = len(label_set.names)
        start.model.score = torch.nn.Linear(start.config.pooled_size, len(label_set.names))
        fields |= {"target_mean": None, "target_std": None}
    start.config.update(fields)
    return start, fields


def _new_preprocessor(examples: Examples, settings: dict[str, Any], choice: str | None) -> tuple[Any, dict[str, Any]]:
    """Returns a tokenizer or a feature extractor, and the config fields that follow from it."""
    if examples.is_text:
        text = Corpus.from_texts(examples.name, examples.inputs)
        tokenizer = new_tokenizer(choice, text, settings.get("vocab_size") or DEFAULT_VOCAB_SIZE, settings)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
        return tokenizer, tokenizer_fields(tokenizer, settings) | {"eos_token_id": tokenizer.eos_token_id}
    extractor = ReservoirAttentionFeatureExtractor.from_series(examples.inputs, examples.schema.channels or None)
    if settings.get("input_size", extractor.feature_size) != extractor.feature_size or "vocab_size" in settings:
        raise InputError(
            f"{examples.name}: has {extractor.feature_size} channel(s); leave out model.input_size and model.vocab_size"
        )
    return extractor, {"input_size": extractor.feature_size} | axis_fields(extractor, settings, finds=False)


def _solve(
    run: Run, classifier: Classifier, prepared: Prepared, fields: dict[str, Any], rate: float
) -> tuple[Run, HeldOut]:
    """Fits and saves the classifier in closed form. Folds, or else leave-one-out, make its choices and score it."""
    examples, labels = prepared.examples, prepared.labels
    start, preprocessor = classifier.model, classifier.preprocessor
    if examples.is_text and start is None:
        logger.warning("the closed form leaves the embeddings random; on text, --method gradient is far more accurate")
    scored_on, folds = _folds(prepared, fields.get("variation") if start is None else start.config.variation)
    task, how = _task(classifier, prepared, folds), (run.args.seed, run.args.device, run.recipe.preset)
    prepared.announce()
    with reported_as("model"):
        if folds:
            logger.info("choosing and scoring in %d fold(s) of %s", len(folds), scored_on)
            if start is None:
                fields = fields | ({} if examples.is_text else axis_fields(preprocessor, fields, finds=True))
                classifier.model = reservoir_for_folds(task, fields, *how)
            elif not start.model.input_norm.centre.any():  # as in `fit_readout`, for a model that has seen no data
                fit_input_statistics(start.eval(), task.inputs)
            model = classifier.model.to(run.args.device)
            squash = start is None and may_squash(model, fields)
            logits, scored, _ = fit_classifier(model, task, rate or FALSE_ALARM_RATE, squash)
            held_out: HeldOut = logits, labels[scored], examples.select(scored).subjects, scored_on
            _answer_unknown(classifier, prepared, rate, scored_on, len(scored))
        else:
            options: dict[str, Any] = {"sample_weight": task.weights}
            options["disjoint"] = examples.disjoint() if isinstance(examples, Windows) else None
            if start is None:
                classifier.model, fit = fit_reservoir(task.inputs, labels, fields, *how, **options)
            else:
                fit = fit_readout(start.to(run.args.device), task.inputs, labels.tolist(), **options)
            _answer_unknown(classifier, prepared, rate, scored_on, 0)
            held_out, count = (fit.logits, fit.labels.numpy(), None, scored_on), len(labels) - len(fit.labels)
            if prepared.validation is None and len(fit.labels) < min(len(labels), classifier.config.pooled_size):
                logger.info("%d copies, near copies or only examples of a class are not scored", count)
    classifier.remember(prepared.schema)
    return _saved(run, classifier), held_out


def _folds(prepared: Prepared, variation: str | None) -> tuple[str, list[Fold]]:
    try:
        scored_on, folds = folds_of(prepared.examples, prepared.labels)
        if scored_on == STRETCHES and prepared.label_set.problem_type == MULTI_LABEL:
            sets, members = np.unique(prepared.labels, axis=0, return_inverse=True)
            if len(sets) <= 2 * sets.shape[1]:  # a few sets of labels are dealt out as classes are
                scored_on, folds = folds_of(prepared.examples, members)
    except InputError:  # a recording that is too short to split can still be scored on other data
        if prepared.validation is None:
            raise
        scored_on, folds = LEAVE_ONE_OUT, []
    if not folds and is_varied(variation):  # leave-one-out would see a series' varied copies
        return SERIES, dealt_folds(prepared.examples.inputs, prepared.labels)
    return scored_on, folds


def _task(classifier: Classifier, prepared: Prepared, folds: list[Fold]) -> Task:
    inputs, labels = encode_inputs(classifier.preprocessor, prepared.examples), prepared.labels
    weights = np.ones(len(labels)) if prepared.class_weights is None else prepared.class_weights[labels]
    size = prepared.examples.effective_size() if isinstance(prepared.examples, Windows) else None
    return Task(inputs, labels, weights, folds, classifier.channel_names, size)


def _may_be_unknown(prepared: Prepared) -> bool:
    return isinstance(prepared.examples, Windows) and prepared.label_set.problem_type != REGRESSION


def _answer_unknown(classifier: Classifier, prepared: Prepared, rate: float, held: str, count: int) -> None:
    """Lets the command answer `unknown`, if the `count` of examples that set the threshold is enough."""
    if not (rate and _may_be_unknown(prepared)):
        return
    if count < FEWEST_HELD_OUT or held == SERIES:  # windows that were dealt out like series overlap
        logger.warning("the model will never answer `unknown`: that needs %d held-out windows", FEWEST_HELD_OUT)
    else:
        classifier.config.false_alarm_rate = rate
        logger.info("a novelty above 1 means `unknown`, as for %.3g%% of the windows of %s", 100 * rate, held)


def _saved(run: Run, classifier: Classifier) -> Run:
    """Saves a model that was fitted in closed form, with only those options of Trainer that it used."""
    used = {name: value for name, value in run.recipe.training.items() if name in RIDGE_OPTIONS}
    run = replace(run, recipe=replace(run.recipe, training=used))
    run.save_without_trainer(classifier.model, classifier.preprocessor)
    return run


def _refit_novelty(run: Run, classifier: Classifier, prepared: Prepared, rate: float) -> None:
    """Gives trained units their novelty score. Its threshold needs data that they were not trained on."""
    model, validation, count = classifier.model, prepared.validation, len(prepared.labels)
    if not has_novelty(model) or not run.args.should_save:
        return
    _answer_unknown(classifier, prepared, rate, prepared.scored_on, len(validation or ()))
    if validation is None:
        return
    task = _task(classifier, prepared, [(np.arange(count), count + np.arange(len(validation)))])
    inputs = [*task.inputs, *encode_inputs(classifier.preprocessor, validation)]
    labels = np.concatenate((task.labels, prepared.label_set.encode(validation)))
    task = replace(task, inputs=inputs, labels=labels, weights=np.ones(len(inputs)))
    with torch.no_grad():
        fit_novelty(model, Sample.of(model, task, copies=2), rate or FALSE_ALARM_RATE, refits=False)
    run.folder.save_model(model, classifier.preprocessor)


def _descend(run: Run, classifier: Classifier, prepared: Prepared, fields: dict[str, Any], has_new_head: bool) -> Run:
    """Trains every weight with the stock Trainer, and saves the classifier."""
    examples, label_set, weights = prepared.examples, prepared.label_set, prepared.class_weights
    if run.args.neftune_noise_alpha is not None and not examples.is_text:
        raise InputError("training.neftune_noise_alpha adds noise to embeddings, and a model of series has none")
    inputs = encode_inputs(classifier.preprocessor, examples)
    if classifier.model is None:
        with reported_as("model"):
            preset, fields = run.recipe.preset or TRAINED_PRESETS[0], {"wiring_seed": run.args.seed} | fields
            config = ReservoirAttentionConfig.from_preset(preset, series=inputs, **fields)
            classifier.model = ReservoirAttentionClassifier(config)
            fit_input_statistics(classifier.model, inputs)
    model = classifier.model
    if has_new_head and label_set.problem_type == REGRESSION:
        centre = fit_targets(model.config, prepared.labels, scales=True)
        model.score.bias.data.copy_(torch.from_numpy(prepared.labels.mean(0) - centre))
    if not run.checkpoint:
        classifier.remember(prepared.schema)

    def rows(inputs: list[np.ndarray], labels: np.ndarray) -> Any:
        labels = labels.astype(np.float32) if labels.ndim > 1 and run.device.type == "mps" else labels  # no float64
        return [{model.main_input_name: one, "labels": label} for one, label in zip(inputs, labels, strict=True)]

    inputs, labels = list(inputs), prepared.labels
    if is_varied(model.config.variation):  # a pass then holds several varied copies of each series
        variations = Variations(model.config, classifier.channel_names)
        inputs = list(variations.varied(inputs * COPIES, np.random.default_rng(0)))
        labels = np.concatenate([labels] * COPIES)
    held = prepared.validation
    held_out = None if held is None else rows(encode_inputs(classifier.preprocessor, held), label_set.encode(held))
    run = run.with_defaults(learning_rate=FINETUNING_RATE)
    run = run.planned(len(examples), MAX_DEFAULT_EPOCHS, **({"eval_strategy": "no"} if held is None else {}))
    loss = partial(weighted_loss, SINGLE_LABEL, weights, run.args.label_smoothing_factor)
    with reported_as("training"):
        trainer = Trainer(
            model,
            run.args,
            data_collator=partial(_collate, model.main_input_name),
            train_dataset=rows(inputs, labels),
            eval_dataset=held_out,
            processing_class=classifier.preprocessor,
            compute_loss_func=None if weights is None else loss,
        )
    prepared.announce()
    logger.info("%s weights; %s steps on %s", f"{model.num_parameters():,}", f"{run.steps:,}", run.device.type)
    classifier.model = run.train(trainer, classifier.preprocessor)
    return run


def _collate(input_name: str, rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    labels = torch.from_numpy(np.stack([row["labels"] for row in rows]))
    return padded([row[input_name] for row in rows], input_name) | {"labels": labels}
