"""The entry point."""

import pytest

from modeling_tattention.cli.main import build_parser
from modeling_tattention.models.curves.embedding import WORDS_PER_CURVE
from modeling_tattention.models.mixers.registry import MIXERS
from tests.support.command import run
from tests.support.jobs import python

WITHOUT_TORCH = """
import sys
from importlib.metadata import distribution
(command,) = distribution("tattention").entry_points
try:
    command.load()()
except SystemExit as stop:
    print(stop.code, {"modeling_tattention", "torch", "transformers", "numpy"} & set(sys.modules))
"""


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("--version", 0), ("train lm --help", 0), ("", 2), ("generate --top-k x", 2)],
)
def test_help_and_usage_errors_load_no_model_code(arguments, status, tmp_path):
    assert python("-c", WITHOUT_TORCH, *arguments.split(), cwd=tmp_path).splitlines()[-1] == f"{status} set()"


def test_the_grammar_agrees_with_the_models_that_it_may_not_import():
    assert build_parser().parse_args(["curves", "fit", "a", "--output", "b"]).words_per_curve == WORDS_PER_CURVE
    assert [name for name in MIXERS if name not in run("convert", "--help").out] == ["dot_product"]
