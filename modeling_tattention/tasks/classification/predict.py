"""Scores a trained classifier, and classifies new examples."""

import logging
from pathlib import Path
from typing import Any

from modeling_tattention.data.series.examples import Layout
from modeling_tattention.data.series.labelled import read_examples
from modeling_tattention.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from modeling_tattention.errors import InputError
from modeling_tattention.models.reservoir.pipeline import scores_from
from modeling_tattention.tasks.classification.classifier import Classifier, score_logits
from modeling_tattention.training.devices import choose_device
from modeling_tattention.training.options import reported_as

logger = logging.getLogger(__name__)


def evaluate_classifier(
    source: str, data: str, layout: Layout, plot: str | None, device: str = "auto", **hub: Any
) -> dict[str, Any]:
    """The confusion matrix goes to `plot`, or else into the model's folder if it has one."""
    from modeling_tattention.training.folder import CONFUSION_FILE
    from modeling_tattention.training.plot import save_confusion_plot

    classifier = _load(source, device)
    label_set, folder = classifier.labels, Path(source).expanduser()
    if plot is not None and label_set.problem_type != SINGLE_LABEL:
        raise InputError(f"--plot draws a confusion matrix, and {source} is for {label_set.problem_type}")
    examples = read_examples(data, layout, classifier.expects(), **hub)
    labels, logits = label_set.encode(examples), classifier.logits(examples)
    if label_set.problem_type == SINGLE_LABEL and (plot is not None or folder.is_dir()):
        path = folder / CONFUSION_FILE if plot is None else Path(plot).expanduser()
        try:
            with reported_as("--plot"):
                save_confusion_plot(labels, logits.argmax(1).numpy(), label_set.names, path)
            logger.info("saved the confusion matrix in %s", path)
        except OSError as error:
            if plot is not None:
                raise
            logger.warning("cannot save %s (%s); --plot chooses another file", path, error.strerror)
    return score_logits(logits, labels, label_set.problem_type)


def classify(source: str, data: str, layout: Layout, device: str = "auto", **hub: Any) -> list[dict[str, Any]]:
    """For each example: its "id" if it has one, then "label" or "labels" with "probabilities", or "values"."""
    classifier = _load(source, device)
    examples, label_set = read_examples(data, layout, classifier.expects(needs_labels=False), **hub), classifier.labels
    results = []
    for index, scores in enumerate(scores_from(classifier.logits(examples), classifier.model.config).tolist()):
        result: dict[str, Any] = {"id": examples.ids[index]} if examples.ids else {}
        chances = dict(zip(label_set.names, scores, strict=True))
        if label_set.problem_type == REGRESSION:
            result["values"] = scores
        elif label_set.problem_type == MULTI_LABEL:
            result |= {"labels": [name for name, chance in chances.items() if chance > 0.5], "probabilities": chances}
        else:
            result |= {"label": max(chances, key=chances.__getitem__), "probabilities": chances}
        results.append(result)
    return results


def _load(source: str, device: str) -> Classifier:
    chosen, classifier = choose_device(device), Classifier.load(source)
    classifier.model.to(chosen)
    return classifier
