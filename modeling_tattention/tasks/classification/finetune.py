"""Fine-tunes a language model, or a classifier that was made from one, on labelled text."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.tasks.classification.balance import weighted_loss
from modeling_tattention.tasks.classification.batches import padded
from modeling_tattention.tasks.classification.classifier import Classifier
from modeling_tattention.tasks.classification.data import Prepared
from modeling_tattention.tasks.classification.sizing import label_fields
from modeling_tattention.tasks.classification.texts import PieceTrainer, text_limit
from modeling_tattention.training.callbacks import OnEpochBegin
from modeling_tattention.training.loading import load_model
from modeling_tattention.training.options import reported_as
from modeling_tattention.training.run import Run
from tattention_runtime.classification.texts import encode_pieces
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import REGRESSION, LabelSet
from tattention_runtime.data.text.encoding import separator_id
from tattention_runtime.data.text.windows import dealt_by_length
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

MAX_DEFAULT_EPOCHS = 4
RATE_TIMES_WIDTH = 0.128  # a wider model takes a lower rate
LARGEST_TARGET = 100  # that a new head, whose outputs start near 0, reaches in a fine-tuning


def finetune(run: Run, prepared: Prepared, settings: dict[str, Any], known: LabelSet | None) -> tuple[Run, Classifier]:
    """Trains and saves the classifier. `known` are the labels of the starting model, if it has a head."""
    classifier = _classifier(run, prepared, settings, known)
    model, args = classifier.model, run.args
    run = run.with_defaults(learning_rate=RATE_TIMES_WIDTH / max(128, model.config.get_text_config().hidden_size))
    if (table := getattr(model.base_model, "embed_ngrams", None)) is not None:
        table.requires_grad_(False)  # updating all its rows would take more than half of a step
    rows: Any = _Rows(classifier, prepared.examples, args.train_batch_size * args.world_size, args.seed)
    held_out: Any = None if prepared.validation is None else _Rows(classifier, prepared.validation)
    rows.shuffle(0)
    options = {"eval_strategy": "no"} if held_out is None else {}
    run = run.planned(len(rows), MAX_DEFAULT_EPOCHS, train_sampling_strategy="sequential", **options)
    run = run.on_faster_device(model, [{"input_ids": pieces[0]} for pieces in rows.inputs[:32]])
    loss = partial(weighted_loss, prepared.label_set.problem_type, prepared.class_weights, args.label_smoothing_factor)
    with reported_as("training"):
        trainer = PieceTrainer(
            model,
            run.args,
            partial(_collate, model.config.pad_token_id),
            rows,
            held_out,
            classifier.preprocessor,
            callbacks=[OnEpochBegin(rows.shuffle)],
            compute_loss_func=loss,
        )
    prepared.announce()
    logger.info("%s weights; %s steps on %s", f"{model.num_parameters():,}", f"{run.steps:,}", run.device.type)
    classifier.model = run.train(trainer, classifier.preprocessor)
    return run, classifier


def _classifier(run: Run, prepared: Prepared, settings: dict[str, Any], known: LabelSet | None) -> Classifier:
    source, label_set = cast(str, run.starting_model), prepared.label_set
    if known != label_set and label_set.problem_type == REGRESSION and abs(prepared.labels).mean() > LARGEST_TARGET:
        raise InputError(
            f"{prepared.examples.name}: a language model's new head cannot reach targets near "
            f"{abs(prepared.labels).mean():.3g}; subtract their mean and divide by their spread, or leave out --model"
        )
    fields = {} if run.checkpoint else settings | label_fields(label_set.names, label_set.problem_type)
    model = load_model(source, AutoModelForSequenceClassification, fields, torch.float32, new_head=known != label_set)
    if known is not None and known != label_set:
        logger.warning("the data has other labels than --model, so the head starts anew")
        body = set(model.base_model.parameters())
        for weight in [weight for weight in model.parameters() if weight not in body]:
            torch.nn.init.normal_(weight, std=0.02)
    classifier = Classifier(model, tokenizer := load_tokenizer(source))
    if not run.checkpoint:  # a pipeline is to pad as training does
        if tokenizer.pad_token is None:
            tokenizer.pad_token_id = separator_id(tokenizer)
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        tokenizer.model_max_length = text_limit(model.config, tokenizer)
        classifier.remember(prepared.schema)
    return classifier


class _Rows:
    """The pieces of each text with its label, to be read in order."""

    def __init__(self, classifier: Classifier, examples: Examples, batch_size: int = 1, seed: int = 0) -> None:
        tokenizer = classifier.preprocessor
        self.inputs = encode_pieces(tokenizer, examples, text_limit(classifier.config, tokenizer))
        self.labels, lengths = classifier.labels.encode(examples), np.array([pieces.size for pieces in self.inputs])
        self.order, self.deal = lengths.argsort(kind="stable"), partial(dealt_by_length, lengths, batch_size, seed)

    def shuffle(self, epoch: int) -> None:
        self.order = self.deal(epoch)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": self.inputs[self.order[index]], "labels": self.labels[self.order[index]]}


def _collate(pad_id: int, rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    texts, labels = [row["input_ids"] for row in rows], torch.from_numpy(np.stack([row["labels"] for row in rows]))
    batch = padded(list(chain.from_iterable(texts)), "input_ids", pad_id) | {
        "pieces": torch.tensor(list(map(len, texts)))
    }
    return batch | {"labels": labels.float() if labels.ndim > 1 else labels}
