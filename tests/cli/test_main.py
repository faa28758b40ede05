"""The entry point."""

import os
import sys

import pytest

from modeling_tattention.models.curves.embedding import WORDS_PER_CURVE
from modeling_tattention.models.t_attention.configuration import MIXERS
from tattention_cli.main import build_parser, main
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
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


def command_that(monkeypatch, action):
    monkeypatch.setattr("tattention_cli.generate.run", lambda _: action())
    return "generate", "model"


def fail(error):
    raise error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("Invalid buffer size: 48.00 GB"),
        RuntimeError("std::bad_alloc"),
        OSError("[WinError 1455] The paging file is too small for this operation to complete"),
        OSError(12, "Cannot allocate memory"),
        MemoryError(),
    ],
)
def test_running_out_of_memory_is_named_in_any_systems_words(monkeypatch, error):
    assert_refused(run(*command_that(monkeypatch, lambda: fail(error))), "out of memory; use a smaller")


def test_a_broken_pipe_that_is_not_the_output_is_a_failure(monkeypatch):
    assert_refused(run(*command_that(monkeypatch, lambda: fail(BrokenPipeError("to a worker")))), "to a worker")


@pytest.fixture
def unread_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as pipe:
        yield pipe


@pytest.mark.parametrize("is_closed", [False, True])
def test_without_standard_error_work_goes_on_and_a_failure_still_counts(monkeypatch, capsys, unread_pipe, is_closed):
    def work():
        print("progress", sys.stderr.isatty(), file=sys.stderr)
        print("result")
        raise InputError("a mistake")

    monkeypatch.setattr(sys, "stderr", None if is_closed else unread_pipe)
    assert main(command_that(monkeypatch, work)) == 1
    assert capsys.readouterr().out == "result\n"


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a pipe without a reader as another error")
def test_a_reader_that_leaves_ends_the_command_quietly(monkeypatch, unread_pipe):
    monkeypatch.setattr(sys, "stdout", unread_pipe)
    assert main(command_that(monkeypatch, lambda: print("result") or pytest.fail("went on"))) == 0


@pytest.mark.parametrize(
    "error",
    [
        Exception("[ONNXRuntimeError] : 1 : FAIL : Failed to allocate memory for requested buffer of size 8"),
        Exception("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : bad allocation"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"),
        RuntimeError("It is possible that dataloader's workers are out of shared memory."),
        RuntimeError("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
        OSError("[WinError 1455] Die Auslagerungsdatei ist zu klein"),
        ValueError("array is too big; `arr.size * arr.dtype.itemsize` is larger than the maximum possible size."),
    ],
)
def test_and_in_any_librarys_type_of_error(monkeypatch, error):
    assert_refused(run(*command_that(monkeypatch, lambda: fail(error))), "out of memory; use a smaller")


def test_an_undecodable_name_among_the_results_is_escaped(monkeypatch, capfd):
    assert main(command_that(monkeypatch, lambda: print("a\udcff"))) == 0
    assert capfd.readouterr().out == "a\\udcff\n"
