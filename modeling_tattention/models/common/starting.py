"""A module that is built alone starts its own weights. In a model, `post_init` does, and drawing them twice would
change the model that a seed gives.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_is_in_model = ContextVar("is_in_model", default=False)


@contextmanager
def started_by_the_model() -> Iterator[None]:
    before = _is_in_model.set(True)
    try:
        yield
    finally:
        _is_in_model.reset(before)


def start_if_alone(module: Any) -> None:
    if not _is_in_model.get():
        module.reset_parameters()
