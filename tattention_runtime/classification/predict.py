"""Scores a trained classifier, and classifies new examples."""

import errno
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.classification.labeller import Labeller, refuse_windows_of_text, score_logits
from tattention_runtime.classification.live import live_windows
from tattention_runtime.classification.unknown import anomalies_in, with_alarms, with_unknown
from tattention_runtime.classification.windows import Windows
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import SINGLE_LABEL
from tattention_runtime.data.series.results import results_of
from tattention_runtime.data.series.schema import Layout, Schema
from tattention_runtime.data.series.stream import Stream
from tattention_runtime.errors import InputError, one_line

logger = logging.getLogger(__name__)

STREAM = "standard input"


def evaluate_classifier(
    classifier: Labeller, source: str, data: str, layout: Layout, plot: str | None, **hub: Any
) -> dict[str, Any]:
    """The confusion matrix goes to `plot`, or else into the model's folder if it has one."""
    from tattention_runtime.plot import CONFUSION_FILE, holds_our_confusion_plot, picture_path, save_confusion_plot

    path = None if plot is None else picture_path(plot, any_format=True)
    label_set, folder = classifier.labels, Path(source).expanduser()
    if plot is not None and label_set.problem_type != SINGLE_LABEL:
        raise InputError(f"--plot draws a confusion matrix, and {source} is for {label_set.problem_type}")
    examples = classifier.read(data, layout, **hub)
    numbers = list(map(str, range(len(label_set.names))))
    is_unnamed = list(label_set.names) == [f"LABEL_{number}" for number in numbers]  # transformers' placeholders
    if is_unnamed and not any("LABEL_" in str(label) for label in examples.labels or ()):
        label_set = replace(label_set, names=numbers)
    labels = label_set.encode(examples) if classifier.normal_labels is None else anomalies_in(examples, classifier)
    logits, novelty = classifier.outputs(examples)
    if label_set.problem_type == SINGLE_LABEL and (plot is not None or folder.is_dir()):
        path = path or folder / CONFUSION_FILE
        try:
            if plot is None and path.exists() and not holds_our_confusion_plot(folder):
                raise FileExistsError(errno.EEXIST, "it would replace someone else's picture")
            save_confusion_plot(labels, logits.argmax(1), label_set.names, path)
            logger.info("saved the confusion matrix in %s", path)
        except ValueError as error:
            raise InputError(f"--plot: {one_line(error)}") from error
        except OSError as error:
            if plot is not None:
                raise
            logger.warning("cannot save %s (%s); --plot chooses another file", path, error.strerror)
    return with_alarms(score_logits(logits, labels, label_set, examples.subjects), classifier, labels, novelty)


def classify(classifier: Labeller, data: str, layout: Layout, **hub: Any) -> list[dict[str, Any]]:
    """Returns each example's "id" and "subject" if any, then "label" or "labels" with "probabilities", or "values".

    A window also has its "start" and "end", as in a slice, and the "start_time" and "end_time" of its rows, if any.
    """
    return results_for(classifier, classifier.read(data, layout, needs_labels=False, **hub))


def classify_stream(classifier: Labeller, lines: Iterable[str], layout: Layout) -> Iterator[dict[str, Any]]:
    """Yields what `classify` gives for each text or window, as soon as its last line has come."""
    config, expected = classifier.config, classifier.expects(needs_labels=False)
    refuse_windows_of_text(layout, expected)
    if expected.is_text:
        for number, line in enumerate(lines, 1):
            if re.search("[\ud800-\udfff]", line):
                raise InputError(f"{STREAM}, line {number}: not UTF-8")
            if text := line.removeprefix("\ufeff").strip():
                yield from results_for(classifier, Examples(STREAM, [f"line {number}"], [text]))
        return
    schema = expected.schema or Schema()
    is_of_whole_series = not (layout.window or schema.window)
    if is_of_whole_series and not config.series_length:
        raise InputError("the model does not say how long its series were: pass --window")
    schema = replace(schema, window=schema.window or config.series_length).with_windows(layout)
    classifier.outputs(Examples(STREAM, [""], [np.zeros((2, config.input_size))]))  # loads the kernel before it is due
    stream = Stream(STREAM, lines, layout, replace(expected, schema=schema))
    for window in live_windows(stream, schema, labels_short_ones=is_of_whole_series):
        yield from results_for(classifier, window)


def results_for(classifier: Labeller, examples: Examples) -> list[dict[str, Any]]:
    results = []
    for index, found in enumerate(results_of(*classifier.outputs(examples), classifier.labels)):
        names = {"id": examples.ids, "subject": examples.subjects}
        result: dict[str, Any] = {key: own[index] for key, own in names.items() if own}
        if isinstance(examples, Windows):
            _, start, end, times = examples.spans[index]
            result |= {"start": start, "end": end} | ({"start_time": times[0], "end_time": times[1]} if times else {})
        results.append(result | (with_unknown(found) if classifier.answers_unknown else found))
    return results
