"""From labels as a file has them to what the model is trained on. A class is known by its text."""

import ast
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tattention_runtime.data.tables.number_cells import parse_measurement, parse_value, read_numbers
from tattention_runtime.data.tables.table import list_names, shown
from tattention_runtime.errors import InputError

from .examples import Examples, label_key

logger = logging.getLogger(__name__)

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
NORMAL, UNKNOWN = "normal", "unknown"  # a detector's two labels; the second is for all that is unlike the training data
MAX_CLASSES = 10_000
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+]?\d[-+\d.e]*+""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")


@dataclass(frozen=True)
class LabelSet:
    problem_type: str
    names: Sequence[str]  # of the classes, or of the numbers to predict

    @classmethod
    def of(cls, examples: Examples, problem_type: str | None = None) -> "LabelSet":
        labels = _parsed_labels(examples, problem_type)
        if problem_type is None:
            has_lists = any(isinstance(label, list) for label in labels) and not _are_one_hot(labels)
            problem_type = REGRESSION if examples.has_numeric_targets else MULTI_LABEL if has_lists else SINGLE_LABEL
        if problem_type == REGRESSION:
            count = len(_listed(labels[0]))
            return cls(REGRESSION, ["value"] if count == 1 else [f"value_{index}" for index in range(count)])
        if _are_indicators(labels) and (problem_type == MULTI_LABEL or _are_one_hot(labels)):
            return cls(problem_type, [str(index) for index in range(len(labels[0]))])
        found = [name for at, label in enumerate(labels) for name in _names(label, problem_type, examples.where(at))]
        spellings = {label_key(name): name for name, _ in reversed(Counter(found).most_common())}
        names = sorted(spellings.values(), key=_natural_order)
        _check_classes(examples, names)
        return cls(problem_type, names)

    def encode(self, examples: Examples) -> np.ndarray:
        """Class numbers [examples], or floats [examples, names]."""
        labels = _parsed_labels(examples, self.problem_type)
        if self.problem_type == REGRESSION or (self.problem_type == MULTI_LABEL and _are_indicators(labels)):
            return self._numbers(examples, labels)
        if _are_one_hot(labels):
            return self._numbers(examples, labels).argmax(1)
        # An earlier release may have made two classes of two spellings.
        ids = {spelled(name): index for spelled in (label_key, str) for index, name in enumerate(self.names)}
        chosen = []
        for label, where in zip(labels, map(examples.where, range(len(labels))), strict=True):
            names = _names(label, self.problem_type, where)
            ids |= {name: self._find(name, ids, where) for name in names if name not in ids}
            chosen.append([ids[name] for name in names])
        if self.problem_type == SINGLE_LABEL:
            return np.array(chosen, np.int64).reshape(-1)
        return np.array([np.bincount(present, minlength=len(self.names)) > 0 for present in chosen], np.float64)

    def _numbers(self, examples: Examples, labels: list[Any]) -> np.ndarray:
        def read(index: int) -> np.ndarray:
            return read_numbers(
                _listed(labels[index]), lambda _: f"{examples.where(index)}, label", examples.schema.decimal
            )

        numbers = list(map(read, range(len(labels))))
        for index, values in enumerate(numbers):
            if len(values) != len(self.names) or not (abs(values) < 1e30).all():
                cause = f"the label must be {len(self.names)} number(s), not {shown(labels[index])}"
                raise InputError(f"{examples.where(index)}: {cause}")
        return np.stack(numbers)

    def _find(self, name: str, ids: dict[str, int], where: str) -> int:
        number = parse_value(name)
        same = [index for index, known in enumerate(self.names) if number is not None and parse_value(known) == number]
        same = [ids[label_key(name)]] if label_key(name) in ids else same
        if len(same) != 1:
            raise InputError(f"{where}: unknown label {shown(name)}; the model knows {list_names(self.names)}")
        return same[0]


def _parsed_labels(examples: Examples, problem_type: str | None) -> list[Any]:
    """With lists for the cells that pandas writes for them: ['a', 'b'], [0, 1, 1] or [0. 1. 1.]."""
    cells = examples.labels or []
    if not all(isinstance(cell, str) and _LIST.fullmatch(cell.strip()) for cell in cells):
        return cells

    def value(item: str) -> Any:
        if item[0] in "'\"":
            return ast.literal_eval(item)
        return int(item[0]) if re.fullmatch(r"[01](\.0*)?", item) else item

    try:
        lists = [list(map(value, _ITEM.findall(cell))) for cell in cells]
    except (SyntaxError, ValueError):
        return cells
    are_pairs = all(len(items) == 2 and None not in map(parse_value, items) for items in lists)
    are_ranges = problem_type is None and are_pairs and not _are_indicators(lists)  # classes such as [0, 10]
    return cells if are_ranges or (problem_type == SINGLE_LABEL and not _are_one_hot(lists)) else lists


def _listed(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def _are_indicators(labels: list[Any]) -> bool:
    """Rows such as [0, 1, 1], with a place for each label."""
    are_rows = all(isinstance(label, list) and len(label) == len(labels[0]) > 1 for label in labels)
    return are_rows and all(value in (0, 1) for label in labels for value in label)


def _are_one_hot(labels: list[Any]) -> bool:
    return _are_indicators(labels) and all(sum(label) == 1 for label in labels)


def _names(label: Any, problem_type: str, where: str) -> list[str]:
    names = []
    if problem_type == MULTI_LABEL and isinstance(label, str):  # a cell such as "a, b" or "['a', 'b']"
        label = [part.strip(" '\"") for part in re.split("[,;|]", label.strip().strip("[]")) if part.strip()]
    for value in _listed(label) if problem_type == MULTI_LABEL else [label]:
        name = json.dumps(value) if isinstance(value, bool) else str(value).strip()
        if value is None or name in ("", "?") or (isinstance(value, float) and math.isnan(value)):
            raise InputError(f"{where}: the label is missing")
        if isinstance(value, list | dict) or re.search("[\ud800-\udfff]", name):
            raise InputError(f"{where}: a label must be a number or valid text, not {shown(value)}")
        names.append(name)
    return names


def _natural_order(name: str) -> tuple[bool, float, str]:
    number = parse_value(name)
    return (True, 0, name) if number is None or math.isnan(number) else (False, number, name)


def _check_classes(examples: Examples, names: list[str]) -> None:
    if len(names) < 2:
        span = examples.places[0] + (f" to {examples.places[-1]}" if len(examples) > 1 else "")
        cause = f"only one class, {list_names(names)}; at least two classes are needed"
        cause += "" if examples.is_text else ", but `train detector` takes normal data alone"
        raise InputError(f"{examples.name}, {span}: {cause}")
    numbers = [parse_value(name) for name in names]
    are_measurements = None not in numbers and any(number and number % 1 for number in numbers)
    if len(names) > MAX_CLASSES or (are_measurements and len(names) > max(10, len(examples) / 2)):
        raise InputError(
            f"{examples.name}: {len(names):,} different labels in {len(examples):,} examples; "
            f"to predict a number, pass --set model.problem_type={REGRESSION}"
        )
    values = Counter(map(parse_measurement, names))
    twice = [value or 0 for value, count in values.items() if count > 1]  # True and 1, or 01 and 1
    if None not in values and (len(twice) == len(values) or any(value % 1 == 0 for value in twice)):  # not 1.1 and 1.10
        raise InputError(f"{examples.name}: the labels {list_names(names)} spell a value in two ways; use only one")
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(label_key(name).casefold(), name)) != name:
            logger.warning("%s: the labels %r and %r are taken as different classes", examples.name, twin, name)
