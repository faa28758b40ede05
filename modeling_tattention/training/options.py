"""Checks a recipe's sections against the classes that they configure, so that a mistake gets one line."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from huggingface_hub.dataclasses import type_validator
from huggingface_hub.errors import StrictDataclassError

from tattention_runtime.data.sources import as_source
from tattention_runtime.errors import InputError, did_you_mean, one_line

SOURCES = ("train", "eval", "train_target", "eval_target")  # the fields of `data` that say where it is


def checked_options(section: str, options: Mapping[str, Any], target: type) -> dict[str, Any]:
    """Checks that each option is a field of the dataclass `target`, of its type. 1 passes for 1.0, and 1e3 for 1000."""
    types: dict[str, Any] = {field.name: field.type for field in fields(target) if field.init}
    checked = {}
    for name, value in options.items():
        if name not in types:
            raise InputError(f"unknown option {section}.{name}{did_you_mean(str(name), types)}")
        fitting = [spelling for spelling in _spellings(value) if _has_type(spelling, types[name])]
        if not fitting:
            expected = types[name].__name__ if isinstance(types[name], type) else types[name]
            raise InputError(f"{section}.{name} must be of type {expected}, not {value!r}")
        checked[name] = fitting[0]
    return checked


def data_settings(function: Callable, keywords: Mapping[str, Any], target: type) -> dict[str, Any]:
    """Returns as settings the `**keywords` that `function` was given for the fields of the dataclass `target`."""
    known = [field.name for field in fields(target)]
    for name in keywords.keys() - known:
        hint = did_you_mean(name, [*known, *inspect.signature(function).parameters])
        raise TypeError(
            f"{function.__name__}() got an unexpected keyword argument {name!r}{hint or '.'} Fields of the config and "
            'of TrainingArguments go in `settings`, as in settings={"training.learning_rate": 1e-3}'
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    return {f"data.{name}": as_source(value, name) if name in SOURCES else value for name, value in given.items()}


def path_or_name(keyword: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(
            f"{keyword} must be a path or a name, not a {type(value).__name__}: save it, and pass that path"
        )
    return os.fspath(value)


@contextmanager
def reported_as(context: str, also: type[Exception] = ValueError) -> Iterator[None]:
    """Turns a library's complaint about the user's values, and any error of the type `also`, into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, ImportError, StrictDataclassError, also) as error:
        raise InputError(f"{context}: {one_line(error)}") from error


def _spellings(value: Any) -> list[Any]:
    if type(value) is int:
        return [value, float(value)]
    if type(value) is float and math.isfinite(value) and value.is_integer():
        return [value, int(value)]
    return [value]


def _has_type(value: Any, expected: Any) -> bool:
    try:
        type_validator("value", value, expected)
    except TypeError:
        return False
    return True
