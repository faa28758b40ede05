"""The Triton kernels against float64, and through Triton's compiler."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from modeling_tattention.kernels import choice
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.bases import BasisSettings
from modeling_tattention.models.t_attention.matches import EVIDENCE, find_matches
from tests.contract.models import NUM_BASIS
from tests.kernels.cuda.cases import TOLERANCES, assert_follows, on_device, qkv, temporal, wiener
from tests.kernels.cuda.conftest import DEVICE
from tests.models.t_attention.test_memory import defined_matches, text

EVERY_LAYOUT = "padded packed history"
CAPABILITIES = 75, 80, 90


def basis_of(name):
    return BasisSettings(name, NUM_BASIS[name], 0.5, 2.0)


@pytest.mark.parametrize(
    "settings",
    [
        {"length": 1, "heads": 1, "width": 2, "kinds": "history"},
        {"length": 11, "heads": 1, "width": 66, "taps": 2, "rows": 3},  # several tiles each way
        {"heads": 3, "width": 14, "taps": 1},
        {"heads": 1, "width": 7, "rows": 0, "kinds": "packed"},
        {"kinds": "padded", "dtype": torch.bfloat16},
        {"kinds": EVERY_LAYOUT, "dtype": torch.float16},
        *({"basis": basis_of(name), "taps": 1} for name in BASES),
    ],
    ids=str,
)
def test_the_projection(settings, launched):
    assert_follows(qkv(**settings), launched)


@pytest.mark.parametrize(
    "settings",
    [
        {"length": 13, "channels": 35, "kinds": EVERY_LAYOUT},
        {"length": 2, "taps": 4, "kinds": "history", "is_gated": False},
        {"taps": 1, "dtype": torch.bfloat16},
        {"kinds": "packed", "dtype": torch.float16},
    ],
    ids=str,
)
def test_the_gate_and_path(settings, launched):
    assert_follows(temporal(**settings), launched)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 1},
        {"size": 32, "length": 5},
        {"norm_eps": None, "has_first": False},
        {"size": 6, "dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_wieners_features(settings, launched):
    assert_follows(wiener(**settings), launched)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", BASES)
def test_every_basis_in_every_dtype(name, dtype, launched):
    assert_follows(qkv(dtype, basis_of(name), length=13, kinds=EVERY_LAYOUT), launched)


@pytest.mark.parametrize(
    ("letters", "reach", "separator", "count", "length"),
    [
        (2, 1 << 20, 0, 3, 2),
        (9, 50, 4, 1, 2),
        *(pytest.param(*case, 40, marks=pytest.mark.slow) for case in [(1, 30, 0, 4), (3, 7, 0, 3), (40, 99, 2, 5)]),
    ],
)
def test_the_matches(letters, reach, separator, count, length, launched, monkeypatch):
    kernel = choice._load("cuda.matches")
    monkeypatch.setattr(kernel, "BLOCK", 32)
    monkeypatch.setattr(kernel, "TALLIES_AT_ONCE", 4 * 40)
    tokens, firsts = text(3, 90, letters, letters).int(), torch.zeros(3, length, dtype=torch.long)
    tokens[0, 65:], tokens[1, :45], firsts[2, :-1], firsts[2, -1] = tokens[0, 30:55].clone(), 0, 20, 89
    tokens = torch.where(tokens == 1, 40, tokens)  # in the second block of followers
    followers, evidence = find_matches(*on_device(tokens, firsts), reach, separator, 40, count)
    assert {kernel.__name__ for kernel, *_ in launched} == {"_tally", "_choose"}
    assert evidence.any()
    for row, query in np.ndindex(3, length):
        expected = defined_matches(
            tokens[row].tolist(), 90 - length + query, firsts[row, query], reach, separator, count
        )
        found = list(zip(followers[row, query].tolist(), evidence[row, query].tolist(), strict=True))
        assert found == expected + [(0, [0] * EVIDENCE)] * (count - len(expected))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy remarks on NaN
@pytest.mark.parametrize("name", ["polynomial", "morlet"])
def test_large_inputs_stay_finite_and_nan_stays_where_it_is_read(name, launched):
    operation, reference, (x, *weights) = qkv(basis=basis_of(name), rows=0)
    x = 1e6 * x
    x[0, -1, 0] = torch.nan
    actual, expected = operation(*on_device(x, *weights)), reference(*(given.double() for given in (x, *weights)))
    assert launched
    assert_close(actual.isfinite().cpu(), expected.isfinite())


# Triton either interprets or compiles, as it is told before it is imported. So compiling takes a process of its own.
COMPILE = """
import importlib, json, sys
import triton
from triton.backends.compiler import GPUTarget
from modeling_tattention.kernels.cuda.launch import OPTIONS
for module, name, signature, constants, capabilities in json.load(sys.stdin):
    kernel = getattr(importlib.import_module(module), name)
    aligned = {(i,): [["tt.divisibility", 16]] for i, arg in enumerate(kernel.arg_names) if signature[arg][0] == "*"}
    for capability in capabilities:
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        print(len(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS).asm["cubin"]))
"""
POINTERS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.uint8: "u8"}
POINTERS |= {torch.int32: "i32", torch.int64: "i64"}


def described(launch):
    """Returns what Triton compiles for a launch: the kernel, its arguments' types, and its constants."""
    kernel, arguments, constants = launch
    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = constants | {name: None for name, x in given.items() if x is None}
    kinds = {int: "i32", float: "fp32"}
    signature = {
        name: "constexpr" if name in constants else kinds.get(type(given[name])) or f"*{POINTERS[given[name].dtype]}"
        for name in kernel.arg_names
    }
    return kernel.fn.__module__, kernel.__name__, signature, constants


def assert_compiles(cases, launched, monkeypatch, tmp_path):
    """Compiles what both passes of each case would launch, for each of the case's capabilities."""
    monkeypatch.setattr(choice._load("cuda.launch"), "launch", lambda *_, **__: None)
    jobs = {}
    for (operation, _, inputs), capabilities in cases:
        if (result := operation(*on_device(*inputs))).requires_grad:
            result.sum().backward()
        assert launched
        for launch in map(described, launched):
            jobs.setdefault(json.dumps(launch), set()).update(capabilities)
        launched.clear()
    given = json.dumps([[*json.loads(launch), sorted(capabilities)] for launch, capabilities in jobs.items()])
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], input=given, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-6000:]
    assert [int(size) > 0 for size in done.stdout.split()] == [True] * sum(map(len, jobs.values()))


def matches(reach=32_768):
    inputs = [torch.ones(1, 2, dtype=torch.int32), torch.zeros(1, 2, dtype=torch.long)]
    return lambda *given: find_matches(*given, reach, 0, 1024, 4)[0], None, inputs


def test_every_kernel_compiles_for_each_capability(launched, monkeypatch, tmp_path):
    cases = [
        (matches(), CAPABILITIES),
        (qkv(torch.float16, width=64), [75]),
        (qkv(torch.bfloat16, width=64, kinds=EVERY_LAYOUT, taps=2), [80]),
        (qkv(basis=BasisSettings("cubic_spline", 1), rows=0, taps=1), [90]),
        (temporal(torch.float16, kinds="padded", is_gated=False, taps=2), [75]),
        (temporal(channels=128), [80]),
        (temporal(torch.bfloat16, kinds="packed", taps=2), [90]),
        (wiener(torch.float16, norm_eps=None), [75]),
        (wiener(torch.bfloat16, has_first=False), [80]),
        (wiener(size=64), [90]),
    ]
    assert_compiles(cases, launched, monkeypatch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_basis_and_layout_compiles_in_every_dtype(dtype, launched, monkeypatch, tmp_path):
    cases = [qkv(dtype, basis_of(name), width=64) for name in BASES]
    cases += [case(dtype, kinds=kinds) for case in (qkv, temporal) for kinds in ("", EVERY_LAYOUT)]
    cases += [wiener(dtype, size) for size in (1, 64, 256)] + [matches(1 << 20)] * (dtype == torch.float32)
    assert_compiles([(case, CAPABILITIES) for case in cases], launched, monkeypatch, tmp_path)


def test_no_kernel_is_compiled_anew_for_a_length(launched, monkeypatch):
    """Triton specialises on a constant and, unless told not to, on whether an integer is 1 or a multiple of 16."""
    monkeypatch.setattr(choice._load("cuda.launch"), "launch", lambda *_, **__: None)

    def compiled(length):
        launched.clear()
        for operation, _, inputs in (case(length=length) for case in (qkv, temporal, wiener)):
            operation(*on_device(*inputs)).sum().backward()
        ids = torch.ones(2, length, dtype=torch.int32, device=DEVICE)
        find_matches(ids, ids.long(), 9, 0, 9, 2)
        return [described(launch) for launch in launched]

    assert compiled(1) == compiled(48)
    for kernel, arguments, _ in launched:
        options = getattr(kernel, "kwargs", None) or vars(kernel)  # of an interpreted kernel, or of a real one
        integers = {name for name, x in zip(kernel.arg_names, arguments, strict=False) if isinstance(x, int)}
        assert integers == set(options["do_not_specialize"])
