"""Runs the command in this process."""

import contextlib
import io
from typing import NamedTuple

from safetensors.torch import load_file

from tattention_cli.main import main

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


def weights(folder):
    return load_file(folder / "model.safetensors")
