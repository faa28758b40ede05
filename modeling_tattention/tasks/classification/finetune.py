"""Fine-tunes a language model, or a classifier that was made from one, on labelled text."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, Trainer

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.models.t_attention.configuration import TAttentionConfig
from modeling_tattention.tasks.classification.balance import class_weights, weighted_loss
from modeling_tattention.tasks.classification.classifier import Classifier, label_set_for
from modeling_tattention.tasks.classification.data import ClassificationData
from modeling_tattention.tasks.classification.sizing import label_fields
from modeling_tattention.tasks.classification.texts import padded, text_limit
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.loading import load_model, model_kind
from modeling_tattention.training.options import checked_options, reported_as
from modeling_tattention.training.run import Run
from tattention_runtime.classification.labeller import labels_of, score_logits
from tattention_runtime.data.series.examples import Examples, Expected
from tattention_runtime.data.series.labels import REGRESSION, SINGLE_LABEL
from tattention_runtime.data.text.encoding import encode_texts, separator_id
from tattention_runtime.data.text.windows import dealt_by_length
from tattention_runtime.errors import InputError
from tattention_runtime.exported.folder import TEXT_CLASSIFIER

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 4
RATE_TIMES_WIDTH = 0.128  # a wider model takes a lower rate
LONGEST_CONTEXT = 512  # that a model's own grows to, if the texts need it


def finetune_on_texts(run: Run, config: PreTrainedConfig) -> dict[str, Any]:
    """`config` is the starting model's."""
    data = ClassificationData(**checked_options("data", run.recipe.data, ClassificationData))
    settings, source = _checked_settings(run, data, config), cast(str, run.starting_model)
    known = labels_of(config) if model_kind(config) == TEXT_CLASSIFIER else None
    problem_type = settings.get("problem_type")
    expected = Expected(is_text=True, is_regression=(problem_type or (known and known.problem_type)) == REGRESSION)
    examples = data.read_train(expected)
    run, label_set = run.on_data(examples.fingerprint(), "the data"), label_set_for(examples, problem_type, known)
    labels, layout = label_set.encode(examples), examples.layout
    validation = data.read_eval(replace(expected, labels=label_set.names, layout=layout))
    if validation is None and (split := data.split(examples, labels)):
        validation, examples, labels = examples.select(split[1]), examples.select(split[0]), labels[split[0]]
    if validation is not None:
        label_set.encode(validation)  # finds an unknown label before any training

    fields = {} if run.checkpoint else settings | label_fields(label_set.names, label_set.problem_type)
    model = load_model(source, AutoModelForSequenceClassification, fields, torch.float32, new_head=known != label_set)
    if known is not None and known != label_set:
        logger.warning("the data has other labels than --model, so the head starts anew")
        body = set(model.base_model.parameters())
        for weight in [weight for weight in model.parameters() if weight not in body]:
            torch.nn.init.normal_(weight, std=0.02)
    classifier = Classifier(model, load_tokenizer(source))
    if not run.checkpoint:
        _prepare(classifier, examples, may_grow="max_position_embeddings" not in settings)
        classifier.remember(layout)
    if not run.resumed and "learning_rate" not in run.requested.training:
        run = run.amended(training={"learning_rate": RATE_TIMES_WIDTH / max(128, config.get_text_config().hidden_size)})

    run = _train(run, classifier, examples, validation, class_weights(data.class_weight, labels, label_set))
    scored, scored_on = (examples, "training data") if validation is None else (validation, "validation data")
    scores = score_logits(classifier.logits(scored), label_set.encode(scored), label_set)
    return run.report(scores | {"scored_on": scored_on})


def _checked_settings(run: Run, data: ClassificationData, config: PreTrainedConfig) -> dict[str, Any]:
    unfit = {"--method ridge": data.method == "ridge", "--tokenizer": data.tokenizer}
    for flag in filter(unfit.get, unfit):
        raise InputError(f"{flag} does not apply to --model {run.recipe.pretrained}, which is fine-tuned as it is")
    if data.window or data.stride:
        raise InputError("--window and --stride are for recordings, but the model reads text")
    for name in run.recipe.model.keys() & {"id2label", "label2id", "pad_token_id"}:
        raise InputError(f"model.{name} comes from the data, and cannot be set")
    return checked_options("model", run.recipe.model, type(config))


def _prepare(classifier: Classifier, examples: Examples, may_grow: bool) -> None:
    """So that a pipeline pads and cuts texts as training does."""
    config, tokenizer = classifier.model.config, classifier.preprocessor
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = separator_id(tokenizer)
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = tokenizer.truncation_side = "right"
    if may_grow and isinstance(config, TAttentionConfig) and config.position_embedding != "learned":
        roomy = 1 << max(map(len, encode_texts(tokenizer, examples))).bit_length()  # new texts may be a little longer
        config.max_position_embeddings = max(config.max_position_embeddings, min(LONGEST_CONTEXT, roomy))
    tokenizer.model_max_length = text_limit(config, tokenizer)


class _Rows:
    """Encoded texts with their labels, to be read in order."""

    def __init__(self, classifier: Classifier, examples: Examples, batch_size: int = 1, seed: int = 0) -> None:
        tokenizer = classifier.preprocessor
        self.inputs = encode_texts(tokenizer, examples, text_limit(classifier.model.config, tokenizer))
        self.labels, lengths = classifier.labels.encode(examples), np.array(list(map(len, self.inputs)))
        self.order, self.deal = lengths.argsort(kind="stable"), partial(dealt_by_length, lengths, batch_size, seed)

    def shuffle(self, epoch: int) -> None:
        self.order = self.deal(epoch)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": self.inputs[self.order[index]], "labels": self.labels[self.order[index]]}


def _collate(pad_id: int, rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    labels = torch.from_numpy(np.stack([row["labels"] for row in rows]))
    return padded([row["input_ids"] for row in rows], pad_id) | {
        "labels": labels.float() if labels.ndim > 1 else labels
    }


def _train(
    run: Run, classifier: Classifier, examples: Examples, validation: Examples | None, weights: np.ndarray | None
) -> Run:
    model, smoothing = classifier.model, run.args.label_smoothing_factor
    if smoothing and classifier.labels.problem_type != SINGLE_LABEL:
        raise InputError("training.label_smoothing_factor only applies to one class for each example")
    if (table := getattr(model.base_model, "embed_ngrams", None)) is not None:
        table.requires_grad_(False)  # updating all its rows would take more than half of a step
    rows: Any = _Rows(classifier, examples, run.args.train_batch_size * run.args.world_size, run.args.seed)
    held_out: Any = None if validation is None else _Rows(classifier, validation)
    rows.shuffle(0)
    options = {"eval_strategy": "no"} if validation is None else {}
    run = run.planned(len(rows), MAX_DEFAULT_EPOCHS, train_sampling_strategy="sequential", **options)
    with reported_as("training"):
        trainer = Trainer(
            model,
            run.args,
            partial(_collate, model.config.pad_token_id),
            rows,
            held_out,
            classifier.preprocessor,
            callbacks=[OnEpochBegin(rows.shuffle)],
            compute_loss_func=None if weights is None else partial(weighted_loss, weights, smoothing),
        )
    logger.info(
        "%s: %s texts, %d output(s); %s more to validate on; %s weights; %s steps on %s",
        *(examples.name, f"{len(examples):,}", model.config.num_labels, f"{len(validation or ()):,}"),
        *(f"{model.num_parameters():,}", f"{run.steps:,}", run.device.type),
    )
    classifier.model = run.train(trainer, classifier.preprocessor)
    return run
