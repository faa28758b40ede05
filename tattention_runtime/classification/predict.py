"""Scores a trained classifier, and classifies new examples."""

import errno
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.classification.labeller import Labeller, score_logits
from tattention_runtime.classification.windows import Span, Windows, chosen_windowing
from tattention_runtime.data.series.examples import Examples, Layout
from tattention_runtime.data.series.labels import SINGLE_LABEL
from tattention_runtime.data.series.results import results_of
from tattention_runtime.data.series.stream import Step, read_steps
from tattention_runtime.errors import InputError, one_line

logger = logging.getLogger(__name__)

STREAM = "standard input"


def evaluate_classifier(
    classifier: Labeller,
    source: str,
    data: str,
    layout: Layout,
    plot: str | None,
    window: int | None = None,
    stride: int | None = None,
    **hub: Any,
) -> dict[str, Any]:
    """The confusion matrix goes to `plot`, or else into the model's folder if it has one."""
    from tattention_runtime.plot import CONFUSION_FILE, holds_our_confusion_plot, picture_path, save_confusion_plot

    path = None if plot is None else picture_path(plot, any_format=True)
    label_set, folder = classifier.labels, Path(source).expanduser()
    if plot is not None and label_set.problem_type != SINGLE_LABEL:
        raise InputError(f"--plot draws a confusion matrix, and {source} is for {label_set.problem_type}")
    examples = classifier.read(data, layout, chosen_windowing(window, stride, classifier.config), **hub)
    numbers = list(map(str, range(len(label_set.names))))
    is_unnamed = list(label_set.names) == [f"LABEL_{number}" for number in numbers]  # transformers' placeholders
    if is_unnamed and not any("LABEL_" in str(label) for label in examples.labels or ()):
        label_set = replace(label_set, names=numbers)
    labels, logits = label_set.encode(examples), classifier.logits(examples)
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
    return score_logits(logits, labels, label_set)


def classify(
    classifier: Labeller,
    data: str,
    layout: Layout,
    window: int | None = None,
    stride: int | None = None,
    **hub: Any,
) -> list[dict[str, Any]]:
    """Returns each example's "id" if it has one, then "label" or "labels" with "probabilities", or "values".

    A window also has its "start" and "end", as in a slice, and the "start_time" and "end_time" of its rows, if any.
    """
    windowing = chosen_windowing(window, stride, classifier.config)
    return _results(classifier, classifier.read(data, layout, windowing, needs_labels=False, **hub))


def classify_stream(
    classifier: Labeller, lines: Iterable[str], layout: Layout, window: int | None, stride: int | None
) -> Iterator[dict[str, Any]]:
    """Yields what `classify` gives for each text or window, as soon as its last line has come. It keeps one window."""
    config, expected = classifier.config, classifier.expects(needs_labels=False)
    if expected.is_text:
        chosen_windowing(window, stride, config)  # refuses them
        for number, line in enumerate(lines, 1):
            if text := line.removeprefix("\ufeff").strip():
                yield from _results(classifier, Examples(STREAM, [f"line {number}"], [text]))
        return
    is_of_whole_series = not (window or config.window_length)
    if not (windowing := chosen_windowing(config.series_length if is_of_whole_series else window, stride, config)):
        raise InputError("the model does not say how long its series were: pass --window")
    length, stride = windowing
    classifier.logits(Examples(STREAM, [""], [np.zeros((2, config.input_size))]))  # loads the kernel before it is due

    def labelled(steps: deque[Step], start: int) -> list[dict[str, Any]]:
        values, first, last = np.stack([step.values for step in steps]), steps[0], steps[-1]
        if np.isnan(values).all():
            logger.warning("%s: left out the window from step %d, which has no values", STREAM, start)
            return []
        span = Span(0, start, None if last.time is None else (first.time or "", last.time))
        ids = None if last.id is None else [last.id]
        return _results(classifier, Windows(STREAM, [f"from step {start}"], [values], ids=ids, spans=[span]))

    longest, has_warned = 0, False
    for name, steps in groupby(read_steps(STREAM, lines, layout, expected), key=lambda step: step.id):
        recent: deque[Step] = deque(maxlen=length)
        for start, step in enumerate(steps, 1 - length):
            recent.append(step)
            if start >= 0 and not start % stride:
                yield from labelled(recent, start)
        longest = max(longest, len(recent))
        if len(recent) < length and is_of_whole_series and name is not None:  # half of its series were this short
            longest = length
            yield from labelled(recent, 0)
        elif len(recent) < length and name is not None and not has_warned:
            message = "%s: recordings shorter than a window, as %r is, get no label; --id-column none joins them"
            logger.warning(message, STREAM, name)
            has_warned = True
    if longest < length:
        raise InputError(f"{STREAM}: the longest recording has {longest:,} steps, and a window {length:,}")


def _results(classifier: Labeller, examples: Examples) -> list[dict[str, Any]]:
    results = []
    for index, found in enumerate(results_of(classifier.logits(examples), classifier.labels)):
        result: dict[str, Any] = {"id": examples.ids[index]} if examples.ids else {}
        if isinstance(examples, Windows):
            _, start, times = examples.spans[index]
            result |= {"start": start, "end": start + len(examples.inputs[index])}
            result |= {"start_time": times[0], "end_time": times[1]} if times else {}
        results.append(result | found)
    return results
