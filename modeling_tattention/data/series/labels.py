"""From labels as a file has them to what the model is trained on. A class is known by its text."""

import ast
import json
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import InputError
from ..tables.number_cells import parse_number, read_numbers
from ..tables.table import Row, fold_name, list_names, shown
from .examples import Examples, label_key

logger = logging.getLogger(__name__)

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
MAX_CLASSES = 10_000
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+]?\d[-+\d.e]*+""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")


@dataclass(frozen=True)
class LabelSet:
    problem_type: str
    names: Sequence[str]  # of the classes, or of the numbers to predict

    @classmethod
    def of(cls, examples: Examples, problem_type: str | None = None) -> "LabelSet":
        examples = _with_lists(examples, problem_type)
        labels = _labels(examples)
        if problem_type is None:
            has_lists = any(isinstance(label, list) for label in labels) and not _are_one_hot(labels)
            problem_type = REGRESSION if examples.has_numeric_targets else MULTI_LABEL if has_lists else SINGLE_LABEL
        if problem_type == REGRESSION:
            count = len(_listed(labels[0]))
            return cls(REGRESSION, ["value"] if count == 1 else [f"value_{index}" for index in range(count)])
        if _are_indicators(labels) and (problem_type == MULTI_LABEL or _are_one_hot(labels)):
            return cls(problem_type, [str(index) for index in range(len(labels[0]))])
        found = [name for index in range(len(labels)) for name in _names(examples, index, problem_type)]
        names = sorted({label_key(name): name for name in reversed(found)}.values(), key=_natural_order)
        _check_classes(examples, names)
        return cls(problem_type, names)

    def encode(self, examples: Examples) -> np.ndarray:
        """Class numbers [examples], or floats [examples, names]."""
        examples = _with_lists(examples, self.problem_type)
        labels = _labels(examples)
        if self.problem_type == REGRESSION or (self.problem_type == MULTI_LABEL and _are_indicators(labels)):
            return self._numbers(examples)
        if _are_one_hot(labels):
            return self._numbers(examples).argmax(1)
        ids = {label_key(name): index for index, name in enumerate(self.names)}
        chosen = [
            [
                ids[label_key(name)] if label_key(name) in ids else self._find(name, examples.where(index))
                for name in _names(examples, index, self.problem_type)
            ]
            for index in range(len(labels))
        ]
        if self.problem_type == SINGLE_LABEL:
            return np.array([one for (one,) in chosen], np.int64)
        rows = np.zeros((len(labels), len(ids)))
        for row, present in zip(rows, chosen, strict=True):
            row[present] = 1
        return rows

    def _numbers(self, examples: Examples) -> np.ndarray:
        rows = [
            Row(f"{place}, label", _listed(label))
            for place, label in zip(examples.places, _labels(examples), strict=True)
        ]
        numbers = list(read_numbers(examples.name, rows))
        for index, values in enumerate(numbers):
            if len(values) != len(self.names) or not (abs(values) < 1e30).all():
                found = shown(_labels(examples)[index])
                raise InputError(f"{examples.where(index)}: the label must be {len(self.names)} number(s), not {found}")
        return np.stack(numbers)

    def _find(self, name: str, where: str) -> int:
        """Another program may have written 1 as 1.0."""
        number = parse_number(name)
        same = [index for index, known in enumerate(self.names) if number is not None and parse_number(known) == number]
        if len(same) != 1:
            raise InputError(f"{where}: unknown label {shown(name)}; the model knows {list_names(self.names)}")
        return same[0]


def _labels(examples: Examples) -> list[Any]:
    assert examples.labels is not None
    return examples.labels


def _with_lists(examples: Examples, problem_type: str | None) -> Examples:
    """With lists for the cells that pandas writes for them: ['a', 'b'], [0, 1, 1] or [0. 1. 1.]."""
    cells = _labels(examples)
    if not all(isinstance(cell, str) and _LIST.fullmatch(cell.strip()) for cell in cells):
        return examples

    def value(item: str) -> Any:
        if item[0] in "'\"":
            return ast.literal_eval(item)
        return int(item[0]) if re.fullmatch(r"[01](\.0*)?", item) else item

    try:
        lists = [list(map(value, _ITEM.findall(cell))) for cell in cells]
    except (SyntaxError, ValueError):
        return examples
    are_pairs = all(len(items) == 2 and None not in map(parse_number, items) for items in lists)
    are_ranges = problem_type is None and are_pairs and not _are_indicators(lists)  # classes such as [0, 10]
    if are_ranges or (problem_type == SINGLE_LABEL and not _are_one_hot(lists)):
        return examples
    return replace(examples, labels=lists)


def _listed(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def _are_indicators(labels: list[Any]) -> bool:
    """Rows such as [0, 1, 1], with a place for each label."""
    are_rows = all(isinstance(label, list) and len(label) == len(labels[0]) > 1 for label in labels)
    return are_rows and all(value in (0, 1) for label in labels for value in label)


def _are_one_hot(labels: list[Any]) -> bool:
    return _are_indicators(labels) and all(sum(label) == 1 for label in labels)


def _names(examples: Examples, index: int, problem_type: str) -> list[str]:
    label, names = _labels(examples)[index], []
    if problem_type == MULTI_LABEL and isinstance(label, str):  # a cell such as "a, b" or "['a', 'b']"
        label = [part.strip(" '\"") for part in re.split("[,;|]", label.strip().strip("[]")) if part.strip()]
    for value in _listed(label) if problem_type == MULTI_LABEL else [label]:
        name = json.dumps(value) if isinstance(value, bool) else str(value).strip()
        if value is None or name in ("", "?") or (isinstance(value, float) and math.isnan(value)):
            raise InputError(f"{examples.where(index)}: the label is missing")
        if isinstance(value, list | dict) or re.search("[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]", name):
            raise InputError(f"{examples.where(index)}: a label must be one line of text, not {shown(value)}")
        names.append(name)
    return names


def _natural_order(name: str) -> tuple[bool, float, str]:
    number = parse_number(name)
    return (True, 0, name) if number is None or math.isnan(number) else (False, number, name)


def _check_classes(examples: Examples, names: list[str]) -> None:
    if len(names) < 2:
        span = examples.places[0] + (f" to {examples.places[-1]}" if len(examples) > 1 else "")
        raise InputError(
            f"{examples.name}, {span}: only one class, {list_names(names)}; at least two classes are needed"
        )
    numbers = [parse_number(name) for name in names]
    are_measurements = None not in numbers and any(number and number % 1 for number in numbers)
    if len(names) > MAX_CLASSES or (are_measurements and len(names) > max(10, len(examples) / 2)):
        raise InputError(
            f"{examples.name}: {len(names):,} different labels in {len(examples):,} examples; "
            f"to predict a number, pass --set model.problem_type={REGRESSION}"
        )
    seen: dict[object, str] = {}
    for name, number in zip(names, numbers, strict=True):
        if (twin := seen.setdefault(fold_name(name) if number is None else number, name)) != name:
            logger.warning("%s: the labels %r and %r are taken as different classes", examples.name, twin, name)
