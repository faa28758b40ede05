"""Loops on torch's threads, and their cache."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from modeling_tattention.kernels import launch
from modeling_tattention.models.common.operations import gated
from tests.contract.models import build, gradients, tokens
from tests.kernels.checks import assert_near, normal
from tests.kernels.test_choice import OPERATIONS
from tests.support.forks import forked, running

# Loads only the kernel, and not transformers.
FIRST_CALL = """
import sys, types, torch
package = sys.modules["modeling_tattention"] = types.ModuleType("modeling_tattention")
package.__path__ = [sys.argv[1]]
from modeling_tattention.kernels import swiglu
print(round(swiglu.forward(torch.ones(1), torch.ones(1))[0].item(), 4))
"""


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3])
def test_torch_decides_how_many_threads_run(count, threads):
    seen = set()
    record = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *_: seen.add(threading.get_ident()))
    loop = launch.Loop(lambda start, stop: None)
    loop.compiled[()] = SimpleNamespace(address=ctypes.cast(record, ctypes.c_void_p))
    threads(count)
    loop(12, launch.LEAST_SHARED_WORK)
    assert len(seen) == count


@pytest.mark.parametrize("name", OPERATIONS)
def test_threads_change_no_bit(name, threads, monkeypatch):
    monkeypatch.setattr(launch, "LEAST_SHARED_WORK", 1)
    operation, *shapes = OPERATIONS[name]
    inputs, results = [normal(*shape) for shape in shapes], []
    for count in (1, 3):
        threads(count)
        output = operation(*inputs)
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    assert all(map(torch.equal, *results))


def test_python_threads_may_train_at_once():
    def step(model):
        return [gradients(model, model(ids, labels=ids).loss).values() for _ in range(3)][-1]

    models, ids = [build({}) for _ in range(4)], tokens(4, 40)
    expected = list(step(models[0]))
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(step, models):
            assert_near(actual, expected, 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_worker_may_call_a_kernel(threads):
    threads(2)
    x = torch.randn(400, 400)
    expected = gated(x, x)
    loader = DataLoader(
        [0], num_workers=1, collate_fn=lambda _: gated(x, x), multiprocessing_context="fork", timeout=600
    )
    assert torch.equal(next(iter(loader)), expected)


def test_the_first_process_says_that_it_compiles_and_the_next_does_not(tmp_path):
    def call():
        command = "-c", FIRST_CALL, Path(launch.__file__).parents[1]
        with running(command, tmp_path, None, os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}) as process:
            process.join(900)
        return SimpleNamespace(**{name: (tmp_path / name).read_text() for name in ("stdout", "stderr")})

    first, second = call(), call()
    assert first.stdout == second.stdout == "0.7311\n"
    assert first.stderr.count("compiling") == 1
    assert second.stderr == ""


VARIANTS_FROM_TWO_PROCESSES = """
import os
import torch
from modeling_tattention.kernels import wiener_features
from modeling_tattention.models.wiener.features import circular_features

def check(size):
    arguments = torch.randn(2, 3, 2, size), torch.ones(2), None, 1.0, 1e-6
    torch.testing.assert_close(wiener_features.forward(*arguments)[0], circular_features.__wrapped__(*arguments))

for size in (32, 64):  # each child numbers its compiled functions from the same start
    if not (child := os.fork()):
        check(size)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
check(32)
check(64)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_variants_that_were_cached_by_different_processes_stay_apart(tmp_path):
    forked("-c", VARIANTS_FROM_TWO_PROCESSES, NUMBA_CACHE_DIR=str(tmp_path))
