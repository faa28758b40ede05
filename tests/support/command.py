import contextlib
import io
import random
from typing import NamedTuple

import pytest

from modeling_tattention.cli.main import main

TINY = ["--set", "model.hidden_size=32", "model.num_hidden_layers=1", "data.context_length=16", "training.use_cpu=true"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def train(corpus, output, *arguments, steps=4):
    return run("train", "lm", "--train", corpus, "--output", output, "--max-steps", steps, *TINY, *arguments)


def assert_refused(outcome, cause):
    assert outcome.status != 0
    assert outcome.out == ""
    assert len(outcome.err.splitlines()) == 1, outcome.err
    assert cause in outcome.err


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """One bit of surprise a line, and characters of one to three bytes."""
    choices = random.Random(0).choices(["the cat sat on the mat.\n", "a café sells 茶 by the cup.\n"], k=400)
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("".join(choices), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A model that has learned the corpus, and what its training printed. Tests must not change the folder."""
    folder = tmp_path_factory.mktemp("trained") / "my model"
    options = "training.learning_rate=1e-2", "model.vocab_size=262", "--json"
    outcome = train(corpus, folder, *options, steps=150)
    assert outcome.status == 0, outcome.err
    return folder, outcome
